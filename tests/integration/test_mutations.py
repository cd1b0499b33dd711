"""Mutation tests: each fault is planted in a copy of the source, and the named test must then fail."""

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from support.paths import ROOT


class Mutation(NamedTuple):
    path: str
    original: str
    replacement: str
    test: str


MUTATIONS = {
    "no projection": Mutation(
        "core/norms.py",
        "x_adv = ops.minimum(ops.maximum(x_adv, x - epsilon), x + epsilon)",
        "pass",
        "core/test_norms.py::test_project_is_inside_ball_and_idempotent",
    ),
    "scoring skips the threat model": Mutation(
        "harness/evaluation/scoring.py",
        "~threat.contains(x, x_adv)",
        "[]",
        "attacks/test_tracker.py::test_candidate_outside_the_threat_model_fails_the_run",
    ),
    "surrogate in the forward pass": Mutation(
        "core/stage.py",
        "straight_through(self(ops.stop_gradient(x), keys), surrogate)",
        "surrogate",
        "defenses/test_thermometer.py::test_thermometer_bpda_uses_exact_encoding_in_forward_pass",
    ),
    "one sample reused": Mutation(
        "core/predictor.py",
        "prng.fold_in(keys, sample_indices)",
        "keys",
        "integration/test_scoring.py::test_accuracy_under_noise_matches_the_closed_form",
    ),
    "last shard dropped": Mutation(
        "harness/evaluation/sharding.py",
        "range(0, image_count, shard_size)",
        "range(0, max(1, image_count - shard_size), shard_size)",
        "attacks/test_attacks.py::test_attack_covers_every_shard_in_order",
    ),
    "one successful sample ends the attack": Mutation(
        "attacks/tracker.py",
        "= is_success[is_accepted]",
        "= (margins < 0).any(axis=1)[is_accepted]",
        "attacks/test_tracker.py::test_tracker_keeps_lower_margin_candidate_under_noise",
    ),
    "every rejection is robust": Mutation(
        "core/criteria.py",
        " & is_clean_correct)",
        ")",
        "harness/evaluation/test_metrics.py::test_compute_metrics_follows_definitions",
    ),
    "targets ignored": Mutation(
        "attacks/driver.py",
        "shard.targets[indices] if target_classes is None",
        "0 * shard.targets[indices] - 1 if target_classes is None",
        "attacks/test_attacks.py::test_targeted_attack_reaches_the_target[pgd]",
    ),
    "stale results": Mutation(
        "harness/config/run_spec.py",
        '"hashes": self._all_hashes,\n            "versions"',
        '"versions"',
        "harness/storage/test_runner.py::test_run_job_reuses_result_only_while_data_is_unchanged",
    ),
    "one key for the batch": Mutation(
        "core/keys.py",
        "(indices.astype(np.uint64) << 32)",
        "(indices.astype(np.uint64) * 0)",
        "core/test_keys.py::test_derive_image_keys_depends_on_seed_index_and_stream_only",
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS.values(), ids=MUTATIONS)
def test_mutation_matches_the_source_and_names_a_test(mutation):
    assert (ROOT / mutation.path).read_text().count(mutation.original) == 1
    test_path, test_name = mutation.test.partition("[")[0].split("::")
    assert f"def {test_name}(" in (ROOT / "tests" / test_path).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("mutation", MUTATIONS.values(), ids=MUTATIONS)
def test_mutation_is_detected(mutation, tmp_path):
    package = tmp_path / "unmask"
    shutil.copytree(ROOT, package, ignore=shutil.ignore_patterns(".*", "results", "build", "__pycache__"))
    path = package / mutation.path
    path.write_text(path.read_text().replace(mutation.original, mutation.replacement))
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-n0", f"{package}/tests/{mutation.test}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "1 failed" in process.stdout, process.stdout[-2000:]
