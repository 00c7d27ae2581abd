"""Corrects the value function over a box of starting states."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.scheme.noise import SURFACE
from fbsde_keras.solver.ladder import COMBINATIONS, Mapper
from fbsde_keras.solver.sampling import Sampler


def calibrate(sampler: Sampler, base: int, paths: int, mapper: Mapper) -> None:
    """Regresses extrapolated samples of Y(0, x) on the value block's last hidden layer.

    This takes the training grid's bias, and the noise that training left, out of Y(0, x).
    """
    policy, n = sampler.policy, sampler.equation.n

    def moments(first: int) -> Array:
        x = sampler(first, 1, span=(0, 0)).x
        fine, finer = (sampler(first, base * k, 4 // k).value for k in (2, 4))
        hidden, value = policy.start_features(tf.constant(x, policy.dtype))
        target = COMBINATIONS[0, 1] * fine + COMBINATIONS[0, 2] * finer - value.numpy()
        columns = np.hstack([hidden.numpy(), target])
        return columns.T @ columns

    firsts = range(SURFACE, SURFACE + paths, sampler.batch)
    products: Any = sum(mapper(moments, firsts)) / (len(firsts) * sampler.batch)
    strengths, directions = np.linalg.eigh(products[:-n, :-n])
    kept = strengths > 1e-7 * strengths[-1]
    whitening = directions[:, kept] / np.sqrt(strengths[kept])
    fits = whitening.T @ products[:-n, -n:]
    # Each direction counts only as far as it stands out from the sampling noise.
    noise = np.diag(products)[-n:] / (len(firsts) * sampler.batch)
    shrunk = fits * np.maximum(0, 1 - 2 * noise / np.maximum(fits**2, 1e-300))
    policy.correct_start(whitening @ shrunk)
