"""A jump family whose marks are vectors."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.captured import CapturedJumps
from fbsde_keras.problem.family import FEW_NODES, Evaluate, Family, for_size, worst_misses
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.state import Point
from fbsde_keras.problem.vector_nodes import (
    CHECKED_ATOMS,
    VectorNodes,
    fit_vector_nodes,
    most_nodes,
)
from fbsde_keras.runtime import Tensor, finite

FIRST_PROBES = 16
CHECKED_STATES = 512


class VectorFamily(Family):
    """`nodes` are fitted at `probes(count)`, unless they are given.

    In the subscripts below q is a node, b a path, d a component, l a source and k a function of R's
    basis. A diagonal size has no axis l.
    """

    nodes: VectorNodes

    def __init__(
        self,
        jumps: CapturedJumps,
        sources: Sources,
        evaluate: Evaluate,
        probes: Callable[[int], Point],
        nodes: VectorNodes | None,
    ) -> None:
        many = for_size(probes(2 * most_nodes(sources.law.k) + 2), jumps.size)
        assert sources.basis.leading is not None
        super().__init__(jumps, sources, many.x.shape[1], evaluate, sources.basis.leading)
        self._own, each = sources, [many.rows([row]) for row in range(len(many.x))]
        self.nodes = nodes = nodes or self._fit(each[:FIRST_PROBES], each[FIRST_PROBES:])
        self.trusted = nodes.exact
        self._marks, self._projection = self._kept(nodes.marks), self._kept(nodes.projection)
        self._entry, self._source = ("d", "d") if self.diagonal else ("dl", "l")

    def node_sizes(self, point: Point) -> list[Loading]:
        return [self.size(point, mark) for mark in tf.unstack(self._marks.tensor[:FEW_NODES])]

    def mean_size(self, point: Point, jumping_only: bool = False) -> Loading:
        shares = self._projection.tensor[:, None, ..., 0]
        return Loading(tf.reduce_sum(self._at_nodes(point) * shares, 0))

    def fitted_move(self, point: Point, atom: Tensor, counts: Tensor) -> Tensor:
        entry, basis = self._entry, tf.gather(self.table.tensor, atom)[..., :-1]
        shares = tf.einsum(f"b{self._source}k,q{entry}k->qb{entry}", basis, self._projection.tensor)
        return Loading(tf.reduce_sum(self._at_nodes(point) * shares, 0)).move(counts)

    def pull(self, point: Point, slope: Tensor) -> Tensor:
        sizes, entry = finite(self._at_nodes(point))[:, :, None], self._entry
        moves = sizes * (slope if self.diagonal else slope[..., None])
        return tf.einsum(f"qbr{entry},q{entry}k->brk{self._source}", moves, self._projection.tensor)

    def paired(self, point: Point, r: Tensor) -> Tensor:
        return tf.reduce_sum(self._coefficients(point) * r, [1, 2, 3])[:, None]

    def noises(self, point: Point, r: Tensor) -> list[tuple[Loading, Tensor]]:
        root = tf.sqrt(self.rate(point))[:, None, None]
        size, r = (tf.reshape(v * root, [*v.shape[:2], -1]) for v in (self._coefficients(point), r))
        return [(Loading(size), r)]

    def refitted(self, states: Point) -> VectorNodes:
        nodes, law = self.nodes, self.law
        if not nodes.exact:
            return nodes
        rows = np.random.default_rng(0).permutation(len(states.x))[:CHECKED_STATES]
        states = for_size(states, self.size_term).rows(rows)
        which = np.arange(len(rows)) % min(CHECKED_ATOMS, len(law.atoms))
        w = tf.constant(np.repeat(law.atoms[which, None], self.sources, 1), states.x.dtype)
        exact = self.size(states, w).values.numpy()
        shares = np.moveaxis(nodes.checks, -1, 1)[:, which]
        parts = np.reshape(self._at_nodes(states) * shares, (len(shares), len(rows), -1))
        missed = worst_misses(exact.reshape(len(exact), -1), list(parts), states.x.dtype)
        if not len(missed):
            return nodes
        some = [states.rows([row]) for row in dict.fromkeys([*missed, *range(len(rows))])]
        more = self._fit(nodes.states + some[: len(missed)], some[len(missed) :])
        return more if len(more.marks) > len(nodes.marks) else nodes

    def _fit(self, states: list[Point], spare: list[Point]) -> VectorNodes:
        return fit_vector_nodes(self.size_term, self._own, self._evaluate, states, spare)

    def _at_nodes(self, point: Point) -> Tensor:
        """The size at each node, [Q, B, d, sources] or [Q, B, d], from one evaluation."""
        (count, k), batch = self.nodes.marks.shape, point.x.shape[0]
        copies = point if count == 1 else point.map(lambda v: _tiled(v, count))
        w = tf.broadcast_to(self._marks.tensor[:, None, None], [count, batch, self.sources, k])
        values = self.size(copies, tf.reshape(w, [count * batch, self.sources, k])).values
        values = tf.broadcast_to(values, [count * batch, *values.shape[1:]])
        return tf.reshape(values, [count, batch, *values.shape[1:]])

    def _coefficients(self, point: Point) -> Tensor:
        """The size in R's basis, [B, d, basis, sources]."""
        sizes, projection = self._at_nodes(point), self._projection.tensor
        if not self.diagonal:
            return tf.einsum("qbdl,qdlk->bdkl", sizes, projection)
        unit = tf.eye(self.sources, dtype=sizes.dtype)[:, None]
        return tf.einsum("qbd,qdk->bdk", sizes, projection)[..., None] * unit


def _tiled(value: Tensor, count: int) -> Tensor:
    return tf.tile(value, [count] + [1] * (len(value.shape) - 1))
