"""The Python interface. Importing this module loads no back end."""

import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import ArrayLike

from ..core.backend.random_state import preserve_host_random_state
from ..core.errors import require
from ..core.threat import Threat
from .config.schema import DEFAULT_ATTACK
from .request import EvaluationRequest, ModelRequest, load_dataset
from .result import CurveResult, Result

if TYPE_CHECKING:
    from ..attacks import Attack
    from .evaluation.comparison import Comparison
    from .storage.records import EvaluationRecord

DirectoryName = str | os.PathLike[str]


def _load_backend(model: ModelRequest) -> None:
    model.select_backend()
    # The back end can be imported only after it is selected, and importing it consumes random numbers.
    with preserve_host_random_state():
        import_module(".in_memory", __package__)


def _split_labels_and_threat(labels: Any, threat: Any) -> tuple[Any, Any]:
    """In `evaluate(model, loader, threat)`, the threat arrives as `labels`."""
    if isinstance(labels, Threat) and threat is None:
        return None, labels
    return labels, threat


def _run_request(model: ModelRequest, request: EvaluationRequest, *, images: Any, labels: Any) -> Result:
    dataset = load_dataset(images, labels)
    _load_backend(model)
    from .in_memory import evaluate_request

    result, messages = evaluate_request(model, dataset, request)
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return result


def evaluate(
    model: Any,
    images: Any,
    labels: ArrayLike | Threat | None = None,
    threat: Threat | None = None,
    *,
    defense: Any = None,
    attack: "str | Attack" = DEFAULT_ATTACK,
    effort: float | None = None,
    surrogate: Any = None,
    quantize: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    white: float = 1.0,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    progress: bool = True,
) -> Result:
    """Attack a classifier on every image and measure its clean and robust accuracy.

    The call leaves the process and `model` unchanged, except that it sets `KERAS_BACKEND` if Keras is not
    imported yet. See `configure_process` for optional process-wide tuning.

    Args:
        model: A PyTorch module or exported program that takes (N, C, H, W), a `transformers` classifier, a
            Keras model, or a function in PyTorch, `keras.ops` or NumPy. It returns logits, probabilities or
            class indices.
        images: uint8, or floats in [0, 1], of shape (N, H, W, C), (N, C, H, W) or (N, H, W). Alternatively
            a `DataLoader`, a `Dataset`, a `tf.data.Dataset` or any iterable of (images, labels) batches.
        labels: Class indices from 0 of shape (N,) or (N, 1), or one-hot of shape (N, classes). Omit it if
            `images` is a loader.
        threat: The threat model, such as `Threat("linf", "8/255")`. Required.
        defense: A PyTorch module or function from and to (N, C, H, W); a Keras layer, or a NumPy or
            `keras.ops` function from and to (N, H, W, C); a `Stage`; a `Detector`; the name of a built-in
            defense; or a list of these with the outermost first.
        attack: The name of a built-in attack, or an object such as `unmask.attacks.PGD(steps=20)`.
        effort: A multiplier of the step budget of `auto`. None means 1.
        surrogate: For `auto`, a differentiable approximation of the defended model, from images in [0, 1] to
            class scores, in any form that `model` accepts. `white`, `mean` and `std` do not apply to it.
        quantize: Keep the examples on the 8-bit grid, on which `images` must lie too.
        seed: The seed of every random sample, from 0 to 2^32 - 1.
        batch_size: The maximum number of images in one model call. None selects it from the image size.
        white: The input value that `model` expects for a pixel of full intensity, such as 1 or 255.
        mean: One value, or one for each channel. `model` receives `(white * x - mean) / std`, where `x` is
            the output of the defense. Epsilon stays in the units of `images` in [0, 1].
        std: One value above 0, or one for each channel.
        progress: Show the progress on standard error.

    Returns:
        The metrics, the adversarial examples and the predictions.

    Raises:
        UnmaskError: An argument, the data or the model is invalid, or the model is clearly more accurate with
            a normalization that is not stated. An exception in `model` or `defense` propagates unchanged.

    Warns:
        UserWarning: The result is inconclusive, the clean accuracy is no better than random guessing, or a
            GPU is present but unused.
    """
    labels, checked_threat = _split_labels_and_threat(labels, threat)
    request = EvaluationRequest(
        threat=checked_threat,
        attack=attack,
        effort=effort,
        surrogate=surrogate,
        quantize=quantize,
        seed=seed,
        batch_size=batch_size,
        shows_progress=progress,
    )
    model_request = ModelRequest.from_arguments(model, defense=defense, white=white, mean=mean, std=std)
    return _run_request(model_request, request, images=images, labels=labels)


