"""A trained policy as a graph, which means the same whatever becomes of the blocks' code."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.capture import tracing
from fbsde_keras.capture.graph import Graph
from fbsde_keras.errors import Array
from fbsde_keras.marks.basis import Hinges
from fbsde_keras.networks.functions import Functions, Wanted
from fbsde_keras.problem.equation import LEARNED, Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite
from fbsde_keras.simulate.euler import Moment
from fbsde_keras.simulate.rollout import Choice

AGREEMENT = 1e-3  # Of a field's size. Rounding is far less, and any change of design far more.


class Frozen(NamedTuple):
    """A policy as data.

    Attributes:
        graph: From t and x to y, z, u and each family's r, stored as in a `Point`.
        bases: For each family, the `Basis` of its r, as its hinges and its mixing.
    """

    graph: Graph
    y0: Array
    bases: Sequence[tuple[Hinges, Array]]


def freeze(policy: Functions) -> Frozen:
    equation = policy.equation

    def fields(inputs: dict[str, Tensor]) -> list[Tensor]:
        return _listed(policy.point(inputs["t"], inputs["x"], groups=None))

    graph = tracing.capture(fields, {"t": (None, 1), "x": (None, equation.d)}, equation.dtype)
    bases = [(f.basis.hinges, f.basis.mixing) for f in equation.families]
    return Frozen(graph, policy.y0.numpy(), bases)


class FrozenPolicy(Functions):
    """Runs a frozen graph, and gives R in the equation's own bases."""

    def __init__(self, equation: Equation, frozen: Frozen) -> None:
        super().__init__(equation)
        self._graph, self._y0 = frozen.graph, frozen.y0
        self._to_own_basis = [
            (family.basis.table.T * family.law.weights) @ hinges.mixed(family.law.atoms, mixing)
            for family, (hinges, mixing) in zip(equation.families, frozen.bases, strict=True)
        ]
        self.built = True

    @property
    def y0(self) -> Tensor:
        return tf.constant(self._y0)

    def copy(self) -> "FrozenPolicy":
        return self

    def choice(
        self, moment: Moment, x: Tensor, wanted: Wanted = LEARNED, groups: int | None = 1
    ) -> Choice:
        y, z, u, *r = self._graph({"t": moment.t, "x": x}.__getitem__, x.shape[0])
        pairs = zip(self._to_own_basis, r, strict=True)
        own = tuple(tf.einsum("kj,bnjl->bnkl", m.astype(self.dtype), part) for m, part in pairs)
        return Choice(moment.at(x)._replace(y=y, z=z, r=own, u=u))

    def agrees_with(self, policy: Functions) -> bool:
        """Whether the other gives the same at scattered states."""
        t, x, *_ = self.equation.probes(16)
        ours, theirs = (_listed(each.point(t, x, groups=None)) for each in (self, policy))
        return all(map(_close, ours, theirs))


def _close(first: Tensor, second: Tensor) -> bool:
    """State by state, so that one huge value can't hide the others."""
    a, b = (
        finite(value).numpy().astype(float).reshape(len(value), -1) for value in (first, second)
    )
    sizes = np.linalg.norm(a, axis=1)
    return bool((np.linalg.norm(a - b, axis=1) <= AGREEMENT * (sizes + np.median(sizes))).all())


def _listed(point: Point) -> list[Tensor]:
    return [point.y, point.z, point.x[:, :0] if point.u is None else point.u, *point.r]
