"""Maps the class names of a user's data to the class indices of a model."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.errors import DataError, require
from .text_files import read_text

CLASS_LIST_NAME = "classes.txt"
LABEL_LIMIT = 2**31
WORDNET_ID = re.compile(r"n\d{8}")
_NUMBER = re.compile(r"(\d+)")
_MAX_LISTED_NAMES = 12
_REMEDY = (
    f"Put a file {CLASS_LIST_NAME} in the data set's directory that lists all of the model's classes in "
    "the model's order, one per line. Or use the class indices as names."
)


class ModelClasses(NamedTuple):
    """What is known about a model's classes before it is loaded."""

    names: Sequence[str] | None = None
    class_count: int | None = None


class ClassMapping(NamedTuple):
    """The label of each name in the data. See `ImageDataset` for the other fields."""

    label_by_name: dict[str, int]
    class_names: tuple[str, ...] | None
    has_inferred_labels: bool = False


def format_names(names: Sequence[str]) -> str:
    """Join the first few of `names` for a message."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def normalize_name(name: str) -> str:
    """Return `name` without differences of letter case, Unicode form, word separators and a final period."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).rstrip(".")


def check_class_count(names: Sequence[str], class_count: int) -> None:
    """Raise `DataError` unless a model with `class_count` classes has exactly one for each of `names`."""
    require(
        len(names) == class_count,
        f"The data has {len(names):,} named classes ({format_names(names)}), but the model has "
        f"{class_count:,}, so the order of the names does not determine the labels. {_REMEDY}",
        DataError,
    )


def _list_synonyms(class_name: str) -> list[str]:
    """Split an ImageNet name such as "n01440764 tench, Tinca tinca" into its ID and its synonyms."""
    if wordnet_id := WORDNET_ID.match(class_name):
        return [wordnet_id[0], *class_name[wordnet_id.end() :].split(",")]
    return class_name.split(",")


def _match_names(names: Sequence[str], class_names: Sequence[str]) -> dict[str, int]:
    """Return the index in `class_names` of each of `names` that denotes exactly one class."""
    exact_labels = defaultdict(set)
    synonym_labels = defaultdict(set)
    for label, class_name in enumerate(class_names):
        exact_labels[class_name].add(label)
        for synonym in (class_name, *_list_synonyms(class_name)):
            synonym_labels[normalize_name(synonym)].add(label)
    candidates = {name: exact_labels[name] or synonym_labels[normalize_name(name)] for name in names}
    return {name: min(labels) for name, labels in candidates.items() if len(labels) == 1}


def _map_by_class_list(names: Sequence[str], path: Path) -> ClassMapping:
    class_names = tuple(line.strip() for line in read_text(path).strip().splitlines())
    require(
        all(class_names), f"{path} has an empty line, which would shift the labels. Remove it.", DataError
    )
    label_by_name = _match_names(names, class_names)
    unmatched = [name for name in names if name not in label_by_name]
    if len(unmatched) == len(names) and all(name.isdecimal() for name in names):
        return _map_indices(names, class_names)
    require(
        not unmatched,
        f"{path} must list each class exactly once, but does not for: {format_names(unmatched)}.",
        DataError,
    )
    return ClassMapping(label_by_name, class_names)


def _map_indices(names: Sequence[str], class_names: Sequence[str] | None) -> ClassMapping:
    label_by_name = {name: int(name) for name in names}
    max_label = max(label_by_name.values())
    require(max_label < LABEL_LIMIT, f"The class {max_label} is not a class index. {_REMEDY}", DataError)
    has_names = class_names is not None and max_label < len(class_names)
    return ClassMapping(label_by_name, tuple(class_names or ()) if has_names else None)


def _get_natural_sort_key(name: str) -> list[str | int]:
    return [int(token) if index % 2 else token for index, token in enumerate(_NUMBER.split(name))]


def _map_by_order(names: Sequence[str], known_labels: dict[str, int]) -> ClassMapping:
    """Number `names` in sorted order, as torchvision and Keras do, unless that order is ambiguous."""
    sorted_names = sorted(names)
    label_by_name = {name: label for label, name in enumerate(sorted_names)}
    unknown_names = [name for name in sorted_names if name not in known_labels]
    require(
        all(label_by_name[name] == label for name, label in known_labels.items()),
        f"These classes are not among the model's, or match several: {format_names(unknown_names)}. "
        f"Rename them. Otherwise: {_REMEDY}",
        DataError,
    )
    for name, numeric_name in zip(sorted_names, sorted(sorted_names, key=_get_natural_sort_key), strict=True):
        require(
            name == numeric_name,
            f"The class {name} precedes {numeric_name} in alphabetical order and follows it in numeric "
            f"order, and the model could have been trained with either. {_REMEDY}",
            DataError,
        )
    names_state_labels = len(names) > 1 and all(
        [int(number) for number in _NUMBER.findall(name)] == [label] for name, label in label_by_name.items()
    )
    return ClassMapping(label_by_name, tuple(sorted_names), has_inferred_labels=not names_state_labels)


def map_class_names(names: Sequence[str], directory: Path, model_classes: ModelClasses) -> ClassMapping:
    """Find the label of each name, from the first of these that applies.

    1. The lines of `CLASS_LIST_NAME` in `directory`.
    2. The names themselves, if all are decimal numbers.
    3. The model's class names.
    4. The sorted order of the names.

    Args:
        names: The distinct class names in the data.
        directory: The data set's directory.
        model_classes: The classes of the model.

    Raises:
        DataError: The labels would be ambiguous.
    """
    if (directory / CLASS_LIST_NAME).is_file():
        return _map_by_class_list(names, directory / CLASS_LIST_NAME)
    if all(name.isdecimal() for name in names):
        return _map_indices(names, model_classes.names)
    known_labels = _match_names(names, model_classes.names or ())
    if len(known_labels) == len(names):
        return ClassMapping(known_labels, tuple(model_classes.names or ()))
    mapping = _map_by_order(names, known_labels)
    if mapping.has_inferred_labels and model_classes.class_count is not None:
        check_class_count(sorted(names), model_classes.class_count)
    return mapping
