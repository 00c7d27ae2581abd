"""Laws of marks as tables of atoms, with the basis in which R depends on the mark.

One table feeds the sampler, the compensator and the basis, so they agree exactly.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from fbsde_keras.data import Data
from fbsde_keras.errors import Array, brief
from fbsde_keras.problem.knots import usual_knots

ATOMS = 4096
# A table ends at this normal score, and leaves out tails of probability 1e-9; or where those matter
# at the second, and leaves out 6e-16.
WIDEST_SCORE, FARTHEST_SCORE = 6.0, 8.0
LONGEST_LATTICE = 2**16
INTEGRATION_CELLS = 128


@dataclasses.dataclass(frozen=True)
class Law:
    """A measure on marks.

    Attributes:
        atoms: The marks, ascending.
        weights: Their probabilities.
        mass: The measure's total, by which a family's rate is multiplied.
        diffused: Indices of atoms that stand for small jumps, whose counts are made Gaussian.
        distortion: What that changes in an expectation, in standard deviations of the payoff.
        widths: For a continuous law, of the cell that each atom stands for. Marks are drawn from
            the whole cell, so a payoff with a step in the mark is not misplaced.
        duration: The horizon times the rate for which the distortion holds.
        breaks: Marks at which a function given to `s.integrate` has a step or a kink.
        left_out: The probability of each tail that the table may lack.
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
    farther: Callable[[], "Law | None"] = dataclasses.field(default=lambda: None)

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


def check_distribution(marks: Any) -> None:
    """Refuses anything but one SciPy distribution with valid parameters."""
    if not (hasattr(marks, "ppf") or hasattr(marks, "icdf")):
        raise TypeError(
            "marks must be a one-dimensional SciPy distribution, such as stats.norm(0, 0.1); "
            f"got {brief(marks)}."
        )
    try:
        low = np.asarray(marks.support()[0], float)
    except TypeError:
        raise TypeError(f"marks needs its shape parameters; got {brief(marks)}.") from None
    if low.size != 1:
        raise ValueError(
            f"marks must be one distribution; got parameters of shape {list(low.shape)}. "
            "Rescale w inside size, or give a list of Jumps."
        )
    if np.isnan(low).any():
        raise ValueError("marks has invalid parameters, such as a NaN or a negative scale.")


def tabulate(marks: Any, score: float = WIDEST_SCORE) -> Law:
    """The table of a SciPy distribution, frozen or new-style."""
    atoms, weights, widths = _atoms(marks, score)
    if not (np.isfinite(atoms).all() and abs(weights.sum() - 1) < 1e-6):
        raise ValueError(f"marks must have finite quantiles; got {brief(marks)}.")
    atoms, first, place = np.unique(atoms[weights > 0], return_index=True, return_inverse=True)
    weights, widths = np.bincount(place, weights[weights > 0]), widths[weights > 0][first]
    law = Law(atoms, weights / weights.sum(), left_out=float(special.ndtr(-score)))
    if not widths.any():
        return law

    @functools.cache
    def farther() -> Law | None:
        with contextlib.suppress(ValueError, RuntimeError):
            return tabulate(marks, FARTHEST_SCORE) if score < FARTHEST_SCORE else None
        return None

    return dataclasses.replace(law, widths=widths, farther=farther)


