"""A jump family whose marks are scalars. All entries of its size share one interpolation."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg

from fbsde_keras.errors import Array
from fbsde_keras.marks.law import Law
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.captured import CapturedJumps
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.family import (
    FEW_NODES,
    MOST_NODES,
    Evaluate,
    Family,
    check_moments,
    for_size,
    missing_moment,
    over_marks,
    worst_misses,
)
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor


class Nodes(NamedTuple):
    """A few marks at which a size gives its value at all others.

    Attributes:
        marks: [Q].
        interpolation: The size at each atom of the law from the sizes at the marks, [atoms, Q].
        curves: The samples of the size over the atoms that these were fitted to, [., atoms].
    """

    marks: Array
    interpolation: Array
    curves: Array


class ScalarFamily(Family):
    """`nodes` are fitted at `probes`, of which the first is the start, unless they are given."""

    nodes: Nodes

    def __init__(
        self,
        jumps: CapturedJumps,
        sources: Sources,
        evaluate: Evaluate,
        probes: Point,
        nodes: Nodes | None,
    ) -> None:
        self._own, law, kept = sources, sources.law, self._kept
        self.nodes = nodes = nodes or _fit_nodes(jumps.size, sources, evaluate, probes, None)
        self.trusted = len(nodes.marks) <= FEW_NODES
        weighted = nodes.interpolation.T * law.weights
        projection = weighted @ sources.basis.table  # From the nodes to R's basis, [Q, basis].
        direction = projection[0] / (np.linalg.norm(projection[0]) or 1.0)
        super().__init__(jumps, sources, probes.x.shape[1], evaluate, direction)
        self._projection = [kept(row[:, None]) for row in projection]
        self._interpolation = kept(nodes.interpolation)
        # Combinations of the nodes that are orthonormal under the law, and each in R's basis.
        root = np.linalg.cholesky(weighted @ nodes.interpolation)
        pairs = zip(root.T, np.linalg.solve(root, projection), strict=True)
        self._orthonormal = [(kept(column), kept(row[:, None])) for column, row in pairs]
        self._marks = [kept(mark) for mark in nodes.marks]
        self._mean = [kept(share) for share in law.weights @ nodes.interpolation]
        jumping = law.jumping / law.jumping.sum()
        self._jumping_mean = [kept(share) for share in jumping @ nodes.interpolation]

    def node_sizes(self, point: Point) -> list[Loading]:
        return [self.size(point, mark.tensor) for mark in self._marks]

    def mean_size(self, point: Point, jumping_only: bool = False) -> Loading:
        shares = self._jumping_mean if jumping_only else self._mean
        pairs = zip(shares, self.node_sizes(point), strict=True)
        return Loading(sum(share.tensor * size.values for share, size in pairs))

    def fitted_move(self, point: Point, atom: Tensor, counts: Tensor) -> Tensor:
        shares, sizes = tf.gather(self._interpolation.tensor, atom), self.node_sizes(point)
        return sum(size.move(counts * shares[..., q]) for q, size in enumerate(sizes))

    def pull(self, point: Point, slope: Tensor) -> Tensor:
        pairs = zip(self.node_sizes(point), self._projection, strict=True)
        return sum(size.finite().pull(slope)[:, :, None] * row.tensor for size, row in pairs)

    def paired(self, point: Point, r: Tensor) -> Tensor:
        pairs = zip(self.node_sizes(point), self._projection, strict=True)
        return sum(size.trace(tf.reduce_sum(r * row.tensor, 2)) for size, row in pairs)

    def noises(self, point: Point, r: Tensor) -> list[tuple[Loading, Tensor]]:
        root, sizes, found = tf.sqrt(self.rate(point)), self.node_sizes(point), []
        for column, row in self._orthonormal:
            pairs = zip(tf.unstack(column.tensor), sizes, strict=True)
            values = sum(share * size.values for share, size in pairs)
            loading = Loading(values * (root if self.diagonal else root[:, None]))
            found.append((loading, tf.reduce_sum(r * row.tensor, 2) * root[:, None]))
        return found

    def refitted(self, states: Point) -> Nodes:
        law, nodes = self.law, self.nodes
        if len(law.atoms) == 1 or len(nodes.marks) == MOST_NODES:
            return nodes
        atoms = np.random.default_rng(0).choice(len(law.atoms), len(states.x), p=law.weights)
        w = tf.constant(np.repeat(law.atoms[atoms, None], self.sources, 1), states.x.dtype)

        def flat(size: Loading) -> Array:
            return size.values.numpy().reshape(len(size.values), -1).astype(float)

        shares = nodes.interpolation[atoms].T[..., None]
        parts = [flat(size) * a for size, a in zip(self.node_sizes(states), shares, strict=True)]
        rows = worst_misses(flat(self.size(states, w)), parts, states.x.dtype)
        if not len(rows):
            return nodes
        more = _fit_nodes(self.size_term, self._own, self._evaluate, states.rows(rows), nodes)
        return more if len(more.marks) > len(nodes.marks) else nodes


def _fit_nodes(
    size: Coefficient, sources: Sources, evaluate: Evaluate, states: Point, earlier: Nodes | None
) -> Nodes:
    """Fits nodes to the size at these states, and to what `earlier` nodes were fitted to."""
    law, states = sources.law, for_size(states, size)
    if len(law.atoms) == 1:
        return Nodes(law.atoms, np.ones((1, 1)), np.ones((1, 1)))

    def over(table: Law) -> list[Array]:
        rows = range(states.x.shape[0])
        return [_curves(size, table.atoms, sources.count, evaluate, states, i) for i in rows]

    curves = over(law)
    sound = [i for i, curve in enumerate(curves) if np.isfinite(curve).all()]
    checked = [0] * (earlier is None) + sound
    moment = missing_moment(law, [curves[i] for i in checked])
    if moment and (farther := law.farther()):
        longer = over(farther)
        moment = missing_moment(farther, [longer[i] for i in checked]) and moment
    check_moments(size, law, None if earlier else curves[0], moment)
    every = np.concatenate([curves[i] for i in sound] + ([earlier.curves] if earlier else []))
    root = np.sqrt(law.weights)
    norms = np.linalg.norm(every * root, axis=1)
    samples = every[norms > 0] / norms[norms > 0, None] if norms.any() else every[:1] + 1
    _, strengths, shapes = np.linalg.svd(samples * root, full_matrices=False)
    rounding = 100 * np.finfo(sources.dtype).eps
    rank = min(MOST_NODES, int((strengths > rounding * strengths[0]).sum()))
    picked = linalg.qr(shapes[:rank], mode="r", pivoting=True)[1][:rank]
    return Nodes(law.atoms[picked], np.linalg.lstsq(samples[:, picked], samples)[0].T, every)


def _curves(
    size: Coefficient, atoms: Array, count: int, evaluate: Evaluate, states: Point, index: int
) -> Array:
    """Two random mixtures of the size's entries at one state, over all atoms: [2, atoms]."""
    entries = int(np.prod(size.shape))
    mixing, parts = np.random.RandomState(index).normal(size=(entries, 2)), []
    for point, w in over_marks(states.rows([index]), atoms, count, entries):
        values = evaluate(size, point, w).numpy().reshape(-1, entries)
        with np.errstate(invalid="ignore"):
            parts.append(np.broadcast_to(values @ mixing, (len(w), 2)))
    return np.concatenate(parts).T
