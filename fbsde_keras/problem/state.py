"""The `s` that coefficients receive, and the solver's own form of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.tracing import Specs
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.layout import Rows
from fbsde_keras.runtime import Tensor

# The inputs behind `State.r_at` and `State.integrate`. The laws of the marks reach a captured
# function only through these, so its graph holds nothing but what the user wrote.
R_AT = ("r_hinges", "r_corners", "r_ends", "r_directions")
INTEGRAL = ("rule_marks", "rule_r", "rule_weights", "rates")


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
        lead: By how much t is ahead of x, [B, 1], where X has `Structure.drifting` components.
    """

    t: Tensor
    x: Tensor
    y: Tensor = None
    z: Tensor = None
    r: Any = None
    u: Tensor = None
    lead: Tensor = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Point":
        """The function applied to every tensor that is present."""
        return tf.nest.map_structure(lambda v: v if v is None else function(v), self)

    def rows(self, indices: Any) -> "Point":
        return self.map(lambda field: tf.gather(field, indices))

    def only_where(self, running: Tensor) -> "Point":
        """With Z and R zero on the paths that are not `running` [B, 1]."""

        def masked(value: Tensor) -> Tensor:
            mask = tf.reshape(running, [-1] + [1] * (len(value.shape) - 1))
            return tf.where(mask, value, tf.zeros_like(value))

        exposures = self._replace(t=None, x=None, y=None, u=None, lead=None).map(masked)
        return self._replace(z=exposures.z, r=exposures.r)


class Sizes(NamedTuple):
    """Of X, Y, W and u, and each jump family's sources."""

    d: int
    n: int
    m: int
    controls: int
    sources: tuple[Sources, ...]

    @property
    def l(self) -> int:  # noqa: E743
        return sum(each.count for each in self.sources)

    @property
    def k(self) -> int:
        """The most components that a mark has; 0 if all marks are scalars."""
        return max((each.law.k for each in self.sources), default=0)

    def specs(self) -> Specs:
        """The shape of each input that a function of the state can read."""
        d, n, l = self.d, self.n, self.l  # noqa: E741
        hinges = max((len(each.basis.mixing) for each in self.sources), default=1)
        marks = max((each.rule_size for each in self.sources), default=1)
        specs: Specs = {
            "t": (None, 1),
            "x": (None, d),
            "y": (None, n),
            "z": (None, n, self.m),
            "r": (None, n, l),
            "u": (None, self.controls),
            "r_hinges": (None, n, hinges, l),
            "r_corners": (hinges - 1, l),
            "r_ends": (2, l),
            "rule_marks": (marks, 1, 1, l),
            "rule_r": (marks, None, n, l),
            "rule_weights": (marks, 1, 1, l),
            "rates": (None, l),
        }
        if not self.k:
            return specs
        by_hinge = {"r_ends": (2, hinges - 1, l), "r_directions": (self.k, hinges - 1, l)}
        return {**specs, **by_hinge, "rule_marks": (marks, 1, 1, l, self.k)}


