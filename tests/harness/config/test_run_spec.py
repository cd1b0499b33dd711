import shutil
import sys

import numpy as np
import pytest

from support.paths import ROOT
from unmask.core.errors import ConfigError
from unmask.harness.config import run_spec
from unmask.harness.config.overrides import load_run_config
from unmask.harness.config.run_spec import RunSpec, compute_source_hash

PACKAGES = ("attacks", "configs", "core", "data", "defenses", "harness", "models")


@pytest.fixture
def package_copy(tmp_path):
    for name in PACKAGES:
        ignored = shutil.ignore_patterns("weights", "samples", "__pycache__")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignored)
    return tmp_path


def append_comment(path):
    path.write_text(path.read_text(encoding="utf-8") + "# edited\n", encoding="utf-8")


def test_compute_source_hash_follows_moved_file(package_copy):
    original_hash = compute_source_hash(package_copy)
    assert original_hash == compute_source_hash(ROOT)
    moved_path = package_copy / "harness/evaluation/nested/renamed.py"
    moved_path.parent.mkdir()
    (package_copy / "harness/evaluation/scoring.py").rename(moved_path)
    moved_hash = compute_source_hash(package_copy)
    append_comment(moved_path)
    assert len({original_hash, moved_hash, compute_source_hash(package_copy)}) == 3


@pytest.mark.parametrize(
    ("path", "affects_results"),
    [
        ("attacks/auto/schedule.py", True),
        ("configs/attack/square.yaml", True),
        ("core/backend/_jax.py", True),
        ("data/catalog.py", True),
        ("defenses/sap.py", True),
        ("harness/config/components.py", True),
        ("harness/evaluation/audit_attacks.py", True),
        ("harness/storage/runner.py", True),
        ("models/adapters/user_model.py", True),
        ("harness/reporting/html.py", False),
    ],
)
def test_compute_source_hash_covers_code_that_affects_results(package_copy, path, affects_results):
    original_hash = compute_source_hash(package_copy)
    append_comment(package_copy / path)
    assert (compute_source_hash(package_copy) != original_hash) == affects_results


def test_compute_source_hash_rejects_missing_directory(package_copy):
    (package_copy / "harness/evaluation").rename(package_copy / "harness/renamed")
    with pytest.raises(FileNotFoundError, match="harness/evaluation"):
        compute_source_hash(package_copy)


def test_run_spec_name_depends_on_data_user_files_and_source(tmp_path, digits, monkeypatch):
    overrides = [
        "dataset=npz",
        f"dataset.path='{tmp_path / 'set.npz'}'",
        "defense=custom",
        f"defense.path='{tmp_path / 'mine.py'}:purify'",
    ]

    def get_run_name(*extra_overrides):
        return RunSpec.from_config(load_run_config([*overrides, *extra_overrides])).name

    np.savez(tmp_path / "set.npz", x=digits.pixels, y=digits.labels)
    (tmp_path / "mine.py").write_text("def purify(x): return x\n")
    names = [get_run_name()]
    assert get_run_name("out=elsewhere", "download=false") == names[0]

    names.append(get_run_name("attack.effort=2"))
    np.savez(tmp_path / "set.npz", x=255 - digits.pixels, y=digits.labels)
    names.append(get_run_name())
    append_comment(tmp_path / "mine.py")
    names.append(get_run_name())
    monkeypatch.setattr(run_spec, "_get_source_hash", lambda: "edited")
    names.append(get_run_name())
    assert len(set(names)) == len(names)


def test_run_spec_hashes_surrogate_without_importing_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("raise SystemExit\n")
    overrides = ["dataset=mnist", "data_dir=.", "download=false", "attack.surrogate_path='mine.py:build'"]
    config = load_run_config(overrides)
    assert config.attack.surrogate_path == f"{tmp_path / 'mine.py'}:build"
    assert not config.reuse
    original_name = RunSpec.from_config(config).name
    append_comment(tmp_path / "mine.py")
    assert RunSpec.from_config(config).name != original_name

    (tmp_path / "mine.py").unlink()
    assert "surrogate" not in RunSpec.from_config(config).hashes
    with pytest.raises(ConfigError, match=r"attack\.surrogate_path"):
        RunSpec.from_config(config).validate()


@pytest.mark.parametrize(
    ("overrides", "module_name", "extra"),
    [
        (["backend=jax"], "jax", "jax"),
        (["model=torch"], "torch", "torch"),
        (["model=huggingface", "model.path=owner/name"], "transformers", "huggingface"),
    ],
)
def test_run_spec_names_missing_extra(monkeypatch, overrides, module_name, extra):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(ConfigError, match=rf"pip install '\.\[{extra}\]'"):
        RunSpec.from_config(load_run_config([*overrides, "download=false"]))
