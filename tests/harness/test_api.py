import json
import os
import random
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec

import numpy as np
import pytest

import unmask
from support.models import LinearClassifier, load_builtin_model
from support.paths import ROOT
from unmask import Threat, UnmaskError, audit, compare, evaluate, harness, verify
from unmask.attacks import PGD
from unmask.core import stage
from unmask.core.errors import VerificationError
from unmask.harness.storage.records import read_record

LINEAR = LinearClassifier()
X, LABELS = LINEAR.sample_examples(8)
THREAT = Threat("linf", 0.008)

# Keras is not imported before the first call, as in a typical PyTorch program.
TORCH_CALLER_SOURCE = """
import gc, json, os, random, sys
import numpy as np
import torch
import unmask
from unmask.harness.cli import process

allocator_calls = []
process._configure_malloc = allocator_calls.append
descriptor_calls = []
duplicate_descriptor = os.dup2
os.dup2 = lambda *arguments: descriptor_calls.append(arguments) or duplicate_descriptor(*arguments)

written_variables = set()


def record_environment_write(event, arguments):
    # Keras and PyTorch set variables of their own when they are imported, so the writer is identified.
    if event in ("os.putenv", "os.unsetenv"):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("os", "collections.abc"):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("unmask"):
            written_variables.add(os.fsdecode(arguments[0]))


sys.addaudithook(record_environment_write)
torch.backends.cudnn.allow_tf32 = True
torch.set_float32_matmul_precision("high")
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(48, 3))
model[0].eval()
x = np.random.default_rng(0).uniform(size=(4, 3, 4, 4))


def get_state():
    return {
        "allocator": len(allocator_calls),
        "descriptors": len(descriptor_calls),
        "gc": [gc.isenabled(), gc.get_freeze_count()],
        "tf32": [torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()],
        "grad_enabled": torch.is_grad_enabled(),
        "modes": [module.training for module in model.modules()],
        "parameters": [[p.requires_grad, p.grad is None, str(p.device)] for p in model.parameters()],
        "python_random": hash(random.getstate()[1]),
        "numpy_random": hash(str(np.random.get_state())),
        "torch_random": hash(torch.get_rng_state().numpy().tobytes()),
        "environment": sorted(written_variables - {"KERAS_BACKEND"}),
    }


def add_noise(x):
    return x + 1e-3 * (np.random.uniform() + random.random() + torch.rand(1).item())


# None of these calls may load a back end.
threat = unmask.Threat("linf", 0.1)
refused_calls = [
    lambda: unmask.evaluate(model.state_dict(), x, [0, 1, 2, 0], threat),
    lambda: unmask.evaluate("model.pt", x, [0, 1, 2, 0], threat),
    lambda: unmask.evaluate(np.sum, 9 * x, [0, 1, 2, 0], threat),
    lambda: unmask.evaluate(np.sum, x, [0, 1, 2, 0], threat, attack="pdg"),
]
for call in refused_calls:
    try:
        call()
    except unmask.UnmaskError:
        assert "keras" not in sys.modules and "KERAS_BACKEND" not in os.environ
    else:
        raise AssertionError("The call was not refused.")

states = [get_state()]
unmask.evaluate(model, x, [0, 1, 2, 0], unmask.Threat("linf", 0.1), defense=add_noise, attack="transfer")
states.append(get_state())
try:
    unmask.evaluate(model, x, [0, 1, 2, 0], unmask.Threat("linf", 0.1), defense=lambda x: {}["key"])
except KeyError:
    states.append(get_state())
assert "KERAS_BACKEND" in written_variables
print(json.dumps(states))
"""


def test_package_exports_public_api():
    assert all(hasattr(unmask, name) for name in unmask.__all__)
    assert (unmask.Stage, unmask.Detector) == (stage.Stage, stage.Detector)
    for name in ("evaluate", "audit", "Threat", "Result", "UnmaskError"):
        assert getattr(unmask, name) is getattr(harness, name)
    assert not hasattr(unmask, "missing")


@pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")
def test_evaluate_preserves_state_of_torch_caller():
    tuning_prefixes = ("KERAS_", "TF_", "XLA_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(tuning_prefixes)}
    process = subprocess.run(
        [sys.executable, "-c", TORCH_CALLER_SOURCE], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    before, after_success, after_exception = json.loads(process.stdout)
    assert after_success == before
    assert after_exception == before


def test_evaluate_preserves_state_of_tensorflow_caller():
    if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
        pytest.skip("needs Keras on TensorFlow")
    from tensorflow import config

    def get_state():
        is_tf32_enabled = config.experimental.tensor_float_32_execution_enabled()
        return is_tf32_enabled, random.getstate(), str(np.random.get_state()), dict(os.environ)

    def add_noise(x):
        return x + 1e-4 * (np.random.uniform() + random.random())

    model = LINEAR.to_keras()
    before = get_state()
    assert before[0], "TF32 must be at TensorFlow's default, or something else has changed it"
    evaluate(model, X, LABELS, THREAT, defense=add_noise, attack="none")
    assert get_state() == before


def test_evaluate_matches_command_line(cli, digits):
    cli.call("dataset=mnist", "n=4", "defense=sap", "attack=pgd", "attack.steps=2", "epsilon=0.1", "seed=3")
    expected = read_record(cli.get_run_directory() / "results.h5").arrays
    model = load_builtin_model("mnist-compact-plain")
    result = evaluate(
        model,
        digits.pixels[:4],
        digits.labels[:4],
        Threat("linf", 0.1),
        defense="sap",
        attack=PGD(steps=2),
        seed=3,
    )
    assert result.arrays.keys() == expected.keys()
    for name in ("x_adv", "clean_pred", "adv_pred"):
        np.testing.assert_array_equal(result.arrays[name], expected[name], err_msg=name)
    assert result.robust_accuracy == cli.read_summary()["robust_accuracy"].item()
    assert result.table.at[0, "attack"] == "pgd"
    assert "robust_accuracy" in str(result)


def test_evaluate_loads_builtin_weights_for_named_defense():
    linear = LinearClassifier(shape=(8, 8, 3))
    x, labels = linear.sample_examples(2)
    result = evaluate(linear, x, labels, THREAT, defense="quilting", attack="none")
    assert result.arrays["clean_pred"].shape == (2, 10), "quilting is stochastic"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threat": 0.1}, "must be a Threat"),
        ({"seed": -1}, "seed=-1"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"attack": "pdg"}, "pgd"),
        ({"attack": PGD}, "an object such as"),
        ({"attack": "pgd", "effort": 2}, "only to attack='auto'"),
        ({"effort": 0}, "effort=0"),
        ({"surrogate": "model.pt"}, "surrogate has type str"),
        ({"quantize": "yes"}, "quantize="),
        ({"std": 0}, "std=0"),
        ({"defense": "spa"}, "sap"),
        ({"defense": "custom"}, "Pass the function"),
        ({"defense": "madry"}, "task=train"),
        ({"defense": "lid"}, "task=train"),
        ({"defense": ["jpeg", "pixeldefend"]}, "task=train"),
    ],
)
def test_evaluate_rejects_invalid_argument(arguments, message):
    with pytest.raises(UnmaskError, match=message) as error:
        evaluate(LINEAR, X, LABELS, **{"threat": THREAT, **arguments})
    assert isinstance(error.value, ValueError)


def test_audit_rejects_zero_epsilon():
    with pytest.raises(UnmaskError, match="epsilon"):
        audit(LINEAR, X, LABELS, Threat("linf", 0))


