"""Time the input transformations against ART, a naive PixelDefend decoder and the classifier.

python scripts/benchmarks/stages.py [--images N] [pixeldefend] [art] [quilting]
"""

from unmask import configure_process

if __name__ == "__main__":
    configure_process("tensorflow")

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from benchmark_utils import (
    Row,
    create_parser,
    load_run_spec,
    load_undefended_classifier,
    measure_min_seconds,
    print_table,
    select_names,
    time_call,
)

from unmask.core.backend import Tensor
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.core.batching import BatchExecutor, get_default_batch_size
from unmask.core.classifier import Classifier, ForwardOptions, Prediction
from unmask.core.stage import Stage
from unmask.defenses.pixeldefend import PixelDefend, select_most_likely_value
from unmask.harness.config.assets import find_builtin_checkpoint
from unmask.harness.config.components import DefenseConfig
from unmask.harness.evaluation.model_builder import instantiate_defense
from unmask.models.pixelcnn import LogisticMixture

NAIVE_DECODER_IMAGE_COUNT = 4
CIFAR10_SHAPE = (32, 32, 3)
TOTAL_VARIATION_IMAGE_COUNT = 8
FAST_STAGE_REPEATS = 9
BASELINE_FORWARD_PASSES = 10


class IdentityClassifier(Classifier):
    """The inner classifier of a stage, through which a `BatchExecutor` gets its variables and properties."""

    def predict(self, x: Tensor, keys: Tensor, options: ForwardOptions) -> Prediction:
        return Prediction(x)


def create_keys(x: np.ndarray) -> np.ndarray:
    return np.arange(len(x), dtype=np.int32)


def compile_stage(stage: Stage) -> Callable[[np.ndarray], np.ndarray]:
    """Return `stage` as a compiled function of NumPy images."""
    executor = BatchExecutor(stage.wrap(IdentityClassifier()))
    compiled_stage = executor.compile_function(stage)
    return lambda x: executor.map_batches(compiled_stage, x, create_keys(x), batch_size=len(x))


def load_stage(name: str, **settings: Any) -> Any:
    config = DefenseConfig.from_name(name, settings)
    return instantiate_defense(config, find_builtin_checkpoint(config, CIFAR10_SHAPE))


def measure_seconds_per_image(
    function: Callable[[np.ndarray], Any], x: np.ndarray, repeats: int = 3
) -> float:
    return measure_min_seconds(function, x, repeats=repeats) / len(x)


def format_row(
    name: str, baseline: str, *, seconds: float, baseline_seconds: float, comment: str = ""
) -> Row:
    return {
        "stage": name,
        "baseline": baseline,
        "unmask, ms per image": 1000 * seconds,
        "baseline, ms per image": 1000 * baseline_seconds,
        "speedup": baseline_seconds / seconds,
        "comment": comment,
    }


def purify_naively(stage: PixelDefend, pixels: np.ndarray) -> np.ndarray:
    """Decode uint8 `pixels` in raster order, with one forward pass of the whole network for each value."""
    pixels = pixels.astype(np.float32)
    predict_mixtures = backend.compile(stage.model.call, stage.get_variables())
    select_value = backend.compile(partial(select_most_likely_value, radius=stage.radius), [])
    for row, column, channel in np.ndindex(pixels.shape[1:]):
        mixture = to_arrays(predict_mixtures(to_tensors(pixels))[channel])
        pixel_mixture = LogisticMixture(*(parameter[:, row, column] for parameter in mixture))
        values = pixels[:, row, column, channel : channel + 1]
        values[:] = to_arrays(select_value(*to_tensors((pixel_mixture, values))))
    return pixels


def benchmark_pixeldefend(image_count: int = 128) -> list[Row]:
    stage = load_stage("pixeldefend")
    dataset = load_run_spec(f"n={image_count}").dataset
    naive_pixels = dataset[:NAIVE_DECODER_IMAGE_COUNT].to_array()
    expected, naive_seconds = time_call(purify_naively, stage, naive_pixels)
    purify = compile_stage(stage)
    x = dataset.to_float32()
    mismatch_count = (np.rint(255 * purify(x)[: len(expected)]) != expected).sum()
    row = format_row(
        "pixeldefend",
        "one forward pass per value",
        seconds=measure_seconds_per_image(purify, x),
        baseline_seconds=naive_seconds / len(expected),
        comment=f"{mismatch_count} values differ",
    )
    return [row]


