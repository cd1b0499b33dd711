"""`RunConfig`: the settings of one job, typed, validated and with every default resolved."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from platformdirs import user_cache_path

from ...core.errors import ConfigError, make_unknown_name_error, require
from ...core.imports import require_extra
from ...core.threat import NORMS, Threat
from ...data.catalog import DatasetLoader
from ...data.resizing import ResizeMethod
from ...models.adapters.huggingface import ModelDescription, read_model_description
from .components import (
    CHAIN_KEY,
    HUGGING_FACE_MODEL,
    AttackConfig,
    ComponentConfig,
    DatasetConfig,
    DefenseConfig,
    ModelConfig,
    convert_rms_epsilon,
    parse_defense_chain,
)
from .registry import resolve_scale
from .schema import ATTACK_TASKS, DEFAULT_BACKEND, ConfigSchema
from .validation import format_value, resolve_path

_NORM_ALIASES = {"inf": "linf", "l_inf": "linf", "2": "l2"}
_IMAGENET_CLASS_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The `train.*` settings. None selects the recipe's own value."""

    steps: int | None
    attack_steps: int | None
    examples_from: str


@dataclass(frozen=True, kw_only=True)
class Table1Config:
    """The `table1.*` settings."""

    size: str
    auto: bool
    rows: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """The `export.*` settings: the name or directory of a run, and the directory to write to."""

    run: str | None
    path: str | None


