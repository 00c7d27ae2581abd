"""Adam in the eigenbases of each kernel's gradient covariances, a method known as SOAP.

The blocks' inputs are strongly correlated, and plain Adam crawls along the weak directions.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.runtime import Tensor

# Short memories: the blocks chase targets that they themselves move, and momentum makes that ring.
MOMENTUM, SMOOTHING = 0.7, 0.9
LONGEST_ROTATED = 256  # A longer axis would cost more to rotate than the gradient does to find.
WARM_UP = 0.05  # Of a round, for the covariances to settle.


class RoundSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A short warm-up, then a straight line down to zero at the end of the round."""

    def __init__(self) -> None:
        # The two lines' intercepts and slopes, as a variable so that one program serves all rounds.
        self._lines = tf.Variable([0.0] * 4, dtype=tf.float64, trainable=False)

    def begin(self, peak: float, first_iteration: int, length: int) -> None:
        rise, fall = peak / (1 + WARM_UP * length), peak / length
        self._lines.assign(
            [rise * (1 - first_iteration), rise, peak + fall * first_iteration, -fall]
        )

    def __call__(self, iteration: Any) -> Tensor:
        low, rise, high, fall = tf.unstack(self._lines)
        iteration = tf.cast(iteration, tf.float64)
        return tf.minimum(low + rise * iteration, high + fall * iteration)


class Soap(keras.optimizers.Optimizer):
    """`realign` renews the eigenbases, and is called now and then outside the compiled step."""

    def __init__(self, learning_rate: Any, name: str = "soap", **kwargs: Any) -> None:
        # TensorFlow keeps a kernel of 25 kB for ever for each new name of a variable, so neither
        # the optimiser nor its variables may take the numbered names that Keras would make up.
        super().__init__(learning_rate, name=name, **kwargs)

    def build(self, variables: Sequence[Any]) -> None:
        super().build(variables)
        self._slots = [_Slot(self, variable) for variable in variables]

    @property
    def state(self) -> list[Any]:
        """The variables, in the order in which a checkpoint holds them."""
        return [self.iterations, *(variable for slot in self._slots for variable in slot.variables)]

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        count = tf.cast(self.iterations + 1, gradient.dtype)
        unbias = tf.sqrt(1 - SMOOTHING**count) / (1 - MOMENTUM**count)
        step = self._slots[self._get_variable_index(variable)].step(gradient)
        self.assign_sub(variable, tf.cast(learning_rate, gradient.dtype) * unbias * step)

    def realign(self) -> None:
        # Not NumPy's eigh: its BLAS threads spin afterwards, on the cores that XLA needs.
        with tf.device("CPU"):
            for slot in self._slots:
                for covariance, basis in slot.sides.values():
                    vectors = tf.linalg.eigh(tf.cast(covariance.value, tf.float64))[1]
                    basis.value.assign(tf.cast(vectors, basis.dtype), read_value=False)


class _Slot:
    """The state of one weight, seen as a matrix with its last axis for columns."""

    def __init__(self, optimizer: Soap, weight: Any) -> None:
        self._shape = [int(np.prod(weight.shape[:-1])), weight.shape[-1]]

        def variable(values: Any) -> Any:
            values = values.astype(weight.dtype)
            return optimizer.add_variable(
                values.shape, lambda *_, **__: values, weight.dtype, name="slot"
            )

        self._mean, self._square = (variable(np.zeros(self._shape)) for _ in range(2))
        self.sides = {
            axis: (variable(np.zeros((size, size))), variable(np.eye(size)))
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
            matrix = tf.matmul(self.sides[0][1].value, matrix, transpose_a=not back)
        if 1 in self.sides:
            matrix = tf.matmul(matrix, self.sides[1][1].value, transpose_b=back)
        return matrix


def _follow(average: Tensor, value: Tensor, inertia: float) -> Tensor:
    updated = inertia * average.value + (1 - inertia) * value
    average.value.assign(updated, read_value=False)
    return updated
