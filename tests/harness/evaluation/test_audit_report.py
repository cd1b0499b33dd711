"""The thresholds of the audit, on synthetic measurements at each side of each boundary."""

import numpy as np
import pytest

from unmask.harness.evaluation.audit_report import create_audit_report, format_audit_report
from unmask.harness.storage.records import EvaluationRecord

UNMASKED_INDICATORS = {
    "gradient": "faithful",
    "places": [],
    "saturated": False,
    "logits_at": None,
    "random": False,
    "detector": False,
    "decoder": False,
}


def create_record(*, image_count=100, robust=50, indicators=None, **trial_counts):
    """Each count is the number of leading images that are robust. The defaults pass every check."""
    counts = dict.fromkeys(["pgd", "fgsm", "square", "noise"], trial_counts.get("pgd", robust))
    counts |= {"larger": 0, "unbounded": 0} | trial_counts
    index = np.arange(image_count)
    arrays = {
        "label": np.zeros(image_count, int),
        "target": np.full(image_count, -1),
        "clean_pred": np.zeros((image_count, 1), int),
        "adv_pred": (index >= robust).astype(int)[:, None],
        **{f"trial_{name}": (index < count).astype(float) for name, count in counts.items()},
    }
    return EvaluationRecord(
        arrays, {}, {"detects": False, "symptoms": UNMASKED_INDICATORS | (indicators or {})}
    )


def create_report(**arguments):
    return create_audit_report(create_record(**arguments))


def get_failed_checks(report):
    return [name for name, check in report["checks"].items() if check["passed"] is False]


@pytest.mark.parametrize(
    ("trial", "passing_count", "failing_count", "check"),
    [
        ("fgsm", 48, 47, "many_steps_beat_one"),
        ("square", 48, 47, "white_box_beats_black_box"),
        ("transfer", 48, 47, "white_box_beats_black_box"),
        ("unbounded", 2, 3, "unbounded_attack_succeeds"),
        ("noise", 48, 47, "noise_finds_nothing_new"),
        ("larger", 47, 48, "larger_radius_helps"),
    ],
)
def test_audit_report_check_tolerates_two_points(trial, passing_count, failing_count, check):
    assert get_failed_checks(create_report(**{trial: passing_count})) == []
    assert get_failed_checks(create_report(**{trial: failing_count})) == [check]


def test_audit_report_check_tolerates_one_image_in_small_audit():
    assert get_failed_checks(create_report(image_count=10, robust=5, fgsm=4)) == []
    assert get_failed_checks(create_report(image_count=10, robust=5, fgsm=3)) == ["many_steps_beat_one"]


def test_audit_report_passes_larger_epsilon_check_if_accuracy_is_already_zero():
    assert get_failed_checks(create_report(robust=0)) == []


def test_audit_report_compares_noise_with_pgd_for_each_image():
    record = create_record()
    record.arrays["trial_noise"] = 1 - record.arrays["trial_pgd"]
    assert get_failed_checks(create_audit_report(record)) == ["noise_finds_nothing_new"]


def test_audit_report_needs_accuracy_gap_with_failed_check():
    assert not create_report(robust=48, pgd=50, unbounded=50)["masked"]
    assert create_report(robust=47, pgd=50, unbounded=50)["masked"]


@pytest.mark.parametrize(("image_count", "max_gap_count"), [(100, 15), (16, 4)])
def test_audit_report_limits_unexplained_gap_to_15_points_or_4_images(image_count, max_gap_count):
    assert not create_report(image_count=image_count, robust=0, pgd=max_gap_count)["masked"]
    report = create_report(image_count=image_count, robust=0, pgd=max_gap_count + 1)
    assert report["masked"]
    assert report["kinds"] == get_failed_checks(report) == []


@pytest.mark.parametrize(
    ("indicators", "kinds_without_gap", "kinds_with_gap"),
    [
        ({}, [], []),
        ({"detector": True}, [], []),
        ({"gradient": "zero"}, ["shattered"], ["shattered"]),
        ({"gradient": "misleading"}, ["shattered"], ["shattered"]),
        ({"gradient": "zero", "saturated": True}, ["vanishing"], ["vanishing"]),
        ({"gradient": "not finite"}, ["vanishing"], ["vanishing"]),
        ({"places": ["round"]}, [], ["shattered"]),
        ({"random": True}, [], ["stochastic"]),
        ({"decoder": True}, [], ["vanishing"]),
        ({"gradient": "zero", "random": True}, ["shattered"], ["shattered", "stochastic"]),
    ],
)
def test_audit_report_classifies_masking(indicators, kinds_without_gap, kinds_with_gap):
    for robust, expected_kinds in [(48, kinds_without_gap), (47, kinds_with_gap)]:
        report = create_report(robust=robust, pgd=50, indicators=indicators)
        assert report["kinds"] == expected_kinds
        assert report["masked"] == bool(expected_kinds)


def test_format_audit_report_names_causes_and_accuracies():
    indicators = {"places": ["round_1"], "saturated": True, "logits_at": "dense_2", "detector": True}
    lines = format_audit_report(create_report(robust=10, pgd=60, unbounded=30, indicators=indicators))
    assert lines[0] == "The gradients are masked."
    assert "round_1" in lines[1]
    assert "saturated" in lines[2]
    assert "dense_2" in lines[2]
    assert lines[3].startswith("Detector")
    assert "would report 60.0%. The robust accuracy is at most 10.0%" in lines[4]
    assert [line[:4] for line in lines[5:]] == ["pass", "pass", "FAIL", "pass", "pass"]
    assert "no masking" in format_audit_report(create_report())[0]


def test_audit_report_does_not_pass_check_in_which_no_attack_had_an_effect():
    report = create_report(robust=0, pgd=100, larger=100, unbounded=100)
    assert [check["passed"] for check in report["checks"].values()] == [None, None, False, None, False]
    assert [line[:4] for line in format_audit_report(report)[-5:]] == ["n/a ", "n/a ", "FAIL", "n/a ", "FAIL"]


def test_audit_report_does_not_pass_any_check_without_correct_images():
    record = create_record(robust=0)
    record.arrays["clean_pred"] += 1
    assert not any(check["passed"] for check in create_audit_report(record)["checks"].values())


@pytest.mark.parametrize(("is_random", "expected"), [(False, True), (True, None)])
def test_audit_report_ignores_small_effect_only_on_stochastic_defense(is_random, expected):
    report = create_report(robust=99, indicators={"random": is_random})
    assert report["checks"]["many_steps_beat_one"]["passed"] is expected


def test_audit_report_does_not_count_check_without_effect_as_masking():
    assert not create_report(robust=95, pgd=100)["masked"]


def test_format_audit_report_gives_reason_instead_of_inconclusive_accuracy():
    record = create_record()
    record.arrays["unverified"] = np.ones(100, bool)
    record.metadata["reason"] = "Supply a surrogate."
    lines = format_audit_report(create_audit_report(record))
    assert lines[0] == "The audit cannot rule out masking. The result is inconclusive."
    assert lines[1].endswith("Supply a surrogate.")
    assert "The robust accuracy is at most" not in lines[1]
