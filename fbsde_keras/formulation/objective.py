"""Samples of the objective under a control policy."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array
from fbsde_keras.estimate.sampling import batch_size, reweighted
from fbsde_keras.networks.functions import Functions
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import Grid, Steps
from fbsde_keras.simulate.rollout import Choice, Step, rollout


class Scorer:
    """Samples of the total reward [B, 1] under the learned policy, or under a `rival`."""

    def __init__(self, policy: Functions, seed: int, rival: Coefficient | None = None) -> None:
        assert isinstance(policy.equation, Controlled)
        self.equation, self.policy, self.seed, self.rival = policy.equation, policy, seed, rival
        self.batch = batch_size(self.equation.breadth)
        data = policy.data + (rival.graph.data if rival else [])
        self._run = Compiled(self._simulate, data, policy.weights)

    def prepare(self, grid: Grid) -> None:
        """Compiles the program, by running it for no steps."""
        self._samples(0, grid.fed._replace(count=np.int32(0)), None)

    def __call__(self, first_path: int, grid: Grid, constant: Array | None = None) -> Array:
        """A `constant` control takes the policy's place."""
        rewards, weights = self._samples(first_path, grid.fed, constant)
        return rewards if self.policy.proposal is None else reweighted(rewards, weights)

    def _samples(self, first_path: int, steps: Steps, constant: Array | None) -> list[Array]:
        fixed = np.full(self.equation.controls, np.nan) if constant is None else constant
        numbers = np.array([self.seed, first_path])
        *found, fault = self._run(numbers, fixed.astype(self.equation.dtype), *steps)
        jumps.check(fault)
        return [each.astype(float) for each in found]

    def _simulate(self, numbers: Tensor, constant: Tensor, *grid: Tensor) -> tuple:
        equation, paths = self.equation, numbers[1] + np.arange(self.batch)
        scheme = Scheme(equation, numbers[0], paths, Steps(*grid), self.policy.proposal)

        def choose(moment: Moment, x: Tensor, _: Any) -> Choice:
            choice = self.policy.choice(moment, x)
            u = equation.evaluate(self.rival, choice.point) if self.rival else choice.point.u
            u = tf.where(tf.math.is_nan(constant), u, constant)
            u = equation.bounded(tf.broadcast_to(u, choice.point.u.shape))
            return choice._replace(point=choice.point._replace(u=u))

        def observe(step: Step, total: Tensor) -> Tensor:
            return total + hedged_reward(scheme, step)

        zero, x0 = tf.zeros([self.batch, 1], equation.dtype), equation.start.tensor
        end = rollout(scheme, choose, observe, zero, x0=x0, payoff=equation.terminal_reward)
        return end.state + end.payoff, end.weight, end.fault


def hedged_reward(scheme: Scheme, step: Step) -> Tensor:
    """What a step earns, less the surprise in the value, [B, 1]. That has mean 0 under any policy.

    The adjoint is the value's gradient, so (Y + dY / 2) . dX is nearly the value's change.
    """
    equation, (point, weights, *_), dt = scheme.equation, step.choice, step.moment.dt
    if isinstance(equation, Bellman):
        jumps = tuple(equation.gain(r) * equation.sense for r in point.r)
        surprise = scheme.backward(point._replace(r=jumps), step.increments, 0.0, dt, weights)
        earned = equation.reward(point) * step.increments.duration(dt)
        earned -= equation.value_slope(point.y) * surprise
        if equation.contract and step.passage:
            earned += equation.contract.before(step.passage, tf.zeros_like(earned))
        return earned
    assert isinstance(equation, Adjoint)
    surprise = step.x_after - point.x - equation.mean_drift(point) * dt
    slope = point.y + sum(scheme.martingales(point, step.increments)) / 2
    reward, _, *covariations = equation.hamiltonian_terms(point)
    hedge = tf.reduce_sum(slope * surprise, 1, keepdims=True)
    return (reward + sum(covariations) / 2) * dt - hedge
