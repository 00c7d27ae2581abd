"""Samples of Y0 from a trained policy, on any grid, from one compiled program."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled
from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.estimate.sensitivity import Sensitivity
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.contract import Arrival
from fbsde_keras.problem.schedule import EXERCISE
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import Grid, Steps
from fbsde_keras.simulate.rollout import Choice, Step, rollout


class Stop(NamedTuple):
    """Where a run with events stopped.

    Attributes:
        arrival: Before the events there.
        x, running: After them.
        value: After them, [B, n]. Short of the horizon, it is the value block's if there is an
            `Exercise`.
        weight: How a change in Y before them changes Y at the start, [B, n, n].
    """

    arrival: Arrival
    x: Array
    running: Array
    value: Array
    weight: Array


class Batch(NamedTuple):
    """What one run gives for each path.

    Attributes:
        start: The value block at the path's start, [B, n]; zero where the run has no use for it.
        correction: What to add to `start` for an estimate of the true value there, [B, n].
        curvature: The terms of `Sensitivity.curvature`, carried to the start: [3, B, n].
        x: Where the path ended, after any events there, [B, d].
        tilt: The integral of the squared drift given to W, [B].
        variation: The sum of the squared steps of Z's and R's martingale, carried to the start.
        likelihood: The path's weight under importance sampling, [B, 1].
        log_odds: The logarithm of the further weight that makes up for a `pace`, [B, 1].
        stop: With events, a `Stop`.
    """

    start: Array
    correction: Array
    curvature: Array
    x: Array
    tilt: Array
    variation: Array
    likelihood: Array
    log_odds: Array
    stop: Any

    @property
    def running(self) -> Array:
        """Whether no `Exit` has ended the path, [B]."""
        return self.stop.running[:, 0] if self.stop else np.ones(len(self.x), bool)

    @property
    def value(self) -> Array:
        return self.start + self.correction


def batch_size(breadth: int) -> int:
    """Enough paths to keep the device busy, and few enough to stay in its caches."""
    # A megabyte for a core's cache. A path also holds about 100 hidden units.
    floats = 2**24 if runtime.on_gpu() else 2**18
    return int(np.clip(2 ** round(np.log2(floats / (breadth + 100))), 32, 2**17))


def reweighted(values: Array, weights: Array) -> Array:
    """Samples with the mean of weights [B, 1] times values, where the weights have mean 1.

    Only the distance from a usual value need carry the weights' noise. Each half of the batch takes
    that from the other, which leaves no bias.
    """
    halves = zip(np.split(values, 2), np.split(weights, 2), strict=True)
    means = [(own * half).sum(0) / own.sum() for half, own in halves]
    usual = np.repeat(means[::-1], len(values) // 2, 0)
    return usual + weights * (values - usual)


class _Sums(NamedTuple):
    """What each path carries from step to step. See `Batch` for the rest.

    Attributes:
        weight: How a change in Y here changes Y at the start, [B, stored rows, n].
        predicted: Y as the scheme has moved it since the value block was last read.
    """

    weight: Tensor
    predicted: Tensor
    start: Tensor
    correction: Tensor
    curvature: Tensor
    tilt: Tensor
    variation: Tensor
    likelihood: Tensor


class ValueSampler:
    """One Newton step on the whole discrete problem, from the learned Y, Z and R.

    Each step's miss, the value block's change less the scheme's, is carried back to the start
    by the linearised equation. The sum corrects the learned value, so that errors in Y, Z and R
    enter only at second order, and a simulated Y never gets the chance to run away.

    With rare events, a rare error in the blocks can be far noisier than the payoff that they hedge.
    So where a path's weight times the envelope passes a ceiling, Y is shrunk towards the payoff's
    median, and Z and R towards zero. The equation is still linearised at the learned values, so
    this changes the samples' variance and not their mean.

    Attributes:
        linear: Whether a sample is just the discounted payoff less a hedge. The value block would
            then cancel, so it isn't run; and the hedge may be left out too.
        shrinks: Whether a ceiling has any effect. It can't where Y, Z or R do more than hedge.
    """

    def __init__(self, policy: Policy, seed: int, audited: bool) -> None:
        """`audited` says whether the program should be able to give the curvature."""
        self.policy, self.seed = policy, seed
        self.equation = equation = policy.equation
        self.batch = batch_size(equation.breadth * equation.rows.stored)
        self._tilted = "z" in equation.reads and equation.m > 0
        self._grows = bool(equation.reads - {"z"}) or (self._tilted and equation.rows.stored > 1)
        self._weighted = self._grows or bool(policy.tails or equation.contract)
        # Otherwise the value block cancels from the sum of the misses.
        self._takes_misses = self._weighted or bool(equation.forward_reads & equation.reads)
        events = equation.contract.events if equation.contract else ()
        decides = any(event.kind in EXERCISE or "y" in event.value.reads for event in events)
        only_hedge = equation.reads <= {"y"} and not (equation.forward_reads or decides)
        self.shrinks = bool(policy.tails) and only_hedge
        special = policy.tails or equation.problem.guess or equation.rows.stored > 1
        self.linear = equation.structure.linear and only_hedge and not special
        self.reads_value = self._takes_misses and not self.linear
        self.audited = audited and not self.linear
        self.program = Compiled(self._simulate, policy.data, policy.weights)

    def prepare(self, grid: Grid) -> Callable[[], Any]:
        """Traces the program, and returns a run of no steps that will compile it."""
        nothing = self.arguments(0, grid, span=(0, 0))
        self.program.trace(*nothing)
        return lambda: self.program(*nothing)

    def __call__(
        self, *job: Any, instead: Mapping[Data, Array] | None = None, **options: Any
    ) -> Batch:
        """Runs one batch. `arguments` says what it takes, and `Compiled` what `instead` is."""
        found, fault = self.program(*self.arguments(*job, **options), instead=instead)
        jumps.check(fault)
        return found._replace(
            **{name: getattr(found, name).astype(float) for name in Batch._fields[:-1]}
        )

    def arguments(
        self,
        first_path: int,
        grid: Grid,
        x: Array | None = None,
        span: tuple[int, int] | None = None,
        errors: tuple[Array, Array] | None = None,
        ceiling: float = np.inf,
        settled: bool = False,
        pace: Array | float = 1.0,
        hedged: bool = True,
    ) -> tuple[Any, ...]:
        """For the steps in `span` from `x`, [d] or [B, d]; by default all, from x0 or its box.

        `errors` asks for the curvature, as `Sensitivity.curvature` defines it. `settled` says that
        `x` is after the events of its time, as it always is later in a span. `pace` is as for
        `Scheme`. Only a `linear` sampler can run without being `hedged`.
        """
        equation, row = self.equation, 0
        if (schedule := equation.problem.schedule) and (settled or (span and span[0])):
            row = schedule.nothing
        elif schedule:
            row = schedule.row_of(grid.nodes[0])
        options = [
            *map(np.int32, (*(span or (0, grid.steps)), row)),
            *map(np.bool_, (x is None, errors is not None, hedged)),
        ]
        starts = (np.zeros((self.batch, equation.d)) + (0 if x is None else x)).astype(grid.dtype)
        sizes = np.array(np.zeros((2, equation.n)) if errors is None else errors, grid.dtype)
        tails = self.policy.tails
        shrinking = np.append(ceiling, tails.median if tails else []).astype(grid.dtype)
        arrays = starts, sizes, shrinking, np.full(equation.l, pace, grid.dtype)
        return np.array([self.seed, first_path]), *arrays, *options, *grid.fed

    def _simulate(
        self,
        numbers: Tensor,
        x: Tensor,
        errors: Tensor,
        shrinking: Tensor,
        pace: Tensor,
        *scalars: Tensor,
    ) -> tuple:
        equation, policy, rows = self.equation, self.policy, self.equation.rows
        contract = equation.contract
        first, stop, row, from_start, wants_curvature, hedged, *grid = scalars
        paths = numbers[1] + np.arange(self.batch)
        scheme = Scheme(equation, numbers[0], paths, Steps(*grid), policy.proposal, pace=pace)
        wanted = set("zru") | ({"y"} if self.reads_value else set())
        zero = tf.zeros([self.batch, rows.n], equation.dtype)

        def at_start(weight: Tensor, miss: Tensor) -> Tensor:
            if not self._weighted:
                return miss
            return rows.total(tf.cast(weight, miss.dtype) * miss[:, None])

        def martingale_of(choice: Choice, step: Step) -> Tensor:
            point, second_order, *_ = choice
            return scheme.backward(point, step.increments, zero, step.moment.dt, second_order)

        def hedge_if_wanted(step: Step) -> Tensor:
            def hedge() -> Tensor:
                return martingale_of(policy.choice(step.moment, step.choice.point.x, wanted), step)

            return tf.cond(hedged, hedge, lambda: zero)

        def choose(moment: Moment, x: Tensor, _: _Sums) -> Choice:
            if self.linear:
                choice = Choice(
                    equation.at_rest(moment.reading, x, zero)._replace(lead=moment.lead)
                )
            else:
                choice = policy.choice(moment, x, wanted)
            sensitivity = Sensitivity(policy, scheme, choice.point, moment)
            slopes = sensitivity.slopes() if equation.reads else None
            tilt = sensitivity.tilt(slopes) if slopes and self._tilted else None
            return choice._replace(tilt=tilt, notes=(sensitivity, slopes))

        def observe(step: Step, sums: _Sums) -> _Sums:
            point, _, tilt, (sensitivity, slopes) = step.choice
            weight, predicted, start, correction, curvature, energy, variation, likelihood = sums
            dt, is_first = step.moment.dt, step.moment.index == first
            y, driver = point.y, sensitivity.driver(point)
            martingale = hedge_if_wanted(step) if self.linear else martingale_of(step.choice, step)
            if equation.midpoint:
                driver = equation.step_driver(point, step.x_after, martingale, dt)
            if self.shrinks:
                size = likelihood * policy.envelope(step.moment.t, point.x)
                kept = tf.minimum(shrinking[0] / (size + 1e-30), 1)
                lost = (1 - kept) * (y - shrinking[1:])
                y, martingale = y - lost, martingale * kept
                if slopes:
                    driver -= rows.total(slopes.y * lost[:, None])
            if self._takes_misses:
                met = contract.before(step.passage, y) if contract and step.passage else y
                start = tf.where(is_first, met, start)
                correction += at_start(weight, tf.where(is_first, zero, met - predicted))
                predicted = y
            if contract and step.passage:
                weight = rows.product(
                    weight, tf.cast(contract.response(step.passage, y), weight.dtype)
                )
            if slopes and self.linear:  # Exact where the driver's terms are constant over the step.
                exponent = slopes.y[:, 0] * step.increments.duration(dt)
                driver *= tf.where(
                    exponent == 0, tf.ones_like(y), -tf.math.expm1(-exponent) / exponent
                )
                weight *= 1 + tf.cast(tf.math.expm1(exponent), weight.dtype)[:, None]
            predicted += martingale - driver * step.increments.duration(dt)
            if tilt is not None:
                energy += tf.reduce_sum(tf.square(tilt), 1) * dt
            if self.audited:

                def added() -> Tensor:
                    changes = sensitivity.curvature(errors[0], errors[1])
                    return sums.curvature + tf.stack([at_start(weight, c) for c in changes]) * dt

                curvature = tf.cond(wants_curvature, added, lambda: sums.curvature)
            if policy.tails:
                ratio = tf.exp(step.increments.log_ratio)
                weight, likelihood = weight * ratio[..., None], likelihood * ratio
            if slopes and self._grows and not self.linear:
                weight = rows.product(weight, sensitivity.growth(slopes, step.increments, tilt))
            variation += tf.square(at_start(weight, martingale))
            return _Sums(
                weight, predicted, start, correction, curvature, energy, variation, likelihood
            )

        # Without the value block, the weight's rounding would fall on the whole payoff.
        unit = rows.identity(self.batch, "float64" if self.linear else equation.dtype)
        nothing = _Sums(
            unit, zero, zero, zero, tf.stack([zero] * 3), zero[:, 0], zero, zero[:, :1] + 1
        )
        x0 = tf.where(from_start, scheme.start().x, x)

        def payoff(x: Tensor) -> Tensor:
            if not (contract and contract.schedule.has(*EXERCISE)):
                return equation.terminal(x)
            learned = policy.value(scheme.moment(stop).t, x)
            return tf.where(stop == scheme.steps, equation.terminal(x), learned)

        end = rollout(
            scheme,
            choose,
            observe,
            nothing,
            x0=x0,
            span=(first, stop),
            payoff=payoff,
            row=row,
        )
        sums = end.state
        correction = sums.correction + at_start(sums.weight, end.payoff - sums.predicted)
        last, x = end.passage, end.passage.x if end.passage else end.x
        stopped = Stop(last.arrival, x, last.running, end.after, sums.weight) if last else ()
        sizes = sums.tilt, sums.variation, sums.likelihood, scheme.log_odds(end.clocks)
        return Batch(sums.start, correction, sums.curvature, x, *sizes, stopped), end.fault
