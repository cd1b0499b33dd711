"""The indicators of gradient masking that an audit reports: what obstructs plain PGD, and where."""

from typing import Any

from ...core.backend.host_callback import propagate_host_errors
from ...core.classifier import Classifier, ForwardOptions
from ...core.stage import LatentProjector, Stage, find_stage, list_stages
from ...core.threat import Threat
from ..losses import cross_entropy
from ..target_model import TargetModel
from .gradient_check import GradientChecker, GradientStatus
from .gradient_repair import analyze_classifier


def get_indicators(model: TargetModel, threat: Threat) -> dict[str, Any]:
    """Return the `symptoms` of `audit.json`, which are computed once for each threat model."""
    if threat not in model.indicators_cache:
        with propagate_host_errors():
            checker = GradientChecker.from_model(model, threat)
            model.indicators_cache[threat] = _collect_indicators(checker, model.classifier)
    return model.indicators_cache[threat]


def _declares_surrogate(stage: Stage) -> bool:
    return type(stage).surrogate is not Stage.surrogate or type(stage).bpda is not Stage.bpda


def _collect_indicators(checker: GradientChecker, classifier: Classifier) -> dict[str, Any]:
    options = ForwardOptions()
    properties = classifier.properties
    status = checker.check_gradient(classifier, options).status
    analysis = analyze_classifier(checker, classifier, options)
    locations = list(analysis.masking_locations)
    if status != GradientStatus.CONSISTENT:
        locations += [stage.name for stage in list_stages(classifier) if _declares_surrogate(stage)]
    is_saturated = (
        checker.check_gradient(analysis.repaired, options).status != GradientStatus.ZERO
        and checker.check_gradient(classifier, options, cross_entropy).status == GradientStatus.ZERO
        and (status != GradientStatus.ZERO or not analysis.masking_locations)
    )
    return {
        "gradient": status.value,
        "places": list(dict.fromkeys(locations)),
        "saturated": is_saturated,
        "logits_at": analysis.logits_location,
        "random": properties.is_stochastic,
        "detector": properties.has_detector,
        "decoder": find_stage(classifier, LatentProjector) is not None,
    }
