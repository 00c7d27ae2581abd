"""Training iterations on fresh paths, on one device or several."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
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
            self._local, self._steps = (
                runtime.compiled(self._gradients),
                runtime.compiled(optimiser.steps),
            )
            self.step = tf.function(self._together, autograph=False)
        else:
            self.step = runtime.compiled(self._alone)
        self._traced = self.step.get_concrete_function(tf.TensorSpec([2], tf.float64))

    def run(self, rates: Sequence[float]) -> Array:
        """One iteration at each learning rate. Returns their mean squared mismatches, [., n]."""
        drawn = int(self.model.drawn.numpy())
        inputs = tf.unstack(np.column_stack([rates, drawn + self.batch * np.arange(len(rates))]))
        table = tf.stack([self._traced(pair) for pair in inputs]).numpy().astype(float)
        self.model.drawn.assign(drawn + len(rates) * self.batch)
        jumps.check(table[:, -1].max())
        self.optimiser.realign()
        return table[:, :-1]

    def _gradients(self, first_path: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        paths = TRAINING + tf.cast(first_path, tf.int64) + np.arange(self._share)
        slopes, mismatch, fault = self.model.gradients(paths)
        return slopes, tf.reduce_mean(tf.square(mismatch), 0), tf.cast(fault, mismatch.dtype)

    def _apply(self, steps: list[Tensor], rate: Tensor) -> None:
        for weight, step in zip(self.model.trainable_weights, steps, strict=True):
            weight.value.assign_sub(tf.cast(rate, step.dtype) * step, read_value=False)

    def _alone(self, inputs: Tensor) -> Tensor:
        slopes, loss, fault = self._gradients(inputs[1])
        self._apply(self.optimiser.steps(slopes), inputs[0])
        return tf.concat([loss, [fault]], 0)

    def _together(self, inputs: Tensor) -> Tensor:
        strategy = self._strategy

        def replica(first_path: Tensor) -> tuple[Tensor, Tensor]:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group
            slopes, loss, fault = self._local(first_path + tf.cast(index, tf.float64) * self._share)
            # One flat tensor makes one message between devices.
            return tf.concat([tf.reshape(part, [-1]) for part in (*slopes, loss)], 0), fault[None]

        flat, faults = strategy.run(replica, (inputs[1],))
        shapes = [weight.shape for weight in self.model.trainable_weights]
        sizes = [int(np.prod(shape)) for shape in shapes]
        *parts, loss = tf.split(strategy.reduce("MEAN", flat, axis=None), [*sizes, -1])
        self._apply(
            self._steps([tf.reshape(*pair) for pair in zip(parts, shapes, strict=True)]), inputs[0]
        )
        return tf.concat([loss, [tf.reduce_max(strategy.gather(faults, 0))]], 0)
