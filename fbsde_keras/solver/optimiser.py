"""Adam in the eigenbases of each kernel's gradient covariances, a method known as SOAP.

The blocks' inputs are strongly correlated, and plain Adam crawls along the weak directions.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fbsde_keras.runtime import Tensor

# Short memories: the blocks chase targets that they themselves move, and momentum makes that ring.
MOMENTUM, SMOOTHING = 0.7, 0.9
LONGEST_ROTATED = 256


class Optimiser:
    """Turns gradients into steps. `realign` renews the eigenbases, outside the compiled step."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._count = tf.Variable(0.0, dtype=weights[0].dtype)
        self._slots = [_Slot(weight.shape, weight.dtype) for weight in weights]

    @property
    def variables(self) -> list[Tensor]:
        return [self._count, *(variable for slot in self._slots for variable in slot.variables)]

    def steps(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """What to subtract from each weight at a learning rate of 1."""
        count = self._count.assign_add(1)
        unbias = tf.sqrt(1 - SMOOTHING**count) / (1 - MOMENTUM**count)
        return [unbias * slot.step(g) for slot, g in zip(self._slots, gradients, strict=True)]

    def realign(self) -> None:
        # Not NumPy's eigh: its BLAS threads spin afterwards, on the cores that XLA needs.
        with tf.device("CPU"):
            for slot in self._slots:
                for covariance, basis in slot.sides.values():
                    vectors = tf.linalg.eigh(tf.cast(covariance, tf.float64))[1]
                    basis.assign(tf.cast(vectors, basis.dtype), read_value=False)


class _Slot:
    """The state of one weight, seen as a matrix with its last axis for columns."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self._shape = [int(np.prod(shape[:-1])), shape[-1]]
        self._mean, self._square = (tf.Variable(np.zeros(self._shape, dtype)) for _ in range(2))
        self.sides = {
            axis: (
                tf.Variable(np.zeros((size, size), dtype)),
                tf.Variable(np.eye(size, dtype=dtype)),
            )
            for axis, size in enumerate(self._shape)
            if 1 < size <= LONGEST_ROTATED
        }
        self.variables = [self._mean, self._square, *tf.nest.flatten(self.sides)]

    def step(self, gradient: Tensor) -> Tensor:
        g = tf.reshape(gradient, self._shape)
        mean = _follow(self._mean, g, MOMENTUM)
        square = _follow(self._square, tf.square(self._rotated(g)), SMOOTHING)
        for axis, (covariance, _) in self.sides.items():
            _follow(covariance, tf.matmul(g, g, axis == 1, axis == 0), SMOOTHING)
        # The floor keeps rounding noise from being blown up, and the clip covers a new basis.
        floor = 1e-10 * tf.reduce_max(square) + 1e-24
        ratio = tf.clip_by_value(self._rotated(mean) * tf.math.rsqrt(square + floor), -2, 2)
        return tf.reshape(self._rotated(ratio, back=True), gradient.shape)

    def _rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        if 0 in self.sides:
            matrix = tf.matmul(self.sides[0][1], matrix, transpose_a=not back)
        return tf.matmul(matrix, self.sides[1][1], transpose_b=back) if 1 in self.sides else matrix


def _follow(average: Tensor, value: Tensor, inertia: float) -> Tensor:
    updated = inertia * average + (1 - inertia) * value
    average.assign(updated, read_value=False)
    return updated
