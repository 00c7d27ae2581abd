"""The endpoints of a control problem, which has a value and a marginal value."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array
from fbsde_keras.formulation.objective import hedged_reward
from fbsde_keras.networks.functions import Functions
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.layout import Rows
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import SIMULATION
from fbsde_keras.simulate.rollout import Choice, Record, Step, rollout

LINE_PLACES, LINE_WEIGHTS = special.roots_sh_legendre(6)  # Far finer than the learned Y is right.
LEVEL_PATHS = 512  # The rewards are hedged, so these give the value's level to a part in 10^4.


class Start(NamedTuple):
    """A solve's own estimates at x0, which the endpoints then agree with."""

    marginal_value: Array
    value: float


class ControlEndpoints(Endpoints):
    def __init__(self, policy: Functions, grid: Grid, start: Start | None) -> None:
        super().__init__(policy, grid)
        self._start = start

    def prepare(self) -> None:
        """Does any work that `value` needs before it is traced."""

    def value(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        """The best objective from there, [B]."""
        raise NotImplementedError


class BellmanEndpoints(ControlEndpoints):
    """The blocks hold the value, and the marginal value is its gradient."""

    equation: Bellman

    def value(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        return {"value": self.equation.value(self.point(t, x, {"y"}).y)[:, 0]}

    def y0(self) -> Tensor:
        if self._start:
            return tf.constant(self._start.marginal_value, self.equation.dtype)
        x0 = self.equation.start.tensor[None]
        return self._marginal(tf.zeros_like(x0[:, :1]), x0)[0]

    def fields(self, t: Tensor, x: Tensor, names: str = "yzru") -> dict[str, Tensor]:
        found = super().fields(t, x, names.replace("y", ""))
        return found | {"y": self._marginal(t, x)} if "y" in names else found

    def gradient(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        rows = Rows(self.equation.d)
        hessian = runtime.gradient(
            lambda v: rows.own(self._marginal(rows.copies(t), v)), rows.copies(x)
        )
        return {"gradient": rows.stack(runtime.finite(hessian))}

    def _marginal(self, t: Tensor, x: Tensor) -> Tensor:
        slope = self.equation.value_slope(self.point(t, x, {"y"}).y)
        return super().gradient(t, x)["gradient"][:, 0] * slope


class AdjointEndpoints(ControlEndpoints):
    """The blocks hold the value's gradient. The value is its integral from the paths' mean.

    The value at that mean follows from the rewards that the paths go on to earn.
    """

    equation: Adjoint

    def prepare(self) -> None:
        _ = self._anchors

    def value(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        nodes = self.grid.nodes.astype(self.equation.dtype)
        passed = tf.clip_by_value((t - nodes[:-1]) / np.diff(nodes), 0, 1)
        first, changes = np.split(
            np.diff(self._anchors, axis=0, prepend=0).astype(nodes.dtype), [1]
        )
        level, mean = tf.split(first + passed @ changes, [1, self.equation.d], 1)
        found = level + self._rise(t, mean, x)
        return {"value": tf.where(t < nodes[-1], found, self.equation.terminal_reward(x))[:, 0]}

    def _rise(self, t: Tensor, start: Tensor, x: Tensor, groups: int | None = None) -> Tensor:
        """The value at x less that at `start`, [B, 1]."""
        count, move = len(LINE_PLACES), x - start
        line = start[:, None] + move[:, None] * LINE_PLACES[:, None]
        slopes = self.policy.value(
            tf.repeat(t, count, 0), tf.reshape(line, [-1, x.shape[1]]), groups
        )
        mean = tf.reduce_sum(tf.reshape(slopes, line.shape) * LINE_WEIGHTS[:, None], 1)
        return tf.reduce_sum(mean * move, 1, keepdims=True)

    @functools.cached_property
    def _anchors(self) -> Array:
        """At each node, the value at X's mean and then that mean, [steps + 1, 1 + d]."""
        equation, policy, steps = self.equation, self.policy, self.grid.steps

        def run(paths: Tensor) -> tuple[Tensor, ...]:
            scheme = Scheme(equation, 0, paths, self.grid.fixed())

            def take(step: Step) -> tuple[Tensor, Tensor]:
                return step.choice.point.x, hedged_reward(scheme, step)

            def choose(moment: Any, x: Tensor, _: Any) -> Choice:
                return policy.choice(moment, x)

            like = scheme.start().x, tf.zeros([scheme.batch, 1], equation.dtype)
            end = rollout(
                scheme, choose, record=Record(take, like), payoff=equation.terminal_reward
            )
            x, rewards = (tf.reshape(v, [steps, scheme.batch, -1]) for v in end.records)
            x = tf.concat([x, end.x[None]], 0)
            means = tf.reduce_mean(x, 1, keepdims=True)
            t = tf.constant(np.repeat(self.grid.nodes, scheme.batch)[:, None], equation.dtype)
            starts, ends = (tf.reshape(v, [-1, equation.d]) for v in (means + 0 * x, x))
            rises = self._rise(t, starts, ends, steps + 1)
            to_come = tf.cumsum(tf.concat([rewards, end.payoff[None]], 0), reverse=True)
            return tf.reduce_mean(to_come - tf.reshape(rises, to_come.shape), 1), means[:, 0]

        program = Compiled(run, [*equation.data, self.grid.data], policy.weights)
        with runtime.computing():
            levels, means = program(SIMULATION + np.arange(min(LEVEL_PATHS, self.chunk)))
            if self._start:  # The grid's bias builds up with the time that is left.
                x0 = equation.start.tensor[None]
                miss = self._start.value - levels[0] - self._rise(0 * x0[:, :1], means[:1], x0)[0]
                levels = levels + np.outer(1 - self.grid.nodes / equation.horizon, miss)
        return np.hstack([levels, means]).astype(float)


def endpoints_of(policy: Functions, grid: Grid, start: Start | None = None) -> Endpoints:
    if not policy.equation.controls:
        return Endpoints(policy, grid)
    kind = BellmanEndpoints if isinstance(policy.equation, Bellman) else AdjointEndpoints
    return kind(policy, grid, start)
