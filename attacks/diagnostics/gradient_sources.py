"""Selects the gradients that attacks follow: exact, through surrogates, repaired, or of another network."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.backend.host_callback import propagate_host_errors
from ...core.classifier import Classifier, ForwardOptions
from ...core.errors import ModelError, require
from ...core.stage import StraightThroughStage, list_stages
from ...core.threat import Threat
from ..context import AttackContext
from ..target_model import TargetModel
from .activations import ActivationInspector
from .bpda_classifier import GradientRepair
from .bypasses import compute_cosine, find_filter_bypasses
from .evidence import Evidence, EvidenceTest, GradientSource
from .gradient_check import GradientChecker, GradientCheckResult, GradientStatus
from .gradient_repair import RepairAnalysis, analyze_classifier
from .user_surrogate import adapt_surrogate, load_surrogate

_EXACT = ForwardOptions()
_SURROGATE = ForwardOptions(use_surrogate=True)
_EQUAL_GRADIENT_TOLERANCE = 1e-3
_EQUAL_GRADIENT_COSINE = 0.999


@dataclass(frozen=True, kw_only=True)
class GradientDiagnostics:
    """The gradient sources of a defended classifier.

    Attributes:
        sources: The sources with the real forward pass, the most promising first. It is empty if every
            such gradient is zero or not finite.
        surrogate: The one of `sources` that `attack=bpda` uses.
        undefended: The network without its defense, or None if there is no defense.
        transfer_sources: Other networks that get a complete attack of their own: the undefended network
            behind a user's defense, and a user's surrogate.
        is_consistent: The gradient of a source predicts the effect of one step on a deterministic model.
            For a stochastic model it only says that the gradient is finite and not zero.
        score_source: A classifier with the real forward pass and continuous logits, if there is one.
        evidence_test: Tests sources against the real defense.
    """

    sources: list[GradientSource]
    surrogate: GradientSource | None
    undefended: GradientSource | None = None
    transfer_sources: list[GradientSource] = field(default_factory=list)
    is_consistent: bool
    score_source: Classifier | None
    evidence_test: EvidenceTest
    evidence_cache: dict[GradientSource, Evidence] = field(default_factory=dict)

    def has_evidence(self) -> bool:
        """Return whether any source has been shown to work against the real defense."""
        # Logits from inside a model that returns labels need not be those that decide.
        test = self.evidence_test
        if self.is_consistent and not (test.reference.properties.is_stochastic or test.is_discrete):
            return True
        sources = [*self.sources, *self.transfer_sources, *filter(None, [self.undefended])]
        return any(self.measure_evidence(source).is_significant for source in sources)

    def measure_evidence(self, source: GradientSource) -> Evidence:
        """Return the result of the evidence test, which runs once for each source."""
        if source not in self.evidence_cache:
            self.evidence_cache[source] = self.evidence_test.run(
                source, is_internal=self.is_consistent and source in self.sources[:1]
            )
        return self.evidence_cache[source]


def get_diagnostics(model: TargetModel, threat: Threat, user_surrogate: Any = None) -> GradientDiagnostics:
    """Return the diagnostics of `model`, which are computed once for each threat model and surrogate.

    Args:
        model: The defended model.
        threat: Gradients are checked at the scale of its epsilon.
        user_surrogate: A differentiable approximation of the defended model, or a `file.py:name` of one.

    Raises:
        ModelError: `user_surrogate` does not fit the model, or has no gradient.
    """
    cache_key = (threat, user_surrogate)
    if cache_key not in model.diagnostics_cache:
        with propagate_host_errors():
            model.diagnostics_cache[cache_key] = _compute_diagnostics(model, threat, user_surrogate)
    return model.diagnostics_cache[cache_key]


def find_transfer_source(model: TargetModel, threat: Threat) -> GradientSource | None:
    """Return the undefended network of `model`, or the model itself if it has no separable defense.

    Returns:
        None if that network has no usable gradient.
    """
    if model.classifier.properties.uses_explicit_keys:
        return GradientSource(model.classifier.get_base_classifier(), _EXACT)
    diagnostics = get_diagnostics(model, threat)
    if model.classifier.get_base_classifier() is not model.classifier:
        return diagnostics.undefended
    return diagnostics.undefended or diagnostics.surrogate


def select_classifier(
    context: AttackContext, *, ignore_defense: bool = False, use_surrogate: bool = False
) -> Classifier:
    """Return the classifier that a transfer attack, a BPDA attack or a plain attack differentiates.

    Raises:
        ModelError: A transfer or BPDA attack would have no gradient, and so report the clean accuracy.
    """
    model = context.model
    if ignore_defense:
        source = find_transfer_source(model, context.threat)
    elif use_surrogate and not model.classifier.properties.uses_explicit_keys:
        source = get_diagnostics(model, context.threat).surrogate
    else:
        return model.classifier
    if source is None:
        raise ModelError(
            f"The {'transfer' if ignore_defense else 'BPDA'} attack needs a gradient, but none can be "
            "recovered from this model. Use attack=auto, with a differentiable approximation of the model "
            "as surrogate= or attack.surrogate_path=file.py:function."
        )
    return source.classifier


def _list_own_sources(
    checker: GradientChecker, classifier: Classifier, analysis: RepairAnalysis, *, hides_defense: bool
) -> dict[GradientSource, GradientCheckResult]:
    """The distinct, usable sources that have the forward pass of `classifier`."""
    surrogate = GradientSource(analysis.repaired, _SURROGATE)
    checks = {surrogate: checker.check_gradient(*surrogate)}
    if len(classifier.get_wrapper_chain()) > 1 or analysis.masking_locations:
        exact = GradientSource(classifier, _EXACT)
        check = checker.check_gradient(*exact)
        is_duplicate = np.allclose(
            check.gradient, checks[surrogate].gradient, rtol=_EQUAL_GRADIENT_TOLERANCE, atol=0
        )
        if check.status == GradientStatus.CONSISTENT and not is_duplicate:
            checks[exact] = check
    is_consistent = checks[surrogate].status == GradientStatus.CONSISTENT
    if analysis.input_bypass and (hides_defense or not is_consistent):
        bypass = GradientSource(analysis.input_bypass, _SURROGATE)
        check = checker.check_gradient(*bypass)
        if not compute_cosine(check.gradient, checks[surrogate].gradient) > _EQUAL_GRADIENT_COSINE:
            checks[bypass] = check
    if analysis.alternative:
        alternative = GradientSource(analysis.alternative, _SURROGATE)
        # On a tie in the ranking, which labels make likely, the mean of all voters comes first.
        checks = {alternative: checker.check_gradient(*alternative), **checks}
    # A built-in surrogate may be zero on the few sample images only.
    keeps_all = classifier.properties.uses_explicit_keys
    return {source: check for source, check in checks.items() if check.is_usable or keeps_all}


def _find_filter_source(checker: GradientChecker, classifier: Classifier) -> GradientSource | None:
    """The identity would spend epsilon on the high frequencies that a filter in NumPy removes."""
    stage_names = {
        stage.name
        for stage in list_stages(classifier)
        if isinstance(stage, StraightThroughStage) and stage.uses_host_callback
    }
    if not stage_names:
        return None
    inspector = ActivationInspector(classifier, _EXACT, checker.x, checker.keys)
    bypasses = find_filter_bypasses(inspector, stage_names, checker.sample_perturbed_images())
    return (
        GradientSource(GradientRepair(bypasses=tuple(bypasses)).apply(classifier), _SURROGATE)
        if bypasses
        else None
    )


def _create_user_source(model: TargetModel, checker: GradientChecker, user_surrogate: Any) -> GradientSource:
    assert model.sample_images is not None
    if isinstance(user_surrogate, str):
        user_surrogate = load_surrogate(user_surrogate)
    classifier = adapt_surrogate(user_surrogate, model.sample_images, model.get_class_count(checker.x))
    source = GradientSource(analyze_classifier(checker, classifier, _EXACT).repaired, _EXACT)
    require(
        checker.check_gradient(*source).is_usable,
        "The gradient of the surrogate is zero or not finite. Write it with differentiable operations.",
        ModelError,
    )
    return source


def _compute_diagnostics(model: TargetModel, threat: Threat, user_surrogate: Any) -> GradientDiagnostics:
    classifier = model.classifier
    checker = GradientChecker.from_model(model, threat)
    is_builtin = classifier.properties.uses_explicit_keys
    analysis = analyze_classifier(checker, classifier, _SURROGATE)
    evidence_test = EvidenceTest(
        model=model,
        threat=threat,
        reference=classifier if analysis.has_discrete_output else analysis.readout,
        is_discrete=analysis.has_discrete_output,
    )
    score_source = None if analysis.has_discrete_logits else analysis.readout
    transfer_sources = [] if user_surrogate is None else [_create_user_source(model, checker, user_surrogate)]
    if is_builtin and len(classifier.get_wrapper_chain()) == 1:
        exact = GradientSource(classifier, _EXACT)
        return GradientDiagnostics(
            sources=[exact],
            surrogate=exact,
            transfer_sources=transfer_sources,
            is_consistent=True,
            score_source=score_source,
            evidence_test=evidence_test,
        )

    base = classifier.get_base_classifier()
    base_analysis = analysis if base is classifier else analyze_classifier(checker, base, _EXACT)
    undefended = None
    if base is not classifier or base_analysis.undefended:
        undefended = GradientSource(base_analysis.undefended or base_analysis.repaired, _EXACT)
        if not is_builtin and not checker.check_gradient(*undefended).is_usable:
            undefended = None
    if undefended and not is_builtin:
        transfer_sources.append(undefended)

    checks = _list_own_sources(
        checker, classifier, analysis, hides_defense=base_analysis.undefended is not None
    )
    sources = list(checks)
    evidence_cache = {}
    if not is_builtin and len(sources) > 1:
        evidence_cache = {
            source: evidence_test.run(source, is_internal=checks[source].status == GradientStatus.CONSISTENT)
            for source in sources
        }
        sources.sort(key=lambda source: -evidence_cache[source].margin_decrease)
    surrogate = next(
        (source for source in sources if source.options.use_surrogate), next(iter(sources), None)
    )
    is_consistent = bool(sources) and checks[sources[0]].status == GradientStatus.CONSISTENT
    is_consistent = is_consistent and not analysis.is_partial
    if surrogate and (filter_source := _find_filter_source(checker, surrogate.classifier)):
        sources.insert(0, filter_source)
        is_consistent = (
            is_consistent or checker.check_gradient(*filter_source).status == GradientStatus.CONSISTENT
        )
    return GradientDiagnostics(
        sources=sources,
        surrogate=surrogate,
        undefended=undefended,
        transfer_sources=transfer_sources,
        is_consistent=is_consistent,
        score_source=score_source,
        evidence_test=evidence_test,
        evidence_cache=evidence_cache,
    )
