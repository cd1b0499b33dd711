"""Loads a user's model from a Python file or a Keras archive."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras

from ...core.errors import ModelError, require
from ...core.imports import load_object, parse_object_reference
from ...data.limits import GIB, MAX_ARRAY_BYTES
from .introspection import is_factory

_PATH_SETTING = "model.path"
_FACTORY_REMEDY = "Write a function that builds and returns the model, and set model.path=file.py:function."
_MAX_CAUSE_LENGTH = 120


def _load_keras_archive(path: Path) -> keras.Model:
    require(
        zipfile.is_zipfile(path),
        f"{_PATH_SETTING}={path} is not a complete .keras file. Save the model with "
        f"model.save('name.keras'). Alternatively: {_FACTORY_REMEDY}",
        ModelError,
    )
    try:
        with zipfile.ZipFile(path) as archive:
            uncompressed_size = sum(member.file_size for member in archive.infolist())
        if uncompressed_size <= MAX_ARRAY_BYTES:
            # Keras selects the format by a case-sensitive suffix, so it always receives this file name.
            with tempfile.TemporaryDirectory() as directory:
                renamed_path = shutil.copyfile(path, Path(directory) / "model.keras")
                return keras.saving.load_model(renamed_path, compile=False, safe_mode=True)
    except (ValueError, TypeError, KeyError, OSError, ImportError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH]
        raise ModelError(
            f"{_PATH_SETTING}={path} cannot be loaded in safe mode: it is corrupt, or it requires custom "
            f"code such as a Lambda or a custom layer ({cause}). {_FACTORY_REMEDY}"
        ) from error
    raise ModelError(
        f"{_PATH_SETTING}={path} decompresses to more than {MAX_ARRAY_BYTES // GIB} GiB. {_FACTORY_REMEDY}"
    )


def load_user_model(kind: str, reference: str) -> Any:
    """Load the model that the setting `model.path` refers to. Code in a weight file is never executed.

    Args:
        kind: "keras" or "torch".
        reference: "file.py:name", where `name` is a model, or a class or a function without arguments that
            creates one. For Keras, the path of a `.keras` archive is also accepted.

    Returns:
        An argument for `adapt_model`.

    Raises:
        ConfigError: The file or the attribute does not exist.
        ModelError: The file is corrupt or too large, or loading it would execute code.
    """
    path, attribute_name = parse_object_reference(reference, _PATH_SETTING)
    if attribute_name:
        model_or_factory = load_object(reference, _PATH_SETTING)
        return model_or_factory() if is_factory(model_or_factory) else model_or_factory
    require(
        kind == "keras",
        f"{_PATH_SETTING}={path} is not a Python file, and unmask never unpickles a model. {_FACTORY_REMEDY}",
        ModelError,
    )
    return _load_keras_archive(path)
