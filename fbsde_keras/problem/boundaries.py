"""Finds where a component's noise dies out as a root does, such as zero for a variance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

FARTHEST = 64.0  # Standard deviations over the horizon. A boundary beyond that is never met.
HALVINGS = 64  # Enough to come down to neighbouring float64 numbers.
FAINT = 1e-2  # Of the noise inside. This much may be left, as by sqrt(maximum(v, 1e-8)).
# Noise that fades in proportion to the distance, as a price's does, never reaches its boundary.
CLOSE, SLOWER_THAN_LINEAR = 1e-3, 1.5
MOST_AT_ONCE = 2**22  # Numbers in one evaluation of sigma.


class Boundaries(NamedTuple):
    """The k components of X that have a boundary.

    Attributes:
        components: Their indices.
        low, high: Their boundaries, [k] each; infinite on a side that has none.
    """

    components: tuple[int, ...]
    low: Data
    high: Data


def find_boundaries(
    diffusion: Callable[[Point], Loading], probes: Point, inside: Array, horizon: float
) -> Boundaries | None:
    """Searches along each component from the state `inside`, and confirms at the probes.

    A boundary that moves with t or with another component fails there, and is left out.
    """
    dtype = probes.x.dtype.as_numpy_dtype
    inside = inside.astype(dtype)
    noise = _own_noise(diffusion, _row(probes, 0), inside)
    usual = noise(inside)
    reach = FARTHEST * np.nan_to_num(usual) * horizon**0.5
    ends = [_edge(noise, inside, side * reach, usual) for side in (-1, 1)]
    for side, end in zip((-1, 1), ends, strict=True):
        end[~np.isfinite(end)] = side * np.inf
    for index in range(1, probes.x.shape[0]):
        probe = _row(probes, index)
        x = probe.x.numpy()[0]
        x = np.where((ends[0] < x) & (x < ends[1]), x, inside)
        noise = _own_noise(diffusion, probe, x)
        for side, end in zip((-1, 1), ends, strict=True):
            left = noise(np.where(np.isfinite(end), end, x))
            end[~(left <= FAINT * np.fmax(noise(x), usual))] = side * np.inf
    bounded = np.flatnonzero(np.isfinite(ends).any(0))
    if not len(bounded):
        return None
    return Boundaries(tuple(bounded.tolist()), *(Data(end[bounded], dtype) for end in ends))


def find_proportional(diffusion: Callable[[Point], Loading], probes: Point) -> tuple[int, ...]:
    """The components whose noise is in proportion to themselves at the probes, as a price's is."""
    proportional, noisy = np.ones(probes.x.shape[1], bool), np.zeros(probes.x.shape[1], bool)
    for index in range(probes.x.shape[0]):
        probe = _row(probes, index)
        x = np.abs(probe.x.numpy()[0])
        noise = _own_noise(diffusion, probe, x)
        whole = noise(x)
        proportional &= np.isclose(noise(x / 1024), whole / 1024, 1e-3, 0)
        proportional &= np.isclose(noise(-x), whole, 1e-3, 0)
        noisy |= whole > 0
    return tuple(np.flatnonzero(proportional & noisy).tolist())


def _row(points: Point, index: int) -> Point:
    return points.map(lambda field: field[index : index + 1])


def _own_noise(
    diffusion: Callable[[Point], Loading], state: Point, x: Array
) -> Callable[[Array], Array]:
    """A function of d places: the size of each component's noise when it alone is moved there."""
    d = len(x)

    def at(components: Array, places: Array) -> Array:
        moved = np.where(np.arange(d) == components[:, None], places, x)
        point = state.map(lambda field: tf.repeat(field, len(components), 0))
        sigma: Tensor = diffusion(point._replace(x=tf.constant(moved, state.x.dtype))).values
        rows = np.broadcast_to(sigma, (len(components), *sigma.shape[1:]))
        return np.abs(rows[np.arange(len(components)), components]).reshape(len(rows), -1).max(1)

    entries = int(np.prod(diffusion(state).values.shape[1:]))
    chunks = np.array_split(np.arange(d), min(d, 1 + d * entries // MOST_AT_ONCE))
    return lambda places: np.concatenate([at(chunk, places) for chunk in chunks])


def _edge(noise: Callable[[Array], Array], inside: Array, reach: Array, usual: Array) -> Array:
    """Each component's boundary within `reach` of `inside`, or NaN."""
    zero = np.zeros_like(inside)
    at_zero = (inside * reach < 0) & (noise(zero) <= FAINT * usual)
    alive, dead = inside, np.where(at_zero, zero, inside + reach).astype(inside.dtype)
    searching = ~at_zero & (usual > 0) & ~(noise(dead) > 0)
    for _ in range(HALVINGS * searching.any()):
        middle = (alive + dead) / 2
        noisy = noise(middle) > 0
        alive = np.where(searching & noisy, middle, alive)
        dead = np.where(searching & ~noisy, middle, dead)
    edge = np.where(np.isfinite(noise(dead)), dead, alive)
    step = CLOSE * (inside - edge)
    undefined_beyond = np.isnan(noise(edge - step))
    like_a_root = noise(edge + step) > SLOWER_THAN_LINEAR * noise(edge + 10 * step) / 10
    found = (at_zero | searching) & (noise(edge) <= FAINT * usual)
    return np.where(found & (undefined_beyond | like_a_root), edge, np.nan)
