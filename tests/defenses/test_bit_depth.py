import numpy as np
import pytest

from support.models import apply_stage
from unmask.defenses import BitDepthReduction


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_bit_depth_reduction_clears_low_bits(bits):
    values = np.arange(256)
    x = (values.astype(np.float32) / 255).reshape(1, 16, 16, 1)
    expected = values >> (8 - bits) << (8 - bits)
    np.testing.assert_allclose(
        255 * apply_stage(BitDepthReduction(bits=bits), x).ravel(), expected, atol=1e-3
    )
