"""A jump family in tensor form: its rates, its sizes, and integrals of the size over marks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.problem.captured import CapturedJumps
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.marks import Law, Sources, alias_table
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

MOST_NODES = 12  # Each costs one evaluation of the size in every step.
FEW_NODES = 4  # If this many fit every state that was tried, they most likely fit all.
HEAVIEST_TAIL = 0.05  # The share of a moment that may come from a table's outermost atoms.
MOST_AT_ONCE = 2**22  # Numbers in one evaluation of the size over the law's atoms.
Evaluate = Callable[..., Tensor]  # `Equation.evaluate`.


class Nodes(NamedTuple):
    """A few marks at which a size gives its value at all others.

    As a function of the mark, a size nearly always lies in a space of few dimensions: one, for
    x (e^w - 1). Its values at that many marks then give every integral over the marks.

    Attributes:
        marks: [Q].
        interpolation: The size at each atom of the law from the sizes at the marks, [atoms, Q].
        curves: The samples of the size over the atoms that these were fitted to, [., atoms].
    """

    marks: Array
    interpolation: Array
    curves: Array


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

    Attributes:
        diagonal: Whether source j moves component j alone, so that no matrix is built.
        projection: The size's coefficients in R's basis from its values at the nodes, [Q, basis].
        direction: How the size varies with the mark, roughly, as a unit vector in the basis.
        table: At each atom, the basis and then the square of `direction`, [atoms, basis + 1].
        jumping_share: The part of the law that arrives as jumps, and not as a diffusion.
        any_mark, jumping_mark: For drawing from the whole law, and from that part.
        basis_mean: The basis's mean over that part.
        orthonormal_nodes: Combinations of the nodes that are orthonormal under the law, each as
            weights on the nodes [Q] and as coefficients in the basis [basis, 1].
        data: The numbers that a compiled program takes as arguments.
    """

    def __init__(
        self, jumps: CapturedJumps, sources: Sources, d: int, evaluate: Evaluate, nodes: Nodes
    ) -> None:
        self.rate_term, self.size_term, self.compensated, self.marked, _ = jumps
        self.law, self.basis, self.sources = sources.law, sources.basis, sources.count
        self.diagonal = sources.count == d and len(jumps.size.shape) < 2
        self.nodes, self._evaluate, self._mass = nodes, evaluate, sources.mass
        law, dtype = self.law, sources.mass.array.dtype
        self.data: list[Data] = list(sources.data) if self.marked else []

        def kept(values: Array | float, dtype: np.dtype = dtype) -> Data:
            """Without marks these are all 1, and XLA drops what it can see is a product by 1."""
            data = Data(values, dtype)
            self.data += [data] * self.marked
            return data

        def mark_table(weights: Array) -> MarkTable:
            return MarkTable(*(kept(part, part.dtype) for part in alias_table(weights)))

        projection = (nodes.interpolation.T * law.weights) @ self.basis.table
        direction = projection[0] / (np.linalg.norm(projection[0]) or 1.0)
        table = np.column_stack([self.basis.table, (self.basis.table @ direction) ** 2])
        jumping = law.jumping / law.jumping.sum()
        self.projection = [kept(row[:, None]) for row in projection]
        self.direction, self.table = kept(direction[:, None]), kept(table)
        self.atoms, self.interpolation = kept(law.atoms), kept(nodes.interpolation)
        self.widths = None if law.widths is None else kept(law.widths)
        self.jumping_share = kept(law.jumping.sum())
        self.basis_mean = kept((jumping @ self.basis.table)[:, None])
        self.jumping_mark = mark_table(jumping)
        self.any_mark = mark_table(law.weights) if law.diffused else self.jumping_mark
        self.small_jumps = [
            SmallJump(kept(law.atoms[atom]), kept(law.weights[atom]), kept(table[atom, :, None]))
            for atom in law.diffused
        ]
        root = np.linalg.cholesky((nodes.interpolation.T * law.weights) @ nodes.interpolation)
        pairs = zip(root.T, np.linalg.solve(root, projection), strict=True)
        self.orthonormal_nodes = [(kept(column), kept(row[:, None])) for column, row in pairs]
        self._marks = [kept(mark) for mark in nodes.marks]
        self._mean = [kept(share) for share in law.weights @ nodes.interpolation]
        self._jumping_mean = [kept(share) for share in jumping @ nodes.interpolation]

    @property
    def reads(self) -> frozenset[str]:
        return (self.rate_term.reads | self.size_term.reads) - {"w"}

    @property
    def few_nodes(self) -> bool:
        return len(self.nodes.marks) <= FEW_NODES

    def rate(self, point: Point) -> Tensor:
        """Each source's total mass, [B or 1, sources]."""
        rate = self._evaluate(self.rate_term, point)
        return rate * self._mass.tensor if self.law.diffused else rate

    def size(self, point: Point, w: Tensor) -> Loading:
        """The jumps at marks [B, sources], or at one mark for all."""
        if not w.shape.rank:
            w = tf.fill([point.x.shape[0], self.sources], w)
        values = self._evaluate(self.size_term, point, w)
        if len(values.shape) == 3:
            return Loading(values)
        values = tf.broadcast_to(values, [values.shape[0], point.x.shape[1]])
        return Loading(values if self.diagonal else values[..., None])

    def node_sizes(self, point: Point) -> list[Loading]:
        return [self.size(point, mark.tensor) for mark in self._marks]

    def mean_size(self, point: Point, jumping_only: bool = False) -> Loading:
        """The mean over the law, or over the part of it that arrives as jumps."""
        shares = self._jumping_mean if jumping_only else self._mean
        pairs = zip(shares, self.node_sizes(point), strict=True)
        return Loading(sum(share.tensor * size.values for share, size in pairs))

    def pull(self, point: Point, slope: Tensor) -> Tensor:
        """R's coefficients [B, rows, basis, sources] if Y were linear with slope [B, rows, d]."""
        pairs = zip(self.node_sizes(point), self.projection, strict=True)
        return sum(size.finite().pull(slope)[:, :, None] * row.tensor for size, row in pairs)

    def misfits(self, point: Point) -> Array:
        """The rows of `point`, worst first, at which the nodes miss the size at a random mark."""
        batch, dtype = point.x.shape[0], point.x.dtype
        random = np.random.default_rng(0)
        atoms = random.choice(len(self.law.atoms), (batch, 1), p=self.law.weights)
        w = np.repeat(self.law.atoms[atoms], self.sources, 1)

        def flat(size: Loading) -> Array:
            return size.values.numpy().reshape(len(size.values), -1).astype(float)

        shares = self.nodes.interpolation[atoms[:, 0]].T[..., None]
        parts = [flat(size) * a for size, a in zip(self.node_sizes(point), shares, strict=True)]
        exact = flat(self.size(point, tf.constant(w, dtype)))
        typical = (np.abs(exact) + sum(map(np.abs, parts))).max(1)
        miss = np.nan_to_num(
            np.abs(exact - sum(parts)).max(1) / (typical + typical.mean() + 1e-300)
        )
        # Well above rounding, which the interpolation magnifies.
        failing = (miss > 1e4 * np.finfo(dtype.as_numpy_dtype).eps).sum()
        return np.argsort(-miss)[:failing]


