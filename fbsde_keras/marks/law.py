"""A law of marks as a table of atoms.

One table feeds the sampler, the compensator and the basis, so they agree exactly.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from scipy import special

from fbsde_keras.errors import Array

ATOMS = 4096
INTEGRATION_CELLS = 128


@dataclasses.dataclass(frozen=True)
class Law:
    """A measure on marks.

    Attributes:
        atoms: The marks, ascending if they are scalars.
        weights: Their probabilities.
        mass: The measure's total, by which a family's rate is multiplied.
        diffused: Indices of atoms that stand for small jumps, whose counts are made Gaussian.
        distortion: What that changes in an expectation, in standard deviations of the payoff.
        widths: For a continuous law, of the cell that each atom stands for. Marks are drawn from
            the whole cell, so a payoff with a step in the mark is not misplaced.
        duration: The horizon times the rate for which the distortion holds.
        breaks: Marks at which a function given to `s.integrate` has a step or a kink.
        left_out: The probability of each tail that the table may lack.
        unseen: The chance of the likeliest set of marks that the table may lack altogether.
        copies: How many independent samples of a law it is made of; or 1 if it is no sample.
        farther: For a continuous law, makes a table that reaches farther, or None if SciPy can't.
    """

    atoms: Array
    weights: Array
    mass: float = 1.0
    diffused: tuple[int, ...] = ()
    distortion: float = 0.0
    widths: Array | None = None
    duration: float = 0.0
    breaks: tuple[float, ...] = ()
    left_out: float = 1e-9
    unseen: float = 0.0
    copies: int = 1
    farther: Callable[[], "Law | None"] = dataclasses.field(default=lambda: None)

    @property
    def k(self) -> int:
        """The components of a vector mark; 0 for a scalar one."""
        return self.atoms.shape[1] if self.atoms.ndim > 1 else 0

    @functools.cached_property
    def jumping(self) -> Array:
        """The weights of the atoms that arrive as jumps; zero for the diffused ones."""
        weights = self.weights.copy()
        weights[list(self.diffused)] = 0
        return weights

    @functools.cached_property
    def pieces(self) -> tuple[Array, Array]:
        """The atoms and their weights, with the cell that holds each break cut in two there."""
        atoms, weights = self.atoms, self.weights
        widths = 0 * atoms if self.widths is None else self.widths
        for mark in self.breaks:
            cut = np.abs(atoms - mark) < widths / 2
            lows, highs = atoms[cut] - widths[cut] / 2, atoms[cut] + widths[cut] / 2
            lengths = np.concatenate([mark - lows, highs - mark])
            atoms = np.concatenate([atoms[~cut], (lows + mark) / 2, (mark + highs) / 2])
            weights = np.append(weights[~cut], lengths * np.tile(weights[cut] / widths[cut], 2))
            widths = np.append(widths[~cut], lengths)
        return atoms[np.argsort(atoms)], weights[np.argsort(atoms)]

    @functools.cached_property
    def rule(self) -> tuple[Array, Array]:
        """Nodes and weights for integrals over the law: two Gauss points to a run of atoms.

        Each break takes the place of the nearest end of a run, so their number doesn't change.
        """
        if len(self.atoms) <= 2 * INTEGRATION_CELLS:
            return self.atoms, self.weights
        scores = special.ndtri(np.clip(np.cumsum(self.weights) - self.weights / 2, 1e-7, 1 - 1e-7))
        firsts = np.flatnonzero(np.diff(np.round(scores * (INTEGRATION_CELLS / 10.5)))) + 1
        ends = ((self.atoms[firsts - 1] + self.atoms[firsts]) / 2).tolist()
        breaks = self.breaks[: len(ends) // 2]
        for mark in breaks:
            ends.pop(int(np.abs(np.array(ends) - mark).argmin()))
        atoms, weights = self.pieces
        cell = np.searchsorted(np.sort([*ends, *breaks]), atoms)

        def total(values: Array) -> Array:
            return np.bincount(cell, weights * values, len(firsts) + 1)

        mass = total(np.ones_like(atoms))
        mean = np.where(mass > 0, total(atoms) / (mass + 1e-300), atoms[0])
        var, third = (total((atoms - mean[cell]) ** power) / (mass + 1e-300) for power in (2, 3))
        shift = np.divide(third, 2 * var, out=np.zeros_like(var), where=var > 0)
        reach = np.sqrt(var + shift**2)
        lean = np.divide(shift, reach, out=np.zeros_like(var), where=reach > 0)
        nodes = np.concatenate([mean + shift - reach, mean + shift + reach])
        return nodes, np.concatenate([mass * (1 + lean), mass * (1 - lean)]) / 2

    @functools.cached_property
    def outermost(self) -> Array:
        """Which atoms are the last before tails that were left out: ten times their probability."""
        below, above = np.cumsum(self.weights), np.cumsum(self.weights[::-1])[::-1]
        return np.minimum(below, above) < 10 * self.left_out

    def tail_share(self, values: Array) -> float:
        """The part of the mean of non-negative `values` [atoms] that the outermost atoms give."""
        parts = values * self.weights
        return float(parts[self.outermost].sum() / max(parts.sum(), 1e-300))


UNMARKED = Law(np.ones(1), np.ones(1))


def alias_table(weights: Array) -> tuple[Array, Array]:
    """Walker's table, padded to a power of two: each column's chance to stay, and its other."""
    size = 1 << max(1, (len(weights) - 1).bit_length())
    heights = (np.pad(weights, (0, size - len(weights))) * size / weights.sum()).tolist()
    others = np.full(size, weights.argmax(), np.int32)
    short = [i for i, height in enumerate(heights) if height < 1]
    tall = [i for i, height in enumerate(heights) if height >= 1]
    while short and tall:
        low, high = short.pop(), tall[-1]
        others[low] = high
        heights[high] -= 1 - heights[low]
        if heights[high] < 1:
            short.append(tall.pop())
    return np.round(np.array(heights) * 2.0**40).astype(np.int64), others
