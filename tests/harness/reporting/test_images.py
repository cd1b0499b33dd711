import io

import numpy as np
from PIL import Image

from unmask.harness.reporting.images import encode_png, normalize_perturbation


def test_normalize_perturbation_has_full_contrast():
    image = np.full((1, 3, 1), 0.4)
    png = encode_png(normalize_perturbation(image, image + np.array([-0.01, 0, 0.01])[:, None]))
    assert np.asarray(Image.open(io.BytesIO(png))).tolist() == [[0, 128, 255]]
