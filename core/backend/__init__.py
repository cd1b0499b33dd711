"""Everything that differs between TensorFlow, JAX and PyTorch.

Outside this package, only the PyTorch adapters import one of them. `selection` and `hardware` load no back
end. `active` imports Keras, which fixes the back end for the life of the process.
"""

from typing import Any

Tensor = Any
"""A tensor of the active back end."""
