"""Where the blocks can be trusted: not far from where training paths went at about that time."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.errors import Array
from fbsde_keras.networks.functions import Functions
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import PILOT
from fbsde_keras.simulate.rollout import run_paths

MOST_PATHS, FEWEST_PATHS, MOST_NUMBERS = 2048, 64, 2**23
WINDOW = 0.25  # Of the horizon. The blocks change slowly in time, so they learn from so far off.
LEAST_MARGIN = 0.2  # Of a component's size. Training may scatter its starts by as much.
# A state is far outside at this many times the farthest path's distance from the middle. Even with
# an exponential tail, only one path in a million gets there.
FAR = 2.0


class Region(NamedTuple):
    """For each node of a grid, the range of each component of X, [nodes, d]."""

    nodes: Array
    low: Array
    high: Array

    def at(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The ranges [B, d] at the times [B, 1]."""
        place = tf.searchsorted(tf.constant(self.nodes[1:], t.dtype), t[:, 0], "right")
        low, high = (tf.gather(tf.constant(v, t.dtype), place) for v in (self.low, self.high))
        return low, high

    def holds(self, t: Tensor, x: Tensor) -> Tensor:
        """[B]."""
        low, high = self.at(t)
        return tf.reduce_all((low <= x) & (x <= high), 1)


def regions_of(policy: Functions, grid: Grid) -> tuple[Region, Region]:
    """Where paths went, and the wider one in which the blocks still answer."""
    equation, steps = policy.equation, grid.steps
    paths = int(np.clip(MOST_NUMBERS // (equation.breadth * steps), FEWEST_PATHS, MOST_PATHS))
    scheme = Scheme(equation, 0, PILOT + np.arange(paths), grid.fixed(), policy.proposal)
    with runtime.computing():
        end = run_paths(scheme, policy.for_dynamics)
    after = np.vstack([end.records.x, end.x]).reshape(steps + 1, paths, -1)
    states = [after]
    if end.passage:  # A path that has ended waits at x0, which says nothing of where it went.
        arrival = end.records.arrival
        before = np.vstack([arrival.x, end.x]).reshape(after.shape)
        states = [before, np.vstack([end.records.x, end.passage.x]).reshape(after.shape)]
    x = np.ma.masked_invalid(np.concatenate(states, 1).astype(float))
    x[0, 0], x[0, 1] = equation.box.low, equation.box.high
    near = np.abs(grid.nodes - grid.nodes[:, None]) <= WINDOW * equation.horizon
    near |= np.abs(np.subtract.outer(range(steps + 1), range(steps + 1))) <= 1
    lowest, highest = x.min(1).filled(np.inf), x.max(1).filled(-np.inf)
    low = np.array([lowest[window].min(0) for window in near])
    high = np.array([highest[window].max(0) for window in near])
    middle = np.clip(np.median(x.filled(equation.x0), 1), low, high)

    def widened(end: Array) -> Array:
        """In the logarithm where a component has kept its sign, if that reaches farther out."""
        linear = middle + FAR * (end - middle)
        with np.errstate(all="ignore"):
            scaled = middle * (end / middle) ** FAR
        return np.where(low * high > 0, scaled, linear)

    least = LEAST_MARGIN * np.abs(middle) * (high - low < LEAST_MARGIN * np.abs(middle) / 100)
    wide = np.minimum(widened(low), low - least), np.maximum(widened(high), high + least)
    return Region(grid.nodes, low, high), Region(grid.nodes, *wide)
