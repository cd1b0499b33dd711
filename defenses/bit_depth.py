"""Bit-depth reduction."""

from dataclasses import dataclass

from keras import ops

from ..core.backend import Tensor
from ..core.errors import require
from ..core.numerics import UINT8_MAX
from ..core.stage import StraightThroughStage, quantize_to_uint8

_INPUT_BITS = 8


@dataclass(frozen=True)
class BitDepthReduction(StraightThroughStage):
    """Truncates each 8-bit value to its most significant bits.

    Args:
        bits: Number of bits to keep, from 1 to 8.

    Raises:
        ConfigError: `bits` is out of range.

    References:
        Guo et al., "Countering Adversarial Images using Input Transformations", ICLR 2018.
        https://openreview.net/forum?id=SyJ7ClWCb
    """

    bits: int = 3

    is_trusted = True
    accepts_any_size = True

    def __post_init__(self) -> None:
        require(
            1 <= self.bits <= _INPUT_BITS, f"defense.bits={self.bits} must be between 1 and {_INPUT_BITS}."
        )

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        bin_width = 2.0 ** (_INPUT_BITS - self.bits)
        return ops.floor(quantize_to_uint8(x) / bin_width) * (bin_width / UINT8_MAX)