def _atoms(marks: Any, score: float) -> tuple[Array, Array, Array]:
    """With their weights and widths."""
    if hasattr(marks, "components"):
        parts = [_atoms(component, score) for component in marks.components]
        atoms, weights, widths = zip(*parts, strict=True)
        weights = tuple(share * each for share, each in zip(marks.weights, weights, strict=True))
        return np.concatenate(atoms), np.concatenate(weights), np.concatenate(widths)
    lower, upper = (marks.ppf, marks.isf) if hasattr(marks, "ppf") else (marks.icdf, marks.iccdf)
    listed = getattr(marks, "dist", marks)
    if hasattr(listed, "xk"):
        return listed.xk + (marks.support()[0] - listed.xk[0]), listed.pk, 0 * listed.pk
    if hasattr(marks, "pmf") and marks.pmf(middle := np.ravel(lower(0.5))[0]) > 0:
        # SciPy finds far discrete quantiles by summing, which heavy tails make endless.
        lattice = middle + np.arange(-LONGEST_LATTICE, LONGEST_LATTICE + 1)
        weights = marks.pmf(lattice)
        if weights.sum() < 1 - 1e-8:
            raise ValueError(
                f"Discrete marks must lie within {LONGEST_LATTICE:,} steps of their median; "
                f"{1 - weights.sum():.1e} of the probability lies beyond. Use a continuous law."
            )
        kept = weights > 1e-14
        return lattice[kept], weights[kept], np.zeros(kept.sum())
    edges = np.linspace(-score, 0, ATOMS // 2 + 1)
    tails = special.ndtr((edges[:-1] + edges[1:]) / 2)
    weights = np.diff(special.ndtr(edges))
    sides = np.array([lower(tails), upper(tails)], float)
    # The smaller gap to a neighbour, which keeps a cell out of any hole in the law.
    gaps = np.pad(np.abs(np.diff(sides)), [(0, 0), (1, 1)], "edge")
    return sides.ravel(), np.tile(weights, 2), np.minimum(gaps[:, :-1], gaps[:, 1:]).ravel()


class Basis:
    """Up to `size` piecewise-linear functions of the mark, orthonormal under its law.

    The first is the constant 1, so R's first coefficient is its mean over the marks.

    Attributes:
        ends, corners: The functions are combinations of `hinges` at these.
        mixing: Those combinations, [hinges, size].
        table: The functions at the law's atoms, [atoms, size].
    """

    def __init__(self, law: Law, size: int, knots: Array | None = None) -> None:
        if len(law.atoms) <= size:
            knots = law.atoms
        elif knots is None:
            # Most of a Levy measure's mass is tiny jumps, so there the knots follow the variance.
            knots = usual_knots(
                law.atoms, law.weights * law.atoms ** (2 * bool(law.diffused)), size
            )
        span = knots[-1] - knots[0] or 1.0
        # Linear for a while past the outer knots, then flat, so heavy tails stay bounded.
        self.ends = np.array([knots[0] - span, knots[-1] + span])
        self.corners = np.concatenate([self.ends[:1], knots[1:-1]])[: len(knots) - 1]
        self.size = len(knots)
        values = hinges(law.atoms, self.ends, self.corners)
        triangle = np.linalg.qr(values * np.sqrt(law.weights)[:, None], mode="r")
        self.mixing = np.linalg.inv(triangle) * np.sign(np.diag(triangle))
        self.table = values @ self.mixing

    def __call__(self, w: Array) -> Array:
        """The functions at marks [Q], as [Q, size]."""
        return hinges(w, self.ends, self.corners) @ self.mixing


def hinges(w: Array, ends: Array, corners: Array) -> Array:
    """For marks [Q] clipped to the ends: 1, and how far each is past each corner."""
    past = np.maximum(np.clip(w, *ends)[:, None] - corners, 0)
    return np.column_stack([np.ones(len(w)), past])


class Sources:
    """How many sources a jump family has, their law of marks, and R's basis for them.

    Attributes:
        data: The numbers that a compiled program takes as arguments.
    """

    def __init__(
        self, law: Law, count: int, basis_size: int, dtype: str, knots: Array | None = None
    ) -> None:
        self.law, self.count, self.basis = law, count, Basis(law, basis_size, knots)
        basis, (nodes, weights) = self.basis, law.rule
        self.mass, self.ends = Data(law.mass, dtype), Data(basis.ends[:, None], dtype)
        self.corners, self.mixing = Data(basis.corners[:, None], dtype), Data(basis.mixing, dtype)
        self.rule_nodes, self.rule_weights = Data(nodes, dtype), Data(weights, dtype)
        self.rule_basis = Data(basis(nodes), dtype)
        self.data = [each for each in vars(self).values() if isinstance(each, Data)]

    def rule_checks(self) -> list[dict[Data, Array]]:
        """Rules of the same size, whose mean is the sum over the whole table; none if it is."""
        (atoms, weights), size = self.law.pieces, len(self.law.rule[0])
        if len(self.law.atoms) == size:
            return []
        count = -(-len(atoms) // size)
        atoms = np.pad(atoms, (0, count * size - len(atoms)), "edge")
        weights = np.pad(weights, (0, count * size - len(weights))) * count
        return [
            {self.rule_nodes: nodes, self.rule_weights: part, self.rule_basis: self.basis(nodes)}
            for nodes, part in ((atoms[k::count], weights[k::count]) for k in range(count))
        ]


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
