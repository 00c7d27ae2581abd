"""The formulations of a `Control`: an equation, and a block that climbs its Hamiltonian."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, finite_array
from fbsde_keras.estimate.audit import Audit
from fbsde_keras.estimate.estimator import Estimator, Goal
from fbsde_keras.estimate.sampling import ValueSampler, batch_size
from fbsde_keras.formulation.first_control import Starts, first_controls
from fbsde_keras.formulation.hamiltonian import Hamiltonian, OfAdjoint, OfValue
from fbsde_keras.formulation.objective import Scorer
from fbsde_keras.formulation.optimality import distances, shortfall
from fbsde_keras.formulation.plain import Formulation, Review
from fbsde_keras.formulation.regulator import find_regulators
from fbsde_keras.networks.functions import Functions
from fbsde_keras.networks.guide import Regulators
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.captured import capture_term
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.problem.state import Point
from fbsde_keras.problem.trials import try_term
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.simulate.noise import AUDIT, SCORE, SPARE, START, Noise
from fbsde_keras.simulate.timeline import Timeline

LARGEST_SHORTFALL = 0.02  # Its square, which is what the objective loses, is under half of 0.1%.
OUTLIER = 30  # Times the mean slope of H. Steeper ones come from a singularity, and are clipped.
LARGEST_LOSS = 0.5  # Of the objective's tolerance. Paths can still make up for that much.
VISITED_STATES, VISITED_TIMES = 4096, 16
MARGINAL_SHARE = 1 / 16  # Of the usual budget of paths. The verdict doesn't wait for Y0's bar.
REVIEW_DRAWS = 8  # They leave a third of one draw's noise, which only makes u's error look larger.


class ControlFormulation(Formulation):
    effort = 1.5  # u can settle only after the Y, Z and R that it answers to.
    may_tilt = False  # The control is fitted where its own paths go.
    divergence_hint = (
        " The objective may be unbounded: Control maximises, so a cost needs a minus sign."
    )
    equation: Controlled

    def first_controls(self, timeline: Timeline, seed: int) -> Starts:
        return first_controls(self.equation, timeline, seed)

    def extra_loss(self, policy: Policy, scheme: Scheme, point: Point) -> Tensor:
        """A term whose gradient moves u up the Hamiltonian."""
        if not self.equation.learned_controls:
            return 0.0
        fixed = point.map(tf.stop_gradient)
        hamiltonian = self._training_hamiltonian(policy, scheme, fixed)
        slope = tf.stop_gradient(hamiltonian.slope(fixed.u))
        steepest = OUTLIER * tf.reduce_mean(tf.abs(slope), 0)
        ascent = tf.clip_by_value(slope, -steepest, steepest) * point.u
        # It counts as much as one jump on each path would.
        misfit = tf.math.divide_no_nan(
            hamiltonian.misfit(point), scheme.steps * policy.scales.y_std[0] ** 2
        )
        return (tf.reduce_sum(misfit) - tf.reduce_sum(ascent)) / point.u.shape[0]

    def review(
        self, sampler: ValueSampler, scorer: Scorer | None, grid: Grid, audit: Audit, goal: Goal
    ) -> Review:
        """How far u is from the best, and whether H's integrals over marks hold on its paths."""
        assert scorer is not None
        policy, seed, scales = sampler.policy, sampler.seed, sampler.policy.scales
        points, weights = visited_points(sampler, grid)
        equation = self.equation.checked_on(points)
        hamiltonian, slopes = self._opinions(policy, points, audit, seed)
        gap = shortfall(hamiltonian, scales.u_std, weights, seed)
        u_error, loss = min(distances(hamiltonian, slopes, scales.u_std.numpy(), weights))
        loss, rewards = loss * self.equation.horizon, scorer(SCORE, grid)
        missed, size = loss * self._unit(policy), max(abs(rewards.mean()), rewards.std())
        constants = scales.u_mean.numpy(), weights @ points.u.numpy()
        ahead = rewards + missed + goal.rtol * size
        beaten = any(_beats(scorer, grid, each, ahead) for each in constants)
        remedy = "Raise max_iterations" if self.equation.learned_controls else "Check argmax"
        checks = {
            "A jump size depends on its mark in a way that training had not met": (
                equation is self.equation
            ),
            f"u doesn't maximise the Hamiltonian (shortfall {gap:.1%}, where "
            f"{LARGEST_SHORTFALL:.0%} passes)": gap <= LARGEST_SHORTFALL,
            f"u is about {u_error:.1%} from the best policy, where {goal.rtol**0.5:.1%} passes": (
                u_error <= goal.rtol**0.5
            ),
            f"The best policy may earn {missed:.2g} more": (
                missed <= LARGEST_LOSS * max(goal.rtol * size, goal.atol)
            ),
            "A constant control beats the learned policy": not beaten,
        }
        failures = tuple(f"{what}. {remedy}." for what, passed in checks.items() if not passed)
        return Review(equation, self._bias(gap, u_error), failures, u_error, loss, beaten)

    def scorer(self, policy: Functions, seed: int) -> Scorer:
        return Scorer(policy, seed)

    def rival(self, policy: Functions, seed: int, control: Any) -> Scorer:
        """Samples of the objective under a user's own control, a constant or a function of `s`."""
        equation, size = self.equation, self.equation.controls
        given = control if callable(control) else finite_array("policy", control)
        term = capture_term("policy", given, "tx", equation.problem.sizes, equation.dtype)
        term = term.expecting(f"[B, {size}]", (size,))
        try_term(equation, term)
        return Scorer(policy, seed, term)

    def _bias(self, shortfall: float, u_error: float) -> float:
        return 0.0

    def _unit(self, policy: Policy) -> float:
        """The reward that H's unit stands for."""
        return 1.0

    def _training_hamiltonian(self, policy: Policy, scheme: Scheme, point: Point) -> Hamiltonian:
        raise NotImplementedError

    def _opinions(
        self, policy: Policy, points: Point, audit: Audit, seed: int
    ) -> tuple[Hamiltonian, list[Tensor]]:
        """H, and guesses at its slope without the errors in Y, Z and R; each overstates them."""
        raise NotImplementedError


