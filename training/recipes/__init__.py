"""The registry of training recipes. A recipe is a module with `train(job: TrainingJob) -> TrainingResult`."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from ...core.errors import make_unknown_name_error

if TYPE_CHECKING:
    from ..job import TrainingJob, TrainingResult

RECIPE_MODULES = {
    "cascade": "cascade",
    "gan": "gan",
    "lid": "lid",
    "madry": "madry",
    "patches": "patches",
    "pixelcnn": "pixelcnn",
    "plain": "standard",
    "thermometer": "thermometer",
    "thermometer_adv": "thermometer_adv",
}
"""The module of each recipe. The keys appear in the names of weights files and in model cards."""


def load_recipe(name: str) -> "Callable[[TrainingJob], TrainingResult]":
    """Import the recipe `name` and return its `train` function.

    Raises:
        ConfigError: `name` is not a key of `RECIPE_MODULES`.
    """
    if name not in RECIPE_MODULES:
        raise make_unknown_name_error("recipe", name, RECIPE_MODULES)
    return import_module(f".{RECIPE_MODULES[name]}", __name__).train
