"""The Muon optimizer (Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/) for convolutions."""

from typing import Any

import keras
from keras import ops

from ..core.backend import Tensor

NEWTON_SCHULZ_STEPS = 4
LINEAR_COEFFICIENT = 3.4445
CUBIC_COEFFICIENT = 4.775
QUINTIC_COEFFICIENT = 2.0315
NORM_EPSILON = 1e-12

MOMENTUM = 0.8
ADAM_LEARNING_RATE_SCALE = 0.15
ADAM_SQUARE_DECAY = 0.99
ADAM_SQUARE_WEIGHT = 0.01
ADAM_EPSILON = 1e-8
CONVOLUTION_KERNEL_RANK = 4


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move every singular value of `matrix` toward 1 with a quintic Newton-Schulz iteration."""
    matrix = matrix / (ops.sqrt(ops.sum(ops.square(matrix))) + NORM_EPSILON)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = ops.matmul(ops.transpose(matrix), matrix)
        polynomial = QUINTIC_COEFFICIENT * ops.matmul(gram, gram) - CUBIC_COEFFICIENT * gram
        matrix = LINEAR_COEFFICIENT * matrix + ops.matmul(matrix, polynomial)
    return matrix


class ConvolutionMuon(keras.Optimizer):
    """Muon for convolution kernels, and Adam for all other variables.

    It converges in few epochs, which makes training on a CPU practical. Keras's own Muon applies Adam
    to convolutions. Each kernel is rescaled to a fixed norm after every update, so the learning rate
    is the size of an update relative to the kernel.
    """

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        mean = MOMENTUM * self.means[index] + (1 - MOMENTUM) * gradient
        self.assign(self.means[index], mean)
        if len(variable.shape) == CONVOLUTION_KERNEL_RANK:
            filter_count = variable.shape[-1]
            nesterov_momentum = MOMENTUM * mean + (1 - MOMENTUM) * gradient
            direction = orthogonalize_matrix(ops.reshape(nesterov_momentum, (-1, filter_count)))
            kernel = variable - learning_rate * ops.reshape(direction, variable.shape)
            self.assign(variable, kernel * ops.sqrt(filter_count / ops.sum(ops.square(kernel))))
        else:
            square = ADAM_SQUARE_DECAY * self.squares[index] + ADAM_SQUARE_WEIGHT * ops.square(gradient)
            self.assign(self.squares[index], square)
            bias_correction = 1 - ops.power(ADAM_SQUARE_DECAY, ops.cast(self.iterations + 1, "float32"))
            denominator = ops.sqrt(square / bias_correction) + ADAM_EPSILON
            self.assign_sub(variable, ADAM_LEARNING_RATE_SCALE * learning_rate * mean / denominator)
