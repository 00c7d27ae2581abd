"""The minimum-variance hedge, and a backtest of it."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.equation.layout import Loading, solve_psd
from fbsde_keras.equation.state import Point
from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import Array, brief, vector, whole
from fbsde_keras.model.deep_fbsde import MOST_STEPS
from fbsde_keras.model.endpoints import Endpoints
from fbsde_keras.results.paths import gather
from fbsde_keras.runtime import Tensor
from fbsde_keras.scheme.euler import Scheme
from fbsde_keras.scheme.noise import SIMULATION


class Backtest(NamedTuple):
    """Wealth less g(X_T) at the horizon, [paths, n], under three ways to trade the same paths."""

    hedge: Array
    delta: Array
    unhedged: Array


def components(equation: Equation, traded: Any) -> list[int]:
    """The traded components' indices, checked; by default all."""
    if traded is None:
        return list(range(equation.d))
    indices = vector("traded", traded)
    if not np.isin(indices, np.arange(equation.d)).all():
        raise ValueError(
            f"traded must list components of X, from 0 to {equation.d - 1}; got {brief(traded)}."
        )
    return np.unique(indices).astype(int).tolist()


def least_variance(equation: Equation, point: Point, traded: list[int]) -> Tensor:
    """The regression of dY on the traded part of dX, [B, n, d]."""
    rows = equation.rows
    # Pairs of how a unit of independent noise moves X, and how it moves Y.
    noises = [(equation.diffusion(point), point.z)] if equation.m else []
    for family, r in zip(equation.families, point.r, strict=True):
        root = tf.sqrt(family.rate(point))
        # Combinations of the nodes that are orthonormal under the law of the marks.
        mixing = np.linalg.cholesky(
            (family.interpolation.T * family.law.weights) @ family.interpolation
        )
        sizes = family.node_sizes(point)
        for column, row in zip(mixing.T, np.linalg.solve(mixing, family.projection), strict=True):
            values = sum(float(a) * size.values for a, size in zip(column, sizes, strict=True))
            loading = Loading(values * (root if sizes[0].diagonal else root[:, None]))
            noises.append((loading, tf.reduce_sum(r * row[:, None], 2) * root[:, None]))
    mask = np.isin(np.arange(equation.d), traded).astype(equation.dtype)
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


def backtest(
    endpoints: Endpoints, traded: list[int], paths: int, seed: int, steps: int
) -> Backtest:
    """Wealth starts at Y0, is financed as the driver says, and gains holdings . (dX - drift dt)."""
    equation, policy = endpoints.equation, endpoints.policy
    steps = whole("steps", steps, 1, MOST_STEPS)
    mask = np.isin(np.arange(equation.d), traded)

    def run(numbers: Tensor, seed: Tensor) -> dict[str, Tensor]:
        scheme = Scheme(equation, seed, SIMULATION + numbers, steps)

        def body(step: Tensor, carry: Any) -> Any:
            walker, accounts = carry
            point = policy.point(scheme.time(step), walker.x)
            delta = endpoints.gradient(point.t, point.x)["gradient"] * mask
            after, _ = scheme.forward(walker, point, step)
            gain = (after.x - walker.x - equation.mean_drift(point) * scheme.dt)[:, None]
            holdings = least_variance(equation, point, traded), delta, tf.zeros_like(delta)
            return after, [
                wealth
                - equation.driver(point._replace(y=wealth)) * scheme.dt
                + tf.reduce_sum(held * gain, 2)
                for wealth, held in zip(accounts, holdings, strict=True)
            ]

        price = tf.tile(policy.y0[None], [scheme.batch, 1])
        end, accounts = scheme.run(body, (scheme.start(equation.x0), [price] * 3))
        left = [wealth - equation.terminal(end.x) for wealth in accounts]
        return {**dict(zip(Backtest._fields, left, strict=True)), "fault": end.fault}

    return Backtest(
        **gather(Compiled(run), paths, seed, endpoints.chunk, 3 * equation.n, equation.dtype)
    )
