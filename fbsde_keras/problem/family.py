"""A jump family in tensor form: its rates, its sizes, and integrals of the size over marks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array, brief
from fbsde_keras.marks.law import Law, alias_table
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.captured import CapturedJumps
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

MOST_NODES = 12  # Each costs one evaluation of the size in every step.
FEW_NODES = 4  # If this many fit every state that was tried, they most likely fit all.
HEAVIEST_TAIL = 0.05  # The share of a moment that may come from a table's outermost atoms.
MOST_AT_ONCE = 2**22  # Numbers in one evaluation of the size over the law's atoms.
Evaluate = Callable[..., Tensor]  # `Equation.evaluate`.


class MarkTable(NamedTuple):
    """For drawing a law's atoms: Walker's alias table for some weights on them."""

    thresholds: Data
    others: Data


class SmallJump(NamedTuple):
    """An atom that stands for a Levy density's small jumps, with its row of `Family.table`."""

    mark: Data
    weight: Data
    row: Data


class Family:
    """The sources of one `Jumps`.

    As a function of the mark, a size nearly always lies in a space of few dimensions: one, for
    x (e^w - 1). Its values at that many marks, the `nodes`, then give every integral over marks.
    How they do so differs between scalar and vector marks, and is left to a subclass.

    Attributes:
        diagonal: Whether source j moves component j alone, so that no matrix is built.
        direction: How the size varies with the mark, roughly, as a unit vector in the basis.
        table: At each atom, the basis and then the square of `direction`, [atoms, basis + 1].
        jumping_share: The part of the law that arrives as jumps, and not as a diffusion.
        any_mark, jumping_mark: For drawing from the whole law, and from that part.
        basis_mean: The basis's mean over that part.
        trusted: Whether the nodes most likely give the size at any state.
        data: The numbers that a compiled program takes as arguments.
    """

    nodes: Any
    trusted: bool

    def __init__(
        self, jumps: CapturedJumps, sources: Sources, d: int, evaluate: Evaluate, direction: Array
    ) -> None:
        self.rate_term, self.size_term, self.compensated, self.marked, _ = jumps
        self.law, self.basis, self.sources = sources.law, sources.basis, sources.count
        self.diagonal = sources.count == d and len(jumps.size.shape) < 2
        self._evaluate, self._mass, self._dtype = evaluate, sources.mass, sources.dtype
        self.data: list[Data] = list(sources.data) if self.marked else []
        law, kept = self.law, self._kept

        def mark_table(weights: Array) -> MarkTable:
            return MarkTable(*(kept(part, part.dtype) for part in alias_table(weights)))

        table = np.column_stack([self.basis.table, (self.basis.table @ direction) ** 2])
        jumping = law.jumping / law.jumping.sum()
        self.direction, self.table, self.atoms = map(kept, (direction[:, None], table, law.atoms))
        self.widths = None if law.widths is None else kept(law.widths)
        self.jumping_share = kept(law.jumping.sum())
        self.basis_mean = kept((jumping @ self.basis.table)[:, None])
        self.jumping_mark = mark_table(jumping)
        self.any_mark = mark_table(law.weights) if law.diffused else self.jumping_mark
        self.small_jumps = [
            SmallJump(kept(law.atoms[atom]), kept(law.weights[atom]), kept(table[atom, :, None]))
            for atom in law.diffused
        ]

    @property
    def reads(self) -> frozenset[str]:
        return (self.rate_term.reads | self.size_term.reads) - {"w"}

    @property
    def steered(self) -> bool:
        """Whether a control sets its rates."""
        return "u" in self.rate_term.reads

    def rate(self, point: Point) -> Tensor:
        """Each source's total mass, [B or 1, sources]."""
        rate = self._evaluate(self.rate_term, point)
        return rate * self._mass.tensor if self.law.diffused else rate

    def size(self, point: Point, w: Tensor) -> Loading:
        """The jumps at marks [B, sources] or [B, sources, k], or at one mark for all."""
        if w.shape.rank < 2:
            w = tf.broadcast_to(w, [point.x.shape[0], self.sources, *w.shape])
        return as_loading(self._evaluate(self.size_term, point, w), point.x.shape[1], self.sources)

    def node_sizes(self, point: Point) -> list[Loading]:
        """At enough marks to show how the size changes with the state."""
        raise NotImplementedError

    def mean_size(self, point: Point, jumping_only: bool = False) -> Loading:
        """The mean over the law, or over the part of it that arrives as jumps."""
        raise NotImplementedError

    def fitted_move(self, point: Point, atom: Tensor, counts: Tensor) -> Tensor:
        """What the nodes make of X's move [B, d] by `counts` jumps at atoms, each [B, sources]."""
        raise NotImplementedError

    def pull(self, point: Point, slope: Tensor) -> Tensor:
        """R's coefficients [B, rows, basis, sources] if Y were linear with slope [B, rows, d]."""
        raise NotImplementedError

    def paired(self, point: Point, r: Tensor) -> Tensor:
        """The mean of size . R over the marks, summed over the sources, where n = d: [B, 1]."""
        raise NotImplementedError

    def noises(self, point: Point, r: Tensor) -> list[tuple[Loading, Tensor]]:
        """Uncorrelated noises of unit variance: how they move X, and how Y, [B, rows, .]."""
        raise NotImplementedError

    def refitted(self, states: Point) -> Any:
        """Its nodes if they give the size at these states, or else more of them."""
        raise NotImplementedError

    def _kept(self, values: Array | float, dtype: Any = None) -> Data:
        """Without marks these are all 1, and XLA drops what it can see is a product by 1."""
        data = Data(values, dtype or self._dtype)
        self.data += [data] * self.marked
        return data


