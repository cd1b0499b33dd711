"""Searches a user's classifier for the repairs of its gradient, and for the undefended network inside."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from ...core.backend import Tensor
from ...core.backend.active import BACKEND_NAME, backend, to_arrays, to_tensors
from ...core.classifier import Classifier, ForwardOptions, HookPoint, Prediction
from .activations import ActivationInspector, Recording
from .bpda_classifier import BPDAClassifier, GradientRepair
from .bypasses import compute_cosine, find_bypasses
from .gradient_check import GradientChecker, GradientCheckResult
from .logits_readout import find_logits_readout, find_voting_readouts, is_discrete
from .network_input import NetworkInput, find_network_inputs

_EQUAL_GRADIENT_COSINE = 0.999
_REPAIRED_RATIO_RANGE = (0.45, 3)
"""The search adds no further bypass once `actual_to_predicted_ratio` is in this range."""
_MAX_SEARCH_LOCATIONS = 200
"""The search is quadratic in the locations, so a larger model gets it only if it has no gradient."""
_PARALLEL_GRADIENT_COSINE = 0.99
_MAX_RESIDUAL = 0.3
_MAX_NETWORK_INPUT_CANDIDATES = 6
_MAX_PLAIN_HOOK_COUNT = 8
"""Plain hooks see no more tensors than this in a TorchScript module and a thin wrapper around it."""


@dataclass(frozen=True, kw_only=True)
class RepairAnalysis:
    """What the search found in one classifier.

    Attributes:
        repaired: The classifier with its gradient restored, and with bypasses around single operations.
        readout: The classifier with its true forward pass, and with the most informative logits.
        alternative: The classifier with other logits: the mean of all network calls that vote, or internal
            logits that only partly determine the output.
        input_bypass: The classifier with a backward pass that skips all preprocessing, if it has any.
        undefended: The network without the preprocessing and the output transformation, if it has any.
        masking_locations: Descriptions of the operations that mask the gradient.
        logits_location: The name of the tensor from which logits are read, if that is not the output.
        is_partial: The output also depends on the image through a path that has no gradient.
        has_discrete_output: The classifier returns only labels, votes or coarsely rounded scores.
        has_discrete_logits: Even `readout` does.
    """

    repaired: Classifier
    readout: Classifier
    alternative: Classifier | None = None
    input_bypass: Classifier | None = None
    undefended: Classifier | None = None
    masking_locations: tuple[str, ...] = ()
    logits_location: str | None = None
    is_partial: bool = False
    has_discrete_output: bool = False
    has_discrete_logits: bool = False


def analyze_classifier(
    checker: GradientChecker, classifier: Classifier, options: ForwardOptions
) -> RepairAnalysis:
    """Search `classifier` for repairs. Built-in defenses declare their surrogates, so they need none."""
    if classifier.properties.uses_explicit_keys:
        return RepairAnalysis(repaired=classifier, readout=classifier)
    return _RepairSearch(checker, classifier, options).run()


@dataclass(frozen=True)
class _RepairSearch:
    checker: GradientChecker
    classifier: Classifier
    options: ForwardOptions

    def run(self) -> RepairAnalysis:
        restore_gradients, changes_gradient = self._test_restoration()
        options = replace(self.options, restore_gradients=restore_gradients)
        # Perturbed images are distinct, and lie off any grid to which a defense may round.
        x = self.checker.sample_perturbed_images()
        inspector = ActivationInspector(self.classifier, options, x, self.checker.keys)
        recording = inspector.record_activations()
        logits_readout = find_logits_readout(recording)
        readout = GradientRepair(
            restore_gradients=restore_gradients,
            logits_readouts=(logits_readout,) if logits_readout else (),
            fixed_batch_size=len(x) if self._locations_depend_on_batch_size(options) else None,
        )
        repair = self._add_bypasses(readout, options, location_count=len(recording.activations))
        has_discrete_output = is_discrete(recording.logits)
        alternative = None
        if has_discrete_output:
            members = tuple(find_voting_readouts(recording))
            alternative = replace(repair, logits_readouts=members) if members[1:] else None
        elif logits_readout and not self._is_function_of_readout(repair):
            alternative = repair
            logits_readout = None
            readout = replace(readout, logits_readouts=())
            repair = replace(repair, logits_readouts=())
        is_partial = not (changes_gradient or repair.bypasses) and self._is_partial(repair)
        if is_partial:
            repair = self._add_every_bypass(repair, options, location_count=len(recording.activations))
            is_partial = self._is_partial(repair)
        locations = [*recording.restored_operations, *map(str, repair.bypasses)]
        if changes_gradient and not recording.restored_operations and not self._has_output_masking(readout):
            locations.insert(0, "a detach, no_grad or custom backward pass inside the model")
        input_bypass, undefended = self._find_hidden_defense(repair, recording, x)
        needs_repair = changes_gradient or repair.needs_hooks
        return RepairAnalysis(
            repaired=repair.apply(self.classifier) if needs_repair else self.classifier,
            readout=readout.apply(self.classifier) if readout.needs_hooks else self.classifier,
            alternative=alternative.apply(self.classifier) if alternative else None,
            input_bypass=input_bypass,
            undefended=undefended,
            masking_locations=tuple(locations),
            logits_location=logits_readout.location.name if logits_readout else None,
            is_partial=is_partial and input_bypass is None,
            has_discrete_output=has_discrete_output,
            has_discrete_logits=is_discrete(self._compute_logits(readout.apply(self.classifier), x)),
        )

    def _is_function_of_readout(self, repair: GradientRepair) -> bool:
        """Whether the output's margin depends on the readout's alone, and not also on another network."""
        output = self._check_gradient(replace(repair, logits_readouts=()))
        if not output.is_usable or not self._is_repeatable():
            return True
        pairs = zip(output.gradient, self._check_gradient(repair).gradient, strict=True)
        cosines = [abs(compute_cosine(*pair)) for pair in pairs if pair[0].any()]
        return bool(np.median(cosines) > _PARALLEL_GRADIENT_COSINE)

    def _is_partial(self, repair: GradientRepair) -> bool:
        if not self._is_repeatable() or not self._check_gradient(repair).is_usable:
            return False
        residual = self.checker.measure_residual(repair.apply(self.classifier), self.options)
        return residual > _MAX_RESIDUAL

    def _add_every_bypass(
        self, repair: GradientRepair, options: ForwardOptions, location_count: int
    ) -> GradientRepair:
        """Bypass each operation whose derivative has the wrong size. A merely non-linear one is kept."""
        if location_count > _MAX_SEARCH_LOCATIONS and self._check_gradient(repair).is_usable:
            return repair
        inspector = ActivationInspector(self.classifier, options, self.checker.x, self.checker.keys)
        bypasses = find_bypasses(inspector, self.checker.sample_perturbed_images(), tests_alignment=False)
        return replace(repair, bypasses=tuple(bypasses))

    def _has_output_masking(self, readout: GradientRepair) -> bool:
        return (
            bool(readout.logits_readouts)
            and not self._check_gradient(replace(readout, logits_readouts=())).is_usable
        )

    def _check_gradient(self, repair: GradientRepair) -> GradientCheckResult:
        return self.checker.check_gradient(repair.apply(self.classifier), self.options)

    def _compute_logits(self, classifier: Classifier, x: np.ndarray) -> np.ndarray:
        return to_arrays(
            classifier.predict(to_tensors(x), to_tensors(self.checker.keys), self.options).logits
        )

    def _count_hook_points(self, options: ForwardOptions, batch_size: int) -> int:
        points = []

        def count(point: HookPoint, tensor: Tensor) -> Tensor:
            points.append(point)
            return tensor

        rows = np.arange(batch_size) % len(self.checker.x)

        def predict(x: Tensor, keys: Tensor) -> Prediction:
            return self.classifier.predict(x, keys, options.with_hook(count))

        # On PyTorch, `compile` turns off autograd, which would keep every activation of a full batch.
        run_forward = predict if backend.uses_tracing else backend.compile(predict, variables=[])
        with backend.preserve_random_state():
            run_forward(*to_tensors((self.checker.x[rows], self.checker.keys[rows])))
        return len(points)

    def _locations_depend_on_batch_size(self, options: ForwardOptions) -> bool:
        """True for a model that loops over its images, or splits its batch into chunks."""
        batch_sizes = {backend.min_batch_size, len(self.checker.x), self.checker.max_batch_size}
        return len({self._count_hook_points(options, size) for size in batch_sizes}) > 1

    def _test_restoration(self) -> tuple[bool, bool]:
        """Whether to inspect the model with `restore_gradients`, and whether that changes its gradient."""
        if BACKEND_NAME != "torch":
            return False, False
        exact = self._check_gradient(GradientRepair())
        try:
            restored = self._check_gradient(GradientRepair(restore_gradients=True))
        except (RuntimeError, KeyError, TypeError):
            # The model uses an operation that cannot be replayed, or that has no derivative.
            return False, False
        if not (exact.is_usable and restored.is_usable):
            return True, restored.is_usable
        changes_gradient = compute_cosine(exact.gradient, restored.gradient) < _EQUAL_GRADIENT_COSINE
        is_opaque = self._count_hook_points(self.options, len(self.checker.x)) <= _MAX_PLAIN_HOOK_COUNT
        return changes_gradient or is_opaque or not self._is_repaired(exact), changes_gradient

    def _is_repaired(self, check: GradientCheckResult) -> bool:
        min_ratio, max_ratio = _REPAIRED_RATIO_RANGE
        return min_ratio < check.actual_to_predicted_ratio < max_ratio

    def _is_repeatable(self) -> bool:
        """Whether restoring the global generators makes a pass repeat its random samples."""
        if not self.classifier.properties.is_stochastic:
            return True
        with backend.preserve_random_state():
            first_logits = self._compute_logits(self.classifier, self.checker.x)
        return np.array_equal(first_logits, self._compute_logits(self.classifier, self.checker.x))

    def _add_bypasses(
        self, repair: GradientRepair, options: ForwardOptions, location_count: int
    ) -> GradientRepair:
        """Add bypasses around masking operations, in execution order, until the gradient is consistent."""
        if not self._is_repeatable():
            return self._add_every_bypass(repair, options, location_count)
        check = self._check_gradient(repair)
        if self._is_repaired(check) or (check.is_usable and location_count > _MAX_SEARCH_LOCATIONS):
            return repair
        inspector = ActivationInspector(self.classifier, options, self.checker.x, self.checker.keys)
        for bypass in find_bypasses(inspector, self.checker.sample_perturbed_images(), tests_alignment=True):
            repair = replace(repair, bypasses=(*repair.bypasses, bypass))
            if self._is_repaired(self._check_gradient(repair)):
                break
        return repair

    def _find_network_input(
        self, repair: GradientRepair, recording: Recording, x: np.ndarray
    ) -> NetworkInput | None:
        """The last tensor that resembles the images and on which the logits depend."""
        for candidate in itertools.islice(find_network_inputs(recording, x), _MAX_NETWORK_INPUT_CANDIDATES):
            if self._check_gradient(replace(repair, network_input=candidate, removes_defense=True)).is_usable:
                return candidate
        return None

    def _find_hidden_defense(
        self, repair: GradientRepair, recording: Recording, x: np.ndarray
    ) -> tuple[Classifier | None, Classifier | None]:
        """The input bypass and the undefended network, if the classifier transforms its images."""
        network_input = self._find_network_input(repair, recording, x)
        if network_input is None or (
            network_input.is_exact and self._is_repaired(self._check_gradient(repair))
        ):
            return None, None
        repair = replace(repair, network_input=network_input)
        undefended = BPDAClassifier(self.classifier, replace(repair, removes_defense=True))
        first_logits = self._compute_logits(undefended, x)
        is_stochastic = not np.array_equal(first_logits, self._compute_logits(undefended, x))
        properties = replace(undefended.properties, is_stochastic=is_stochastic)
        return BPDAClassifier(self.classifier, repair), undefended.with_properties(properties)
