"""What a solution needs of a policy, whether that is made of blocks or was read from a file."""

from collections.abc import Callable

import keras
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.networks.envelope import Tails
from fbsde_keras.problem.contract import Arrival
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

    With events they hold just after those of t, and Y is the continuation value.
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

    def value_at_start(self) -> Tensor:
        """With events: what the blocks make of Y at (0, x0), before those of time 0. [1, n]."""
        contract, x0 = self.equation.contract, self.equation.start.tensor[None]
        assert contract is not None
        t = tf.zeros_like(x0[:, :1])
        passage = contract.meet(Arrival.at(t, x0, 0))
        return contract.before(passage, self.value(t, passage.x))

    def near_start(self, elapsed: Tensor, x: Tensor) -> Tensor:
        """The weight [B, 1] of a bend through Y0: 1 at the start, and 0 once `elapsed` is 1."""
        equation, near = self.equation, tf.nn.relu(1 - elapsed)
        if not equation.over_region:
            return near
        # The bend has faded to e^-4 at the faces of the box.
        offset = tf.math.divide_no_nan(2 * (x - equation.start.tensor), equation.extent.tensor)
        return near * tf.exp(-4 * tf.reduce_sum(tf.square(offset), 1, keepdims=True))

    def for_dynamics(self, moment: Moment, x: Tensor) -> Point:
        """Just what the step of X reads."""
        return self.choice(moment, x, self.equation.forward_reads).point

    def stepper(self) -> Stepper:
        """`choice` along simulated paths, as a function of the moment, X and the simulated Y."""
        return lambda moment, x, y: self.choice(moment, x)
