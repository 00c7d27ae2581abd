"""What the two equations of a control problem have in common: the control and its bounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.problem.structure import Structure
from fbsde_keras.runtime import Tensor

# u stays this far inside a bound, where a reward such as log(u) is still finite.
RELATIVE_MARGIN, LEAST_MARGIN = 1e-6, 1e-12


class Controlled(Equation):
    def __init__(
        self, problem: Captured, structure: Structure, nodes: Sequence[Any] | None = None
    ) -> None:
        super().__init__(problem, structure, nodes)
        if "u" not in structure.forward_reads | self.terms["reward"].reads:
            raise ValueError(
                "No coefficient of this Control reads s.u, so there is nothing to choose."
            )
        self.learned_controls = 0 if "argmax" in self.terms else self.controls
        self.low, self.high = bounds = problem.bounds
        margin = RELATIVE_MARGIN * np.abs(np.where(np.isinf(bounds), 0, bounds)) + LEAST_MARGIN
        margin = np.fmin(margin, (self.high - self.low) / 2)
        self._ends = [
            Data(self.low + margin[0], self.dtype),
            Data(self.high - margin[1], self.dtype),
        ]

    @property
    def data(self) -> list[Data]:
        return [*super().data, *self._ends]

    def bounded(self, u: Tensor) -> Tensor:
        return tf.minimum(tf.maximum(u, self._ends[0].tensor), self._ends[1].tensor)

    def reward(self, point: Point) -> Tensor:
        """F, [B, 1]."""
        return self._on_each_path("reward", point, 1)

    def terminal_reward(self, x: Tensor) -> Tensor:
        """G, [B, 1]."""
        return self._on_each_path("terminal_reward", Point(None, x), 1)

    @property
    def _u_start(self) -> Array:
        """An admissible control: the middle of two bounds, one past a lone one, or zero."""
        low, high = self.low, self.high
        with np.errstate(invalid="ignore"):
            inside = np.where(
                np.isinf(high), low + 1, np.where(np.isinf(low), high - 1, (low + high) / 2)
            )
        return np.where(np.isinf(high - low) & (low < 0) & (high > 0), 0, inside)
