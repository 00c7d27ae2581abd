"""Time grids."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor

MOST_STEPS = 4096  # For training, or for a user's own simulation.
MOST_FED_STEPS = 2**15  # For a program that runs on any grid.
MOST_DRAWS = 4  # In one step. A ladder's coarsest grid has these.
MOST_SHIFT = 0.9  # Of a step. Nodes that shift in training never close one up entirely.


def last_time(horizon: float, dtype: str) -> float:
    """The latest time at which a coefficient is read: just clear of rounding to the horizon."""
    return horizon * (1 - 4 * float(np.finfo(dtype).eps))


class Steps(NamedTuple):
    """A grid as a program reads it. The numbers are integers, or tensors in a program for any grid.

    Attributes:
        table: For each step: its start, its length, the last time at which it may read a
            coefficient, the standard deviation of each draw, and its end.
        count: The number of steps.
        draws: The normal draws that add up to one step's dW.
    """

    table: Tensor
    count: Tensor
    draws: Tensor

    def shifted(self, room: Tensor, place: Tensor) -> "Steps":
        """With the nodes moved through their `Grid.room`, all to one `place` in (0, 1)."""
        shifts = (2 * place - 1) * tf.where(place < 0.5, room[:, 0], room[:, 1])
        start, length, last, _, end = tf.unstack(self.table, axis=1)
        length += shifts[1:] - shifts[:-1]
        columns = start + shifts[:-1], length, last + shifts[1:], tf.sqrt(length), end + shifts[1:]
        return Steps(tf.stack(columns, 1), self.count, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Nodes from 0 to the horizon.

    Grids that are split from the same one follow the same paths if `steps * draws` is the same.
    """

    nodes: Array
    dtype: str
    draws: int = 1

    @property
    def steps(self) -> int:
        return len(self.nodes) - 1

    def split(self, parts: int, draws: int = 1) -> "Grid":
        """Each step in so many equal parts, which keeps every date on the grid."""
        places = np.arange(self.steps * parts + 1) / parts
        return Grid(np.interp(places, range(self.steps + 1), self.nodes), self.dtype, draws)

    def room(self, fixed: Array) -> Array:
        """How far each node may move back and on, [steps + 1, 2]. The `fixed` times stay."""
        lengths = np.pad(np.diff(self.nodes), 1)
        free = ~np.isin(self.nodes, fixed)[:, None]
        return MOST_SHIFT * np.column_stack([lengths[:-1], lengths[1:]]) * free

    @functools.cached_property
    def data(self) -> Data:
        lengths = np.diff(self.nodes)
        starts, ends = self.nodes[:-1].astype(self.dtype), self.nodes[1:].astype(self.dtype)
        # A date belongs to the step after it, and a driver may be singular at the horizon.
        last = np.minimum(np.nextafter(ends, starts), last_time(self.nodes[-1], self.dtype))
        columns = starts, lengths, last, np.sqrt(lengths / self.draws), ends
        return Data(np.column_stack(columns), self.dtype)

    def fixed(self) -> Steps:
        """For a program whose loop has a known length, as one that stores each step needs."""
        return Steps(self.data.tensor, self.steps, self.draws)

    @functools.cached_property
    def fed(self) -> Steps:
        """Arrays whose shapes are the same for every grid, so that one program runs on all."""
        padded = np.pad(self.data.array, [(0, MOST_FED_STEPS - self.steps), (0, 0)])
        return Steps(padded, np.int32(self.steps), np.int32(self.draws))
