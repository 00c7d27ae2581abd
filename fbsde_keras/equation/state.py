"""The `s` that coefficients receive."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.layout import Rows
from fbsde_keras.equation.marks import Basis, Law
from fbsde_keras.runtime import Tensor


class Point(NamedTuple):
    """A batch of states as the solver holds them. What nobody will read may be None.

    Attributes:
        t: [B, 1].
        x: [B, d].
        y: [B, n].
        z: [B, stored rows, m].
        r: For each jump family, R's coefficients in its basis: [B, stored rows, basis, sources].
            Sources come last because XLA vectorises along the last axis.
        u: [B, controls].
    """

    t: Tensor
    x: Tensor
    y: Tensor = None
    z: Tensor = None
    r: Any = None
    u: Tensor = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Point":
        """The function applied to every tensor that is present."""
        return tf.nest.map_structure(lambda v: v if v is None else function(v), self)


class Measure(Protocol):
    """What `State` needs of a jump family."""

    law: Law
    basis: Basis
    sources: int

    def rate(self, point: Point) -> Tensor: ...


class State:
    """What a coefficient may read. B is the batch.

    Attributes:
        t: [B, 1].
        x: [B, d].
        y: [B, n].
        z: [B, n, m].
        r: [B, n, l]; with marks, the mean of R over each source's marks.
        u: [B, controls], in a `Control`.
    """

    def __init__(
        self, point: Point, rows: Rows, measures: Sequence[Measure], allowed: str, reads: set[str]
    ) -> None:
        self._point, self._rows, self._measures = point, rows, measures
        self._allowed, self._reads = allowed, reads

    def __getattr__(self, name: str) -> Tensor:
        value = self._read(name)
        if name == "r":
            return self._joined([coefficients[:, :, 0] for coefficients in value])
        return self._rows.full(value) if name == "z" else value

    def r_at(self, w: Any) -> Tensor:
        """R at a mark, [B, n, l]. `w` is a number, l numbers, [B, 1] or [B, l]."""
        counts = [measure.sources for measure in self._measures]
        x = self._point.x
        w = tf.cast(w if tf.is_tensor(w) else np.asarray(w, float), x.dtype)
        w = tf.broadcast_to(w, [x.shape[0], sum(counts)])
        marks = tf.split(w, counts, 1) if counts else []
        return self._joined(
            [
                tf.reduce_sum(
                    coefficients * tf.transpose(measure.basis(mark), [0, 2, 1])[:, None], 2
                )
                for measure, coefficients, mark in zip(
                    self._measures, self._read("r"), marks, strict=True
                )
            ]
        )

    def integrate(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The integral of `function(w, r)` against the jump measure, summed over sources: [B, k].

        The function gets Q marks at once, w [Q, 1, 1, l] and r [Q, B, n, l], and returns
        [Q, B, k, l]. Index from the right, as in `r[..., :1, :]`.
        """
        x, every = self._point.x, self._read("r")
        if not self._measures:
            raise ValueError("s.integrate needs jumps, and this problem has none")
        self._reads.add("integral")
        count = max(len(measure.law.rule[0]) for measure in self._measures)
        marks, weights, values, rates = [], [], [], []
        for measure, coefficients in zip(self._measures, every, strict=True):
            nodes, shares = measure.law.rule
            padding = (0, count - len(nodes))
            nodes, shares = np.pad(nodes, padding, "edge"), np.pad(shares, padding)
            marks += [nodes] * measure.sources
            weights += [shares] * measure.sources
            basis = measure.basis(tf.constant(nodes, x.dtype))
            values.append(self._rows.full(tf.einsum("qk,bnkl->qbnl", basis, coefficients)))
            rates.append(tf.broadcast_to(measure.rate(self._point), [x.shape[0], measure.sources]))
        w, weight = (tf.constant(np.transpose(v)[:, None, None], x.dtype) for v in (marks, weights))
        result = tf.cast(function(w, tf.concat(values, 3)), x.dtype)
        if len(result.shape) != 4 or result.shape[1] not in (1, x.shape[0]):
            raise ValueError(
                "the function given to s.integrate must return [Q, B, k, l] for r [Q, B, n, l]; "
                f"got {list(result.shape)}"
            )
        return tf.reduce_sum(tf.reduce_sum(result * weight, 0) * tf.concat(rates, 1)[:, None], 2)

    def _read(self, name: str) -> Any:
        if len(name) != 1 or name not in self._allowed:
            fields = ", ".join(f"s.{field}" for field in self._allowed)
            raise AttributeError(f"there is no s.{name} here, only {fields}")
        self._reads.add(name)
        return getattr(self._point, name)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        x = self._point.x
        if not parts:
            return tf.zeros([x.shape[0], self._rows.n, 0], x.dtype)
        return tf.concat([self._rows.full(part) for part in parts], 2)
