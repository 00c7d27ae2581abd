"""A small simulation before training, which sets the scales and the first Y0."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.adjoint import Adjoint
from fbsde_keras.equation.state import Point
from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.model.first_control import first_control
from fbsde_keras.runtime import Tensor, finite
from fbsde_keras.scheme import jumps
from fbsde_keras.scheme.euler import Scheme
from fbsde_keras.scheme.noise import PILOT


class Scales(NamedTuple):
    """Typical values, which make training independent of the problem's units.

    Attributes:
        x_mean, x_std: Of X over time and paths, [d].
        g_mean, g_std: Of g(X) likewise, [n].
        slope: The mean gradient of g at the end, [stored rows, d].
        index_std: The spread of slope . X, [stored rows].
        y0: A first guess, [n].
        level: The value function's level at t = 0, [n]; at first, the same guess.
        y_std: How far Y strays from a blend of `level` and g, [n]. Zero if it never moved.
        spread: The spread of Y over paths alone, [n].
        rates: Each source's mean rate, [l].
        u_mean, u_std: A good constant control and a range around it, [controls].
        first_step: The part of the horizon within which the value function bends to meet Y0.
    """

    x_mean: Any
    x_std: Any
    g_mean: Any
    g_std: Any
    slope: Any
    index_std: Any
    y0: Any
    level: Any
    y_std: Any
    spread: Any
    rates: Any
    u_mean: Any
    u_std: Any
    first_step: Any


def pilot(equation: Equation, seed: int, steps: int) -> Scales:
    """Simulates with Y = g(X) plus a trend, on a finer grid if this one is unstable."""
    first = min(256, max(min(steps, 8), equation.fewest_steps))
    for grid in sorted({first, max(first, 32), 256}):
        try:
            with np.errstate(all="ignore"):
                scales = _pilot(equation, seed, grid)
        except jumps.RateError:
            if grid == 256:
                raise
            continue
        if scales is not None:
            return scales
    raise DivergenceError(
        "X, the driver or the terminal value is not finite on simulated paths, even with 256 "
        "steps. Look for a log, root or division that X can push out of its range (guard it with "
        "ops.maximum), or for dynamics that explode before the horizon."
    )


def _pilot(equation: Equation, seed: int, steps: int) -> Scales | None:
    batch = int(np.clip(2**22 // (equation.breadth * steps), 32, 1024))
    scheme = Scheme(equation, seed, PILOT + np.arange(batch), steps)
    n, dtype = equation.n, equation.dtype
    u_mean = u_std = np.zeros(equation.controls)
    if isinstance(equation, Adjoint):
        u_mean, u_std = first_control(equation, seed)
    trend = np.zeros((steps, n))

    def guess(t: Tensor, x: Tensor, reads: set[str]) -> Point:
        u = tf.tile(tf.constant(u_mean[None], dtype), [x.shape[0], 1])
        point = Point(t, x, u=u)
        if reads - {"u"}:
            step = tf.cast(tf.round(t[:, 0] / scheme.dt), tf.int32)
            y = equation.terminal(x) + tf.gather(trend.astype(dtype), step)
            point = equation.at_rest(t, x, y, u)
        if reads & {"z", "r"}:
            slope = equation.jacobian(equation.terminal, x)
            z, r = equation.exposures(equation.complete(point), slope)
            point = point._replace(z=z, r=r)
        return equation.complete(point)

    found = None
    # Each pass carries Y one link further along a chain of components that feed each other.
    for turn in range(3 if "y" in equation.driver_reads | equation.forward_reads else 1):
        if turn == 0 or ("y" in equation.forward_reads and trend.any()):
            end, x, *_ = scheme.paths(lambda t, x: guess(t, x, equation.forward_reads))
            jumps.check(end.fault)
        point = guess(scheme.times(), x, equation.driver_reads | equation.forward_reads)
        y = _to_go(equation, point, end.x)
        scales = _summary(equation, point, end.x, y, u_mean, u_std)
        if not all(np.isfinite(np.asarray(value, dtype)).all() for value in scales):
            break
        if found is None or (found.y_std == 0).any():
            found = scales
        if (scales.y_std > 0).all():
            break
        trend = (y - equation.terminal(end.x).numpy()).mean(1)
    if found is None or "y" not in equation.driver_reads or equation.fewest_steps < 4:
        return found
    # A driver that is steep in Y can compound to a size that one pass gives no hint of.
    for _ in range(50):
        fed = equation.complete(point._replace(y=tf.constant(y.reshape(-1, n), dtype)))
        before, y = y, _to_go(equation, fed, end.x)
        if np.abs(y - before).max() < 0.01 * np.abs(y).max() < np.inf:
            scales = _summary(equation, point, end.x, y, u_mean, u_std)
            return scales if (scales.y_std > 4 * found.y_std).any() else found
    return found


def _to_go(equation: Equation, point: Point, last: Tensor) -> Array:
    """g(X_T) plus the integral of f from each step on, [steps, B, n]."""
    driver = equation.driver(point).numpy().astype(float).reshape(-1, last.shape[0], equation.n)
    remaining = np.cumsum(driver[::-1], 0)[::-1] * (equation.horizon / len(driver))
    return equation.terminal(last).numpy() + remaining


def _summary(
    equation: Equation, point: Point, last: Tensor, y: Array, u_mean: Array, u_std: Array
) -> Scales:
    seen = tf.concat([point.x, last], 0)
    x, g = seen.numpy(), finite(equation.terminal(seen)).numpy()
    slope = equation.jacobian(equation.terminal, last).numpy().mean(0, dtype=float)
    x_mean, g_mean = x.mean(0, dtype=float), g.mean(0, dtype=float)
    elapsed = (np.arange(len(y)) / len(y))[:, None, None]
    strays = y - (1 - elapsed) * y[0].mean(0) - elapsed * g[: -last.shape[0]].reshape(y.shape)
    y_std = np.maximum(np.sqrt(np.square(strays).mean((0, 1))), y.std((0, 1)))
    rates = [np.asarray(family.rate(point), float).mean(0) for family in equation.families]
    return Scales(
        x_mean,
        _unit(x),
        g_mean,
        _unit(g),
        slope,
        _unit(tf.matmul(seen, slope.astype(x.dtype), transpose_b=True).numpy()),
        y[0].mean(0),
        y[0].mean(0),
        y_std,
        np.maximum(y[0].std(0), 0.1 * y_std),
        np.maximum(np.concatenate([[], *rates]), 1e-2 / equation.horizon),
        u_mean,
        u_std,
        1.0,
    )


def _unit(values: Array) -> Array:
    """A positive scale for each column: its spread, or its size if it hardly moves."""
    size, std = np.abs(values.mean(0, dtype=float)), values.std(0, dtype=float)
    return np.where(std > 1e-6 * size, std, np.where(size > 0, size, 1.0))