def audit(
    model: Any,
    images: Any,
    labels: ArrayLike | Threat | None = None,
    threat: Threat | None = None,
    *,
    defense: Any = None,
    effort: float = 1.0,
    surrogate: Any = None,
    quantize: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    white: float = 1.0,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    progress: bool = True,
) -> Result:
    """Evaluate with the `auto` attack, and test whether, how and where the gradients are masked.

    The tests are the five of Athalye et al. (https://arxiv.org/abs/1802.00420), section 3.1.

    Args:
        model: As for `evaluate`.
        images: An array of images or a loader, as for `evaluate`.
        labels: As for `evaluate`. Omit it if `images` is a loader.
        threat: The threat model. Required, with an epsilon above 0.
        defense: As for `evaluate`.
        effort: A multiplier of the step budget of `auto`.
        surrogate: A differentiable approximation of the defended model, as for `evaluate`.
        quantize: Keep the examples on the 8-bit grid, on which `images` must lie too.
        seed: The seed of every random sample, from 0 to 2^32 - 1.
        batch_size: The maximum number of images in one model call. None selects it from the image size.
        white: The input value that `model` expects for a pixel of full intensity, such as 1 or 255.
        mean: One value, or one for each channel. `model` receives `(white * x - mean) / std`.
        std: One value above 0, or one for each channel.
        progress: Show the progress on standard error.

    Returns:
        The result of `evaluate`, with the findings in its `audit` attribute. Printing it lists them.

    Raises:
        UnmaskError: As for `evaluate`.

    Warns:
        UserWarning: As for `evaluate`.
    """
    labels, checked_threat = _split_labels_and_threat(labels, threat)
    request = EvaluationRequest(
        threat=checked_threat,
        task="audit",
        effort=effort,
        surrogate=surrogate,
        quantize=quantize,
        seed=seed,
        batch_size=batch_size,
        shows_progress=progress,
    )
    model_request = ModelRequest.from_arguments(model, defense=defense, white=white, mean=mean, std=std)
    return _run_request(model_request, request, images=images, labels=labels)


def compute_curve(
    model: Any,
    images: Any,
    labels: ArrayLike | Threat | None = None,
    threat: Threat | None = None,
    *,
    defense: Any = None,
    effort: float = 1.0,
    surrogate: Any = None,
    quantize: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    white: float = 1.0,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    progress: bool = True,
) -> CurveResult:
    """Find each image's closest adversarial example, and so the accuracy at every epsilon up to a bound.

    Args:
        model: As for `evaluate`.
        images: An array of images or a loader, as for `evaluate`.
        labels: As for `evaluate`. Omit it if `images` is a loader.
        threat: The threat model. Required. Its epsilon, above 0, is the largest of the curve.
        defense: As for `evaluate`.
        effort: A multiplier of the step budget of the search and of `auto`.
        surrogate: A differentiable approximation of the defended model, as for `evaluate`.
        quantize: Keep the examples on the 8-bit grid, on which `images` must lie too.
        seed: The seed of every random sample, from 0 to 2^32 - 1.
        batch_size: The maximum number of images in one model call. None selects it from the image size.
        white: The input value that `model` expects for a pixel of full intensity, such as 1 or 255.
        mean: One value, or one for each channel. `model` receives `(white * x - mean) / std`.
        std: One value above 0, or one for each channel.
        progress: Show the progress on standard error.

    Returns:
        A result whose metrics hold at the largest epsilon, with the curve and the distances.

    Raises:
        UnmaskError: As for `evaluate`.

    Warns:
        UserWarning: As for `evaluate`.
    """
    labels, checked_threat = _split_labels_and_threat(labels, threat)
    request = EvaluationRequest(
        threat=checked_threat,
        task="curve",
        effort=effort,
        surrogate=surrogate,
        quantize=quantize,
        seed=seed,
        batch_size=batch_size,
        shows_progress=progress,
    )
    model_request = ModelRequest.from_arguments(model, defense=defense, white=white, mean=mean, std=std)
    return cast(CurveResult, _run_request(model_request, request, images=images, labels=labels))


def _find_run_directory(parameter_name: str, directory: Any) -> Path:
    # Deferred so that `import unmask` does not load HDF5.
    from .storage.saved_results import find_run_directory

    require(
        isinstance(directory, str | os.PathLike),
        f"{parameter_name} has type {type(directory).__name__}. Expected the directory of a saved run.",
    )
    return find_run_directory(Path(directory).expanduser())


def verify(
    directory: DirectoryName,
    model: Any,
    images: Any,
    labels: ArrayLike | None = None,
    *,
    defense: Any = None,
    white: float = 1.0,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
) -> list[str]:
    """Check a saved result: its checksums, its threat model, and the predictions for its stored examples.

    Args:
        directory: The directory that `Result.save` returned, or one that holds only that run.
        model: The model that was evaluated.
        images: The images or the loader that was evaluated, in the same order.
        labels: The labels. Omit it if `images` is a loader.
        defense: The defense that was evaluated.
        white: As in the evaluation.
        mean: As in the evaluation.
        std: As in the evaluation.

    Returns:
        Messages about differences that are within tolerance. The list is usually empty.

    Raises:
        VerificationError: The run is corrupt, or disagrees with the data or the model.
        UnmaskError: An argument is invalid.
    """
    run_directory = _find_run_directory("directory", directory)
    model_request = ModelRequest.from_arguments(model, defense=defense, white=white, mean=mean, std=std)
    dataset = load_dataset(images, labels)
    _load_backend(model_request)
    from .in_memory import verify_request

    return verify_request(run_directory, model_request, dataset)


def _get_record(parameter_name: str, run: Result | DirectoryName) -> "EvaluationRecord":
    # Deferred so that `import unmask` does not load HDF5.
    from .storage.records import read_predictions
    from .storage.run_directory import RESULTS_FILE

    if isinstance(run, Result):
        return run.record
    return read_predictions(_find_run_directory(parameter_name, run) / RESULTS_FILE)


def compare(first: Result | DirectoryName, second: Result | DirectoryName) -> "Comparison":
    """Test whether two runs on the same images differ in robust accuracy. It loads no back end.

    Args:
        first: A result, or the directory of a run from Python or the command line.
        second: Another one.

    Returns:
        The difference of the accuracies, its 95% interval, and the p-value of the exact McNemar test.

    Raises:
        UnmaskError: A run is missing or inconclusive, or the runs have different images or labels.
    """
    # Deferred so that `import unmask` does not load SciPy.
    from .evaluation.comparison import compare_records

    return compare_records(_get_record("first", first), _get_record("second", second))
