"""The local size of Y, for problems whose value lies in rare events.

There Y spans many powers of ten, and a block that is accurate for the largest values is only
noise for the usual ones. So each block's output is multiplied by an envelope: a function of t and
x that is fitted to the wide pilot's paths. In a far tail, training refines it.
"""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import optimize

from fbsde_keras.errors import Array
from fbsde_keras.networks.blocks import Block
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.proposal import Proposal

FLOOR = 0.05  # Of the size at the start. Below that, errors in Y no longer matter.
WIDTH = 48  # Random hidden units. The envelope need only be right to a factor of two or three.
GAIN = 0.5  # Of what training adds. The other blocks must be able to keep up with it.
STEEPEST = 20.0  # The most that one state counts for in training, over a usual one.
MOST_ITERATIONS = 60
RIDGE = 1e-6  # Keeps the fit from bending to single paths.


@dataclasses.dataclass(frozen=True, eq=False)
class Tails:
    """What is known of a problem's rare events.

    Attributes:
        proposal: The law that training and estimation draw paths from.
        r_units: For each family, the size of R's coefficients, [stored rows, basis, sources].
        median: Of the payoff, [n].
        beyond: What the tables of marks leave out of Y0, [n].
        t, x: States on the proposal's paths, [S, 1] and [S, d].
        sizes: At each, a sample whose mean is the envelope there, [S, n].
        weights: The paths' weights at those states, [S].
    """

    proposal: Proposal
    r_units: list[Array]
    median: Array
    beyond: Array
    t: Array
    x: Array
    sizes: Array
    weights: Array


class Envelope(keras.layers.Layer):
    """The exponential of a block with random hidden layers, capped at the largest size seen."""

    def __init__(self, inputs: int, skip: int, n: int, dtype: Any) -> None:
        super().__init__(dtype=dtype, name="envelope", trainable=False)
        sizes, random = [inputs, WIDTH, WIDTH, n], np.random.default_rng(0)
        self.block = Block(sizes, 1, random, (skip, n), dtype=dtype, name="block", trainable=False)
        self.cap = self.add_weight((n,), "zeros", trainable=False, name="cap")
        self.built = True

    def at(self, inputs: Tensor, learned: Tensor) -> Tensor:
        """[B, n], from the value block's inputs and what training adds to the logarithm."""
        logarithm = self.block.apply(inputs, [kernel.value for kernel in self.block.kernels])
        return FLOOR + tf.exp(tf.minimum(logarithm + GAIN * learned, self.cap.value))

    def fit(self, inputs: Tensor, tails: Tails) -> None:
        """Sets the last layer. `inputs` are those at the states in `tails`."""
        hidden = self.block.last_hidden(inputs, tf.ones([1, 1], self.dtype)).numpy().astype(float)
        features = np.column_stack([hidden, np.ones(len(hidden))])
        last = np.column_stack(
            [_regression(features, each, tails.weights) for each in tails.sizes.T]
        )
        self.block.kernels[-1].assign(last[None].astype(self.dtype))
        self.cap.assign(np.log(tails.sizes.max(0) + FLOOR).astype(self.dtype))


def envelope_loss(envelope: Tensor, sizes: Tensor, weights: Tensor) -> Tensor:
    """A term with the gradient of `_regression`'s loss, for training. All are [B, n]."""
    slope = (1 - (sizes + FLOOR) / envelope) * (1 + weights * envelope)
    slope = tf.stop_gradient(tf.clip_by_value(slope, -STEEPEST, STEEPEST))
    return tf.reduce_sum(slope * tf.math.log(envelope)) / envelope.shape[0]


def _regression(features: Array, sizes: Array, weights: Array) -> Array:
    """The coefficients for which exp(features @ coefficients) is the mean of the sizes.

    The loss is a gamma regression's, which weighs relative errors equally at every size, plus a
    weighted Poisson regression's, which punishes too large an envelope on paths that count.
    """
    count, unit, targets = len(sizes), np.eye(features.shape[1]), sizes + FLOOR

    def fitted(coefficients: Array) -> tuple[Array, Array]:
        """The envelope, and the part of it that is above the floor."""
        above = np.exp(np.minimum(features @ coefficients, 100))
        return FLOOR + above, above / (FLOOR + above)

    def loss(coefficients: Array) -> tuple[float, Array]:
        mean, share = fitted(coefficients)
        terms = targets / mean + np.log(mean) + weights * (mean - targets * np.log(mean))
        slopes = (1 - targets / mean) * (1 + weights * mean) * share
        value = terms.mean() + RIDGE * coefficients @ coefficients / 2
        return value, features.T @ slopes / count + RIDGE * coefficients

    def curvature(coefficients: Array) -> Array:
        mean, share = fitted(coefficients)
        information = (np.maximum(targets / mean, 1) + weights * mean) * share**2
        return (features.T * information) @ features / count + RIDGE * unit

    options = {"gtol": 1e-3, "maxiter": MOST_ITERATIONS}
    return optimize.minimize(
        loss, 0 * unit[0], (), "trust-exact", True, curvature, options=options
    ).x