def as_loading(values: Tensor, d: int, sources: int) -> Loading:
    """From a size's value, in any of the shapes that it may have."""
    if len(values.shape) == 3:
        return Loading(values)
    values = tf.broadcast_to(values, [values.shape[0], d])
    return Loading(values if sources == d else values[..., None])


def for_size(states: Point, size: Coefficient) -> Point:
    """Without the wide fields that it doesn't read."""
    return states._replace(**{field: None for field in "zr" if field not in size.reads})


def over_marks(
    state: Point, atoms: Array, count: int, width: int
) -> Iterator[tuple[Point, Tensor]]:
    """Copies of one state, each with an atom for all `count` sources, in chunks that fit memory.

    `width` is how many numbers will be made from each.
    """
    fields = (field for field in tf.nest.flatten(state) if field is not None)
    widest = max(width, count * atoms[0].size, *(int(np.prod(v.shape[1:])) for v in fields))
    for marks in np.array_split(atoms, min(len(atoms), 1 + len(atoms) * widest // MOST_AT_ONCE)):
        point = state.map(functools.partial(tf.gather, indices=np.zeros(len(marks), int)))
        yield point, tf.constant(np.repeat(marks[:, None], count, 1), state.x.dtype)


def check_moments(size: Coefficient, law: Law, first: Array | None, moment: str) -> None:
    """Refuses a size whose `first` curves [., atoms], at x0, are NaN; or that lacks a `moment`."""
    if first is not None and np.isnan(first).any():
        marks = law.atoms[np.isnan(first).any(0)]
        mildest = marks[np.abs(marks).reshape(len(marks), -1).sum(1).argmin()]
        raise ValueError(
            f"{size.name} must have a finite mean, but at x0 it is not finite for marks such as "
            f"w = {brief(np.round(mildest, 6).tolist())}."
        )
    if moment:
        raise ValueError(
            f"{size.name} has no finite {moment} under its marks, or one that rests on jumps too "
            "rare to tabulate. Use lighter tails, or bound the size."
        )


def missing_moment(law: Law, curves: list[Array]) -> str:
    """The first moment of the size that the table can't give, if any."""
    for power, moment in ((1, "mean"), (2, "variance")):
        for curve in (each for pair in curves for each in np.abs(pair) ** power):
            if not np.isfinite(curve).all() or law.tail_share(curve) > HEAVIEST_TAIL:
                return moment
    return ""


def worst_misses(exact: Array, parts: list[Array], dtype: Tensor) -> Array:
    """Up to `MOST_NODES` rows at which the sum of the `parts` is not `exact`; each [B, entries]."""
    typical = (np.abs(exact) + sum(map(np.abs, parts))).max(1).astype(float)
    miss = np.nan_to_num(np.abs(exact - sum(parts)).max(1) / (typical + typical.mean() + 1e-300))
    # Well above rounding, which the interpolation magnifies.
    rows = np.argsort(-miss)[: (miss > 1e4 * np.finfo(dtype.as_numpy_dtype).eps).sum()]
    # From the worst to the mildest, which may each miss for another reason.
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_NODES), dtype=int)]
