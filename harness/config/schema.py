"""The default and the rule of each setting outside the groups. `docs/settings.md` describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Self

from ...core.backend.selection import BACKENDS
from ...data.limits import MAX_IMAGE_COUNT
from .registry import list_options
from .validation import BooleanRule, ChoiceRule, IntegerRule, ListRule, NumberRule, PathRule, Rule

ATTACK_TASKS = ("evaluate", "audit", "curve")
"""The tasks that attack a model and produce a run."""
TASKS = (*ATTACK_TASKS, "train", "verify", "report", "export", "compare")
DEFAULT_DEFENSE = "none"
DEFAULT_ATTACK = "auto"
DEFAULT_SCALE = "quick"
DEFAULT_BACKEND = "tensorflow"
MAX_SEED = 2**32 - 1
_MAX_BATCH_SIZE = 65_536
_MAX_WORKERS = 1_000
_MAX_TRAINING_STEPS = 100_000_000
_MAX_TRAINING_ATTACK_STEPS = 10_000

SETTING_RULES: dict[str, Rule] = {
    "task": ChoiceRule(choices=TASKS),
    "experiment": ChoiceRule(choices=list_options("experiment"), is_optional=True),
    "scale": ChoiceRule(choices=list_options("scale")),
    "targeted": BooleanRule(),
    "quantize": BooleanRule(),
    "fail_below": NumberRule(minimum=0, maximum=1, is_optional=True),
    "n": IntegerRule(minimum=1, maximum=MAX_IMAGE_COUNT, keyword="all", is_optional=True),
    "seed": IntegerRule(minimum=0, maximum=MAX_SEED),
    "batch_size": IntegerRule(minimum=1, maximum=_MAX_BATCH_SIZE, is_optional=True),
    "backend": ChoiceRule(choices=BACKENDS, is_optional=True),
    "out": PathRule(),
    "data_dir": PathRule(is_optional=True),
    "weights_dir": PathRule(is_optional=True),
    "download": BooleanRule(),
    "reuse": BooleanRule(is_optional=True),
    "workers": IntegerRule(minimum=1, maximum=_MAX_WORKERS),
    "train.steps": IntegerRule(minimum=1, maximum=_MAX_TRAINING_STEPS, is_optional=True),
    "train.attack_steps": IntegerRule(minimum=1, maximum=_MAX_TRAINING_ATTACK_STEPS, is_optional=True),
    "train.examples_from": ChoiceRule(choices=("cw", "fgsm")),
    "table1.size": ChoiceRule(choices=("default", "published")),
    "table1.auto": BooleanRule(),
    "table1.rows": ListRule(element_rule=ChoiceRule(choices=list_options("defense"))),
    "export.run": PathRule(is_optional=True),
    "export.path": PathRule(is_optional=True),
    "compare.first": PathRule(is_optional=True),
    "compare.second": PathRule(is_optional=True),
}
"""`Threat` validates `epsilon` and `norm`, because the range of one depends on the other."""


def check_setting(name: str, value: Any) -> Any:
    """Return the canonical form of `value`. Raises `ConfigError` if the setting `name` does not allow it."""
    return SETTING_RULES[name].validate(name, value)


@dataclass
class TrainSchema:
    """The `train.*` settings."""

    steps: int | None = None
    attack_steps: int | None = None
    examples_from: str = "cw"


@dataclass
class Table1Schema:
    """The `table1.*` settings."""

    size: str = "default"
    auto: bool = False
    rows: list[str] = field(default_factory=list)


@dataclass
class ExportSchema:
    """The `export.*` settings."""

    run: str | None = None
    path: str | None = None


@dataclass
class CompareSchema:
    """The `compare.*` settings."""

    first: str | None = None
    second: str | None = None


_SECTION_TYPES = {
    "train": TrainSchema,
    "table1": Table1Schema,
    "export": ExportSchema,
    "compare": CompareSchema,
}


@dataclass
class ConfigSchema:
    """The settings as the user wrote them. `RunConfig` is the resolved form."""

    task: str = "evaluate"
    experiment: str | None = None
    scale: str = DEFAULT_SCALE
    # The keys of a group depend on the selected option, so `components.py` validates them.
    dataset: Any = None
    model: Any = None
    defense: Any = None
    attack: Any = None
    epsilon: Any = None
    norm: Any = None
    targeted: bool = False
    quantize: bool = False
    fail_below: float | None = None
    n: Any = None
    seed: int = 0
    batch_size: int | None = None
    backend: str | None = None
    out: str = "results/runs"
    data_dir: str | None = None
    weights_dir: str | None = None
    download: bool = True
    reuse: bool | None = None
    workers: int = 1
    train: TrainSchema = field(default_factory=TrainSchema)
    table1: Table1Schema = field(default_factory=Table1Schema)
    export: ExportSchema = field(default_factory=ExportSchema)
    compare: CompareSchema = field(default_factory=CompareSchema)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the schema from a composed or stored configuration.

        Keys that are not settings are ignored. A setting that an earlier release lacked gets its default.
        """
        settings = {item.name: values[item.name] for item in fields(cls) if item.name in values}
        for name, section_type in _SECTION_TYPES.items():
            settings[name] = section_type(**settings.get(name, {}))
        return cls(**settings)

    def validate(self) -> None:
        """Convert each value to its canonical form. Raises `ConfigError` for one that breaks its rule."""
        for name in SETTING_RULES:
            section_name, _, key = name.rpartition(".")
            section = getattr(self, section_name) if section_name else self
            setattr(section, key, check_setting(name, attrgetter(name)(self)))
