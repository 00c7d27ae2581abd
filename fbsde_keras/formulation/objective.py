"""The objective of a control policy, and how nearly the learned one maximises H."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array
from fbsde_keras.estimate.sampling import batch_size
from fbsde_keras.networks.functions import Functions
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import Grid, Steps
from fbsde_keras.simulate.noise import AUDIT
from fbsde_keras.simulate.rollout import Choice, Step, rollout, trace_paths

NUDGE = 0.01  # Of the range of u: a step short enough to show H's curvature.


class Scorer:
    """Samples of the total reward [B, 1] under the learned policy, or under a `rival`.

    Y is the value's gradient, so (Y + dY / 2) . dX is nearly the value's change. Less its mean,
    it is a control variate for any policy.
    """

    def __init__(
        self, equation: Adjoint, policy: Functions, seed: int, rival: Coefficient | None = None
    ) -> None:
        self.equation, self.policy, self.seed, self.rival = equation, policy, seed, rival
        self.batch = batch_size(equation.breadth)
        data = policy.data + (rival.graph.data if rival else [])
        self._run = Compiled(self._simulate, data, policy.weights)

    def prepare(self, grid: Grid) -> None:
        """Compiles the program, by running it for no steps."""
        self._run(np.array([self.seed, 0]), *grid.fed._replace(count=np.int32(0)))

    def __call__(self, first_path: int, grid: Grid) -> Array:
        *found, fault = self._run(np.array([self.seed, first_path]), *grid.fed)
        jumps.check(fault)
        rewards, weights = (each.astype(float) for each in found)
        if self.policy.proposal is None:
            return rewards
        # Weights have mean 1, so only the distance from a usual reward need carry their noise.
        # Each half of the batch takes that from the other, which leaves no bias.
        halves = (np.split(each, 2) for each in (rewards, weights))
        means = [np.average(half, 0, own) for half, own in zip(*halves, strict=True)]
        usual = np.repeat(means[::-1], self.batch // 2, 0)
        return usual + weights * (rewards - usual)

    def _simulate(self, numbers: Tensor, *grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        equation = self.equation
        scheme = Scheme(
            equation,
            numbers[0],
            numbers[1] + np.arange(self.batch),
            Steps(*grid),
            self.policy.proposal,
        )

        def choose(moment: Moment, x: Tensor, _: Any) -> Choice:
            point = self.policy.choice(moment, x).point
            if self.rival:
                u = tf.broadcast_to(equation.evaluate(self.rival, point), point.u.shape)
                point = point._replace(u=equation.bounded(u))
            return Choice(point)

        def observe(step: Step, total: Tensor) -> Tensor:
            point, dt = step.choice.point, step.moment.dt
            surprise = step.x_after - point.x - equation.mean_drift(point) * dt
            slope = point.y + sum(scheme.martingales(point, step.increments)) / 2
            reward, _, *covariations = equation.hamiltonian_terms(point)
            hedge = tf.reduce_sum(slope * surprise, 1, keepdims=True)
            return total + (reward + sum(covariations) / 2) * dt - hedge

        zero, x0 = tf.zeros([self.batch, 1], equation.dtype), equation.start.tensor
        end = rollout(scheme, choose, observe, zero, x0=x0, payoff=equation.terminal_reward)
        return end.state + end.payoff, end.weight, end.fault


def visited_points(policy: Policy, grid: Grid, seed: int) -> Point:
    """A few thousand states along the policy's own paths, each read in the middle of its step."""
    equation = policy.equation
    batch = max(8, min(4096, 4 * batch_size(equation.breadth)) // grid.steps)
    scheme = Scheme(equation, seed, AUDIT + np.arange(batch), grid.fixed())
    x, moments = trace_paths(scheme, policy.for_dynamics).records.x, scheme.moments()
    middles = scheme.read_at(moments, moments.t + moments.dt / 2)
    return policy.choice(middles, x, groups=grid.steps).point


def shortfall(equation: Adjoint, point: Point, reach: Tensor, seed: int) -> float:
    """How far u is from maximising H along paths: 0 at a maximum, and about 1 if it is arbitrary.

    It is the larger of H's slope, where no bound blocks it, and of the slope up to other
    controls picked at random; each over the size of the forces that should cancel in that slope.
    `reach` is the range of u.
    """
    u = point.u

    def moved(to: Tensor) -> Point:
        return point._replace(u=equation.bounded(to))

    def force(index: int) -> Tensor:
        return runtime.gradient(lambda v: equation.hamiltonian_terms(point._replace(u=v))[index], u)

    forces = [force(index) for index in range(len(equation.hamiltonian_terms(point)))]
    slope, nudge = sum(forces), NUDGE * reach * tf.sign(sum(forces))
    free = tf.math.divide_no_nan(moved(u + nudge).u - u, nudge)
    curvature = tf.abs(equation.ascent(moved(u + nudge)) - slope) / NUDGE
    size = _typical((sum(map(tf.abs, forces)) + curvature) * reach)
    other = moved(u + reach * np.random.default_rng(seed).normal(size=u.shape))
    gain = tf.nn.relu(runtime.finite(equation.hamiltonian(other) - equation.hamiltonian(point)))
    worst = np.maximum(_typical(slope * free * reach), _typical(gain))
    return 0.0 if size == 0 else float(worst / size)  # NaN stays NaN, and fails the check.


def _typical(values: Tensor) -> float:
    """The mean length of the rows."""
    return float(np.linalg.norm(values.numpy().astype(float), axis=1).mean())
