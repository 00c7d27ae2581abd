"""How far a control is from the best one, judged by the Hamiltonian along its paths."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.errors import Array
from fbsde_keras.formulation.hamiltonian import Hamiltonian
from fbsde_keras.runtime import Tensor

NUDGE = 0.01  # Of the range of u: a step short enough to show H's curvature.
GROUP = 8  # Controls whose cross-curvatures are found. Those of different groups count as none.
LONGEST_STEP = 4.0  # In the range of u, where H has too little curvature to say how far to go.


class Distance(NamedTuple):
    """Of a policy from the best one.

    Attributes:
        relative: In L2 along paths.
        loss: The reward that it misses in a unit of time.
    """

    relative: float
    loss: float


def shortfall(hamiltonian: Hamiltonian, reach: Tensor, weights: Array, seed: int) -> float:
    """How far u is from maximising H along paths: 0 at a maximum, and about 1 if it is arbitrary.

    It is the larger of H's slope, where no bound blocks it, and of the slope up to other
    controls picked at random; each over the size of the forces that should cancel in that slope.
    `reach` is the range of u, and `weights` say how much each state counts.
    """
    u, bounded = hamiltonian.point.u, hamiltonian.equation.bounded

    def forces(at: Tensor) -> list[Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(at)
            terms = hamiltonian.terms(at)
        return [tape.gradient(term, at, unconnected_gradients="zero") for term in terms]

    def typical(values: Tensor) -> float:
        return float(weights @ np.linalg.norm(values.numpy().astype(float), axis=1))

    each = forces(u)
    slope, nudge = sum(each), NUDGE * reach * tf.sign(sum(each))
    free = tf.math.divide_no_nan(bounded(u + nudge) - u, nudge)
    curvature = tf.abs(sum(forces(bounded(u + nudge))) - slope) / NUDGE
    size = typical((sum(map(tf.abs, each)) + curvature) * reach)
    other = bounded(u + reach * np.random.default_rng(seed).normal(size=u.shape))
    if not np.isfinite(height := hamiltonian.height(u)).all():
        return np.nan
    gain = tf.nn.relu(runtime.finite(hamiltonian.height(other) - height))
    worst = np.maximum(typical(slope * free * reach), typical(gain))
    return 0.0 if size == 0 else float(worst / size)  # NaN stays NaN, and fails the check.


def distances(
    hamiltonian: Hamiltonian, slopes: list[Tensor], reach: Array, weights: Array
) -> list[Distance]:
    """For each of several opinions on H's slope at u, from a Newton step within the bounds."""
    equation, u = hamiltonian.equation, hamiltonian.point.u.numpy().astype(float)
    curvature, found = _curvature(hamiltonian, reach), []
    low, high = (equation.low - u) / reach, (equation.high - u) / reach
    # A best control of zero is measured by the range in which u matters.
    size = max(weights @ np.square(u).sum(1), np.square(NUDGE * reach).sum())
    for each in slopes:
        slope = np.asarray(each, float) * reach
        typical = np.sqrt(weights @ np.square(slope))
        blocked = np.where(slope > 0, high, -low) < 1e-4
        step = _newton(curvature, np.where(blocked, 0, slope), blocked)
        step = np.clip(step, np.maximum(low, -LONGEST_STEP), np.minimum(high, LONGEST_STEP))
        # Where H is linear, the best u leaps from bound to bound at a threshold. Beside that, the
        # choice is worth next to nothing, and it counts only as far as it is worth something.
        leaps = np.abs(step) >= (high - low) / 2
        worth = np.where(leaps, np.minimum(1, np.abs(slope) / (typical + 1e-300)), 1)
        squares = weights @ np.square(step * worth * reach).sum(1)
        loss = weights @ np.abs(slope * step * np.where(leaps, 1, 0.5)).sum(1)
        found.append(Distance(float(np.sqrt(squares / size)), float(loss)))
    return found


def _curvature(hamiltonian: Hamiltonian, reach: Array) -> Array:
    """Minus H's Hessian in u / reach, for each group of controls: [B, groups, size, size]."""
    equation, u = hamiltonian.equation, hamiltonian.point.u
    here, size, columns = hamiltonian.slope(u), min(GROUP, equation.controls), []
    inwards = np.where(equation.high - u.numpy() < u.numpy() - equation.low, -NUDGE, NUDGE)
    for place in range(size):
        nudge = inwards * (np.arange(equation.controls) % size == place)
        change = (here - hamiltonian.slope(equation.bounded(u + nudge * reach))).numpy() * reach
        own = _grouped(nudge, size)[..., place, None]
        columns.append(
            np.divide(_grouped(change, size), own, out=0 * _grouped(change, size), where=own != 0)
        )
    matrix = np.stack(columns, -1)
    return (matrix + matrix.swapaxes(-1, -2)) / 2


def _newton(curvature: Array, slope: Array, blocked: Array) -> Array:
    """Uphill, also where H is convex. It is NaN if H is."""
    if not (np.isfinite(curvature).all() and np.isfinite(slope).all()):
        return np.full_like(slope, np.nan)
    size = curvature.shape[-1]
    free = _grouped(~blocked, size)
    values, axes = np.linalg.eigh(curvature * free[..., None] * free[..., None, :])
    along = np.einsum("bgij,bgi->bgj", axes, _grouped(slope, size))
    along /= np.maximum(np.abs(values), np.abs(along) / 1e3 + 1e-300)
    return np.einsum("bgij,bgj->bgi", axes, along).reshape(len(slope), -1)[:, : slope.shape[1]]


def _grouped(values: Array, size: int) -> Array:
    return np.pad(values, [(0, 0), (0, -values.shape[1] % size)]).reshape(len(values), -1, size)
