import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support.paths import ROOT


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_attacks_recover_the_gradient_of_masked_torch_models(tmp_path):
    python_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"KERAS_BACKEND": "torch", "PYTHONPATH": python_path}
    command = [sys.executable, "-m", "support.torch_worker"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    results = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(results) == 19
    for result in results:
        attack = result["case"].rpartition(", ")[2]
        status = "conclusive" if attack == "auto" else "unchecked"
        assert result == {"case": result["case"], "missed": 0, "status": status, "found_by": [attack]}
