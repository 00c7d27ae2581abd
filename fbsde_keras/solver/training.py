"""Training iterations on fresh paths, on one device or several."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array
from fbsde_keras.model.deep_fbsde import DeepFBSDE
from fbsde_keras.runtime import Tensor
from fbsde_keras.scheme import jumps
from fbsde_keras.scheme.noise import TRAINING
from fbsde_keras.solver.optimiser import Optimiser

CHUNK = 25


def learning_rate(peak: float, iteration: int, length: int) -> float:
    """A short warm-up, then a straight line down to zero."""
    return peak * min((iteration + 1) / (1 + length / 20), (length - iteration) / length)


class Trainer:
    """Steps a model's weights. Paths are numbered by the model's count, and so never repeat.

    Under a `tf.distribute` strategy each replica takes its own share of the batch. Every
    process then turns the mean gradient into the same step.
    """

    def __init__(
        self, model: DeepFBSDE, optimiser: Optimiser, batch: int, strategy: Any = None
    ) -> None:
        self.model, self.optimiser, self._strategy = model, optimiser, strategy
        replicas = strategy.num_replicas_in_sync if strategy else 1
        self._share = -(-batch // replicas)
        self.batch = self._share * replicas
        model.check_memory(self._share)
        if strategy:
            self._local = Compiled(self._gradients).function
            self._steps = Compiled(optimiser.steps).function
            self.chunk = tf.function(functools.partial(self._loop, self._together), autograph=False)
        else:
            self.chunk = Compiled(functools.partial(self._loop, self._alone), updates=True)
            self.chunk.trace(*self.arguments([]))

    def arguments(self, rates: Sequence[float]) -> tuple[Array, Array]:
        """For `chunk`: the learning rates, padded; their count, the first path and the seed."""
        padded = np.pad(np.array(rates, self.model.dtype), (0, CHUNK - len(rates)))
        return padded, np.array([len(rates), self.model.drawn.numpy(), self.model.seed], np.int64)

    def run(self, rates: Sequence[float]) -> Array:
        """Up to CHUNK iterations, one at each rate. Returns their mean squared mismatches."""
        table = np.asarray(self.chunk(*self.arguments(rates)), float)[: len(rates)]
        self.model.drawn.assign(self.model.drawn.numpy() + len(rates) * self.batch)
        jumps.check(table[:, -1].max())
        self.optimiser.realign()
        return table[:, :-1]

    def _loop(self, step: Callable[..., Tensor], rates: Tensor, numbers: Tensor) -> Tensor:
        def body(index: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
            row = step(rates[index], numbers[1] + index * self.batch, numbers[2])
            here = (tf.range(CHUNK, dtype=tf.int64) == index)[:, None]
            return index + 1, tf.where(here, tf.reshape(row, table.shape[1:]), table)

        first = (tf.zeros([], tf.int64), tf.zeros([CHUNK, self.model.equation.n + 1], rates.dtype))
        return tf.while_loop(
            lambda index, _: index < numbers[0], body, first, parallel_iterations=1
        )[1]

    def _gradients(self, first_path: Tensor, seed: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        paths = TRAINING + first_path + np.arange(self._share)
        slopes, mismatch, fault = self.model.gradients(paths, seed)
        return slopes, tf.reduce_mean(tf.square(mismatch), 0), tf.cast(fault, mismatch.dtype)

    def _apply(self, steps: list[Tensor], rate: Tensor) -> None:
        for weight, step in zip(self.model.trainable_weights, steps, strict=True):
            weight.value.assign_sub(rate * step, read_value=False)

    def _alone(self, rate: Tensor, first_path: Tensor, seed: Tensor) -> Tensor:
        slopes, loss, fault = self._gradients(first_path, seed)
        self._apply(self.optimiser.steps(slopes), rate)
        return tf.concat([loss, [fault]], 0)

    def _together(self, rate: Tensor, first_path: Tensor, seed: Tensor) -> Tensor:
        strategy = self._strategy

        def replica(first_path: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group
            slopes, loss, fault = self._local(
                first_path + tf.cast(index, tf.int64) * self._share, seed
            )
            # One flat tensor makes one message between devices.
            return tf.concat([tf.reshape(part, [-1]) for part in (*slopes, loss)], 0), fault[None]

        flat, faults = strategy.run(replica, (first_path, seed))
        shapes = [weight.shape for weight in self.model.trainable_weights]
        sizes = [int(np.prod(shape)) for shape in shapes]
        *parts, loss = tf.split(strategy.reduce("MEAN", flat, axis=None), [*sizes, -1])
        self._apply(
            self._steps([tf.reshape(*pair) for pair in zip(parts, shapes, strict=True)]), rate
        )
        return tf.concat([loss, [tf.reduce_max(strategy.gather(faults, 0))]], 0)