def run_without_backend_setting(*argv, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    process = subprocess.run(
        [sys.executable, *argv], env=environment | variables, cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")
@pytest.mark.parametrize(
    "module_and_name", ["unmask.attacks.PGD", "unmask.defenses.JpegCompression", "unmask.Stage"]
)
def test_import_after_torch_selects_torch_backend(module_and_name):
    module, _, name = module_and_name.rpartition(".")
    source = f"import torch\nfrom {module} import {name}\nimport keras\nprint(keras.backend.backend())"
    assert run_without_backend_setting("-c", source).strip() == "torch"


@pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")
@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_torch_interface_passes_on_torch_backend(marker):
    if os.environ.get("KERAS_BACKEND") == "torch":
        pytest.skip("those tests run in this process")
    arguments = ["-m", "pytest", "-n0", "-q", "-m", marker, "tests/integration/test_torch_interface.py"]
    assert " passed" in run_without_backend_setting(*arguments, KERAS_BACKEND="torch")


def test_evaluate_gives_same_result_for_arrays_and_batches():
    batches = ((X[start : start + 3], LABELS[start : start + 3]) for start in range(0, len(X), 3))
    attack = PGD(steps=2)
    expected = evaluate(LINEAR, X, LABELS, THREAT, attack=attack)
    np.testing.assert_array_equal(evaluate(LINEAR, batches, THREAT, attack=attack).x_adv, expected.x_adv)


@pytest.mark.parametrize(
    ("data", "message"), [((X,), "labels is missing"), ((iter([(X, LABELS)]), LABELS), "its own labels")]
)
def test_evaluate_rejects_labels_that_do_not_match_kind_of_data(data, message):
    with pytest.raises(UnmaskError, match=message):
        evaluate(LINEAR, *data, threat=THREAT)


def test_evaluate_memory_is_flat_apart_from_examples():
    linear = LinearClassifier(shape=(16, 16, 3))

    def measure_overhead(image_count):
        batches = (linear.sample_examples(100, seed) for seed in range(image_count // 100))
        tracemalloc.start()
        result = evaluate(linear, batches, threat=THREAT, attack="none")
        _, peak_size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_size - result.x_adv.nbytes, result.x_adv.nbytes

    small_overhead, _ = measure_overhead(1_000)
    large_overhead, example_size = measure_overhead(10_000)
    assert large_overhead - small_overhead < 0.1 * example_size


def test_result_can_be_saved_verified_compared_and_reported(cli, tmp_path):
    x, labels = LINEAR.sample_examples(40)
    is_robust = LINEAR.compute_min_distance(x, labels, "linf") > THREAT.epsilon
    attacked = evaluate(LINEAR, x, labels, THREAT, effort=0.25)
    clean = evaluate(LINEAR, x, labels, THREAT, attack="none")
    assert (attacked.status, attacked.reason, clean.status) == ("conclusive", "", "unchecked")
    assert f"robust_accuracy  {is_robust.mean():.1%} (95% interval" in repr(attacked)
    expected_accuracies = [is_robust[labels == label].mean() for label in np.unique(labels)]
    np.testing.assert_allclose(attacked.class_accuracy["robust_accuracy"], expected_accuracies)

    run_directory = attacked.save(tmp_path / "saved")
    assert verify(tmp_path / "saved", LINEAR, [(x, labels)]) == []
    with pytest.raises(VerificationError):
        verify(run_directory, LinearClassifier(seed=1), x, labels)
    comparison = compare(clean, run_directory)
    assert comparison.first_only == (~is_robust).sum() > 0
    assert comparison.p_value == pytest.approx(2 * 0.5**comparison.first_only)
    cli.call("task=report", f"out={tmp_path / 'saved'}")
    assert "LinearClassifier" in (tmp_path / "saved" / "report.html").read_text(encoding="utf-8")


def test_evaluate_keeps_examples_on_grid_with_quantize():
    pixels = np.rint(255 * X).astype(np.uint8)
    levels = 255 * evaluate(LINEAR, pixels, LABELS, Threat("linf", 0.01), attack="fgsm", quantize=True).x_adv
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-4)
    assert np.abs(np.rint(levels) - pixels).max() == 2


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")
def test_torch_example_of_audit_page_runs():
    page = (ROOT / "docs" / "audit.md").read_text(encoding="utf-8")
    source = page.partition("# audit_torch.py\n")[2].partition("```")[0]
    assert "masked" in run_without_backend_setting("-c", source).lower()
