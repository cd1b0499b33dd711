"""Presents a PyTorch function or an exported program as a module."""

from collections.abc import Callable
from typing import Any

import torch

from .introspection import is_exported_program, is_torch_module, list_torch_modules


class _FunctionModule(torch.nn.Module):
    """The modules that the function captures are its submodules, so they follow its mode and device."""

    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self._function = function
        self._captured_modules = torch.nn.ModuleList(list_torch_modules(function))

    def forward(self, x: torch.Tensor) -> Any:
        return self._function(x)


def convert_to_module(value: Any) -> torch.nn.Module:
    """Return a module, an exported program or a function of one tensor as a module."""
    if is_exported_program(value):
        return value.module()
    return value if is_torch_module(value) else _FunctionModule(value)
