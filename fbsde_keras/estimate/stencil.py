"""Derivatives in x, from central differences of hedged samples on common paths.

The samples are unbiased at every state, so a difference holds across kinks, steps, jumps and
events, where a derivative along the path would not. Four widths show the difference's own bias.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.simulate.grid import Grid

# Samples [B, n] for a first path and a grid, from a state that is moved by [d] or [B, d].
# Its arguments are those of `Origin.y`.
Probe = Callable[..., Array]
WIDTHS = (1, 2, 3, 1 / 2)
RICHARDSON = np.array(
    [
        [3 / 2, -3 / 5, 1 / 10, 0],  # The estimate, of order 6 in the width.
        [1 / 6, -4 / 15, 1 / 10, 0],  # What that adds to the one of order 4.
        [1 / 3, -1 / 3, 0, 0],  # What that one adds to the one of order 2.
        # What the half width would add. It is noisy, but shows a bend that the others step over.
        [-2 / 1, 16 / 25, -18 / 175, 256 / 175],
    ]
)
SLOWEST_FALL = 0.6  # From one order to the next, as beside a kink.


class Stencil(NamedTuple):
    """Moves of the state [P, ..., d], and their weights [4, P] in the rows of `RICHARDSON`."""

    moves: Array
    weights: Array

    @classmethod
    def along(cls, steps: Sequence[Array], d: int) -> "Stencil":
        """For the mixed derivative along these steps, in their own units. With none, the value."""
        groups = collections.Counter(step.tobytes() for step in steps)
        ways, counts = (
            [np.frombuffer(key).reshape(steps[0].shape) for key in groups],
            groups.values(),
        )
        table: dict[tuple, Array] = collections.defaultdict(lambda: np.zeros(len(RICHARDSON)))
        # A repeated direction takes shorter steps, so that no point is farther out than the width.
        places = [place for place, count in enumerate(counts) for _ in range(count)]
        shrink = np.prod([float(count) ** count for count in counts])
        for column, width in enumerate(WIDTHS):
            for signs in itertools.product((1, -1), repeat=len(steps)):
                totals = np.bincount(places, signs, len(ways)) if steps else np.zeros(0)
                point = tuple(width * totals / list(counts))
                weight = np.prod(signs) * shrink / (2 * width) ** len(steps)
                table[point] += weight * RICHARDSON[:, column]
        shape = steps[0].shape if steps else (d,)
        moves = [
            sum((a * way for a, way in zip(p, ways, strict=True)), np.zeros(shape)) for p in table
        ]
        return cls(np.array(moves), np.array(list(table.values())).T)

    def apply(self, probe: Probe, first: int, grid: Grid) -> Array:
        """[4, B, n]."""
        values = np.array([probe(first, grid, move) for move in self.moves])
        # The weights of a derivative add up to 0 only to rounding.
        return np.tensordot(self.weights, values - values[0] * (len(values) > 1), 1)


def width_bias(last: Array, earlier: Array, width: float) -> Array:
    """A bound on what the estimate leaves, from the sizes of the two last corrections.

    `width` is in deviations of the noise that is to come. For calls and digitals, with and without
    jumps, the first two terms covered the true error at widths up to 0.75. The third is for series
    that fall slowly, as beside a kink.
    """
    fall = np.divide(last, earlier, out=np.ones_like(last), where=earlier > 0)
    fall = np.minimum(fall, SLOWEST_FALL)
    return 1.3 * width**2 * last + 0.2 * width**4 * earlier + 3 * fall**2 / (1 - fall) * last
