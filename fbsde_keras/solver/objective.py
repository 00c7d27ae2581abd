"""The objective of a control policy, and how nearly the learned one maximises H."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled
from fbsde_keras.equation.adjoint import Adjoint
from fbsde_keras.equation.coefficient import Coefficient
from fbsde_keras.equation.state import Point
from fbsde_keras.errors import Array
from fbsde_keras.model.policy import Policy
from fbsde_keras.runtime import Tensor
from fbsde_keras.scheme import jumps
from fbsde_keras.scheme.euler import Scheme
from fbsde_keras.scheme.noise import AUDIT
from fbsde_keras.solver.sampling import batch_size


class Scorer:
    """Samples of the total reward [B, 1] under the learned policy, or under a `rival`.

    Y is the value's gradient, so (Y + dY / 2) . dX is nearly the value's change. Less its mean,
    it is a control variate for any policy.
    """

    def __init__(self, policy: Policy, seed: int, rival: Coefficient | None = None) -> None:
        assert isinstance(policy.equation, Adjoint)
        self.policy, self.equation, self.seed, self.rival = policy, policy.equation, seed, rival
        self.batch = batch_size(self.equation.breadth)
        self._run = Compiled(self._simulate)

    def __call__(self, first_path: int, steps: int, refine: int) -> Array:
        rewards, fault = self._run(np.array([self.seed, first_path, steps, refine]))
        jumps.check(fault)
        return rewards.astype(float)

    def _simulate(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        equation = self.equation
        steps, refine = tf.unstack(tf.cast(numbers[2:], tf.int32))
        scheme = Scheme(equation, numbers[0], numbers[1] + np.arange(self.batch), steps, refine)

        def body(step: Tensor, carry: Any) -> Any:
            walker, total = carry
            point = self.policy.point(scheme.time(step), walker.x)
            if self.rival:
                u = tf.broadcast_to(self.rival((point,)), point.u.shape)
                point = point._replace(u=equation.bounded(u))
            after, increments = scheme.forward(walker, point, step)
            surprise = after.x - walker.x - equation.mean_drift(point) * scheme.dt
            slope = point.y + sum(scheme.martingales(point, increments)) / 2
            reward, _, *covariations = equation.hamiltonian_terms(point)
            hedge = tf.reduce_sum(slope * surprise, 1, keepdims=True)
            return after, total + (reward + sum(covariations) / 2) * scheme.dt - hedge

        zero = tf.zeros([self.batch, 1], equation.dtype)
        end, total = scheme.run(body, (scheme.start(equation.x0), zero))
        return total + equation.terminal_reward(end.x), end.fault


def shortfall(policy: Policy, seed: int, steps: int) -> float:
    """How far u is from maximising H along paths: 0 at a maximum, and about 1 if it is arbitrary.

    It is the larger of H's slope, where no bound blocks it, and of the slope up to other
    controls picked at random; each over the size of the forces that should cancel in that slope.
    """
    equation = policy.equation
    assert isinstance(equation, Adjoint)
    batch = max(8, min(4096, 4 * batch_size(equation.breadth)) // steps)
    scheme = Scheme(equation, seed, AUDIT + np.arange(batch), steps)
    _, x, *_ = scheme.paths(lambda t, x: policy.point(t, x, equation.forward_reads))
    point = policy.point(scheme.times(), x, groups=steps)
    u, reach = point.u, policy.scales.u_std

    def moved(to: Tensor) -> Point:
        return point._replace(u=equation.bounded(to))

    def force(index: int) -> Tensor:
        return runtime.gradient(lambda v: equation.hamiltonian_terms(point._replace(u=v))[index], u)

    forces = [force(index) for index in range(len(equation.hamiltonian_terms(point)))]
    slope, nudge = sum(forces), 0.01 * reach * tf.sign(sum(forces))
    free = tf.math.divide_no_nan(moved(u + nudge).u - u, nudge)
    bend = 100 * tf.abs(equation.ascent(moved(u + nudge)) - slope)
    size = _typical((sum(map(tf.abs, forces)) + bend) * reach)
    other = moved(u + reach * np.random.default_rng(seed).normal(size=u.shape))
    gain = tf.nn.relu(runtime.finite(equation.hamiltonian(other) - equation.hamiltonian(point)))
    worst = max(_typical(slope * free * reach), _typical(gain))
    return worst / size if size > 0 else 0.0


def _typical(values: Tensor) -> float:
    """The mean length of the rows."""
    return float(np.linalg.norm(values.numpy().astype(float), axis=1).mean())