@dataclass(frozen=True, kw_only=True)
class CompareConfig:
    """The `compare.*` settings: the names or directories of two runs."""

    first: str | None
    second: str | None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of one job. `docs/settings.md` describes each.

    Attributes:
        defenses: The chain of defenses, outermost first. It has at least one element.
        n: The image count that the user requested, "all", or None.
        default_n: The image count if `n` is None. It is reduced to the number of available images.
        has_explicit_weights_directory: Whether the user set `weights_dir`, which then takes precedence
            over the built-in weights.
    """

    task: str
    experiment: str | None
    scale: str
    dataset: DatasetConfig
    model: ModelConfig
    defenses: tuple[DefenseConfig, ...]
    attack: AttackConfig
    threat: Threat
    quantize: bool
    fail_below: float | None
    n: int | str | None
    default_n: int | str
    seed: int
    batch_size: int | None
    backend: str
    output_directory: Path
    data_directory: Path
    weights_directory: Path
    has_explicit_weights_directory: bool
    download: bool
    reuse: bool
    workers: int
    train: TrainConfig
    table1: Table1Config
    export: ExportConfig
    compare: CompareConfig

    def __post_init__(self) -> None:
        require(
            self.model.required_backend in (None, self.backend),
            f"model={self.model.name} cannot run on backend={self.backend}. Remove the backend setting.",
        )
        require(
            not self.requires_auto or self.attack.name == "auto",
            f"task={self.task} always runs attack=auto, but attack={self.attack.name}. "
            "Remove the attack setting.",
        )
        require(
            self.task != "curve" or self.threat.epsilon > 0,
            "task=curve needs an epsilon above 0, but epsilon=0. Set it to the largest radius of the curve.",
        )

    @classmethod
    def from_schema(cls, schema: ConfigSchema) -> Self:
        """Validate `schema`, whose four groups hold a `name` and settings, and resolve its defaults.

        Raises:
            ConfigError: A setting is unknown or invalid.
        """
        schema.validate()
        defenses = parse_defense_chain(schema.defense)
        dataset = DatasetConfig.from_mapping(schema.dataset)
        model = ModelConfig.from_mapping(schema.model)
        attack = AttackConfig.from_mapping(schema.attack)
        data_directory = resolve_path(
            schema.data_dir or os.environ.get("UNMASK_DATA") or str(user_cache_path("unmask"))
        )
        # User code can read files that the reuse hash does not cover.
        has_user_code = any(component.is_user_code for component in (model, *defenses, attack))
        return cls(
            task=schema.task,
            experiment=schema.experiment,
            scale=schema.scale,
            dataset=dataset,
            model=model,
            defenses=defenses,
            attack=attack,
            threat=_resolve_threat(schema, defense=defenses[0], dataset=dataset, model=model),
            quantize=schema.quantize,
            fail_below=schema.fail_below,
            n=schema.n,
            default_n=_resolve_default_n(defenses[0], dataset, schema.scale),
            seed=schema.seed,
            batch_size=schema.batch_size,
            backend=schema.backend or model.required_backend or DEFAULT_BACKEND,
            output_directory=resolve_path(schema.out),
            data_directory=data_directory,
            weights_directory=resolve_path(schema.weights_dir or str(data_directory / "weights")),
            has_explicit_weights_directory=bool(schema.weights_dir),
            download=schema.download,
            reuse=not has_user_code if schema.reuse is None else schema.reuse,
            workers=schema.workers,
            train=TrainConfig(**asdict(schema.train)),
            table1=Table1Config(
                size=schema.table1.size, auto=schema.table1.auto, rows=tuple(schema.table1.rows)
            ),
            export=ExportConfig(**asdict(schema.export)),
            compare=CompareConfig(**asdict(schema.compare)),
        )

    @property
    def requires_auto(self) -> bool:
        """Whether the task builds on `attack=auto`."""
        return self.task in ("audit", "curve")

    @property
    def is_evaluation(self) -> bool:
        """Whether the job produces exactly one run."""
        return self.task in ATTACK_TASKS and not self.experiment

    @property
    def components(self) -> tuple[ComponentConfig, ...]:
        """The selected option of each group: the data set, model, outermost defense and attack."""
        return self.dataset, self.model, self.defenses[0], self.attack

    def read_model_description(self) -> ModelDescription | None:
        """Return the description of `model=huggingface`, downloading the model if necessary, or else None.

        Raises:
            UnmaskError: `transformers` is not installed, or the model is missing or invalid.
        """
        if self.model.name != HUGGING_FACE_MODEL:
            return None
        require_extra("transformers", extra="huggingface", purpose="model=huggingface")
        if self.model.path is None:
            raise ConfigError("model=huggingface needs model.path, such as model.path=microsoft/resnet-50.")
        return read_model_description(self.model.path, self.download)

    def create_dataset_loader(self, dataset: DatasetConfig | None = None) -> DatasetLoader:
        """Return a loader of `dataset`, by default the job's own, at the input size of the model."""
        model = self.model
        loader = DatasetLoader(
            (dataset or self.dataset).to_dict(),
            self.data_directory,
            download=self.download,
            size=model.input_size,
            crop=model.crop_fraction,
            class_count=_IMAGENET_CLASS_COUNT if model.input_size else None,
            has_builtin_model=model.is_trainable,
        )
        description = self.read_model_description()
        if description is None:
            return loader
        geometry = description.geometry
        return replace(
            loader,
            size=geometry.size,
            crop=geometry.crop,
            class_names=description.class_names,
            class_count=len(description.class_names) if description.class_names else None,
            resize_method=ResizeMethod.from_transformers(
                resample=geometry.resample, keeps_aspect_ratio=geometry.preserves_aspect_ratio
            ),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the resolved settings under their command-line keys, as plain YAML values."""
        groups = {component.group: component.to_dict() for component in self.components}
        groups["defense"][CHAIN_KEY] = [defense.to_dict() for defense in self.defenses[1:]]
        return {
            "task": self.task,
            "experiment": self.experiment,
            "scale": self.scale,
            **groups,
            **asdict(self.threat),
            "quantize": self.quantize,
            "fail_below": self.fail_below,
            "n": self.n or self.default_n,
            "seed": self.seed,
            "batch_size": self.batch_size,
            "backend": self.backend,
            "out": str(self.output_directory),
            "data_dir": str(self.data_directory),
            "weights_dir": str(self.weights_directory) if self.has_explicit_weights_directory else None,
            "download": self.download,
            "reuse": self.reuse,
            "workers": self.workers,
            "train": asdict(self.train),
            "table1": asdict(self.table1) | {"rows": list(self.table1.rows)},
            "export": asdict(self.export),
            "compare": asdict(self.compare),
        }

    def format_overrides(self) -> str:
        """Return the summary's `overrides` column: each changed setting without a column of its own."""
        changed: dict[str, Any] = {}
        for component in self.components:
            if component.group == "defense" and len(self.defenses) > 1:
                changed["defense.then"] = [_abbreviate_defense(defense) for defense in self.defenses[1:]]
            for key, value in component.get_changed_settings().items():
                changed[f"{component.group}.{key}"] = value
        if self.quantize:
            changed["quantize"] = True
        if self.batch_size is not None:
            changed["batch_size"] = self.batch_size
        if self.has_explicit_weights_directory:
            changed["weights_dir"] = self.weights_directory
        if self.requires_auto:
            changed["task"] = self.task
        if self.backend != DEFAULT_BACKEND:
            changed["backend"] = self.backend
        return " ".join(f"{key}={format_value(value)}" for key, value in changed.items())


def _abbreviate_defense(defense: DefenseConfig) -> str | dict[str, Any]:
    changed = defense.get_changed_settings()
    return {"name": defense.name, **changed} if changed else defense.name


def _resolve_default_n(defense: DefenseConfig, dataset: DatasetConfig, scale: str) -> int | str:
    defaults = defense.defaults
    if defaults.n is not None and defaults.applies_to(dataset.name):
        return resolve_scale(defaults.n, scale)
    return dataset.get_default_n(scale)


def _resolve_threat(
    schema: ConfigSchema, *, defense: DefenseConfig, dataset: DatasetConfig, model: ModelConfig
) -> Threat:
    """Complete the user's threat model from the defaults of the defense, then from those of the data set."""
    defense_norm = defense.defaults.norm if defense.defaults.applies_to(dataset.name) else None
    norm = (defense_norm or "linf") if schema.norm is None else format_value(schema.norm).lower()
    norm = _NORM_ALIASES.get(norm, norm)
    if norm not in NORMS:
        raise make_unknown_name_error("norm", norm, NORMS)
    epsilon = schema.epsilon
    if norm == "l2" and schema.norm is None and str(epsilon).endswith("/255"):
        raise ConfigError(
            f"epsilon={epsilon} looks like an linf bound, but defense={defense.name} defaults to norm=l2. "
            "Add norm=linf or norm=l2."
        )
    if epsilon is None and norm == defense_norm:
        epsilon = _get_defense_epsilon(defense, dataset.get_image_shape(model))
    if epsilon is None:
        epsilon = dataset.get_default_epsilon(norm)
    return Threat(norm, epsilon, schema.targeted)


def _get_defense_epsilon(defense: DefenseConfig, shape: tuple[int, ...] | None) -> float | str | None:
    defaults = defense.defaults
    if defaults.rms_epsilon is None or shape is None:
        return defaults.epsilon
    return convert_rms_epsilon(defaults.rms_epsilon, shape)
