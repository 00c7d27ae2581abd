"""The FBSDE of a control problem in which Y is the value itself.

Pontryagin's adjoint sees rewards only through their gradients, and holds the jump measure fixed.
So it misses a step in a reward, a rate that moves, and the end of a path. The value misses none.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.blur import has_steps
from fbsde_keras.errors import Array
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor


class Bellman(Controlled):
    """Y is the value of the policy: f is the reward, and g the terminal one.

    Attributes:
        sense: 1 if the value rises with Y, and -1 if it falls.
        quiet: The components that u pushes and W doesn't move, [d]. Z can't show Y's slope there.
    """

    sense = 1.0

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        probes = self.probes(4)
        other = probes._replace(u=self.probes(4, seed=1).u * 0.99)
        pushed = np.asarray(self.drift(probes) != self.drift(other)).any(0)
        self.quiet = pushed & ~np.asarray(self.diffusion(probes).variance() > 0).any(0)

    @property
    def driver_reads(self) -> frozenset[str]:
        return self.needs(self.terms["reward"].reads)

    def driver(self, point: Point) -> Tensor:
        return self.reward(point)

    def terminal(self, x: Tensor) -> Tensor:
        return self.terminal_reward(x)

    def value(self, y: Tensor) -> Tensor:
        return y

    def value_slope(self, y: Tensor) -> Tensor:
        """The derivative of `value`."""
        return tf.ones_like(y)

    def gain(self, change: Tensor) -> Tensor:
        """What a change in Y adds to the value, over the size of `value_slope` before it."""
        return change

    def at_rest(self, t: Tensor, x: Tensor, y: Tensor, u: Tensor = None) -> Point:
        """Without a `u`, an admissible one."""
        if u is None:
            u = tf.tile(
                self.bounded(tf.zeros([1, self.controls], self.dtype) + self._u_start),
                [x.shape[0], 1],
            )
        return super().at_rest(t, x, y, u)


def steep_dates(equation: Equation) -> Array:
    """Those on which a control's value has a step in x. The best push grows without limit there."""
    if not isinstance(equation, Bellman):
        return np.zeros(0)
    found = [equation.horizon] * has_steps(equation.terms["terminal_reward"].graph)
    schedule = equation.problem.schedule
    for event in schedule.events if schedule else ():
        if (
            schedule
            and event.dates is not None
            and (event.distance or has_steps(event.value.graph))
        ):
            found += schedule.dates[event.dates].tolist()
    return np.setdiff1d(found, 0)