def read_input(
    name: str, point: Point, rows: Rows, sizes: Sizes, rates: Callable[[], Sequence[Tensor]]
) -> Tensor:
    """One of the inputs in `Sizes.specs`, at a point. `rates()` gives each family's."""
    if name in ("t", "x", "y", "u"):
        return getattr(point, name)
    if name == "z":
        return rows.full(point.z)
    batch = point.x.shape[0]
    shape = [batch if size is None else size for size in sizes.specs()[name]]
    if not sizes.sources:
        return tf.zeros(shape, point.x.dtype)

    def padded(value: Tensor, axis: int, size: int) -> Tensor:
        """Families differ in their hinges and nodes, so the shorter ones repeat their last."""
        if value.shape[axis] == size:
            return value
        return tf.gather(value, np.minimum(np.arange(size), value.shape[axis] - 1), axis=axis)

    def zero_padded(value: Tensor, *lengths: int) -> Tensor:
        """Along its first axes."""
        added = [[0, length - own] for length, own in zip(lengths, value.shape, strict=False)]
        return tf.pad(value, added + [[0, 0]] * (len(value.shape) - len(added)))

    def marks(sources: Sources) -> Tensor:
        nodes = padded(sources.rule.nodes.tensor, 0, shape[0])
        nodes = zero_padded(tf.reshape(nodes, [shape[0], -1]), shape[0], sizes.k)
        return tf.broadcast_to(nodes[:, None, None, None], [*shape[:3], sources.count, sizes.k])

    if name == "rule_marks" and sizes.k:
        return tf.concat([marks(each) for each in sizes.sources], 3)

    def part(index: int, sources: Sources) -> Tensor:
        if name == "rates":
            return rates()[index]
        if name == "r_ends" and sizes.k:
            return padded(tf.reshape(sources.ends.tensor, [2, -1, 1]), 1, shape[1])
        if name == "r_ends":
            return sources.ends.tensor
        if name == "r_corners":
            return zero_padded(sources.corners.tensor, shape[0])
        if name == "r_directions":
            return zero_padded(sources.directions.tensor, *shape[:2])[..., None]
        if name == "rule_marks":
            return padded(sources.rule.nodes.tensor, 0, shape[0])[:, None, None, None]
        if name == "rule_weights":
            return zero_padded(sources.rule.weights.tensor, shape[0])[:, None, None, None]
        coefficients = point.r[index]
        if name == "r":
            return rows.full(coefficients[:, :, 0])
        if name == "rule_r":
            basis = padded(sources.rule.basis.tensor, 0, shape[0])
            return rows.full(tf.einsum("qk,bnkl->qbnl", basis, coefficients))
        mixing = zero_padded(sources.mixing.tensor, shape[2])
        by_hinge = rows.full(tf.einsum("hk,bnkl->bhnl", mixing, coefficients))
        return tf.transpose(by_hinge, [0, 2, 1, 3])

    parts = [
        tf.broadcast_to(part(index, sources), [*shape[:-1], sources.count])
        for index, sources in enumerate(sizes.sources)
    ]
    return parts[0] if len(parts) == 1 else tf.concat(parts, -1)


def field_of(name: str) -> str:
    """Which field of the state an input belongs to."""
    return "r" if name in R_AT + INTEGRAL else name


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

    def __init__(self, read: Callable[[str], Tensor], allowed: str) -> None:
        self._input, self._allowed = read, allowed

    def __getattr__(self, name: str) -> Tensor:
        return self._read(name)

    def r_at(self, w: Any) -> Tensor:
        """R at a mark, [B, n, l].

        `w` is a number, l numbers, [B, 1] or [B, l]. With vector marks it is [k], [l, k], [B, k] or
        [B, l, k].
        """
        weights, corners, ends = map(self._read, R_AT[:3])
        w = tf.cast(w if tf.is_tensor(w) else np.asarray(w, float), weights.dtype)
        batch, sources = weights.shape[0], weights.shape[3]
        if len(ends.shape) == 2:
            places = tf.broadcast_to(w, [batch, sources])[:, None]
        else:
            directions = self._read("r_directions")
            w = w[:, None] if len(w.shape) == 2 and w.shape[0] == batch else w
            w = tf.broadcast_to(w, [batch, sources, directions.shape[0]])
            places = tf.einsum("blk,khl->bhl", w, directions)
        past = tf.nn.relu(tf.minimum(tf.maximum(places, ends[0]), ends[1]) - corners)
        return weights[:, :, 0] + tf.reduce_sum(weights[:, :, 1:] * past[:, None], 2)

    def integrate(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The integral of `function(w, r)` against the jump measure, summed over sources: [B, k].

        The function gets Q marks at once, w [Q, 1, 1, l] and r [Q, B, n, l], and returns
        [Q, B, k, l]. Index from the right, as in `r[..., :1, :]`. With vector marks, w has their
        components on one more axis.
        """
        w, r, weights, rates = map(self._read, INTEGRAL)
        if not rates.shape[1]:
            raise ValueError("s.integrate needs jumps, and this problem has none")
        result = tf.cast(function(w, r), r.dtype)
        if len(result.shape) != 4 or result.shape[1] not in (1, r.shape[1]):
            raise ValueError(
                "the function given to s.integrate must return [Q, B, k, l] for r [Q, B, n, l]; "
                f"got {list(result.shape)}"
            )
        return tf.reduce_sum(tf.reduce_sum(result * weights, 0) * rates[:, None], 2)

    def _read(self, name: str) -> Tensor:
        if field_of(name) not in tuple(self._allowed):
            fields = ", ".join(f"s.{field}" for field in self._allowed)
            raise AttributeError(f"there is no s.{field_of(name)} here, only {fields}")
        return self._input(name)
