"""The typed configuration of a data set, a model, a defense and an attack."""

import inspect
import math
import os
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ...core.errors import make_unknown_name_error, require
from ...data.limits import MAX_IMAGE_SIDE
from .paper_result import PaperResult
from .registry import GroupOption, load_option, resolve_scale
from .validation import (
    BooleanRule,
    ChoiceRule,
    IntegerRule,
    ListRule,
    NumberRule,
    PathRule,
    Rule,
    TextRule,
    format_value,
    resolve_path,
)

HUGGING_FACE_MODEL = "huggingface"
CHAIN_KEY = "then"
"""The defense setting that lists further defenses."""
_MIN_POSITIVE_NUMBER = 1e-6
_MAX_NUMBER = 1_000_000
_MIN_PRETRAINED_SIZE = 32
_MAX_BIT_DEPTH = 32
_EPSILON_DECIMALS = 4
_SHARED_RULES: dict[str, Rule] = {
    "dataset.size": IntegerRule(minimum=1, maximum=MAX_IMAGE_SIDE, is_optional=True),
    "dataset.channels": ChoiceRule(choices=(1, 3), is_optional=True),
    "dataset.bit_depth": IntegerRule(minimum=1, maximum=_MAX_BIT_DEPTH, is_optional=True),
    "model.size": IntegerRule(minimum=_MIN_PRETRAINED_SIZE, maximum=MAX_IMAGE_SIDE),
    "model.crop": NumberRule(minimum=0.1, maximum=1),
    "model.mean": ListRule(
        element_rule=NumberRule(minimum=-_MAX_NUMBER, maximum=_MAX_NUMBER),
        allows_empty=False,
        is_optional=True,
    ),
    "model.std": ListRule(
        element_rule=NumberRule(minimum=_MIN_POSITIVE_NUMBER, maximum=_MAX_NUMBER),
        allows_empty=False,
        is_optional=True,
    ),
}
"""The rules of the settings that mean the same in every option of their group."""


def is_path_setting(key: str) -> bool:
    """Return whether the setting `key`, with or without its group, names a file or a directory."""
    return key.rpartition(".")[2] == "path" or key.endswith("_path")


def convert_rms_epsilon(rms_epsilon: float, image_shape: tuple[int, ...]) -> float:
    """Return the l2 epsilon that has the root mean square `rms_epsilon` over `image_shape`."""
    return round(rms_epsilon * math.prod(image_shape) ** 0.5, _EPSILON_DECIMALS)


def get_setting_rule(group: str, option: GroupOption, key: str) -> Rule:
    """Return the rule for the setting `key` of `option`.

    The type is that of the default, or `metadata.types` if the default is null. `metadata.choices` and
    `metadata.ranges` restrict the value. Without a range, a number whose default is above 0 has to be above
    0 too, since a count or a step size of 0 would disable an attack.
    """
    if shared_rule := _SHARED_RULES.get(f"{group}.{key}"):
        return shared_rule
    default = option.settings[key]
    is_optional = default is None
    if is_path_setting(key):
        return PathRule(is_optional=is_optional)
    if choices := option.metadata.get("choices", {}).get(key):
        return ChoiceRule(choices=choices, is_optional=is_optional)
    type_name = option.metadata.get("types", {}).get(key, "float") if is_optional else type(default).__name__
    if type_name not in ("int", "float"):
        return {"bool": BooleanRule, "list": ListRule}.get(type_name, TextRule)(is_optional=is_optional)
    min_positive = 1 if type_name == "int" else _MIN_POSITIVE_NUMBER
    default_range = (min_positive if default else 0, _MAX_NUMBER)
    minimum, maximum = option.metadata.get("ranges", {}).get(key, default_range)
    rule_type = IntegerRule if type_name == "int" else NumberRule
    return rule_type(minimum=minimum, maximum=maximum, is_optional=is_optional)


def _is_hub_repository(option: GroupOption, path: str) -> bool:
    """Return whether `path` names a Hugging Face repository. An existing directory takes precedence."""
    is_repository_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) is not None
    return option.name == HUGGING_FACE_MODEL and is_repository_name and not os.path.exists(path)


