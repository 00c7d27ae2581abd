"""The minimum-variance hedge."""

import tensorflow as tf

from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.layout import solve_psd
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor


def least_variance(equation: Equation, point: Point, mask: Tensor) -> Tensor:
    """The regression of dY on the part of dX where `mask` [d] is 1, [B, n, d]."""
    rows = equation.rows
    # Pairs of how a unit of independent noise moves X, and how it moves Y.
    noises = [(equation.diffusion(point), point.z)] if equation.m else []
    for family, r in zip(equation.families, point.r, strict=True):
        noises += family.noises(point, r)
    if not noises:
        return tf.zeros([point.x.shape[0], rows.n, equation.d], equation.dtype)
    if all(loading.diagonal for loading, _ in noises):
        covariance = sum(loading.pull(exposure) for loading, exposure in noises)
        variance: Tensor = sum(tf.square(loading.values) for loading, _ in noises)
        return rows.full(tf.math.divide_no_nan(covariance, variance[:, None]) * mask)
    matrices = [loading.matrix() * mask[:, None] for loading, _ in noises]
    covariance = sum(
        tf.matmul(e, m, transpose_b=True) for m, (_, e) in zip(matrices, noises, strict=True)
    )
    return solve_psd(sum(tf.matmul(m, m, transpose_b=True) for m in matrices), covariance)