def fit_nodes(
    size: Coefficient, sources: Sources, evaluate: Evaluate, states: Point, earlier: Nodes | None
) -> Nodes:
    """Fits nodes to the size at these states, and to what `earlier` nodes were fitted to.

    Without earlier ones, the first of the states is the start.
    """
    law = sources.law
    if len(law.atoms) == 1:
        return Nodes(law.atoms, np.ones((1, 1)), np.ones((1, 1)))
    states = states._replace(**{field: None for field in "zr" if field not in size.reads})

    def over(table: Law) -> list[Array]:
        rows = range(states.x.shape[0])
        return [_curves(size, table.atoms, sources.count, evaluate, states, i) for i in rows]

    curves = over(law)
    if earlier is None and np.isnan(curves[0]).any():
        mark = law.atoms[np.isnan(curves[0]).any(0)]
        raise ValueError(
            f"{size.name} must have a finite mean, but at x0 it is not finite for marks such as "
            f"w = {mark[np.abs(mark).argmin()]:g}."
        )
    sound = [i for i, curve in enumerate(curves) if np.isfinite(curve).all()]
    checked = [0] * (earlier is None) + sound
    moment = _missing_moment(law, [curves[i] for i in checked])
    if moment and (farther := law.farther()):
        longer = over(farther)
        moment = _missing_moment(farther, [longer[i] for i in checked]) and moment
    if moment:
        raise ValueError(
            f"{size.name} has no finite {moment} under its marks, or one that rests on jumps too "
            "rare to tabulate. Use lighter tails, or bound the size."
        )
    every = np.concatenate([curves[i] for i in sound] + ([earlier.curves] if earlier else []))
    root = np.sqrt(law.weights)
    norms = np.linalg.norm(every * root, axis=1)
    samples = every[norms > 0] / norms[norms > 0, None] if norms.any() else every[:1] + 1
    _, strengths, shapes = np.linalg.svd(samples * root, full_matrices=False)
    rounding = 100 * np.finfo(sources.mass.array.dtype).eps
    rank = min(MOST_NODES, int((strengths > rounding * strengths[0]).sum()))
    picked = linalg.qr(shapes[:rank], mode="r", pivoting=True)[1][:rank]
    return Nodes(law.atoms[picked], np.linalg.lstsq(samples[:, picked], samples)[0].T, every)


def _curves(
    size: Coefficient, atoms: Array, count: int, evaluate: Evaluate, states: Point, index: int
) -> Array:
    """Two random mixtures of the size's entries at one state, over all atoms: [2, atoms]."""
    entries = int(np.prod(size.shape))
    mixing = np.random.RandomState(index).normal(size=(entries, 2))
    fields = (field for field in tf.nest.flatten(states) if field is not None)
    widest = max(entries, *(int(np.prod(field.shape[1:])) for field in fields))
    parts = []
    for marks in np.array_split(atoms, min(len(atoms), 1 + len(atoms) * widest // MOST_AT_ONCE)):
        point = states.map(functools.partial(tf.gather, indices=np.full(len(marks), index)))
        w = tf.constant(np.repeat(marks[:, None], count, 1), states.x.dtype)
        values = evaluate(size, point, w).numpy().reshape(-1, entries)
        with np.errstate(invalid="ignore"):
            parts.append(np.broadcast_to(values @ mixing, (len(marks), 2)))
    return np.concatenate(parts).T


def _missing_moment(law: Law, curves: list[Array]) -> str:
    """The first moment of the size that the table can't give, if any."""
    for power, moment in ((1, "mean"), (2, "variance")):
        for curve in (each for pair in curves for each in np.abs(pair) ** power):
            if not np.isfinite(curve).all() or law.tail_share(curve) > HEAVIEST_TAIL:
                return moment
    return ""
