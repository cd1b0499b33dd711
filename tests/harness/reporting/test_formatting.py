import math

from unmask.harness.reporting.formatting import format_summary_row, get_nonempty_columns

ROW = {
    "dataset": "cifar10",
    "model": "compact",
    "defense": "sap",
    "attack": "pgd",
    "norm": "linf",
    "epsilon": 8 / 255,
    "targeted": False,
    "n": 8,
    "clean_accuracy": 0.875,
    "robust_accuracy": 0.25,
    "robust_low": 0.0715,
    "robust_high": 0.5907,
    "attack_success_rate": 0.5,
    "false_positive_rate": math.nan,
    "overrides": "",
}


def test_format_summary_row_leaves_inapplicable_metrics_empty():
    cells = format_summary_row(ROW)
    expected = ["cifar10", "compact", "sap", "pgd", "linf 8/255", "8", "87.5%", "25.0%", "7.1-59.1%"]
    assert [cells[heading] for heading in get_nonempty_columns([cells])] == expected


def test_format_summary_row_shows_targeted_and_detector_metrics():
    cells = format_summary_row(ROW | {"targeted": True, "false_positive_rate": 0.125})
    assert cells["threat"] == "linf 8/255, targeted"
    assert cells["targeted success"] == "50.0%"
    assert cells["false positives"] == "12.5%"