class AdjointFormulation(ControlFormulation):
    equation: Adjoint

    @property
    def audited(self) -> bool:
        """Under a learned control, the equation that the estimate samples is linear."""
        return not self.equation.learned_controls

    def regulators(self, starts: Sequence[Array]) -> tuple[Regulators, int] | None:
        return find_regulators(self.equation, starts)

    def training_starts(self, policy: Policy, scheme: Scheme) -> Tensor:
        """Near x0, with its signs and zeros. From x0 alone, little noise teaches no feedback."""
        if self.equation.over_region:
            return None
        x0 = self.equation.start.tensor
        reach = tf.minimum(policy.scales.x_std / 2, tf.abs(x0) / 5)
        return x0 + reach * (2 * scheme.noise.uniform(START, 0, self.equation.d) - 1)

    def measure(self, y0: Estimator, policy: Policy, review: Review) -> None:
        """A marginal value may well be zero, and is then measured by how far it moves."""
        y0.budget = MARGINAL_SHARE
        y0.size = lambda y: np.maximum(np.abs(y), policy.scales.y_std.numpy())

    def _bias(self, shortfall: float, u_error: float) -> float:
        """Y0's error is second-order in the policy's. The shortfall gives that to a factor 2."""
        return float(np.fmax(2 * shortfall, u_error) ** 2)

    def _training_hamiltonian(self, policy: Policy, scheme: Scheme, point: Point) -> Hamiltonian:
        return OfAdjoint(self.equation, point)

    def _opinions(
        self, policy: Policy, points: Point, audit: Audit, seed: int
    ) -> tuple[Hamiltonian, list[Tensor]]:
        equation, times = self.equation, self.equation.rows.copies(points.t)
        gradient = equation.jacobian(lambda x: policy.value(times, x, None), points.x)
        shaken = _shaken(equation, points, audit, seed)
        z, r = equation.exposures(points, gradient)
        others = shaken, shaken._replace(z=z, r=r)  # The second has Z and R from the value block.
        slopes = [OfAdjoint(equation, each).slope(points.u) for each in others]
        return OfAdjoint(equation, points, gradient), slopes


