"""Known answers, which ride along with a library problem. The solver never looks at them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from keras import ops

from fbsde_keras.errors import Array
from fbsde_keras.problem.statement import Box, Problem

P = TypeVar("P", bound=Problem)
Field = Callable[..., Array] | None


class Reference:
    """A problem's solution in continuous time. What isn't known is None.

    Attributes:
        y0: [n].
        accuracy: The relative error that `y0` itself may have.
        y, z, r, u, value: NumPy functions with the arguments and shapes of `Solution`'s.
        objective: The best objective of a `Control`.
    """

    def __init__(
        self,
        y0: Callable[[], Any],
        y: Field = None,
        z: Field = None,
        r: Field = None,
        u: Field = None,
        objective: float | None = None,
        accuracy: float = 0.0,
        value: Field = None,
    ) -> None:
        self._y0, self.accuracy, self.objective = y0, accuracy, objective
        self.y, self.z, self.r, self.u, self.value = y, z, r, u, value

    @functools.cached_property
    def y0(self) -> Array | None:
        value = self._y0()
        return None if value is None else np.ravel(value).astype(float)


def known(problem: P, y0: Callable[[], Any] | None = None, **fields: Any) -> P:
    """Attaches a `reference`. Without `y0`, that is `y` at the start."""

    def at_start() -> Array:
        x0 = problem.x0.centre if isinstance(problem.x0, Box) else problem.x0
        return fields["y"](0.0, x0[None])

    problem.reference = Reference(y0 or at_start, **fields)
    return problem


def diagonal(values: Array) -> Array:
    """[B, d] to [B, d, d]."""
    return values[:, :, None] * np.eye(values.shape[1])


def total(values: Any) -> Any:
    """The sum over the last axis, kept as an axis of size one."""
    return ops.sum(values, axis=-1, keepdims=True)
