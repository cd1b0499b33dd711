"""Image cropping and rescaling, averaged over random crops."""

from dataclasses import dataclass

from keras import ops

from ..core import keys as prng
from ..core.backend import Tensor
from ..core.classifier import Classifier, SoftmaxAveragingClassifier
from ..core.errors import require
from ..core.interpolation import resample
from ..core.stage import Stage

_REFERENCE_CROP_SIZE = 90
_REFERENCE_IMAGE_SIZE = 299
_MAX_CROP_FRACTION = 0.75


def compute_crop_size(image_size: int) -> float:
    """Return the length of a crop, in pixels, along an axis of `image_size` pixels.

    It is 90, as in Guo et al. at 224 pixels and in Athalye et al. at 299. Above 299 pixels it is 90/299 of
    the image, and below 120 pixels it is three quarters.
    """
    proportional_size = image_size * _REFERENCE_CROP_SIZE / _REFERENCE_IMAGE_SIZE
    return max(proportional_size, min(_REFERENCE_CROP_SIZE, _MAX_CROP_FRACTION * image_size))


def _sample_coordinates(keys: Tensor, image_size: int) -> Tensor:
    """Return the source coordinate (N, image_size) of each output pixel along one axis."""
    crop_size = compute_crop_size(image_size)
    offset = prng.uniform(keys, (1,)) * (image_size - crop_size)
    return offset + ops.arange(image_size, dtype="float32") * ((crop_size - 1) / max(image_size - 1, 1))


class RandomCrop(Stage):
    """Crops each image at a uniform random offset, and resizes the crop bilinearly to the image's size."""

    is_trusted = True
    accepts_any_size = True
    random = True

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        rows, columns = (_sample_coordinates(prng.fold_in(keys, axis), x.shape[axis]) for axis in (1, 2))
        return resample(x, rows, columns)


@dataclass(frozen=True)
class CropEnsemble:
    """Averages the classifier's softmax over random crops.

    Args:
        passes: Number of crops for each prediction.

    Raises:
        ConfigError: `passes` is less than 1.

    References:
        Guo et al., "Countering Adversarial Images using Input Transformations", ICLR 2018.
        https://openreview.net/forum?id=SyJ7ClWCb
    """

    passes: int = 30

    is_trusted = True

    def __post_init__(self) -> None:
        require(self.passes >= 1, f"defense.passes={self.passes} must be at least 1.")

    def wrap(self, classifier: Classifier) -> Classifier:
        """Return the defended classifier."""
        return SoftmaxAveragingClassifier(RandomCrop().wrap(classifier), self.passes)