class BellmanFormulation(ControlFormulation):
    equation: Bellman

    def measure(self, y0: Estimator, policy: Policy, review: Review) -> None:
        """The tolerance is the objective's."""
        y0.loss, y0.unit = np.array([review.loss]), self._unit(policy)
        y0.size = lambda y: np.abs(self.equation.value(tf.constant(y))) / y0.unit

    def training_starts(self, policy: Policy, scheme: Scheme) -> Tensor:
        """Scattered in the quiet components, or the value block would see no slope along them."""
        equation, x0, spread = self.equation, self.equation.start.tensor, policy.scales.x_std
        if equation.over_region or not equation.quiet.any():
            return None
        reach = tf.where(x0 == 0, spread / 2, tf.minimum(spread, tf.abs(x0) / 2)) * equation.quiet
        return x0 + reach * (2 * scheme.noise.uniform(START, 0, equation.d) - 1)

    @property
    def _leans_on_the_block(self) -> bool:
        """Whether H reads the value block, which then is no second opinion."""
        equation = self.equation
        jumps = ("u" in f.size_term.reads or (f.steered and f.marked) for f in equation.families)
        return bool(equation.quiet.any()) or "u" in equation.terms["diffusion"].reads or any(jumps)

    def _unit(self, policy: Policy) -> float:
        return abs(float(self.equation.value_slope(policy.y0)[0]))

    def _training_hamiltonian(self, policy: Policy, scheme: Scheme, point: Point) -> Hamiltonian:
        seed = tf.cast(scheme.noise.bits(SPARE, 0, 1)[0, 0], tf.int64)
        noise = Noise(seed, np.arange(point.x.shape[0]), policy.dtype)
        return OfValue(policy, point, scheme.steps, noise)

    def _opinions(
        self, policy: Policy, points: Point, audit: Audit, seed: int
    ) -> tuple[Hamiltonian, list[Tensor]]:
        noise = Noise(seed, AUDIT + np.arange(len(points.x)), policy.dtype)
        shaken = _shaken(self.equation, points, audit, seed)
        at = functools.partial(
            OfValue, policy, groups=VISITED_TIMES, noise=noise, draws=REVIEW_DRAWS
        )
        others = [at(shaken, error=(shaken.y - points.y, policy.scales.x_std))]
        if not self._leans_on_the_block:
            others.append(at(points, block_alone=True))
        return at(points), [each.slope(points.u) for each in others]


def visited_points(sampler: ValueSampler, grid: Grid) -> tuple[Point, Array]:
    """States along the policy's paths, in `VISITED_TIMES` equal runs; and weights with the sum 1.

    Each is read in the middle of its step.
    """
    policy, equation = sampler.policy, sampler.equation
    most = min(VISITED_STATES, 4 * batch_size(equation.breadth))
    count = min(sampler.batch, max(8, most // VISITED_TIMES))
    stops = ((np.arange(VISITED_TIMES) + 0.5) * grid.steps / VISITED_TIMES).astype(int)
    batches = [sampler(AUDIT, grid, span=(0, stop)) for stop in stops]
    lengths = np.repeat(np.diff(grid.nodes)[stops], count)
    weights = lengths * np.concatenate([(v.running * v.likelihood[:, 0])[:count] for v in batches])
    times = np.repeat(grid.nodes[stops], count)
    t, dt = (tf.constant(each[:, None], policy.dtype) for each in (times, lengths))
    x = tf.constant(np.concatenate([each.x[:count] for each in batches]), policy.dtype)
    moment = Moment(None, t, t + dt / 2, dt, dt / 2 if equation.structure.drifting else None)
    return policy.choice(moment, x, groups=VISITED_TIMES).point, weights / (weights.sum() or 1)


def _shaken(equation: Controlled, points: Point, audit: Audit, seed: int) -> Point:
    """With random errors in Y, Z and R, of the sizes that the audit found."""
    random = np.random.default_rng(seed)
    relative = np.divide(
        audit.residual, audit.martingale, out=0 * audit.residual, where=audit.martingale > 0
    )
    relative = equation.rows.across(relative[None])
    return points._replace(
        y=points.y + audit.y_error * random.normal(size=points.y.shape),
        z=points.z * (1 + (relative if equation.m else 0) * random.normal(size=points.z.shape)),
        r=tuple(r * (1 + relative[:, :, None] * random.normal(size=r.shape)) for r in points.r),
    )


def _beats(scorer: Scorer, grid: Grid, constant: Array, rewards: Array) -> bool:
    """Whether it earns more than these, on the same paths, by three standard errors."""
    try:
        gains = scorer(SCORE, grid, constant) - rewards
    except RateError:
        return False
    return bool(gains.mean() > 3 * gains.std() / np.sqrt(len(gains)))
