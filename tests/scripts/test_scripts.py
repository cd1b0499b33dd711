import ast
import importlib
import runpy
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import Mock

import pytest

from support.models import LinearClassifier
from support.paths import ROOT
from unmask import Threat, evaluate
from unmask.attacks import PGD, SquareAttack
from unmask.attacks.target_model import TargetModel
from unmask.core.predictor import Predictor

SCRIPTS = sorted((ROOT / "scripts").rglob("*.py"))
BENCHMARKS_DIRECTORY = ROOT / "scripts" / "benchmarks"
PEER_MODULES = ("art.attacks", "art.estimators.classification", "foolbox", "pyautoattack")

for_each_script = pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)


@pytest.fixture(autouse=True)
def benchmark_modules(monkeypatch):
    """Make the benchmarks' utility modules importable, as they are when a benchmark runs."""
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    yield
    for path in BENCHMARKS_DIRECTORY.glob("*.py"):
        sys.modules.pop(path.stem, None)


@for_each_script
def test_script_imports_only_names_that_unmask_has(path):
    """This also covers imports inside functions, and needs no optional package."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "unmask":
            module = importlib.import_module(node.module)
            assert [alias.name for alias in node.names if not hasattr(module, alias.name)] == []


@for_each_script
def test_script_can_be_imported_without_running(path, capsys, monkeypatch):
    # The other tools are optional, and importing ART reconfigures logging for the whole process.
    for name in PEER_MODULES:
        monkeypatch.setitem(sys.modules, name, Mock())
    try:
        runpy.run_path(str(path))
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        pytest.skip("needs PyTorch")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("attack", [PGD(steps=3), SquareAttack(steps=3)], ids=["gradient", "query"])
def test_profiler_times_the_patched_methods_and_changes_no_result(attack):
    profiler_class = importlib.import_module("profiler").Profiler
    original_methods = (TargetModel.run_steps, Predictor._compute_outputs)
    model = LinearClassifier()
    x, labels = model.sample_examples(4)
    threat = Threat("linf", 1e-4)
    expected = evaluate(model, x, labels, threat, attack=attack)
    with profiler_class() as profiler:
        result = evaluate(model, x, labels, threat, attack=attack)
    assert profiler.model_seconds > 0
    assert len(profiler._compiled_passes) == 1
    assert (result.x_adv == expected.x_adv).all()
    counts = ["forward_calls", "gradient_calls"]
    assert result.table[counts].equals(expected.table[counts])
    assert (TargetModel.run_steps, Predictor._compute_outputs) == original_methods


def test_replay_attack_projects_and_submits_the_examples():
    replay_attack_class = importlib.import_module("benchmark_utils").ReplayAttack
    model = LinearClassifier()
    x, labels = model.sample_examples(8)
    threat = Threat("linf", 0.1)
    unprojected = x + 2 * (evaluate(model, x, labels, threat, attack=PGD(steps=10)).x_adv - x)
    result = evaluate(model, x, labels, threat, attack=replay_attack_class([unprojected]))
    assert result.clean_accuracy == 1
    assert result.robust_accuracy == 0


@pytest.mark.slow
def test_gpu_benchmark_runs_at_a_tiny_size(real_data):
    stages = ["agreement", "readme", "training", *(["autoattack"] if find_spec("pyautoattack") else [])]
    command = [sys.executable, BENCHMARKS_DIRECTORY / "gpu.py", *stages, "--tiny", "--backends", "torch"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.count("| torch |") == 3
