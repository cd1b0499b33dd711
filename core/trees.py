"""Functions on nested tuples, lists and dictionaries. On PyTorch, those of `keras.tree` are far slower."""

from collections.abc import Callable
from typing import Any

import optree

tree_leaves: Callable[[Any], list[Any]] = optree.tree_leaves
tree_map: Callable[..., Any] = optree.tree_map
