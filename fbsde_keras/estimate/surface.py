"""Corrects the value function over a box of starting states."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.estimate.ladder import COMBINATIONS, VALUE, Ladder, Mapper
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import SURFACE

# The same weights also move Y at later times, where nothing is fitted. With this penalty on that,
# no correction grows there by more than 1 / (2 sqrt(LATER)), which is 2.5.
LATER = 0.04


def calibrate(sampler: ValueSampler, ladder: Ladder, paths: int, mapper: Mapper) -> None:
    """Regresses extrapolated samples of Y(0, x) on the value block's last hidden layer.

    This takes the training grid's bias, and the noise that training left, out of Y(0, x).
    """
    policy, n = sampler.policy, sampler.equation.n

    def moments(first: int) -> Array:
        begun = sampler(first, ladder.grids[0], span=(0, 0))
        fine, finer = (sampler(first, g, begun.x, settled=True).value for g in ladder.grids[1:])
        start = tf.constant(begun.x, policy.dtype)
        hidden, value = policy.start_features(0, start)
        target = COMBINATIONS[VALUE, 1] * fine + COMBINATIONS[VALUE, 2] * finer - value.numpy()
        target /= policy.envelope(tf.zeros_like(start[:, :1]), start).numpy()
        columns = np.hstack([hidden.numpy(), target])[begun.running]
        return columns.T @ columns

    firsts = range(SURFACE, SURFACE + paths, sampler.batch)
    products: Any = sum(mapper(moments, firsts)) / (len(firsts) * sampler.batch)
    gram = products[:-n, :-n] + LATER * _later_products(sampler, ladder.grids[0])
    strengths, directions = np.linalg.eigh(gram)
    kept = strengths > 1e-7 * strengths[-1]  # Weaker ones are float32's rounding.
    whitening = directions[:, kept] / np.sqrt(strengths[kept])
    fits = whitening.T @ products[:-n, -n:]
    # Each direction counts only as far as it stands out from the sampling noise.
    noise = np.diag(products)[-n:] / (len(firsts) * sampler.batch)
    shrunk = fits * np.maximum(0, 1 - 2 * noise / np.maximum(fits**2, 1e-300))
    policy.correct_start(whitening @ shrunk)


def _later_products(sampler: ValueSampler, grid: Grid) -> Array:
    """The features' mean products along paths, at each quarter of the grid."""
    policy, rows = sampler.policy, []
    for stop in grid.steps * np.arange(1, 4) // 4:
        x = tf.constant(sampler(SURFACE, grid, span=(0, stop)).x, policy.dtype)
        rows.append(policy.start_features(float(grid.nodes[stop]), x)[0].numpy())
    features = np.vstack(rows).astype(float)
    return features.T @ features / len(features)
