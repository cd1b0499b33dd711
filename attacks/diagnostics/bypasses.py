"""Locates single operations that mask a gradient, by comparing derivatives with finite differences."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from ...core.backend import Tensor
from ...core.backend.active import backend, to_arrays, to_tensors
from ...core.norms import sum_rows
from ...core.numerics import MIN_DIVISOR, MIN_FLOAT64_DIVISOR
from ...core.stage import name_input_hook_point
from .activations import ActivationInspector, HookLocation

FILTER_SIZE = 5
_FILTER_SIGNIFICANCE = 3
"""Filter coefficients within this many standard errors of zero are set to zero."""
_MAX_IDENTITY_ENERGY = 0.8
"""A filter with more than this fraction of its energy in the identity needs no bypass of its own."""
_MIN_SIMILARITY = 0.3
_SIMILARITY_SIGNIFICANCE = 6
"""The cosine of two random vectors of n values has a standard deviation of 1 / sqrt(n)."""
_CONSISTENT_RATIO_RANGE = (0.2, 5)
_MIN_RELATIVE_ALIGNMENT = 0.7


class GradientBypass(NamedTuple):
    """In the backward pass, the tensor at `end` is treated as a linear function of the tensor at `start`."""

    start: HookLocation
    end: HookLocation
    gain: float | np.ndarray
    """A scale factor, or a convolution kernel."""

    def apply_surrogate(self, tensor: Tensor) -> Tensor:
        """Apply the linear function to the tensor at `start`."""
        if isinstance(self.gain, float):
            return self.gain * tensor
        return ops.conv(tensor, self.gain, padding="same", data_format="channels_last")

    def __str__(self) -> str:
        if self.start.name == name_input_hook_point(self.end.name):
            return self.end.name
        return f"the step from {self.start.name} to {self.end.name}"


def compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Return the cosine of the angle between two arrays, or 0 if one is zero."""
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    return float(
        np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + MIN_FLOAT64_DIVISOR)
    )


def estimate_linear_filter(perturbation: np.ndarray, response: np.ndarray) -> np.ndarray | None:
    """Fit a convolution kernel that maps the white-noise `perturbation` to `response`.

    Returns:
        The kernel, of shape (FILTER_SIZE, FILTER_SIZE, C, C), or None if it is zero or nearly the identity.
    """
    center = FILTER_SIZE // 2
    channels = perturbation.shape[-1]
    padded = np.pad(perturbation, [(0, 0), (center, center), (center, center), (0, 0)])
    windows = sliding_window_view(padded, perturbation.shape[1:3], axis=(1, 2))
    energy = np.square(perturbation).sum() / channels + MIN_DIVISOR
    kernel = np.einsum("nijchw,nhwd->ijcd", windows, response, optimize=True) / energy
    kernel[np.abs(kernel) < _FILTER_SIGNIFICANCE * response.std() / energy**0.5] = 0
    identity_energy = (
        np.square(kernel[center, center].trace()) / channels / (np.square(kernel).sum() + MIN_DIVISOR)
    )
    return kernel.astype(np.float32) if kernel.any() and identity_energy < _MAX_IDENTITY_ENERGY else None


def _estimate_gain_if_masked(
    inspector: ActivationInspector,
    start: HookLocation,
    end: HookLocation,
    *,
    value: np.ndarray,
    perturbation: np.ndarray,
    tests_alignment: bool,
) -> float | None:
    """The finite-difference gain from `value` along `perturbation`, if the derivative disagrees with it."""
    value_tensor, direction = to_tensors((value, perturbation))
    clean_output = inspector.propagate(start, end, value_tensor)
    output = inspector.propagate(start, end, value_tensor + direction)
    if clean_output is None or output is None or not output.shape == clean_output.shape == direction.shape:
        return None
    response = to_arrays(output - clean_output)
    similarity = compute_cosine(response, perturbation)
    if not abs(similarity) >= min(_MIN_SIMILARITY, _SIMILARITY_SIGNIFICANCE / perturbation.size**0.5):
        return None

    def project_output(value: Tensor) -> tuple[Tensor, tuple[()]]:
        output = inspector.propagate(start, end, value)
        return sum_rows(direction * (value if output is None else output)), ()

    gradient = to_arrays(backend.compute_input_gradient(project_output, value_tensor + direction / 2)[0])
    finite_difference = float(np.vdot(response, perturbation))
    min_ratio, max_ratio = _CONSISTENT_RATIO_RANGE
    is_aligned = compute_cosine(gradient, perturbation) / similarity > _MIN_RELATIVE_ALIGNMENT
    has_right_size = min_ratio < np.vdot(gradient, perturbation) / finite_difference < max_ratio
    is_consistent = has_right_size and (is_aligned or not tests_alignment)
    return None if is_consistent else finite_difference / float(np.vdot(perturbation, perturbation))


def find_bypasses(
    inspector: ActivationInspector, perturbed_x: np.ndarray, *, tests_alignment: bool
) -> Iterator[GradientBypass]:
    """Test each tensor against the previous one of its shape, along the change that `perturbed_x` causes.

    A derivative of the wrong size gets a bypass. With `tests_alignment`, so does one of the wrong direction.
    """
    clean = inspector.record_activations().activations
    perturbed = inspector.record_activations(perturbed_x).activations
    latest_by_shape: dict[tuple[int, ...], HookLocation] = {}
    for end, tensor in clean.items():
        start = latest_by_shape.get(tensor.shape)
        latest_by_shape[tensor.shape] = end
        if start is None or start not in perturbed or perturbed[start].shape != tensor.shape:
            continue
        perturbation = perturbed[start] - clean[start]
        if not perturbation.any() or not np.isfinite(perturbation).all():
            continue
        gain = _estimate_gain_if_masked(
            inspector,
            start,
            end,
            value=clean[start],
            perturbation=perturbation,
            tests_alignment=tests_alignment,
        )
        if gain is not None:
            yield GradientBypass(start, end, gain)


def find_filter_bypasses(
    inspector: ActivationInspector, stage_names: Collection[str], perturbed_x: np.ndarray
) -> list[GradientBypass]:
    """Return a bypass for each of these stages that acts, on average, as a linear filter."""
    clean = inspector.record_activations().activations
    perturbed = inspector.record_activations(perturbed_x).activations
    bypasses = []
    for end in (location for location in clean if location.name in stage_names):
        start = HookLocation(name_input_hook_point(end.name), end.occurrence)
        perturbation = perturbed[start] - clean[start]
        response = perturbed[end] - clean[end]
        if perturbation.shape != response.shape:
            continue
        if (kernel := estimate_linear_filter(perturbation, response)) is not None:
            bypasses.append(GradientBypass(start, end, kernel))
    return bypasses