def benchmark_total_variation(image_count: int) -> Row:
    from art.defences.preprocessor import TotalVarMin

    # ART minimizes the objective, so the comparison needs the solver that does too.
    stage = load_stage("tv", solver="converged")
    x = load_run_spec(f"n={image_count}").dataset.to_float32()
    masks = to_arrays(stage.sample_mask(x, create_keys(x)))
    art_defense = TotalVarMin(prob=0.5, norm=1, lamb=stage.weight, clip_values=(0, 1))

    def run_art() -> np.ndarray:
        # ART's public call samples its own masks, and the objectives are comparable only on equal masks.
        channel_masks = masks.repeat(x.shape[-1], axis=-1)
        return np.stack(
            [art_defense._minimize(image, mask) for image, mask in zip(x, channel_masks, strict=True)]
        )

    def compute_objective(output: np.ndarray) -> float:
        total_variation = np.abs(np.diff(output, axis=1)).sum() + np.abs(np.diff(output, axis=2)).sum()
        return ((masks * (output - x) ** 2).sum() + stage.weight * total_variation) / len(x)

    art_output, art_seconds = time_call(run_art)
    minimize = compile_stage(stage)
    return format_row(
        "tv, 32 x 32",
        "ART",
        seconds=measure_seconds_per_image(minimize, x),
        baseline_seconds=art_seconds / len(x),
        comment=f"objective {compute_objective(minimize(x)):.2f}, ART {compute_objective(art_output):.2f}",
    )


def benchmark_against_art(image_count: int = 32) -> list[Row]:
    from art.defences.preprocessor import FeatureSqueezing, JpegCompression

    x = load_run_spec("dataset=nips17", f"n={image_count}").dataset.to_float32()
    art_defenses = {
        "jpeg": JpegCompression(clip_values=(0, 1), quality=75),
        "bit_depth": FeatureSqueezing(clip_values=(0, 1), bit_depth=3),
    }
    rows = [
        format_row(
            name,
            "ART",
            seconds=measure_seconds_per_image(compile_stage(load_stage(name)), x, FAST_STAGE_REPEATS),
            baseline_seconds=measure_seconds_per_image(art_defense, x, FAST_STAGE_REPEATS),
        )
        for name, art_defense in art_defenses.items()
    ]
    return [*rows, benchmark_total_variation(min(image_count, TOTAL_VARIATION_IMAGE_COUNT))]


def benchmark_against_classifier(image_count: int = 8) -> list[Row]:
    run_spec = load_run_spec("dataset=nips17", f"n={image_count}")
    x = run_spec.dataset.to_float32()
    classifier = load_undefended_classifier(run_spec)
    executor = BatchExecutor(classifier)
    run_forward = partial(
        executor.map_batches,
        executor.compile_function(classifier.model),
        batch_size=get_default_batch_size(x.shape[1:]),
    )
    baseline_seconds = BASELINE_FORWARD_PASSES * measure_seconds_per_image(run_forward, x)

    def measure_on_new_images(stage: Stage) -> float:
        """`quilting` caches its search for each image, so a repeated input would measure the cache."""
        run_stage = compile_stage(stage)
        run_stage(x[:, ::-1].copy())
        return time_call(run_stage, x)[1] / len(x)

    return [
        format_row(
            name,
            f"{BASELINE_FORWARD_PASSES} forward passes of ResNet-18",
            seconds=measure_on_new_images(load_stage(name)),
            baseline_seconds=baseline_seconds,
        )
        for name in ("quilting", "tv")
    ]


BENCHMARKS = {
    "pixeldefend": benchmark_pixeldefend,
    "art": benchmark_against_art,
    "quilting": benchmark_against_classifier,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--images", type=int, help="replaces the image count of each benchmark")
    arguments = parser.parse_args()
    for name in select_names(parser, arguments.names, BENCHMARKS):
        run_benchmark = BENCHMARKS[name]
        print_table(run_benchmark(arguments.images) if arguments.images else run_benchmark())


if __name__ == "__main__":
    main()
