"""The documentation is complete, and its examples run as they are written."""

import inspect
import re
import shutil
import subprocess
import sys

import pytest

import unmask
from support.documented_commands import PAGES, read_page, run_doc_examples
from support.paths import ROOT
from unmask.harness.config.overrides import list_setting_names
from unmask.harness.config.registry import COMPONENT_GROUPS, list_options

REFERENCE_PAGES = {"attack": "attacks.md", "defense": "defenses.md"}
PACKAGES = ("attacks", "configs", "core", "data", "defenses", "harness", "models")


def test_audit_page_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_doc_examples("audit.md", tmp_path, cli.call)
    summary = cli.read_summary()
    assert len(summary) == 3
    assert (summary["robust_accuracy"] < 0.1).all()
    assert (summary["clean_accuracy"] > 0.5).all()


def test_api_page_examples_run(cli, tmp_path):
    run_doc_examples("api.md", tmp_path, cli.call)


@pytest.mark.slow
def test_extending_page_examples_run(cli, tmp_path):
    package_directory = tmp_path / "unmask"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, package_directory / name)
    shutil.copy(ROOT / "__init__.py", package_directory)
    commands = []
    run_doc_examples("extending.md", package_directory, lambda *argv: commands.append(cli.build_argv(argv)))
    code = f"from unmask.harness.cli.main import main\nfor argv in {commands!r}: assert main(argv) == 0"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    accuracies = cli.read_summary().set_index("defense")["robust_accuracy"]
    assert accuracies["posterize"] == 0 < accuracies["none"]


def test_docs_mention_every_setting():
    options = [(group, name) for group in COMPONENT_GROUPS for name in list_options(group)]
    missing_names = []
    for name in dict.fromkeys(list_setting_names(options)):
        reference_page = REFERENCE_PAGES.get(name.partition(".")[0], "settings.md")
        if not re.search(rf"`{re.escape(name)}[`=]", read_page("settings.md") + read_page(reference_page)):
            missing_names.append(name)
    assert not missing_names


@pytest.mark.parametrize("group", COMPONENT_GROUPS)
def test_docs_mention_every_option(group):
    text = read_page(REFERENCE_PAGES.get(group, "settings.md"))
    assert not [name for name in list_options(group) if not re.search(rf"[`=]{name}[` ]", text)]


def test_api_page_has_section_for_every_export():
    text = read_page("api.md")
    assert not [name for name in unmask.__all__ if f"`{name}`" not in text]


@pytest.mark.parametrize(
    "function", [unmask.evaluate, unmask.audit, unmask.compute_curve, unmask.configure_process]
)
def test_api_page_and_docstring_list_every_parameter(function):
    (documented_signature,) = re.findall(rf"^`{function.__name__}\((.*)\)", read_page("api.md"), re.MULTILINE)
    parameter_names = list(inspect.signature(function).parameters)
    assert re.findall(r"(?:^|, )(\w+)", documented_signature) == parameter_names
    assert all(f" {name}: " in function.__doc__ for name in parameter_names)


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_docs_links_resolve(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text(encoding="utf-8")):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        assert path.exists(), link
        if anchor:
            assert anchor in list_anchors(path), link
