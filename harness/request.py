"""Validates the arguments of the Python interface. Imports no back end.

Loading a back end cannot be undone, so everything that can be refused without one is refused here.
"""

import os
import sys
from dataclasses import dataclass
from typing import Any

from ..core.backend.selection import get_loaded_backend, select_backend
from ..core.errors import DataError, require
from ..core.threat import Threat
from ..data.arrays import create_dataset
from ..data.dataset import ImageDataset
from ..data.streams import create_dataset_from_batches
from ..models.adapters.introspection import check_model_type, is_torch_model, list_torch_modules
from ..models.adapters.normalization import Normalization
from .config.components import AttackConfig, DefenseConfig
from .config.schema import DEFAULT_ATTACK, DEFAULT_BACKEND, check_setting


def load_dataset(images: Any, labels: Any) -> ImageDataset:
    """Return the arrays `images` and `labels` as a data set, or read the loader `images` if `labels` is None.

    Raises:
        DataError: The data is invalid, or `labels` does not match the kind of `images`.
    """
    is_array = hasattr(images, "shape")
    if labels is None:
        require(
            not is_array,
            f"images is an array of shape {tuple(getattr(images, 'shape', ()))}, but labels is missing. "
            "Pass the labels, or pass a loader of (images, labels) batches.",
            DataError,
        )
        return create_dataset_from_batches(images)
    require(
        is_array or isinstance(images, list | tuple) or hasattr(images, "__array__"),
        f"images has type {type(images).__name__}, but labels is given. A loader supplies its own labels: "
        "call evaluate(model, loader, threat=...).",
        DataError,
    )
    return create_dataset(images, labels)


def _parse_defense(defense: Any) -> Any:
    if not isinstance(defense, str):
        require(
            callable(defense) or hasattr(defense, "wrap"),
            f"defense has type {type(defense).__name__}. Expected a function, a module, a Stage, a Detector "
            "or the name of a built-in defense.",
        )
        return defense
    config = DefenseConfig.from_name(defense)
    require(
        not config.accepts_path,
        f"defense='{defense}' exists only on the command line. Pass the function, Stage or Detector itself.",
    )
    return config


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """A model and its defenses, as the caller gave them.

    Attributes:
        model: Anything that `ModelSource` accepts.
        defenses: From the outermost to the innermost. A built-in one that was named is a `DefenseConfig`.
        normalization: The model's input normalization.
    """

    model: Any
    defenses: list[Any]
    normalization: Normalization

    @classmethod
    def from_arguments(cls, model: Any, *, defense: Any, white: Any, mean: Any, std: Any) -> "ModelRequest":
        """Validate the arguments of `evaluate` that have these names, or raise `UnmaskError`."""
        # Only a `Classifier` has this method, and importing that class would load a back end.
        if not hasattr(model, "get_wrapper_chain"):
            check_model_type(model)
        chain = defense if isinstance(defense, list | tuple) else [defense]
        return cls(
            model=model,
            defenses=[_parse_defense(link) for link in chain if link is not None],
            normalization=Normalization.from_settings(white=white, mean=mean, std=std),
        )

    def select_backend(self) -> None:
        """Select the back end on which the model and the defenses can run, unless Keras has loaded one.

        Raises:
            ConfigError: The model needs another back end than the loaded one, or one that is not installed.
        """
        if loaded_backend := get_loaded_backend():
            require(
                loaded_backend == "torch" or not is_torch_model(self.model),
                f"A PyTorch model needs Keras on PyTorch, but Keras runs on {loaded_backend}. "
                "Set KERAS_BACKEND=torch before Keras is first imported.",
            )
        elif any(is_torch_model(item) or list_torch_modules(item) for item in (self.model, *self.defenses)):
            select_backend("torch")
        else:
            select_backend(
                os.environ.get("KERAS_BACKEND", "torch" if "torch" in sys.modules else DEFAULT_BACKEND)
            )


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The arguments of one call of `evaluate`, `audit` or `compute_curve` other than the model and the data.

    Raises:
        UnmaskError: An argument is invalid.
    """

    threat: Threat
    attack: Any = DEFAULT_ATTACK
    task: str = "evaluate"
    effort: float | None
    surrogate: Any
    quantize: bool
    seed: int
    batch_size: int | None
    shows_progress: bool

    def __post_init__(self) -> None:
        require(
            isinstance(self.threat, Threat),
            f"threat={self.threat!r} must be a Threat, such as Threat('linf', '8/255').",
        )
        if self.task != "evaluate":
            subject = "An audit" if self.task == "audit" else "A curve"
            require(self.threat.epsilon > 0, f"{subject} needs a threat with epsilon above 0.")
        for name in ("seed", "batch_size", "quantize"):
            check_setting(name, getattr(self, name))
        if isinstance(self.attack, str):
            AttackConfig.from_name(self.attack)
        else:
            require(
                callable(getattr(self.attack, "run", None)) and not isinstance(self.attack, type),
                f"attack={self.attack!r} must be the name of an attack, or an object such as PGD(steps=20).",
            )
        require(
            self.attack == DEFAULT_ATTACK or (self.effort is None and self.surrogate is None),
            f"effort and surrogate apply only to attack='auto', not to attack={self.attack!r}. "
            "Give any other attack its settings as an object, such as unmask.attacks.PGD(steps=20).",
        )
        if self.effort is not None:
            AttackConfig.from_name(DEFAULT_ATTACK, {"effort": self.effort})
        if self.surrogate is not None:
            check_model_type(self.surrogate, parameter_name="surrogate")

    @property
    def attack_name(self) -> str:
        """The name of the attack in the result's table."""
        if isinstance(self.attack, str):
            return self.attack
        return getattr(self.attack, "name", type(self.attack).__name__.lower())
