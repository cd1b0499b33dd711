"""Imports what is not part of unmask: optional packages, and users' files as `path.py:attribute`."""

import importlib.util
import sys
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import make_unknown_name_error, require

_PACKAGE_NAME = __name__.partition(".")[0]
_user_search_path: list[str] = []
"""The entries of `sys.path` that were added while loading users' files."""


def require_extra(module_name: str, *, extra: str, purpose: str) -> None:
    """Raise `ConfigError` unless `module_name`, which `purpose` needs and `extra` installs, is installed."""
    require(
        importlib.util.find_spec(module_name),
        f"{purpose} needs {module_name}, which is not installed. "
        f"In the checkout, run: pip install '.[{extra}]'",
    )


def parse_object_reference(reference: str, setting_name: str) -> tuple[Path, str]:
    """Split `reference` into a path and an attribute name.

    Args:
        reference: `path.py:attribute`, or the path of a file that is not Python.
        setting_name: The setting that holds `reference`, for error messages.

    Returns:
        The path, and the attribute name, which is empty for a file that is not Python.

    Raises:
        ConfigError: The file does not exist, or a Python file has no attribute name.
    """
    stem, separator, attribute_name = reference.rpartition(".py:")
    path = Path(f"{stem}.py" if separator else reference)
    require(path.is_file(), f"{path} is not a file. Check {setting_name}.")
    require(
        path.suffix != ".py" or (separator and attribute_name),
        f"{setting_name}='{reference}' has no attribute name. Expected '{path.name}:<attribute>'.",
    )
    return path, attribute_name if separator else ""


def _is_imported_from(module: object, directories: set[Path]) -> bool:
    """Return whether the top-level `module` is a file or a package directly in one of `directories`."""
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return False
    locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return any(Path(location).resolve().parent in directories for location in locations)


def _unload_modules(directories: set[Path]) -> None:
    """Make the next import of a module in `directories` search again. Existing references keep working."""
    package_names = {
        name
        for name, module in list(sys.modules.items())
        if "." not in name and name != _PACKAGE_NAME and _is_imported_from(module, directories)
    }
    for name in list(sys.modules):
        if name.partition(".")[0] in package_names:
            del sys.modules[name]


@contextmanager
def _import_from(directory: Path) -> Generator[None]:
    """Search `directory` first, as for a script in it, and hide the modules of earlier users' files.

    Two files may each have their own `network.py`, whereas `sys.modules` holds one module of each name.
    """
    earlier_entries = [entry for entry in _user_search_path if Path(entry).resolve() != directory]
    _unload_modules({Path(entry).resolve() for entry in earlier_entries})
    for entry in _user_search_path:
        if entry in sys.path:
            sys.path.remove(entry)
    original_entries = list(sys.path)
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        added_entries = [entry for entry in sys.path[1:] if entry not in original_entries]
        # A function in an earlier file may still import from its directory when it is called.
        sys.path += earlier_entries
        _user_search_path[:] = dict.fromkeys([str(directory), *added_entries, *earlier_entries])


def load_object(reference: str, setting_name: str) -> Any:
    """Run the file of `reference`, which is `path.py:attribute`, and return that attribute.

    Raises:
        ConfigError: `reference` names no Python file, or the file has no such attribute.
    """
    path, attribute_name = parse_object_reference(reference, setting_name)
    require(
        attribute_name, f"{setting_name}='{reference}' is not a Python file. Expected 'file.py:<attribute>'."
    )
    module_name = f"users_{path.stem}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    with _import_from(path.resolve().parent):
        sys.modules[module_name] = module
        # Cached bytecode can miss an edit that keeps the file's size and modification second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not hasattr(module, attribute_name):
        public_names = (name for name in vars(module) if not name.startswith("_"))
        raise make_unknown_name_error(f"name in {path.name}:", attribute_name, public_names)
    return getattr(module, attribute_name)
