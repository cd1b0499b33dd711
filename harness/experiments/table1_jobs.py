"""Lists the runs of a row of Table 1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from ..config.components import DefenseConfig, convert_rms_epsilon
from ..config.overrides import load_run_config
from ..config.paper_result import Overrides, PaperResult, Variant
from ..config.run_config import RunConfig
from .common import count_available_images, uses_experiment_size

DEFAULT_SIZE = "default"
PUBLISHED_SIZE = "published"
IMAGE_COUNTS = {
    DEFAULT_SIZE: {"cifar10": 200, "mnist": 20, "nips17": 8},
    PUBLISHED_SIZE: {"cifar10": 1000, "mnist": 100, "nips17": 50},
}
"""For each `table1.size`, the number of images by data set."""


class Role(StrEnum):
    """The purpose of a run within a row. The value is stored in the `runs` column."""

    AUTHORS = "authors"
    MATCHED = "matched"
    """Our attack under the authors' conditions, where those are not the row's own."""
    NONADAPTIVE = "nonadaptive"
    PAPER = "paper"
    FURTHER = "further"
    AUTO = "auto"
    TARGETED = "targeted"
    SECOND = "second"
    SECOND_TARGETED = "second_targeted"


class RowSpec(NamedTuple):
    """A row of the table, with its data set at the scale of the command."""

    defense: DefenseConfig
    dataset: str
    paper: PaperResult


class Job(NamedTuple):
    """One run of a row."""

    role: Role
    overrides: list[str]


def _list_attacks(paper: PaperResult, *, includes_auto: bool) -> Iterator[tuple[Role, Variant, Overrides]]:
    """Runs with the same model and images are adjacent, so that they share its compilation and its cache."""
    own = Variant()
    yield Role.PAPER, own, paper.attack
    yield Role.NONADAPTIVE, own, paper.nonadaptive_attack
    for attack in paper.further_attacks:
        yield Role.FURTHER, own, attack
    if includes_auto:
        yield Role.AUTO, own, ["attack=auto", *paper.auto_settings]
    authors = paper.authors
    for attack in authors.attacks:
        yield Role.AUTHORS, authors, attack
    if authors.conditions or authors.rms_epsilon or authors.max_images:
        yield Role.MATCHED, authors, authors.attack or paper.attack
    if second := paper.second:
        yield Role.SECOND, second, second.attack or paper.attack
    if targeted := paper.targeted:
        attack = [*(targeted.attack or paper.attack), "targeted=true"]
        yield Role.TARGETED, targeted, attack
        if second:
            yield Role.SECOND_TARGETED, replace(second, max_images=targeted.max_images), attack


def _select_image_count(row_spec: RowSpec, config: RunConfig, overrides: Sequence[str]) -> int | None:
    """Return the row's number of images, or None if the user or the data set decides it."""
    if not uses_experiment_size(config):
        return None
    image_count = IMAGE_COUNTS[config.table1.size][row_spec.dataset]
    # The published size must fail, rather than shrink, if only the built-in samples are available.
    if config.table1.size == DEFAULT_SIZE:
        return count_available_images(overrides, image_count)
    return image_count


def _list_conditions(variant: Variant, row_overrides: Sequence[str]) -> list[str]:
    if variant.rms_epsilon is None:
        return list(variant.conditions)
    config = load_run_config(row_overrides)
    image_shape = config.dataset.get_image_shape(config.model)
    assert image_shape is not None
    return [*variant.conditions, f"epsilon={convert_rms_epsilon(variant.rms_epsilon, image_shape)}"]


def list_jobs(row_spec: RowSpec, config: RunConfig, shared_overrides: Sequence[str]) -> list[Job]:
    """Return the runs of a row.

    Args:
        row_spec: The row.
        config: The configuration of the command. Its `n`, if set, applies to every run.
        shared_overrides: The user's overrides that apply to every run.

    Raises:
        UnmaskError: The data set of the row is unavailable.
    """
    paper = row_spec.paper
    row_overrides = [
        *shared_overrides,
        f"defense={row_spec.defense.name}",
        f"model={paper.model[config.scale]}",
    ]
    row_image_count = _select_image_count(row_spec, config, row_overrides)
    size = config.table1.size if uses_experiment_size(config) else PUBLISHED_SIZE
    jobs = []
    for role, variant, attack in _list_attacks(paper, includes_auto=config.table1.auto):
        overrides = [*row_overrides, *_list_conditions(variant, row_overrides), *attack]
        limits = [limit for limit in (row_image_count, variant.max_images.get(size)) if limit]
        if limits and config.n is None:
            overrides.append(f"n={min(limits)}")
        jobs.append(Job(role, overrides))
    return jobs
