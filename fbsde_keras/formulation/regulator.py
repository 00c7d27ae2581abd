"""The linear feedback around the best paths without noise, where the blocks need that help.

A heavy penalty makes the best policy undo any deviation far faster than the horizon. Blocks can't
learn so large a gain from nothing, since every small error in u then swamps Y. So they start from
the solution of the problem's linear-quadratic approximation, and learn only what that misses.
Nor would they learn when to give up one peak for another, which pays on a few paths alone.

The path comes from Newton's method on all steps at once, and each turn is a Riccati recursion.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg

from fbsde_keras import runtime
from fbsde_keras.errors import Array
from fbsde_keras.networks.guide import Regulator, Regulators
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.layout import Rows
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.timeline import CLOSEST

STIFF = 8  # The feedback's fastest rate times the horizon. Up to this, even steps can follow it.
MOST_COOLING = 12  # In temperatures. The best policy takes a lower peak on under 1e-5 of its paths.
DISTINCT = 0.05  # Two courses of u that are nearer than this are on the same peak.
MOST_VARIABLES = 64  # Of x and u together. The tables grow as the square of that.
# Steps are even, and then shrink geometrically through the closing part of the horizon.
EVEN_STEPS, CLOSING_STEPS, CLOSING = 120, 96, 1 / 16
MOST_TURNS, SETTLED = 40, 1e-3  # Newton's method is done when it moves u by this part of its size.
SWEEPS = 3  # Of Picard's iteration. Each carries the control one link along a chain of components.


class _Path(NamedTuple):
    """X and the adjoint at J + 1 nodes, and u on the J steps between them."""

    x: Array
    y: Array
    u: Array


class _Expansion(NamedTuple):
    """On each step. Slopes and H's curvature are in the variables (x, u)."""

    drift: Array
    drift_slope: Array
    reward: Array
    reward_slope: Array
    curvature: Array
    covariance: Array


def find_regulators(equation: Adjoint, starts: Sequence[Array]) -> tuple[Regulators, int] | None:
    """From constant controls on the objective's peaks; and which of those is the best.

    None if the blocks need no help, or if the approximation fails.
    """
    loadings = [equation.terms["diffusion"], *(family.size_term for family in equation.families)]
    only_pushes = "u" in equation.terms["drift"].reads and not any("u" in v.reads for v in loadings)
    small = equation.d + equation.controls <= MOST_VARIABLES
    if not (equation.learned_controls and only_pushes and small):
        return None
    even = np.linspace(0, 1 - CLOSING, EVEN_STEPS, endpoint=False)
    closing = 1 - np.geomspace(CLOSING, CLOSEST, CLOSING_STEPS)
    times = equation.horizon * np.concatenate([even, closing, [1]])
    found = [_settled(equation, times, start) for start in starts]
    if not all(found):
        return None
    peaks = [each for each in found if each]
    first = int(np.argmax([each.value[0] for each in peaks]))
    best, kept, temperature = peaks[first], [peaks[first]], 1.0
    for other in peaks:
        if all(_distance(times, other.u[:-1], v.u[:-1]) > DISTINCT for v in kept):
            heat = _temperature(equation, times, best, other)
            if best.value[0] - other.value[0] < MOST_COOLING * heat:
                kept, temperature = [*kept, other], heat
    if len(kept) == 1 and best.rates.max() * equation.horizon < STIFF:
        return None
    return Regulators(times, tuple(kept), temperature), first


def _settled(equation: Adjoint, times: Array, start: Array) -> Regulator | None:
    """Newton's method, with shorter moves whenever they stop shrinking."""
    path, last_move, share = _first_path(equation, times, start), np.inf, 1.0
    for turn in range(MOST_TURNS):
        try:
            found = _newton(equation, times, path)
        except (linalg.LinAlgError, ValueError):  # H is not concave there, or not finite.
            return None
        move = _distance(times, found.u[:-1], path.u)
        # u is at rest; or it is on its way to zero, where no relative move is ever small.
        if turn > 0 and (move <= SETTLED or np.abs(found.u).max() <= SETTLED * np.abs(start).max()):
            return found
        share, last_move = share / 2 if move > last_move else min(1, 1.5 * share), move
        aims = found.x, found.y, found.u[:-1]
        path = _Path(*(old + share * (new - old) for old, new in zip(path, aims, strict=True)))
    return None


def _distance(times: Array, first: Array, second: Array) -> float:
    """Between two courses of u, relative to their size."""
    apart, size = (
        np.abs(v).max(1) @ np.diff(times) for v in (first - second, abs(first) + abs(second))
    )
    return float(apart / (size + 1e-300))


def _temperature(equation: Adjoint, times: Array, best: Regulator, other: Regulator) -> float:
    """In the way that parts two peaks: the noise's variance over how cheaply u pushes."""
    d, way = equation.d, (best.y - other.y)[:-1]
    local = _expand(equation, times, _Path(best.x, best.y, best.u[:-1]))
    force = np.einsum("jd,jdk->jk", way, local.drift_slope[..., d:])
    ease = np.einsum("jk,jkl,jl->j", force, np.linalg.pinv(-local.curvature[:, d:, d:]), force)
    noise = np.einsum("ja,jab,jb->j", way, local.covariance, way)
    return float(noise @ np.diff(times) / (ease @ np.diff(times) + 1e-300))


