"""Several training steps in one call, on one device or under a strategy."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor


class Trainable(Protocol):
    """What a loop needs of `DeepFBSDE`."""

    trainable_weights: list[Any]

    @property
    def data(self) -> list[Data]: ...

    @property
    def y0(self) -> Tensor: ...

    def gradients(self, paths: Tensor) -> Any: ...

    def descend(
        self, data: Tensor, optimizer: Any, gradients: Callable | None = None
    ) -> Tensor: ...


class Loop:
    """Up to `most` of a model's training steps. Alone, they are one XLA program.

    Under a `tf.distribute` strategy only each replica's gradient is, since XLA can't span the
    messages between devices.
    """

    def __init__(self, model: Trainable, optimizer: Any, most: int, strategy: Any = None) -> None:
        self._most, self._like = most, tf.zeros([most, *model.y0.shape], model.y0.dtype).numpy()
        if not optimizer.built:
            optimizer.build(model.trainable_weights)
        if strategy is None:
            steps = self._repeating(lambda paths: model.descend(paths, optimizer))
            self.program: Any = Compiled(steps, model.data)
            return
        gradients = tf.function(model.gradients, jit_compile=True, autograph=False)

        def together(paths: Tensor) -> Tensor:
            each = strategy.run(lambda own: model.descend(own, optimizer, gradients), (paths,))
            return strategy.experimental_local_results(each)[0]

        self.program = tf.function(self._repeating(together), autograph=False)

    def arguments(self, batches: Array) -> tuple[Array, Array]:
        """For `program`: the batches, padded so that any number of them has one shape."""
        padded = np.pad(batches, [(0, self._most - len(batches)), (0, 0)])
        return padded, np.array(len(batches), np.int32)

    def __call__(self, batches: Array) -> Array:
        """A step on each batch of path numbers. Returns their mean squared mismatches, [., n]."""
        return np.asarray(self.program(*self.arguments(batches)), float)[: len(batches)]

    def _repeating(self, step: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        most, like = self._most, self._like

        def steps(batches: Tensor, count: Tensor) -> Tensor:
            def body(index: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
                errors = tf.reshape(step(batches[index]), like.shape[1:])
                return index + 1, tf.where((tf.range(most) == index)[:, None], errors, table)

            first = (0, tf.constant(like))
            return tf.while_loop(lambda i, _: i < count, body, first, parallel_iterations=1)[1]

        return steps
