"""A defense's row in Table 1, as `metadata.paper` of its YAML file defines it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

Overrides = Sequence[str]
"""Command-line overrides, such as those that select one attack and its settings."""


class Masking(StrEnum):
    """The kind of obfuscated gradient under which Athalye et al. list a defense."""

    SHATTERED = "shattered"
    STOCHASTIC = "stochastic"
    VANISHING = "vanishing"
    NONE = "none"


class Denominator(StrEnum):
    """The images over which an accuracy is computed."""

    ALL = "all"
    CORRECT = "correct"
    """The images that the defense classifies correctly without an attack."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Runs of our attack under other conditions than the row's own.

    Attributes:
        conditions: Overrides of the threat model or of the defense.
        rms_epsilon: An l2 epsilon, divided by the square root of the number of values in an image.
        attack: Our attack under these conditions. The default is the row's own.
        max_images: For each `table1.size`, a limit on the number of images.
    """

    conditions: Overrides = ()
    rms_epsilon: float | None = None
    attack: Overrides | None = None
    max_images: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class AuthorsProtocol(Variant):
    """The evaluation that the authors of a defense ran.

    Attributes:
        description: Their attack and their conditions, in a few words.
        attacks: Their attacks, of which the table shows the strongest.
        denominator: A value of `Denominator`.
    """

    description: str
    attacks: Sequence[Overrides]
    denominator: str = Denominator.ALL


@dataclass(frozen=True, kw_only=True)
class PaperResult:
    """A defense's row in Table 1 of Athalye et al.

    Attributes:
        source: The authors of the defense.
        masking: A value of `Masking`.
        model: The row's model for each scale.
        claimed_accuracy: The robust accuracy that the authors reported under the conditions in `claim`.
        accuracy: The robust accuracy that Athalye et al. reported.
        note: How the row's defense differs from the published one.
        authors: The authors' evaluation.
        nonadaptive_attack: Our attack that is not adapted to the defense.
        attack: The attack of Athalye et al.
        further_attacks: Other attacks that count in the worst case.
        auto_settings: Overrides of `attack=auto`, which limit its cost on a slow defense.
        targeted: The run with random targets, if the paper has one. It is repeated under `second`.
        second: A second radius or defense setting.
    """

    source: str
    masking: str
    model: Mapping[str, str]
    claimed_accuracy: float | None
    claim: str | None
    accuracy: float
    note: str | None = None
    authors: AuthorsProtocol
    nonadaptive_attack: Overrides
    attack: Overrides
    further_attacks: Sequence[Overrides] = ()
    auto_settings: Overrides = ()
    targeted: Variant | None = None
    second: Variant | None = None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the row from `metadata.paper`."""
        sections: dict[str, Any] = {"authors": AuthorsProtocol(**values["authors"])}
        sections |= {key: Variant(**values[key]) for key in ("targeted", "second") if key in values}
        return cls(**{**values, **sections})
