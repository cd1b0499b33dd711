"""A PyTorch module as a `Classifier` with forward hooks."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ...core.backend import Tensor
from ...core.backend.active import backend, has_fast_bfloat16
from ...core.classifier import Classifier, ForwardOptions, HookPoint, Prediction, predict_in_fixed_batches
from ...core.stage import name_input_hook_point
from .outputs import ACTIVATION_NAMES, extract_logits
from .torch_replay import replay_with_gradients

_NUMPY_CONVERSION_NAMES = ("numpy", "array")
_IMAGE_RANK = 4
_MIN_CHANNELS_LAST_FILTERS = 64
"""Only a module with a convolution at least this wide is faster in the channels-last layout."""
_LAYOUT_TOLERANCE = 1e-4


class _HookMode(TorchFunctionMode):
    """Intercepts every torch function. A module's forward hook would miss `F.relu` and `x.round()`."""

    def __init__(self, options: ForwardOptions, batch_size: int) -> None:
        super().__init__()
        self._options = options
        self._batch_size = batch_size
        self._is_grad_enabled = torch.is_grad_enabled()
        self._hook_outputs: list[Tensor] = []

    def _is_float_batch(self, value: Any) -> bool:
        # The exact type excludes parameters.
        return (
            type(value) is torch.Tensor
            and value.ndim > 1
            and len(value) == self._batch_size
            and value.is_floating_point()
        )

    def _apply_hook(self, point: HookPoint, value: Any) -> Any:
        if not self._is_float_batch(value):
            return value
        # The hook must be able to attach a gradient even inside the module's own `torch.no_grad()`.
        with torch.set_grad_enabled(self._is_grad_enabled):
            output = self._options.apply_hook(point, value)
        self._hook_outputs.append(output)
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "function").strip("_")
        if name in _NUMPY_CONVERSION_NAMES:
            # Code that was written for inference may convert a tensor without detaching it.
            args = (args[0].detach().cpu(), *args[1:])
        elif args and not any(args[0] is output for output in self._hook_outputs):
            # No intercepted function returned this tensor; `torch.from_numpy` may have created it.
            args = (self._apply_hook(HookPoint(name_input_hook_point(name)), args[0]), *args[1:])
        result = func(*args, **(kwargs or {}))
        point = HookPoint(name, is_activation=name in ACTIVATION_NAMES, is_convolution=name == "conv2d")
        return self._apply_hook(point, result)


class _AutogradSupport(NamedTuple):
    needs_autograd: bool
    """The module differentiates inside `forward`, without enabling autograd itself."""
    is_differentiable: bool
    """A forward and a backward pass on an input that requires a gradient raise no error."""
    needs_interception: bool = False
    """They do so only if conversions to NumPy are intercepted, to detach their argument."""


_PLAIN_AUTOGRAD = _AutogradSupport(needs_autograd=False, is_differentiable=True)


def _keep_tensor(point: HookPoint, tensor: Tensor) -> Tensor:
    return tensor


def _get_static_batch_size(module: torch.nn.Module) -> int | None:
    """The only batch size that a module from `torch.export` accepts, if its batch axis is not dynamic."""
    if not isinstance(module, torch.fx.GraphModule):
        return None
    example = next(node for node in module.graph.nodes if node.op == "placeholder").meta.get("val")
    return example.shape[0] if example is not None and isinstance(example.shape[0], int) else None


