"""The local size of Y, for problems whose value lies in rare events.

There Y spans many powers of ten, and a block that is accurate for the largest values is only
noise for the usual ones. So each block's output is multiplied by an envelope: a function of t and
x that is fitted to the wide pilot's paths, and that training leaves alone.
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
RIDGE = 1e-5  # Keeps the fit from bending to single paths.


@dataclasses.dataclass(frozen=True, eq=False)
class Tails:
    """What is known of a problem's rare events.

    Attributes:
        proposal: The law that training and estimation draw paths from.
        r_units: For each family, the size of R's coefficients, [stored rows, basis, sources].
        beyond: What the tables of marks leave out of Y0, [n].
        t, x: States on the proposal's paths, [S, 1] and [S, d].
        sizes: At each, a sample whose mean is the envelope there, [S, n].
    """

    proposal: Proposal
    r_units: list[Array]
    beyond: Array
    t: Array
    x: Array
    sizes: Array


class Envelope(keras.layers.Layer):
    """The exponential of a block with random hidden layers, capped at the largest size seen."""

    def __init__(self, inputs: int, skip: int, n: int, dtype: Any) -> None:
        super().__init__(dtype=dtype, name="envelope", trainable=False)
        sizes, random = [inputs, WIDTH, WIDTH, n], np.random.default_rng(0)
        self.block = Block(sizes, 1, random, (skip, n), dtype=dtype, name="block", trainable=False)
        self.cap = self.add_weight((n,), "zeros", trainable=False, name="cap")
        self.built = True

    def at(self, inputs: Tensor) -> Tensor:
        """[B, n], from the value block's inputs."""
        logarithm = self.block.apply(inputs, [kernel.value for kernel in self.block.kernels])
        return tf.exp(tf.clip_by_value(logarithm, np.log(FLOOR), self.cap.value))

    def fit(self, inputs: Tensor, sizes: Array) -> None:
        """Sets the last layer by gamma regression, which weighs relative errors at every size."""
        hidden = self.block.first_hidden(inputs).numpy().astype(float)
        features = np.column_stack([hidden, np.ones(len(hidden))])
        last = np.column_stack([_gamma_regression(features, each + FLOOR) for each in sizes.T])
        self.block.kernels[-1].assign(last[None].astype(self.dtype))
        self.cap.assign(np.log(sizes.max(0) + FLOOR).astype(self.dtype))


def _gamma_regression(features: Array, sizes: Array) -> Array:
    """The weights for which exp(features @ weights) is the mean of the sizes."""
    count, unit = len(sizes), np.eye(features.shape[1])

    def ratios(weights: Array) -> Array:
        return np.exp(np.minimum(np.log(sizes) - features @ weights, 100))

    def loss(weights: Array) -> tuple[float, Array]:
        each = ratios(weights)
        value = (each + features @ weights).mean() + RIDGE * weights @ weights / 2
        return value, features.T @ (1 - each) / count + RIDGE * weights

    def curvature(weights: Array) -> Array:
        return (features.T * ratios(weights)) @ features / count + RIDGE * unit

    start = unit[-1] * np.log(sizes.mean())
    options = {"gtol": 1e-3, "maxiter": 50}
    return optimize.minimize(loss, start, (), "trust-exact", True, curvature, options=options).x
