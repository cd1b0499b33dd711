"""Runs every stage and attack on the back end in `KERAS_BACKEND`, for comparison with the others."""

import sys

import numpy as np
from keras import ops

from support.attacks import run_attack
from support.models import LinearClassifier, load_builtin_classifier, make_keys, read_builtin_weights
from unmask import Threat, attacks, defenses
from unmask.attacks.losses import cross_entropy
from unmask.attacks.target_model import TargetModel
from unmask.core import keys as prng
from unmask.core.backend.active import backend, to_arrays, to_tensors
from unmask.core.batching import BatchExecutor
from unmask.core.classifier import ForwardOptions
from unmask.core.criteria import UNTARGETED
from unmask.data.arrays import read_npz
from unmask.data.catalog import SAMPLES
from unmask.models.adapters.keras_classifier import KerasClassifier
from unmask.models.imagenet import build_resnet
from unmask.models.weights import BUILTIN_WEIGHTS_DIRECTORY

IMAGE_COUNT = 4
BASIC_CASES = ("undefended", "JpegCompression", "Randomization", "pgd", "square")
"""A network, a host callback, a stochastic stage, and an attack with and one without gradients."""


def create_tiny_resnet_weights():
    """Random weights in timm's layout."""
    rng = np.random.default_rng(0)
    arrays = {"fc.weight": rng.normal(size=(5, 3)), "fc.bias": np.zeros(5)}
    for prefix, number, side in [("", 1, 7), ("layer1.0.", 1, 3), ("layer1.0.", 2, 3)]:
        arrays[f"{prefix}conv{number}.weight"] = rng.normal(0, 0.1, (3, 3, side, side))
        for name in ("weight", "bias", "running_mean", "running_var"):
            arrays[f"{prefix}bn{number}.{name}"] = rng.uniform(0.5, 1, 3)
    return arrays


def compute_gradient_and_logits(classifier, x):
    def differentiate(x, keys):
        def compute_loss(x):
            logits, detector_score = classifier.predict(x, keys, ForwardOptions(use_surrogate=True))
            labels = ops.zeros_like(keys)
            loss = cross_entropy(logits, labels, labels + UNTARGETED)
            return loss if detector_score is None else loss + detector_score, logits

        return backend.compute_input_gradient(compute_loss, x)

    compiled = BatchExecutor(classifier).compile_function(differentiate)
    with backend.use_full_precision():
        return to_arrays(compiled(to_tensors(x), make_keys(x)))


def create_gan_defense():
    return defenses.DefenseGAN(read_builtin_weights("mnist-quick-gan"), restarts=2, steps=3)


def compute_defense_results(is_complete):
    x = read_npz(SAMPLES / "cifar10.npz")[:IMAGE_COUNT].to_float32()
    # The noise removes ties between pixels, which back ends may resolve differently.
    x = x + np.random.default_rng(0).normal(0, 1e-3, x.shape).astype(np.float32)
    network = load_builtin_classifier()
    cases = {
        "undefended": (network, x),
        "sap": (defenses.StochasticActivationPruning().wrap(network), x),
        "resnet": (KerasClassifier(build_resnet(create_tiny_resnet_weights())), x),
    }
    for defense in (
        defenses.BitDepthReduction(),
        defenses.JpegCompression(),
        defenses.CropEnsemble(passes=3),
        defenses.TotalVariationMinimization(),
        defenses.Quilting(read_builtin_weights("cifar10-quick-patches")),
        defenses.Randomization(),
        defenses.RandomRotation(),
        defenses.PixelDefend(read_builtin_weights("cifar10-quick-pixelcnn")),
    ):
        cases[type(defense).__name__] = (defense.wrap(LinearClassifier(shape=(8, 8, 3))), x[:, :8, :8])
    results = {}
    for name, (classifier, images) in cases.items():
        if is_complete or name in BASIC_CASES:
            results[f"{name} gradient"], results[name] = compute_gradient_and_logits(classifier, images)
    if not is_complete:
        return results
    # These two gradients are ill-conditioned, so only the logits are compared.
    lid_weights = read_builtin_weights(next(BUILTIN_WEIGHTS_DIRECTORY.glob("*-lid-*.yaml")).stem)
    _, results["lid"] = compute_gradient_and_logits(defenses.LidDetector(lid_weights).wrap(network), x)
    digits = read_npz(SAMPLES / "mnist.npz")[:IMAGE_COUNT].to_float32()
    projected = create_gan_defense().wrap(LinearClassifier(shape=digits.shape[1:]))
    _, results["gan"] = compute_gradient_and_logits(projected, digits)
    return results


def compute_attack_results(is_complete):
    def compute_distances(classifier, x, attack, norm="l2"):
        target = classifier if isinstance(classifier, TargetModel) else TargetModel(classifier, batch_size=4)
        outputs = target.predictor.predict(x, np.zeros(len(x), np.int32), samples=range(1), batch_size=4)
        labels = outputs.get_predictions()[:, 0]
        return run_attack(target, x, labels, Threat(norm, 0.03), attack).arrays["distance"]

    linear = LinearClassifier()
    x, _ = linear.sample_examples(IMAGE_COUNT)
    target = TargetModel(linear, batch_size=4)
    results = {
        attack.name: compute_distances(target, x, attack)
        for attack in (
            attacks.PGD(steps=3),
            attacks.APGD(steps=3, target_class_count=1),
            attacks.CarliniWagnerL2(steps=3, rounds=2),
            attacks.SquareAttack(steps=3),
            attacks.SPSA(steps=2, draws=8),
            attacks.RandomNoiseAttack(steps=2),
        )
        if is_complete or attack.name in BASIC_CASES
    }
    if not is_complete:
        return results
    rotated = defenses.RandomRotation(degrees=1).wrap(linear)
    results["eot"] = compute_distances(rotated, x, attacks.PGD(steps=2, draws=8))
    encoded = TargetModel(
        defenses.ThermometerEncoding().wrap(LinearClassifier(shape=(6, 6, 48))), batch_size=4
    )
    results["ls_pga"] = compute_distances(encoded, x, attacks.LSPGA(steps=2), "linf")
    for norm in ("linf", "l2"):
        results[f"zero gradient, {norm}"] = compute_distances(encoded, x, attacks.PGD(steps=3), norm)
    digits = read_npz(SAMPLES / "mnist.npz")[:IMAGE_COUNT].to_float32()
    projected = create_gan_defense().wrap(LinearClassifier(10, digits.shape[1:]))
    attack = attacks.ReparameterizationAttack(steps=2, draws=2, restarts=1)
    results["reparam"] = compute_distances(projected, digits, attack)
    return results


def compute_results(*, is_complete):
    samples = to_arrays(prng.uniform(make_keys(range(3)), (50,)))
    return {"samples": samples, **compute_defense_results(is_complete), **compute_attack_results(is_complete)}


if __name__ == "__main__":
    output_path, *flags = sys.argv[1:]
    if "xla" in flags:
        backend.uses_xla = True
        backend.requires_static_shapes = True
    np.savez(output_path, **compute_results(is_complete="complete" in flags))
