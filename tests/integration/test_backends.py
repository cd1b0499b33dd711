"""The three back ends agree, and so does XLA as a GPU would use it."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from support.backend_worker import compute_results
from support.paths import ROOT


@pytest.mark.parametrize(
    ("variants", "size"),
    [(["jax", "torch"], "basic"), (["jax", "torch"], "complete"), (["tensorflow xla"], "complete")],
    ids=["basic", "complete", "xla"],
)
@pytest.mark.fast_cases("basic")
def test_backends_agree_on_every_stage_attack_and_gradient(tmp_path, variants, size):
    variants = [variant for variant in variants if find_spec(variant.split()[0])]
    if not variants:
        pytest.skip("needs JAX or PyTorch")
    expected = compute_results(is_complete=size == "complete")
    python_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    for variant in variants:
        backend_name, *flags = variant.split()
        path = tmp_path / f"{backend_name}.npz"
        environment = os.environ | {"KERAS_BACKEND": backend_name, "PYTHONPATH": python_path}
        command = [sys.executable, "-m", "support.backend_worker", path, size, *flags]
        process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
        assert process.returncode == 0, process.stderr[-3000:]
        actual = np.load(path)
        assert actual.files == list(expected)
        np.testing.assert_array_equal(actual["samples"], expected["samples"])
        for name, value in expected.items():
            assert np.linalg.norm(actual[name] - value) <= 2e-3 * np.linalg.norm(value), f"{variant}: {name}"
