"""`tests/stored` holds runs in format 1. Every release must open, report and verify them."""

import json
import shutil

import pytest

from support.paths import ROOT
from unmask.harness.config.registry import list_options
from unmask.harness.evaluation.audit_report import create_audit_report
from unmask.harness.storage.records import read_predictions, read_record
from unmask.harness.storage.summary import SummaryBuilder, summarize_runs

STORED_DIRECTORY = ROOT / "tests" / "stored"
STORED_RUNS = sorted(STORED_DIRECTORY.iterdir())


def test_stored_runs_open_and_cover_every_builtin_defense():
    table = summarize_runs(STORED_DIRECTORY).set_index("run")
    assert sorted(table.index) == [directory.name for directory in STORED_RUNS]
    assert set(table["defense"]) == set(list_options("defense")) - {"custom"}
    assert set(table["status"]) == {""}
    assert table["robust_accuracy"].equals(table["upper_bound"])
    for name, row in table.iterrows():
        image_shape = {"mnist": (28, 28, 1), "cifar10": (32, 32, 3)}[row["dataset"]]
        x_adv = read_record(STORED_DIRECTORY / name / "results.h5").arrays["x_adv"]
        assert x_adv.shape == (row["n"], *image_shape)


def test_stored_audit_gives_its_stored_findings():
    (path,) = STORED_DIRECTORY.glob("*/audit.json")
    expected = json.loads(path.read_text())
    actual = create_audit_report(read_predictions(path.with_name("results.h5")))
    assert actual.pop("status") == actual.pop("reason") == ""
    assert actual.pop("upper_bound") == expected["robust_accuracy"]
    # The earlier release passed these checks, although neither attack had an effect.
    for name in ("many_steps_beat_one", "noise_finds_nothing_new"):
        expected["checks"][name]["passed"] = None
    # The wording of the evidence is not part of the format.
    for check in (*expected["checks"].values(), *actual["checks"].values()):
        del check["evidence"]
    assert actual == expected


def test_stored_runs_appear_in_report(cli):
    shutil.copytree(STORED_DIRECTORY, cli.out)
    cli("task=report")
    page = (cli.out / "report.html").read_text(encoding="utf-8")
    assert page.partition("</table>")[0].count("<tr>") == 1 + len(STORED_RUNS)
    assert (cli.out / "summary.md").read_text().count("| compact |") == len(STORED_RUNS)
    assert "The gradients are masked." in page
    assert "Adversarial image: sap, fgsm" in page
    assert "Runs without example images" not in page


@pytest.mark.parametrize("directory", STORED_RUNS, ids=lambda directory: directory.name)
def test_stored_run_passes_verify(cli, directory):
    shutil.copytree(directory, cli.out / directory.name)
    SummaryBuilder().write_summary(cli.out)
    assert f"ok    {directory.name}" in cli("task=verify")