def _validate_setting(group: str, option: GroupOption, key: str, value: Any) -> Any:
    """Return `value` converted to the type of the setting. A path becomes absolute."""
    if key not in option.settings:
        known_names = [f"{group}.{known_key}" for known_key in option.settings]
        raise make_unknown_name_error("setting", f"{group}.{key}", known_names)
    value = get_setting_rule(group, option, key).validate(f"{group}.{key}", value)
    if value is not None and is_path_setting(key) and not _is_hub_repository(option, value):
        return str(resolve_path(value))
    return value


@dataclass(frozen=True)
class ComponentConfig:
    """One option of a group with validated settings.

    Attributes:
        option: The YAML file of the option, the only source of its import path and metadata.
        settings: The value of each setting. For a defense or an attack, the constructor arguments.
    """

    group: ClassVar[str]
    option: GroupOption
    settings: Mapping[str, Any]

    @classmethod
    def from_name(cls, name: str, overrides: Mapping[str, Any] | None = None) -> Self:
        """Build the option `name` with `overrides` applied to its default settings.

        Raises:
            ConfigError: The option or a setting is unknown, or a value is not allowed.
        """
        option = load_option(cls.group, name)
        values = {**option.settings, **(overrides or {})}
        values.pop(CHAIN_KEY, None)
        settings = {key: _validate_setting(cls.group, option, key, value) for key, value in values.items()}
        return cls(option, settings)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the component from its `name` and settings; the inverse of `to_dict`."""
        overrides = {key: value for key, value in values.items() if key != "name"}
        return cls.from_name(values.get("name", ""), overrides)

    @property
    def name(self) -> str:
        return self.option.name

    @property
    def accepts_path(self) -> bool:
        """Whether the component is read from a file or directory of the user's."""
        return "path" in self.settings

    @property
    def path(self) -> str | None:
        return self.settings.get("path")

    @property
    def is_user_code(self) -> bool:
        """Whether `path` has the form `file.py:name`."""
        return ".py:" in (self.path or "")

    def to_dict(self) -> dict[str, Any]:
        """Return the name and the settings."""
        return {"name": self.name, **self.settings}

    def get_changed_settings(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        return {key: value for key, value in self.settings.items() if value != self.option.settings[key]}

    def get_hashed_settings(self) -> dict[str, Any]:
        """Return everything about the component that can affect a result."""
        return {"_target_": self.option.target, **self.to_dict()}

    def instantiate(self, **arguments: Any) -> Any:
        """Call the option's target with the settings and `arguments`. This imports the back end.

        Returns:
            The defense or attack, or None for an option without a target, such as `none`.
        """
        if self.option.target is None:
            return None
        factory = pkgutil.resolve_name(self.option.target)
        # A class that implements several options, such as PGD, records which one found an example.
        if "name" in inspect.signature(factory).parameters:
            arguments["name"] = self.name
        return factory(**self.settings, **arguments)


@dataclass(frozen=True)
class ModelConfig(ComponentConfig):
    """The `model` group."""

    group: ClassVar[str] = "model"

    @property
    def input_size(self) -> int | None:
        """The image side that a pretrained ImageNet model takes."""
        return self.settings.get("size")

    @property
    def crop_fraction(self) -> float:
        """The side of the center crop as a fraction of the resized image."""
        return self.settings.get("crop", 1.0)

    @property
    def repository(self) -> str | None:
        return self.settings.get("repository")

    @property
    def pixel_max(self) -> float:
        """The input value that the model expects for a pixel of full intensity."""
        return self.settings.get("white", 1.0)

    @property
    def mean(self) -> list[float] | None:
        """What is subtracted from the model's input: one value, or one for each channel."""
        return self.settings.get("mean")

    @property
    def std(self) -> list[float] | None:
        """What the model's input is then divided by: one value, or one for each channel."""
        return self.settings.get("std")

    @property
    def required_backend(self) -> str | None:
        """The only back end that can run the model, if there is one."""
        return "torch" if self.name in ("torch", HUGGING_FACE_MODEL) else None

    @property
    def is_trainable(self) -> bool:
        """Whether the weights come from `task=train`, rather than from the user or a model hub."""
        return not self.accepts_path and self.input_size is None


@dataclass(frozen=True)
class DatasetConfig(ComponentConfig):
    """The `dataset` group."""

    group: ClassVar[str] = "dataset"
    _DOWNLOAD_SETTINGS: ClassVar[tuple[str, ...]] = ("url", "images_url", "sha256")

    def get_changed_settings(self) -> dict[str, Any]:
        """Return the changed settings, except the download source: the images identify a run."""
        changed = super().get_changed_settings()
        return {key: value for key, value in changed.items() if key not in self._DOWNLOAD_SETTINGS}

    def get_default_model(self, scale: str) -> str:
        return resolve_scale(self.option.metadata["defaults"]["model"], scale)

    def get_default_n(self, scale: str) -> int | str:
        return resolve_scale(self.option.metadata["defaults"]["n"], scale)

    def get_default_epsilon(self, norm: str) -> float | str:
        return self.option.metadata["defaults"]["epsilon"][norm]

    def get_image_shape(self, model: ModelConfig) -> tuple[int, int, int] | None:
        """Return (H, W, C) of the images for `model`, or None if only the user's files determine it."""
        if "image_shape" not in self.option.metadata:
            return None
        height, width, channels = self.option.metadata["image_shape"]
        if "size" in self.settings and (size := self.settings["size"] or model.input_size):
            return size, size, channels
        return height, width, channels


@dataclass(frozen=True, kw_only=True)
class DefenseDefaults:
    """The evaluation protocol of a defense's paper. It applies only on the defense's own data set.

    Attributes:
        dataset: A data set name, or one for each scale.
        rms_epsilon: An l2 epsilon, divided by the square root of the number of values in an image.
        n: An image count, or one for each scale.
    """

    dataset: str | Mapping[str, str]
    norm: str | None = None
    epsilon: float | str | None = None
    rms_epsilon: float | None = None
    n: int | str | Mapping[str, int | str] | None = None

    def applies_to(self, dataset_name: str) -> bool:
        """Return whether `dataset_name` is the defense's data set at any scale."""
        if isinstance(self.dataset, str):
            return dataset_name == self.dataset
        return dataset_name in self.dataset.values()


@dataclass(frozen=True, kw_only=True)
class DefenseTraining:
    """The weights that a defense needs.

    Attributes:
        classifier_recipe: The recipe that trains the defense's own classifier.
        auxiliary_recipe: The recipe that trains the `weights` argument of the defense.
        dataset: The training set of the auxiliary weights, or one for each scale, if it is fixed.
        depends_on_model: Whether the auxiliary weights are fitted to one classifier.
    """

    classifier_recipe: str | None = None
    auxiliary_recipe: str | None = None
    dataset: str | Mapping[str, str] | None = None
    depends_on_model: bool = False


@dataclass(frozen=True)
class DefenseConfig(ComponentConfig):
    """One defense of the `defense` group's chain."""

    group: ClassVar[str] = "defense"

    @property
    def defaults(self) -> DefenseDefaults:
        return DefenseDefaults(**self.option.metadata["defaults"])

    @property
    def training(self) -> DefenseTraining:
        return DefenseTraining(**self.option.metadata.get("training", {}))

    @property
    def paper(self) -> PaperResult | None:
        """The defense's row in Table 1, if it has one."""
        row = self.option.metadata.get("paper")
        return None if row is None else PaperResult.from_mapping(row)

    def get_default_dataset(self, scale: str) -> str:
        return resolve_scale(self.defaults.dataset, scale)


@dataclass(frozen=True)
class AttackConfig(ComponentConfig):
    """The `attack` group."""

    group: ClassVar[str] = "attack"

    @property
    def surrogate_path(self) -> str | None:
        """`file.py:name` of the user's differentiable approximation of the defended model."""
        return self.settings.get("surrogate_path")

    @property
    def is_user_code(self) -> bool:
        """Whether the attack imports a Python file of the user's."""
        return self.surrogate_path is not None


def parse_defense_chain(values: Mapping[str, Any]) -> tuple[DefenseConfig, ...]:
    """Return the defense in `values`, followed by those in its `then` setting.

    Raises:
        ConfigError: `then` is not a name or a list of names and mappings, or a defense is invalid.
    """
    chain = values.get(CHAIN_KEY, [])
    if isinstance(chain, str):
        chain = [chain]
    override = f"defense.then={format_value(chain)}"
    require(isinstance(chain, list), f"{override} must be a list, such as [jpeg,sap].")
    links = [link if isinstance(link, Mapping) else {"name": link} for link in chain]
    require(
        not any(link.get(CHAIN_KEY) for link in links),
        f"{override} contains a nested chain. List every defense in defense.then itself.",
    )
    return tuple(DefenseConfig.from_mapping(link) for link in (values, *links))
