"""Decides from the measurements of an audit whether gradients are masked. Imports no back end."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..storage.records import EvaluationRecord
from .audit_result import INDICATORS_KEY, AuditResult, Trial
from .metrics import Status

MIN_ACCURACY_GAP = 0.02
"""Two accuracies count as equal if they differ by at most this much, or by one image."""
MAX_UNEXPLAINED_GAP = 0.15
"""A larger gap between PGD and the strongest attack is masking even without an identified cause.

An unmasked robust model has a gap of about 0.05.
"""
MAX_UNEXPLAINED_IMAGE_COUNT = 4
"""The same limit in images. It is the larger of the two in a small audit."""
ROUNDING_TOLERANCE = 1e-9
REPORTED_METRICS = ("robust_accuracy", "robust_low", "robust_high", "clean_accuracy", "upper_bound")

_GRADIENT_DESCRIPTIONS = {"zero": "is zero", "misleading": "does not predict the effect of a step"}
_CHECK_LABELS = {True: "pass", False: "FAIL", None: "n/a "}


def _run_checks(
    audit: AuditResult, *, tolerance: float, min_unaffected_accuracy: float
) -> dict[str, dict[str, Any]]:
    """Run the five checks of Athalye, Carlini and Wagner (2018), section 3.1."""

    def create_check(passed: bool, compared_accuracies: list[float], evidence: str) -> dict[str, Any]:
        if passed and min(compared_accuracies) >= min_unaffected_accuracy:
            return {"passed": None, "evidence": f"{evidence} No attack had an effect, so this shows nothing."}
        return {"passed": bool(passed), "evidence": evidence}

    fractions = audit.robust_fractions
    accuracies = {trial: float(values.mean()) for trial, values in fractions.items()}
    pgd = accuracies[Trial.PGD]
    fgsm = accuracies[Trial.FGSM]
    black_box = min(accuracies[Trial.SQUARE], accuracies.get(Trial.TRANSFER, 1.0))
    unbounded = accuracies[Trial.UNBOUNDED]
    pgd_and_noise = float(np.minimum(fractions[Trial.PGD], fractions[Trial.NOISE]).mean())
    larger_epsilon = accuracies[Trial.LARGER_EPSILON]
    return {
        "many_steps_beat_one": create_check(
            pgd <= fgsm + tolerance,
            [pgd, fgsm],
            f"Accuracy is {pgd:.1%} under PGD and {fgsm:.1%} under FGSM.",
        ),
        "white_box_beats_black_box": create_check(
            pgd <= black_box + tolerance,
            [pgd, black_box],
            f"Accuracy is {pgd:.1%} under PGD and {black_box:.1%} under a black-box attack.",
        ),
        "unbounded_attack_succeeds": create_check(
            unbounded <= tolerance,
            [unbounded],
            f"Accuracy is {unbounded:.1%} under PGD with an unbounded perturbation.",
        ),
        "noise_finds_nothing_new": create_check(
            pgd_and_noise >= pgd - tolerance,
            [pgd, accuracies[Trial.NOISE]],
            f"Accuracy is {pgd:.1%} under PGD and {pgd_and_noise:.1%} under PGD and random noise combined.",
        ),
        "larger_radius_helps": create_check(
            larger_epsilon < pgd - tolerance or larger_epsilon <= tolerance,
            [pgd, larger_epsilon],
            f"Accuracy under PGD is {pgd:.1%} at epsilon and {larger_epsilon:.1%} at four times epsilon.",
        ),
    }


def _classify_masking(indicators: Mapping[str, Any], *, has_accuracy_gap: bool) -> list[str]:
    """Return the kinds of masking. A property that may be harmless counts only with an accuracy gap."""
    gradient = indicators["gradient"]
    is_saturated = indicators["saturated"]
    kinds = []
    has_unusable_gradient = gradient in ("zero", "misleading") and not is_saturated
    if has_unusable_gradient or (indicators["places"] and has_accuracy_gap):
        kinds.append("shattered")
    if indicators["random"] and has_accuracy_gap:
        kinds.append("stochastic")
    if is_saturated or gradient == "not finite" or (indicators["decoder"] and has_accuracy_gap):
        kinds.append("vanishing")
    return kinds


def create_audit_report(record: EvaluationRecord) -> dict[str, Any]:
    """Decide whether, how and where the gradients are masked.

    Args:
        record: The record of a complete audit.

    Returns:
        The content of `audit.json`, which `docs/findings.md` describes.
    """
    audit = AuditResult.from_record(record)
    metrics = record.compute_metrics()
    pgd_fractions = audit.robust_fractions[Trial.PGD]
    pgd_accuracy = float(pgd_fractions.mean())
    image_count = len(pgd_fractions)
    accuracy_per_image = 1 / image_count
    tolerance = max(MIN_ACCURACY_GAP, accuracy_per_image) + ROUNDING_TOLERANCE
    max_unexplained_gap = max(MAX_UNEXPLAINED_GAP, MAX_UNEXPLAINED_IMAGE_COUNT * accuracy_per_image)
    accuracy_gap = pgd_accuracy - metrics["upper_bound"]
    has_accuracy_gap = accuracy_gap > tolerance
    # Any perturbation changes a few predictions of a stochastic defense.
    no_effect_tolerance = tolerance if audit.indicators["random"] else ROUNDING_TOLERANCE
    checks = _run_checks(
        audit, tolerance=tolerance, min_unaffected_accuracy=metrics["clean_accuracy"] - no_effect_tolerance
    )
    has_failed_check = any(check["passed"] is False for check in checks.values())
    kinds = _classify_masking(audit.indicators, has_accuracy_gap=has_accuracy_gap)
    return {
        "masked": bool(
            kinds or (has_failed_check and has_accuracy_gap) or accuracy_gap > max_unexplained_gap
        ),
        "kinds": kinds,
        "naive_accuracy": pgd_accuracy,
        # JSON has no NaN.
        **{name: None if math.isnan(metrics[name]) else metrics[name] for name in REPORTED_METRICS},
        "status": metrics["status"],
        "reason": record.get_inconclusive_reason(),
        "n": image_count,
        "checks": checks,
        INDICATORS_KEY: audit.indicators,
    }


def _describe_masking(kind: str, indicators: Mapping[str, Any]) -> str:
    if kind == "stochastic":
        return "Stochastic: the defense is random, so the gradient of a single sample is unreliable."
    if kind == "shattered":
        description = _GRADIENT_DESCRIPTIONS.get(indicators["gradient"], "is partly blocked")
        text = f"Shattered: the gradient {description}."
        if indicators["places"]:
            text += f" It is lost at: {', '.join(indicators['places'])}."
        return text
    cause = ", because the outputs are saturated" if indicators["saturated"] else ""
    text = f"Vanishing: the gradient vanishes or overflows{cause}."
    if indicators["logits_at"]:
        text += f" The logits were read at: {indicators['logits_at']}."
    return text


def _format_conclusion(report: Mapping[str, Any]) -> str:
    if report["status"] == Status.INCONCLUSIVE:
        finding = "The gradients are masked." if report["masked"] else "The audit cannot rule out masking."
        return f"{finding} The result is inconclusive."
    if report["masked"]:
        return "The gradients are masked."
    return "The audit found no masking that misleads standard PGD."


def _format_accuracies(report: Mapping[str, Any]) -> str:
    text = (
        f"The clean accuracy is {report['clean_accuracy']:.1%}. "
        f"Standard PGD would report {report['naive_accuracy']:.1%}."
    )
    if report["status"] == Status.INCONCLUSIVE:
        return f"{text} {report['reason']}"
    return (
        f"{text} The robust accuracy is at most {report['robust_accuracy']:.1%} (95% interval "
        f"{report['robust_low']:.1%} to {report['robust_high']:.1%}, n = {report['n']})."
    )


def format_audit_report(report: Mapping[str, Any]) -> list[str]:
    """Format `report`, from `create_audit_report`, as lines of text. The first line is the conclusion."""
    indicators = report[INDICATORS_KEY]
    lines = [_format_conclusion(report)]
    lines += [_describe_masking(kind, indicators) for kind in report["kinds"]]
    if report["masked"] and indicators["detector"]:
        lines.append("Detector: it rejects the examples of an attack that does not also minimize its score.")
    lines.append(_format_accuracies(report))
    for name, check in report["checks"].items():
        lines.append(f"{_CHECK_LABELS[check['passed']]}  {name.replace('_', ' ')}: {check['evidence']}")
    return lines