def _first_path(equation: Adjoint, times: Array, control: Array) -> _Path:
    """Roughly where a constant control leads, so that Newton's method starts on its peak."""
    x, u = np.tile(equation.x0, (len(times), 1)), np.tile(control, (len(times) - 1, 1))
    for _ in range(SWEEPS):
        t, at, held = (tf.constant(v, equation.dtype) for v in (times[:-1, None], x[:-1], u))
        drift = equation.mean_drift(Point(t, at, u=equation.bounded(held))) + 0 * at
        x[1:] = equation.x0 + np.cumsum(drift.numpy() * np.diff(times)[:, None], 0)
    return _Path(x, 0 * x, u)


def _newton(equation: Adjoint, times: Array, path: _Path) -> Regulator:
    """The best policy of the problem as it is expanded around the path."""
    d, lengths, local = equation.d, np.diff(times), _expand(equation, times, path)
    slope, bend = (each[0] for each in _with_jacobian(equation, equation.terminal, path.x[-1:]))
    slopes, bends = [slope], [bend]
    pushes: list[Array] = []
    gains: list[Array] = []
    moves = np.eye(d, d + equation.controls) + local.drift_slope * lengths[:, None, None]
    gaps = path.x[:-1] + local.drift * lengths[:, None] - path.x[1:]
    for step in reversed(range(len(lengths))):
        move, dt = moves[step], lengths[step]
        first = local.reward_slope[step] * dt + move.T @ (slope + bend @ gaps[step])
        second = local.curvature[step] * dt + move.T @ bend @ move
        room = equation.low - path.u[step], equation.high - path.u[step]
        push, gain = _best_step(first[d:], second[d:, d:], second[d:, :d], *room)
        along = np.vstack([np.eye(d), gain])
        slope, bend = along.T @ (first + second[:, d:] @ push), along.T @ second @ along
        for found, value in ((slopes, slope), (bends, bend), (pushes, push), (gains, gain)):
            found.insert(0, value)
    offsets, changes = [np.zeros(d)], []
    for move, gap, push, gain in zip(moves, gaps, pushes, gains, strict=True):
        changes.append(push + gain @ offsets[-1])
        offsets.append(move @ np.append(offsets[-1], changes[-1]) + gap)
    u = np.clip(path.u + changes, equation.low, equation.high)
    y = slopes + np.einsum("jab,jb->ja", bends, offsets)
    pulls = local.drift_slope[..., d:]
    rates = np.abs(np.linalg.eigvals(pulls @ np.array(gains))).max(1)
    # The change in each component of Y that would move u by its own size.
    costs = np.abs(np.diagonal(local.curvature[:, d:, d:], 0, 1, 2))
    size = np.sqrt(lengths @ np.square(u) / times[-1])
    with np.errstate(all="ignore"):
        y_units = np.median(np.fmin.reduce((costs * size)[:, None] / np.abs(pulls), 2), 0)
    u, gain = np.vstack([u, u[-1:]]), np.array([*gains, gains[-1]])
    earned = (local.reward + np.einsum("jab,jab->j", local.covariance, bends[1:]) / 2) * lengths
    last = equation.terminal_reward(tf.constant(path.x[-1:], equation.dtype)).numpy().item()
    value = last + np.append(np.cumsum(earned[::-1])[::-1], 0)
    return Regulator(path.x + offsets, value, y, np.array(bends), u, gain, rates, y_units)


def _best_step(
    slope: Array, bend: Array, cross: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """The change in u, and its gain in x. A control that presses on its bound has no gain."""
    free = ~(((low >= 0) & (slope < 0)) | ((high <= 0) & (slope > 0)))
    both = np.zeros((len(slope), 1 + cross.shape[1]))
    if free.any():
        factor = linalg.cho_factor(-bend[np.ix_(free, free)])
        both[free] = linalg.cho_solve(factor, np.column_stack([slope, cross])[free])
    return both[:, 0], both[:, 1:]


def _expand(equation: Adjoint, times: Array, path: _Path) -> _Expansion:
    d, both = equation.d, np.hstack([path.x[:-1], path.u])
    middles = (times[:-1, None] + times[1:, None]) / 2

    def per_row(values: Array, like: Tensor) -> Tensor:
        return tf.constant(np.repeat(values, len(like) // len(values), 0), like.dtype)

    def point(v: Tensor) -> Point:
        # A control on its bound keeps its slope.
        u = v[:, d:] + tf.stop_gradient(equation.bounded(v[:, d:]) - v[:, d:])
        return Point(per_row(middles, v), v[:, :d], u=u)

    def drift(v: Tensor) -> Tensor:
        return equation.mean_drift(point(v)) + 0 * v[:, :d]

    def reward(v: Tensor) -> Tensor:
        return equation.reward(point(v))

    def hamiltonian(v: Tensor) -> Tensor:
        return reward(v) + tf.reduce_sum(drift(v) * per_row(path.y[1:], v), 1, keepdims=True)

    sigma = np.asarray(equation.diffusion(point(tf.constant(both, equation.dtype))).matrix(), float)
    earned, reward_slope = _with_jacobian(equation, reward, both)
    return _Expansion(
        *_with_jacobian(equation, drift, both),
        earned[:, 0],
        reward_slope[:, 0],
        _with_jacobian(equation, lambda v: runtime.gradient(hamiltonian, v), both)[1],
        np.broadcast_to(sigma @ sigma.swapaxes(1, 2), (len(both), d, d)),
    )


def _with_jacobian(
    equation: Adjoint, function: Callable[[Tensor], Tensor], at: Array
) -> tuple[Array, Array]:
    """A function's values [B, k] at rows, and their gradients [B, k, columns]."""
    points = tf.constant(at, equation.dtype)
    values = function(points)
    rows = Rows(values.shape[1])
    slopes = runtime.gradient(lambda v: rows.own(function(v)), rows.copies(points))
    return np.asarray(values, float), np.asarray(rows.stack(slopes), float)
