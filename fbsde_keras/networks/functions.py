"""What a solution needs of a policy, whether that is made of blocks or was read from a file."""

from collections.abc import Callable

import keras

from fbsde_keras.data import Data
from fbsde_keras.networks.envelope import Tails
from fbsde_keras.problem.equation import LEARNED, Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Moment
from fbsde_keras.simulate.proposal import Proposal
from fbsde_keras.simulate.rollout import Choice

Stepper = Callable[[Moment, Tensor, Tensor], Choice]
Wanted = set[str] | frozenset[str]


class Functions(keras.layers.Layer):
    """Y, Z, R and u as functions of t [B, 1] and x [B, d].

    Where the batch is `groups` equal runs, each at one time, saying so saves work for each path.
    None means that each path has its own time.
    """

    def __init__(self, equation: Equation, tails: Tails | None = None) -> None:
        super().__init__(dtype=equation.dtype, name="policy")
        self.equation, self.tails = equation, tails

    @property
    def proposal(self) -> Proposal | None:
        """The law of the paths that estimates should use, if it is not the problem's own."""
        return self.tails.proposal if self.tails else None

    @property
    def data(self) -> list[Data]:
        """The equation's and the proposal's."""
        return self.equation.data + (self.proposal.data if self.proposal else [])

    @property
    def y0(self) -> Tensor:
        """[n]."""
        raise NotImplementedError

    def choice(
        self, moment: Moment, x: Tensor, wanted: Wanted = LEARNED, groups: int | None = 1
    ) -> Choice:
        """The point for a step, with at least the `wanted` fields, and its second-order weights.

        Its t is the time at which the step reads its coefficients.
        """
        raise NotImplementedError

    def copy(self) -> "Functions":
        """The same functions, with weights of their own."""
        raise NotImplementedError

    def point(
        self, t: Tensor, x: Tensor, wanted: Wanted = LEARNED, groups: int | None = 1
    ) -> Point:
        """The state with at least the `wanted` fields."""
        return self.choice(Moment(None, t, t), x, wanted, groups).point

    def value(self, t: Tensor, x: Tensor, groups: int | None = 1) -> Tensor:
        """Y(t, x), [B, n]."""
        return self.point(t, x, {"y"}, groups).y

    def for_dynamics(self, moment: Moment, x: Tensor) -> Point:
        """Just what the step of X reads."""
        return self.choice(moment, x, self.equation.forward_reads).point

    def stepper(self) -> Stepper:
        """`choice` along simulated paths, as a function of the moment, X and the simulated Y."""
        return lambda moment, x, y: self.choice(moment, x)
