"""Y and its derivatives at any state, from fresh paths."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.estimate.audit import audit
from fbsde_keras.estimate.derivatives import (
    MOST_ONE_BY_ONE,
    Derivatives,
    Effort,
    Place,
    check_order,
    derivatives,
)
from fbsde_keras.estimate.duality import Dual
from fbsde_keras.estimate.estimator import AIM, Estimator, Goal
from fbsde_keras.estimate.multilevel import use_levels
from fbsde_keras.estimate.origin import Origin
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.estimate.stencil import Probe
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.contract import Arrival
from fbsde_keras.problem.restart import restarted
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.endpoints import Anchor, Endpoints
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.solver.answer import Answer
from fbsde_keras.solver.assessment import COARSEST, HARMLESS_GAP
from fbsde_keras.solver.decisions import TOLERABLE_BIAS
from fbsde_keras.solver.fresh import solve_captured
from fbsde_keras.solver.pool import side_by_side
from fbsde_keras.solver.settings import Settings

# For Y, its gradient and its Hessian: the default tolerance over the solve's, and how many times
# finer the estimate goes where that is cheap.
DEFAULTS = ((1, 1), (10, 5), (30, 3))
MOST_RTOL = 0.05
SMALL_VALUE = 0.05  # Of Y0. By default, a smaller Y is measured against this.
# In steps of one path. Sampling that would cost more than this is slower than training afresh.
COST_OF_A_SOLVE = 1e8
# Where no noise moves a component: of the range that paths cover, or else of its own size.
QUIET_RANGE, QUIET_SIZE = 1 / 8, 0.2
# For the fast gradient at the start: its share of an estimate's usual work, and the most components
# for which its own slope is corrected too.
ANCHOR_BUDGET, MOST_BENT = 0.05, 2
DYING_NOISE = 3  # Paths near a boundary have so many times less noise, and Y bends as sharply.
CLEARANCE = 0.75  # Of the way to a boundary or to zero, which no move goes beyond.


class Estimated(NamedTuple):
    """Values and their 95% half-widths; and a sentence for each tolerance that was missed."""

    value: Array
    error: Array
    converged: bool
    limits: list[str]


class Greeks:
    """Estimates under one solve's blocks, or under new ones where those would not do."""

    def __init__(self, answer: Answer, endpoints: Endpoints, settings: Settings) -> None:
        self.answer, self.settings = answer, settings
        # Where Y is a control's value, these give that and not the marginal value.
        self._blocks = Endpoints(endpoints.policy, endpoints.grid)
        self._endpoints, self.equation = endpoints, endpoints.equation
        self._of_value = isinstance(self.equation, Bellman)

    @functools.cached_property
    def sampler(self) -> ValueSampler:
        policy = self._endpoints.policy
        assert isinstance(policy, Policy)
        return ValueSampler(policy, self.settings.seed, self.answer.formulation.audited)

    @property
    def bias(self) -> Array:
        """The solve's own bound on the bias of the blocks' Y0, [n]."""
        verdict = self.answer.verdict
        if not (isinstance(self.equation, Bellman) and verdict.objective):
            return verdict.y0.other
        return verdict.objective.other / np.abs(self.equation.value_slope(self.answer.policy.y0))

    def estimate(self, t: Array, x: Array, order: int, rtol: float | None) -> Estimated:
        """At the times [B] and states [B, d]."""
        d = self.equation.d
        check_order(d, order + self._of_value)
        effort = self.effort(rtol, *DEFAULTS[min(2, order + self._of_value)])
        if rtol is None:
            effort = effort._replace(goal=effort.goal._replace(atol=self._negligible))
        if schedule := self.equation.problem.schedule:
            t = schedule.snapped(t)
        found = [self.at(*state, order, effort) for state in zip(t, x, strict=True)]
        shape = (len(x), len(self.answer.verdict.y0.value), *[d] * order)
        value, error = (np.reshape([each[k] for each in found], shape) for k in (0, 1))
        limits = [f"State {k}: {text}" for k, each in enumerate(found) for text in each.limits]
        return Estimated(value, error, not limits, limits)

    @property
    def _negligible(self) -> float:
        """An error in Y that is small enough at any state. A far tail could take minutes."""
        sizes = np.abs(self.answer.verdict.y0.value) * (not self._of_value)
        smallest = min(sizes[sizes > 0], default=0.0)
        return max(self.settings.atol, SMALL_VALUE * self.settings.rtol * float(smallest))

    def effort(self, rtol: float | None, looser: float, finer: float) -> Effort:
        """For a user's tolerance, or else for one that is `looser` than the solve's."""
        goal = self.settings.goal
        if rtol is not None:
            return Effort(goal._replace(rtol=rtol))
        loose = max(goal.rtol, min(MOST_RTOL, looser * goal.rtol))
        return Effort(goal._replace(rtol=loose), finer=max(1, loose / (looser * goal.rtol) * finer))

    def anchor(self, bent: bool) -> Anchor | None:
        """For the fast gradient at x0; and if it is to be `bent`, also for states beside x0."""
        equation = self.equation
        wide = self._of_value and equation.d > MOST_ONE_BY_ONE
        if wide or not isinstance(self._endpoints.policy, Policy):
            return None
        bends = bent and equation.d <= MOST_BENT and not self._of_value
        bend = self._bend_error if bends else np.zeros((*self._slope_error.shape, 0))
        return Anchor(self._slope_error, bend, self._lengths(0.0, equation.x0))

    @functools.cached_property
    def _slope_error(self) -> Array:
        return self._correction(self._block_slopes(0 * self.equation.x0[None])[0], 1)

    @functools.cached_property
    def _bend_error(self) -> Array:
        # Wide, since a kink of g at x0 leaves a small step in the blocks' gradient.
        steps = self._lengths(0.0, self.equation.x0) / 4
        change = self._block_slopes(np.diag(steps)) - self._block_slopes(-np.diag(steps))
        return self._correction(np.moveaxis(change, 0, -1) / (2 * steps), 2)

    def _block_slopes(self, moves: Array) -> Array:
        states = self._tensors(0.0, self.equation.x0 + moves)
        return np.asarray(self._endpoints.gradient(*states)["gradient"], float)

    def _correction(self, guess: Array, order: int) -> Array:
        """From a quick estimate. The guess has no noise, and moves only as far as it must."""
        effort = self.effort(None, DEFAULTS[order][0], 1)._replace(budget=ANCHOR_BUDGET)
        value, error, _ = self.at(0.0, self.equation.x0, order, effort)
        return np.nan_to_num(np.clip(guess, value - error / 2, value + error / 2) - guess)

    def at(self, t: float, x: Array, order: int, effort: Effort) -> Derivatives:
        equation, verdict = self.equation, self.answer.verdict
        if t >= equation.horizon * (1 - np.finfo(equation.dtype).eps):
            return self._at_horizon(x, order, effort)
        at_start = t == 0 and np.array_equal(x, equation.x0)
        goal = effort.goal  # For Y itself.
        if order or self._of_value:
            goal = goal._replace(rtol=self.settings.rtol, atol=self._negligible)
        if isinstance(self._endpoints.policy, Policy) and self._endpoints.visited(t, x):
            origin, y = self.origin(t, x, goal)
            if at_start and goal.rtol >= self.settings.rtol:
                y.bias = self.bias
                if not (order or self._of_value):  # The solve has this, with its gap.
                    return Derivatives(verdict.y0.value, verdict.y0.error, verdict.limits)
                return self._sampled(origin, y, order, effort)
            if self._will_do(origin, y):
                return self._sampled(origin, y, order, effort)
        settings = dataclasses.replace(self.settings, rtol=goal.rtol, atol=goal.atol, replicas=1)
        answer = solve_captured(
            self.answer.formulation, restarted(equation.problem, t, x), settings
        )
        local = Greeks(answer, Endpoints(answer.policy, answer.grid), settings)
        found = local.at(0.0, x, order, effort)
        return found._replace(limits=list(dict.fromkeys(answer.verdict.limits + found.limits)))

    def origin(self, t: float, x: Array, goal: Goal) -> tuple[Origin, Estimator]:
        """Paths from this state, and a first estimate of Y there."""
        whole, verdict = self.answer.timeline, self.answer.verdict
        timeline = whole.after(t) if t else whole
        used = ((self._of_value and verdict.objective) or verdict.y0).steps // 4
        base = max(timeline.steps_for(COARSEST), int(used * (1 - whole.elapsed(np.array(t)))))
        origin = Origin(self.sampler, timeline, x, base, side_by_side)
        return origin.quietest(goal, np.zeros(self.equation.n))

    def place(self, t: float, x: Array, bias: Array) -> Place:
        """Of the quantity that `probe` samples."""
        equation, (time, state) = self.equation, self._tensors(t, x[None])
        y = self._blocks.fields(time, state, "y")["y"]
        slope, unit = self._blocks.gradient(time, state)["gradient"][0], 1.0
        if isinstance(equation, Bellman):
            y, unit = equation.value(y), equation.value_slope(y).numpy().item()
        value, slope = (np.nan_to_num(np.asarray(v, float)) for v in (y[0], slope * unit))
        fits = functools.partial(self._fits, t, x)
        return Place(self._lengths(t, x), fits, value, slope, bias * abs(unit))

    def probe(self, origin: Origin) -> Probe:
        """Samples of Y; or of a control's value, which may be a function of Y."""
        equation = self.equation
        if not isinstance(equation, Bellman):
            return origin.y

        def value(first: int, grid: Grid, move: Array, hedged: bool = True) -> Array:
            y = origin.y(first, grid, move, hedged)
            mean = tf.constant(y.mean(keepdims=True))
            return equation.value(mean).numpy() + equation.value_slope(mean).numpy() * (
                y - y.mean()
            )

        return value

    def _will_do(self, origin: Origin, y: Estimator) -> bool:
        """Bounds the estimate's bias; and says whether the blocks are good enough from here."""
        equation, tolerance = self.equation, y.tolerance
        if y.paths_needed(AIM * tolerance) * y.ladder.steps_per_path > COST_OF_A_SOLVE:
            return False
        if not (y.estimate.value.any() or y.estimate.error.any()):  # No path met a payoff.
            return bool(equation.contract) and self._has_ended(origin)
        schedule = equation.problem.schedule
        y.bias = self.bias * (not equation.structure.linear or bool(equation.controls))
        if self.sampler.audited and not equation.structure.linear:
            found = audit(self.sampler, y.ladder, side_by_side, tolerance / 4, origin.x)
            y.bias = found.bias + self.bias * bool(equation.controls)
        if schedule and self._blocks.has_exercise:
            grid, sizes = y.ladder.grids[-1], (HARMLESS_GAP * tolerance, tolerance)
            y.gap = Dual(self.sampler, grid, origin.x).measure(*sizes, y.most_paths, side_by_side)
        return bool((y.learned <= TOLERABLE_BIAS * tolerance).all()) or self._of_value

    def _has_ended(self, origin: Origin) -> bool:
        return not self._status(origin.timeline.times[0], origin.x[None])[0, 0]

    def _sampled(self, origin: Origin, y: Estimator, order: int, effort: Effort) -> Derivatives:
        t, x = origin.timeline.times[0], origin.x
        place = self.place(t, x, y.learned)
        if not (order or self._of_value):
            y.floor = (
                4
                * np.finfo(self.equation.dtype).eps
                * (abs(place.value) + abs(place.slope) @ abs(x))
            )
            use_levels(origin, y, origin.y)
            y.sharpen()
            return Derivatives(y.estimate.value, y.estimate.error, y.limits("Y"))
        effort = effort._replace(goal=effort.goal._replace(atol=0.0))
        found = derivatives(origin, self.probe(origin), place, order + self._of_value, effort)
        return self._as_y(found)

    def _at_horizon(self, x: Array, order: int, effort: Effort) -> Derivatives:
        """There Y is the payoff itself, and its samples have no noise."""
        equation, horizon = self.equation, self.equation.horizon

        @functools.cache
        def payoff(moved: bytes) -> Array:
            states = np.frombuffer(moved).reshape(-1, equation.d)
            y = self._blocks.fields(*self._tensors(horizon, states), "y")["y"]
            return np.asarray(equation.value(y) if isinstance(equation, Bellman) else y, float)

        def probe(first: int, grid: Grid, move: Array, hedged: bool = True) -> Array:
            return payoff((x + move).tobytes()) * np.ones((self.sampler.batch, 1))

        origin = Origin(self.sampler, self.answer.timeline, x, 1, map)
        place = self.place(horizon, x, np.zeros(equation.n))
        exact = Effort(effort.goal._replace(rtol=effort.goal.rtol / effort.finer, max_paths=1))
        return self._as_y(derivatives(origin, probe, place, order + self._of_value, exact))

    def _as_y(self, found: Derivatives) -> Derivatives:
        """A control's Y is the gradient of its value."""
        return (
            Derivatives(found.value[0], found.error[0], found.limits) if self._of_value else found
        )

    def _lengths(self, t: float, x: Array) -> Array:
        """How far the noise moves each component before Y's kinks are due."""
        equation, (time, state) = self.equation, self._tensors(t, x[None])
        left = equation.horizon - t
        if (schedule := equation.problem.schedule) and left > 0:
            left = np.sqrt(left * (schedule.dates[schedule.dates > t].min() - t))
        sigma = equation.diffusion(self._blocks.policy.point(time, state, groups=None)).finite()
        noisy = np.sqrt(np.asarray(sigma.variance()[0], float) * max(left, 0))
        low, high = (np.asarray(end[0], float) for end in self._endpoints.regions[0].at(time))
        quiet = np.where(high > low, QUIET_RANGE * (high - low), QUIET_SIZE * np.abs(x))
        lengths = np.where(noisy > 0, noisy, np.where(quiet > 0, quiet, QUIET_SIZE))
        if equation.boundaries:
            components, least, most = equation.boundaries
            room = np.minimum(x[list(components)] - least.array, most.array - x[list(components)])
            lengths /= DYING_NOISE
            lengths[list(components)] = np.where(room > 0, room / 2, lengths[list(components)])
        return lengths if left > 0 else lengths / 100

    def _fits(self, t: float, x: Array, moves: Array) -> bool:
        equation, states = self.equation, x + moves / CLEARANCE
        low, high = (
            np.asarray(v[0]) for v in self._endpoints.regions[0].at(self._tensors(t, x[None])[0])
        )
        if (states * x < 0)[:, low * high > 0].any():
            return False
        if equation.boundaries:
            components, least, most = equation.boundaries
            bounded = states[:, list(components)]
            if (bounded < least.array).any() or (bounded > most.array).any():
                return False
        if not equation.contract:
            return True
        status = self._status(t, np.vstack([x, states]))
        return bool((status == status[0]).all())

    def _status(self, t: float, x: Array) -> Array:
        """Whether the events of t leave each state running, and then whether they exercise it."""
        contract, (time, states) = self.equation.contract, self._tensors(t, x)
        assert contract is not None
        running = contract.meet(Arrival.at(time, states, contract.schedule.row_of(t))).running
        taken = (
            [self._blocks.exercise(time, states)["exercise"]] if self._blocks.has_exercise else []
        )
        return np.hstack([running, *taken])

    def _tensors(self, t: float, x: Array) -> tuple[Tensor, Tensor]:
        dtype = self.equation.dtype
        return tf.constant(np.full((len(x), 1), t), dtype), tf.constant(x, dtype)
