"""Dense networks whose weights change with time."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.networks.clock import CLOCK_INPUTS
from fbsde_keras.runtime import Tensor

SQUASH = 16  # Hidden layers see inputs bent to within the root of this, so rare paths stay tame.
MOST_FAN_IN = 16  # Wide groups of inputs are already scaled down, so they count as few.


class Block(keras.layers.Layer):
    """A stack of Dense layers with one set of weights per knot in time.

    Each kernel is [knots, inputs + 1, outputs], and its last row is the bias. The last layer
    starts at zero unless the knots are `independent`. With `skip` = (i, o), the first i inputs
    also go straight to the first o outputs, which makes linear answers exact.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        knots: int,
        random: np.random.Generator,
        skip: tuple[int, int] = (0, 0),
        independent: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.knots, self.skip = knots, skip[0]
        self._mask = np.ones((sizes[-2] + self.skip + 1, sizes[-1]))
        self._mask[sizes[-2] : -1, skip[1] :] = 0
        inputs = [*sizes[:-2], sizes[-2] + self.skip]
        gains = [1.0] * (len(sizes) - 2) + [float(independent)]
        self.kernels = []
        for index, (rows, columns, gain) in enumerate(zip(inputs, sizes[1:], gains, strict=True)):
            # Knots that will be blended start equal, so that the blends are as good as they are.
            first = random.normal(size=(knots if independent else 1, rows + 1, columns))
            values = np.resize(
                first * gain * min(rows, MOST_FAN_IN) ** -0.5, (knots, rows + 1, columns)
            )
            values = values.astype(self.dtype)
            self.kernels.append(
                self.add_weight(values.shape, lambda *_, v=values, **__: v, name=f"dense_{index}")
            )
        self.built = True

    def apply(self, inputs: Tensor, kernels: Sequence[Tensor]) -> Tensor:
        """[B, inputs] to [B, outputs]. Kernels are [groups, ., .] for equal runs of the batch."""
        return self._through(inputs, kernels, _grouped)

    def blend(self, inputs: Tensor, shares: Tensor) -> Tensor:
        """The same with the knots' weights mixed by `shares`, [groups or B, knots]."""
        if shares.shape[0] < inputs.shape[0] or inputs.shape[0] == 1:
            return self.apply(inputs, [tf.tensordot(shares, k.value, 1) for k in self.kernels])

        def mixed(values: Tensor, kernel: Tensor) -> Tensor:
            outputs = tf.einsum("bi,kio->bko", values, kernel[:, :-1]) + kernel[:, -1]
            return tf.reduce_sum(outputs * shares[..., None], 1)

        return self._through(inputs, [kernel.value for kernel in self.kernels], mixed)

    def last_hidden(self, inputs: Tensor, shares: Tensor) -> Tensor:
        """What the last layer reads, with the knots mixed by `shares` [1, knots]."""
        kernels = [tf.tensordot(shares, kernel.value, 1) for kernel in self.kernels]
        return self._hidden(inputs, kernels, _grouped)

    def inherit(self, kernels: Sequence[Array]) -> None:
        """Becomes the function that the kernels of a block no wider than this one give.

        New units and new inputs get zero outgoing weights, so they change nothing.
        """
        for index, (kernel, old) in enumerate(zip(self.kernels, kernels, strict=True)):
            values = kernel.numpy()
            tail = 1 + self.skip * (index == len(self.kernels) - 1)
            values[:, :, : old.shape[2]] = 0
            values[:, : old.shape[1] - tail, : old.shape[2]] = old[:, :-tail]
            values[:, -tail:, : old.shape[2]] = old[:, -tail:]
            kernel.assign(values)

    def load_own_variables(self, store: Any) -> None:
        """As in Keras, but a first layer from format 1 lacks the inputs of a `Clock`."""
        kernels = [np.asarray(store[key]) for key in sorted(store.keys())]
        shapes = [list(kernel.shape) for kernel in kernels]
        if shapes:
            shapes[0][1] += CLOCK_INPUTS
        if shapes == [list(kernel.shape) for kernel in self.kernels]:
            self.inherit(kernels)
        else:
            super().load_own_variables(store)

    def _hidden(self, inputs: Tensor, kernels: Sequence[Tensor], dense: Any) -> Tensor:
        values = inputs * tf.math.rsqrt(1 + tf.square(inputs) / SQUASH)
        for kernel in kernels[:-1]:
            values = dense(values, kernel)
            values *= 1 + tf.tanh(values)  # Twice the SiLU of twice the input, and cheaper.
        return tf.concat([values, inputs[:, : self.skip]], 1) if self.skip else values

    def _through(self, inputs: Tensor, kernels: Sequence[Tensor], dense: Any) -> Tensor:
        return dense(self._hidden(inputs, kernels, dense), kernels[-1] * self._mask)


def _grouped(values: Tensor, kernel: Tensor) -> Tensor:
    groups, batch = kernel.shape[0], values.shape[0]
    if groups == 1:
        return tf.matmul(values, kernel[0, :-1]) + kernel[0, -1]
    values = tf.reshape(values, [groups, batch // groups, values.shape[1]])
    return tf.reshape(tf.matmul(values, kernel[:, :-1]) + kernel[:, -1:], [batch, kernel.shape[2]])
