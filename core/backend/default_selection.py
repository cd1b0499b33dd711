"""Import this module before Keras, in a public package, to select the back end of a PyTorch program.

Without it, `from unmask.attacks import PGD` would load TensorFlow, on which no PyTorch model can run.
"""

import os
import sys

from .selection import get_loaded_backend, select_backend

if "torch" in sys.modules and get_loaded_backend() is None and "KERAS_BACKEND" not in os.environ:
    select_backend("torch")
