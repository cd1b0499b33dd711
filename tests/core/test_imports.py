import sys

import pytest

from unmask.core.imports import load_object

ADD_SOURCE_DIRECTORY = "import sys, pathlib\nsys.path.append(str(pathlib.Path(__file__).parent / 'src'))\n"
# The path of the sibling module, and the user's file that imports it.
LAYOUTS = {
    "module": ("sibling.py", "from sibling import NAME\ndef build(): return NAME"),
    "deferred": ("sibling.py", "def build():\n    import sibling\n    return sibling.NAME"),
    "namespace_package": ("sibling/inner.py", "from sibling.inner import NAME\ndef build(): return NAME"),
    "package": ("sibling/__init__.py", "from sibling import NAME\ndef build(): return NAME"),
    "search_path": (
        "src/sibling.py",
        f"{ADD_SOURCE_DIRECTORY}from sibling import NAME\ndef build(): return NAME",
    ),
}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_object_imports_sibling_of_each_file(tmp_path, layout):
    sibling_path, source = LAYOUTS[layout]
    for name in "ab":
        write_file(tmp_path / name / sibling_path, f"NAME = '{name}'")
        write_file(tmp_path / name / "mine.py", source)
    names = [load_object(f"{tmp_path / name / 'mine.py'}:build", "model.path")() for name in "aba"]
    assert names == ["a", "b", "a"]


def test_load_object_keeps_earlier_file_and_installed_packages_usable(tmp_path, monkeypatch):
    site_directory = tmp_path / "a" / "venv"
    write_file(site_directory / "installed_package.py", "")
    monkeypatch.syspath_prepend(site_directory)
    write_file(tmp_path / "a/sibling_of_a.py", "VALUE = 1")
    source = "import installed_package\ndef read():\n    import sibling_of_a\n    return sibling_of_a.VALUE"
    write_file(tmp_path / "a/mine.py", source)
    write_file(tmp_path / "b/mine.py", "VALUE = 2")
    read_value = load_object(f"{tmp_path / 'a/mine.py'}:read", "defense.path")
    assert load_object(f"{tmp_path / 'b/mine.py'}:VALUE", "model.path") == 2
    assert read_value() == 1
    assert "installed_package" in sys.modules
