"""Samples one quantity, Y0 or an objective, until its error bar meets the tolerance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.duality import Gap
from fbsde_keras.estimate.ladder import (
    FINE,
    MIDDLE,
    Estimate,
    Ladder,
    planning_variance,
)
from fbsde_keras.simulate.jumps import RateError

AIM = 0.7  # Of the tolerance, so that a true error beyond it is far rarer than 1 in 20.
FINEST_BASE = 512  # Steps of the coarsest grid, past which step bias is reported and not chased.
FEWEST_PATHS = 4096  # Enough for a variance that can be planned with.
STEP_SHARE = 0.6  # Of the noise allowed. Beside 80% for sampling, it adds in quadrature to 1.
STEEP_FALL = 2.5  # Of the variance on twice the steps. Then steps are cheaper than paths.
# Work is counted, not timed, so that a seed fixes the result. A unit is about 1 ns on two cores.
DEFAULT_WORK = 6e10
ROUNDING = "rounding. Use dtype='float64'"


class Goal(NamedTuple):
    """The arguments of `solve` that an estimate answers to."""

    rtol: float
    atol: Any  # One number, or one for each component.
    max_paths: int | None


class Estimator:
    """Adds paths to a ladder, or refines its grids. It takes its first paths at once.

    Attributes:
        bias: A bound on the bias that more training could remove, [k].
        loss: A bound on what a better control could gain, [k].
        floor: A bound on the error that nothing in a solve can remove, [k].
        floor_causes: Its main cause and the remedy, for each component.
        scatter: The 95% half-width of a random error that more paths don't reduce, [k].
        unseen: What a payoff that no path reached may add, [k]. It counts in the bar alone.
        size: From the estimate to the size that `rtol` is a part of.
        unit: What one of the quantity is worth in the units of `atol`.
        budget: Its share of the default number of paths.
        gap: What a better rule for exercise could gain. The estimate is in its middle.
        finest_base: The most steps that the coarsest grid may be refined to.
        step_remedy: What a user can do about a step bias.
    """

    def __init__(
        self,
        ladder: Ladder,
        goal: Goal,
        spread: Array,
        work: float,
        report: Callable[[str], None],
    ) -> None:
        """`spread` is the quantity's size should it be zero; `work` is for one step of one path."""
        self.goal, self._spread, self._work, self._report = goal, spread, work, report
        self.bias, self.loss, self.floor, self.scatter, self.unseen = np.zeros((5, len(spread)))
        self.size: Callable[[Array], Array] = np.abs
        self.unit = self.budget = 1.0
        self.floor_causes = [ROUNDING] * len(spread)
        self.gap, self.finest_base = Gap(*np.zeros((2, len(spread)))), FINEST_BASE
        self.step_remedy = "Smooth the coefficients"
        self.begin(ladder)

    @property
    def learned(self) -> Array:
        """The part of the bar that more training could remove."""
        return self.bias + self.loss + self.gap.width / 2

    @property
    def estimate(self) -> Estimate:
        found = self.ladder.estimate(self.learned + self.floor + self.unseen)
        value = found.value + (self.gap.above - self.gap.below) / 2
        return found._replace(value=value, sampling=np.hypot(found.sampling, self.scatter))

    @property
    def tolerance(self) -> Array:
        """The error allowed. A value that can't be told from zero is measured by its spread."""
        estimate = self.estimate
        size = self.size(estimate.value)
        # Bias must not count here, or a poor model would make any value look like zero.
        zero = size <= 2 * (estimate.noise + self.floor)
        size = np.where(zero, np.maximum(size, self._spread), size)
        return np.maximum(self.goal.rtol * size, self.goal.atol / self.unit) + self.unseen

    @property
    def most_paths(self) -> float:
        work = self.budget * DEFAULT_WORK
        return self.goal.max_paths or work / (self.ladder.steps_per_path * self._work)

    def paths_needed(self, error: Array) -> float:
        """To bring every component's noise down to `error`."""
        variance = planning_variance(self.ladder.variances)
        return np.divide(variance, error**2, out=np.zeros_like(variance), where=error > 0).max()

    def sharpen(self) -> None:
        """Works until the tolerance is met, or until more work would not meet it."""
        first_base = self.ladder.base
        while True:
            ladder, estimate, room = self.ladder, self.ladder.estimate(self.floor), self._room()
            # The error that shows must meet the aim; the bar, which allows for more, the tolerance.
            shown = np.hypot(ladder.value_noise, estimate.step)
            short = (shown > room) | (estimate.noise > room / AIM)
            if not short.any():
                return
            self._report(f"{ladder.paths:,} paths of {estimate.steps} steps")
            # While more paths are needed anyway, they will settle a doubtful bias at no cost.
            early = (ladder.value_noise > room) & (ladder.paths < self.most_paths)
            bias = np.where(early, ladder.certain_step_bias, ladder.clear_step_bias)
            excess = np.max(bias[short] / (STEP_SHARE * room[short] + 1e-300), initial=0)
            if excess > 1 and ladder.base < self.finest_base:
                # What extrapolation leaves falls fourfold when the steps are doubled.
                self.begin(ladder.finer(2 if excess < 4 or 4 * ladder.base > FINEST_BASE else 4))
                continue
            left, wanted = self.most_paths - ladder.paths, self.paths_needed(room) - ladder.paths
            if left <= 0 or excess >= 2:
                return
            grid_noise = (ladder.variances[MIDDLE] > STEEP_FALL * ladder.variances[FINE])[
                short
            ].all()
            if grid_noise and wanted > 8 * ladder.paths and ladder.base < self.finest_base // 4:
                self.begin(ladder.finer(2))
                continue
            try:
                # At most fourfold at a time, since the variance is itself an estimate.
                ladder.add(min(left, np.clip(wanted, ladder.paths / 4, 3 * ladder.paths)))
            except (DivergenceError, RateError):
                if ladder.base >= 8 * first_base:
                    raise
                self.begin(ladder.finer(2))

    def limits(self, name: str) -> list[str]:
        """If the tolerance is not met, a sentence with the main cause and its remedy."""
        estimate = self.estimate
        over = (estimate.error - self.tolerance) / np.maximum(estimate.error, 1e-300)
        if (over <= 0).all():
            return []
        k = int(over.argmax())
        which = f"{name}[{k}]" if len(over) > 1 else name
        reached = estimate.error[k] / (self.tolerance[k] * AIM)
        looser = f"set atol={_up(estimate.error[k] / AIM * self.unit):g}"
        if self.tolerance[k] > self.goal.atol / self.unit and reached * self.goal.rtol < 0.5:
            looser = f"loosen rtol to {_up(reached * self.goal.rtol):g}"
        # The step bias that shows may be noise, which more paths would remove.
        noise = self.ladder.estimate(self.floor).noise - self.ladder.clear_step_bias
        wanted = _up(max(2 * estimate.paths, 2 * self.paths_needed(self._room())))
        causes = [
            (
                noise * (estimate.paths >= self.most_paths),
                f"sampling noise, after {estimate.paths:,} paths. Raise max_paths to {wanted:,.0f}",
            ),
            (
                self.ladder.clear_step_bias,
                f"time-step bias, at {estimate.steps} steps. {self.step_remedy}",
            ),
            (self.bias + self.loss, "errors in the learned Y, Z and R. Raise max_iterations"),
            (
                self.gap.width / 2,
                "what a better rule for exercise could gain. Raise max_iterations",
            ),
            (self.floor, self.floor_causes[k]),
            (
                self.scatter,
                "the sample that stands for a law of vector marks. Give a large sample as "
                "scenarios, which are then the law itself",
            ),
        ]
        cause = max(causes, key=lambda pair: pair[0][k])[1]
        return [f"The error of {which} is mostly {cause}, or {looser}."]

    def _room(self) -> Array:
        """What noise and step bias should come down to. Beside a large bias, less is no use."""
        tolerance, other = self.tolerance - self.unseen, self.learned + self.floor
        free = np.maximum(tolerance - other, 0)
        # Scatter adds to noise in quadrature, and so takes less than its size from the room.
        left = np.sqrt(np.maximum(free**2 - self.scatter**2, 0))
        other = other + np.maximum(free, self.scatter) - left
        return np.where(
            other > tolerance, other / 2, np.maximum(AIM * (tolerance - other), other / 8)
        )

    def begin(self, ladder: Ladder) -> None:
        """Takes the first paths, on a finer grid if this one is unstable."""
        self._report("estimating")
        for factor in (1, 2, 4):
            self.ladder = ladder.finer(factor)
            try:
                self.ladder.add(min(FEWEST_PATHS, 8 * ladder.batch, self.most_paths))
                return
            except (DivergenceError, RateError):
                if factor == 4:
                    raise


def _up(value: float) -> float:
    """Rounded up to one digit."""
    unit = 10.0 ** np.floor(np.log10(value))
    return float(np.ceil(value / unit) * unit)