class TorchClassifier(Classifier):
    """Runs a PyTorch module in evaluation mode, on the device of its input.

    This changes the module's mode and device; `introspection.preserve_model_state` restores them.

    Args:
        module: A module from a batch of images, in its own layout, to class scores.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        # Exported and frozen modules have no modes.
        with suppress(NotImplementedError):
            if hasattr(module, "training"):
                module.eval()
        for submodule in module.modules():
            if getattr(submodule, "training", False):
                submodule.training = False
        self.module = module
        float_dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self._dtype = next(float_dtypes, torch.float32)
        self._static_batch_size = _get_static_batch_size(module)
        self._autograd_support: _AutogradSupport | None = None
        self._channels_last_support: dict[torch.Size, bool] = {}
        """For the input shape that was tested, whether to pass it in the channels-last layout."""

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        # Hooks and replays see the layout that the module was written for.
        uses_channels_last = options.hook is None and not options.restore_gradients and x.ndim == _IMAGE_RANK
        uses_channels_last = uses_channels_last and self._channels_last_support.get(x.shape[1:], False)
        memory_format = torch.channels_last if uses_channels_last else torch.contiguous_format
        # A copy, because the module may modify its input in place.
        x = x.to(self._dtype).clone(memory_format=memory_format)
        if self._static_batch_size is None:
            return self._predict_batch(x, options)
        return predict_in_fixed_batches(
            lambda rows: self._predict_batch(x[rows], options), len(x), self._static_batch_size
        )

    def _predict_batch(self, x: Tensor, options: ForwardOptions) -> Prediction:
        if self._autograd_support is None:
            self.module.to(x.device)
            self._autograd_support = self._test_autograd_support(x)
            if self._autograd_support == _PLAIN_AUTOGRAD and self._static_batch_size is None:
                self._channels_last_support[x.shape[1:]] = self._test_channels_last(x)
        needs_autograd, is_differentiable, needs_interception = self._autograd_support
        if options.restore_gradients and (options.hook is not None or torch.is_grad_enabled()):
            forward = partial(self._run_module, options=ForwardOptions(), use_autograd=needs_autograd)
            return Prediction(replay_with_gradients(forward, x, options))
        if is_differentiable and torch.is_grad_enabled():
            if needs_interception:
                options = options.with_hook(_keep_tensor)
            return Prediction(self._run_module(x, options, use_autograd=True))
        return Prediction(self._run_module(x.detach(), options, use_autograd=needs_autograd).detach())

    def _run_module(self, x: Tensor, options: ForwardOptions, *, use_autograd: bool) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(use_autograd))
            if options.use_bfloat16 and self._dtype == torch.float32 and has_fast_bfloat16():
                stack.enter_context(torch.autocast(x.device.type, torch.bfloat16))
            if options.hook is not None:
                stack.enter_context(_HookMode(options, batch_size=len(x)))
            outputs = self.module(x)
        logits = extract_logits(outputs)
        # A later operation cannot save an inference tensor for its backward pass.
        return logits.clone() if logits.is_inference() else logits

    def _test_autograd_support(self, x: Tensor) -> _AutogradSupport:
        options = ForwardOptions()
        needs_autograd = False
        try:
            self._run_module(x.detach().clone(), options, use_autograd=False)
        except RuntimeError:
            # An error that has another cause is raised again here.
            self._run_module(x.detach().clone(), options, use_autograd=True)
            needs_autograd = True

        if self._is_differentiable(x, options):
            return _AutogradSupport(needs_autograd, is_differentiable=True)
        is_differentiable = self._is_differentiable(x, options.with_hook(_keep_tensor))
        return _AutogradSupport(needs_autograd, is_differentiable, needs_interception=True)

    def _test_channels_last(self, x: Tensor) -> bool:
        """Whether that layout is faster, has a gradient, and gives the same logits."""
        filter_counts = [
            layer.out_channels for layer in self.module.modules() if isinstance(layer, torch.nn.Conv2d)
        ]
        if x.ndim != _IMAGE_RANK or max(filter_counts, default=0) < _MIN_CHANNELS_LAST_FILTERS:
            return False

        def compute_logits(x: Tensor, memory_format: torch.memory_format) -> tuple[Tensor, Tensor]:
            logits = self._run_module(
                x.clone(memory_format=memory_format), ForwardOptions(), use_autograd=True
            )
            return logits, logits.detach()

        try:
            expected, actual = (
                backend.compute_input_gradient(partial(compute_logits, memory_format=memory_format), x)[1]
                for memory_format in (torch.contiguous_format, torch.channels_last)
            )
            return bool((actual - expected).abs().max() <= _LAYOUT_TOLERANCE * expected.abs().max())
        except Exception:
            return False

    def _is_differentiable(self, x: Tensor, options: ForwardOptions) -> bool:
        def compute_logits(x: Tensor) -> tuple[Tensor, tuple[()]]:
            return self._run_module(x.clone(), options, use_autograd=True), ()

        try:
            with warnings.catch_warnings(action="ignore"):
                backend.compute_input_gradient(compute_logits, x)
        except Exception:
            # The module has just run without a gradient, so requiring one caused the error.
            return False
        return True
