"""After a round of training: estimate Y0, and decide whether to sample on or to train again."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.model.deep_fbsde import DeepFBSDE
from fbsde_keras.scheme.jumps import RateError
from fbsde_keras.scheme.noise import ESTIMATE, SCORE
from fbsde_keras.solver import surface
from fbsde_keras.solver.audit import audit
from fbsde_keras.solver.ladder import Z95, Estimate, Ladder, Mapper
from fbsde_keras.solver.objective import Scorer, shortfall
from fbsde_keras.solver.plan import Plan, Settings
from fbsde_keras.solver.sampling import Sampler

AIM = 0.7  # Of the tolerance, so that a true error beyond it is far rarer than 1 in 20.
BIAS_SHARE = 0.4
FINEST_BASE = 512
FEWEST_PATHS = 4096
LARGEST_SHORTFALL = 0.02
LARGEST_VALUE_ERROR = 0.25
# Work is counted, not timed, so that a seed fixes the result. A unit is about 1 ns on two cores.
DEFAULT_WORK = 6e10


class Verdict(NamedTuple):
    """The estimates, and what kept them from converging: a sentence for each cause."""

    y0: Estimate
    objective: Estimate | None
    limits: list[str]


class Assessment:
    """What is known about a model as it stands."""

    def __init__(
        self,
        model: DeepFBSDE,
        sampler: Sampler,
        settings: Settings,
        mapper: Mapper,
        report: Callable[[str], None],
    ) -> None:
        self.model, self.sampler, self.settings = model, sampler, settings
        self._mapper, self._report = mapper, report
        self.equation = equation = model.equation
        policy, scales = model.policy, model.policy.scales
        self._spread = scales.spread.numpy().astype(float)

        def sample(first: int, steps: int, refine: int) -> Array:
            return sampler(first, steps, refine, equation.x0).value

        base = min(FINEST_BASE, max(8, model.steps // 2, equation.fewest_steps))
        self._ladder = self._started(Ladder(sample, sampler.batch, ESTIMATE, base, mapper))
        policy.set_y0(self._ladder.means[0])
        self.audit = audit(
            sampler,
            self._ladder,
            mapper,
            BIAS_SHARE * settings.rtol * np.abs(self._ladder.means[0]),
        )
        self.shortfall = shortfall(policy, settings.seed, model.steps) if equation.controls else 0.0
        y0 = np.abs(self._ladder.means[0])
        self._bias = self.audit.bias + 4 * self.shortfall**2 * y0
        # Rounding in X and Y, and the Gaussian that stands in for a Levy density's small jumps.
        reach = y0 + equation.rows.total(abs(scales.slope[None] * equation.x0))[0].numpy()
        self._floor = 4 * np.finfo(equation.dtype).eps * reach
        self._floor += sum(family.law.distortion for family in equation.families) * self._spread

    def next_round(self, plan: Plan, earlier: list[float]) -> tuple[Plan | None, list[float]]:
        """More training, if the model is too biased or if that is cheaper than more paths.

        `earlier` has a measure of each past round's flaws, and comes back with this round's added.
        """
        ladder = self._ladder
        tolerance = self._tolerance(self._estimate(ladder))
        # Bias far below what the budget of paths can resolve is not worth training away.
        resolved = np.maximum(
            tolerance, Z95 * np.sqrt(ladder.variances[0] / self._most_paths(ladder))
        )
        bias = np.divide(self._bias, resolved, out=0 * resolved, where=resolved > 0).max()
        failed = bool(self._failed_checks())
        needed = self._paths_needed(ladder, AIM * tolerance).max()
        # Costs in steps of one path; a sample's Jacobian takes a pass for each row.
        sampling = (
            7
            * ladder.base
            * needed
            * (1 + self.equation.rows.stored * bool(self.sampler.reads))
            / 2
        )
        training = 12 * plan.iterations * plan.steps * plan.batch
        biased = failed or bias > BIAS_SHARE
        flaws = [*earlier, float(bias), float(needed)]
        # The ratio of the measure that matters now, from each round to the next.
        measures = np.array(flaws[0 if biased else 1 :: 2]) + 1e-300
        stalled = measures[1:] / measures[:-1] > 0.7
        if biased:
            stuck = len(stalled) >= 2 and stalled[-2:].all() and not failed and not 0.8 < bias < 2
            go_on = not stuck and not (bias < 0.6 and stalled[-1:].any() and not failed)
        else:
            in_reach = needed < 10 * self._most_paths(ladder)
            go_on = sampling > 2 * training and in_reach and not stalled[-1:].any()
        if not go_on:
            return None, flaws
        wider = bool(stalled[-1:].any())
        return plan.longer(self.settings, self._grid_matters(), wider, self.audit.tilt > 1), flaws

    def finish(self) -> Verdict:
        """Samples until the tolerance or the budget is reached."""
        settings, policy = self.settings, self.model.policy
        ladder = self._sharpened(self._ladder, self._bias + self._floor, self._spread)
        y0 = self._estimate(ladder)
        policy.set_y0(y0.value)
        limits = self._failed_checks() + self._limits(y0, "Y0", self._spread)
        if self.equation.over_region:
            self._report("fitting the surface")
            # Y differs in size across the box, so aim well inside the centre's tolerance.
            wanted = 8 * self._paths_needed(ladder, self._tolerance(y0)).max()
            paths = int(np.clip(wanted, 2**15, self._most_paths(ladder) / 2 + 2**15))
            surface.calibrate(self.sampler, ladder.base, paths, self._mapper)
        if not self.equation.controls:
            return Verdict(y0, None, limits)
        scorer = Scorer(policy, settings.seed)
        ladder = self._started(Ladder(scorer, scorer.batch, SCORE, self._ladder.base, self._mapper))
        spread = np.array([self._spread @ policy.scales.x_std.numpy()]) / np.sqrt(self.equation.d)
        rounding = 8 * np.finfo(self.equation.dtype).eps * np.abs(ladder.means[0])
        objective = self._sharpened(ladder, rounding, spread).estimate(rounding)
        return Verdict(y0, objective, limits + self._limits(objective, "the objective", spread))

    def _estimate(self, ladder: Ladder) -> Estimate:
        return ladder.estimate(self._bias + self._floor)

    def _tolerance(self, estimate: Estimate, spread: Array | None = None) -> Array:
        # Bias must not count here, or a poor model would make any value look like zero.
        noise = np.hypot(estimate.sampling, estimate.step)
        if spread is None or spread is self._spread:
            noise, spread = noise + self._floor, self._spread
        return self.settings.tolerance(estimate.value, noise, spread)

    def _started(self, ladder: Ladder) -> Ladder:
        """The ladder with its first paths, on a finer grid if this one is unstable."""
        self._report("estimating")
        for _ in range(2):
            with contextlib.suppress(DivergenceError, RateError):
                ladder.add(self._first_paths(ladder))
                return ladder
            ladder = ladder.finer(2)
        ladder.add(self._first_paths(ladder))
        return ladder

    def _first_paths(self, ladder: Ladder) -> float:
        return min(FEWEST_PATHS, 8 * ladder.batch, self._most_paths(ladder))

    def _most_paths(self, ladder: Ladder) -> float:
        per_step = (
            self.equation.breadth * self.equation.rows.stored + self.model.policy.width**2 / 8
        )
        return self.settings.max_paths or DEFAULT_WORK / (7 * ladder.base * per_step)

    def _paths_needed(self, ladder: Ladder, error: Array) -> Array:
        variance = Z95**2 * ladder.variances[0] + 4 * ladder.variances[1]
        return np.divide(variance, error**2, out=np.zeros_like(variance), where=error > 0)

    def _sharpened(self, ladder: Ladder, other: Array, spread: Array) -> Ladder:
        while True:
            estimate = ladder.estimate(other)
            tolerance = self._tolerance(estimate, spread)
            # Where bias takes most of the tolerance, or more, paths can only do so much.
            room = np.maximum(AIM * (tolerance - other), np.minimum(other, tolerance) / 8)
            room = np.where(other > tolerance, other / 2, room)
            done = np.hypot(estimate.sampling, estimate.step) <= room
            # A constant zero may be a payoff that no path has reached yet.
            unseen = (estimate.error == 0).any() and ladder.paths < self._most_paths(ladder) / 50
            if done.all() and not unseen:
                return ladder
            self._report(f"{ladder.paths:,} paths of {estimate.steps} steps")
            excess = np.max(ladder.clear_step_bias[~done] / (0.6 * room[~done] + 1e-300), initial=0)
            left = self._most_paths(ladder) - ladder.paths
            wanted = self._paths_needed(ladder, room).max() - ladder.paths
            # The default budget isn't worth spending on a tolerance far beyond it.
            hopeless = (
                not self.settings.max_paths and wanted > 4 * left > 0 and left < 7 * ladder.paths
            )
            if excess > 1 and ladder.base < FINEST_BASE:
                ladder = self._started(
                    ladder.finer(min(2 if excess < 4 else 4, FINEST_BASE // ladder.base + 1))
                )
            elif left > 0 and excess < 2 and not hopeless:
                more = min(left, np.clip(wanted, ladder.paths / 4, 3 * ladder.paths))
                try:
                    ladder.add(more)
                except (DivergenceError, RateError):
                    if ladder.base >= 8 * self._ladder.base:
                        raise
                    ladder = self._started(ladder.finer(2))
            else:
                return ladder

    def _grid_matters(self) -> bool:
        """Whether the training grid accounts for much of the model's error or of the noise."""
        ladder = self._ladder
        gap = np.abs(ladder.means[3] - ladder.means[4]) * 4 * ladder.base / self.model.steps
        noisy = ladder.variances[3] > 1.5 * ladder.variances[4]
        return bool(
            (
                noisy | (gap > np.maximum(self.audit.y_error, 3 * self._estimate(ladder).sampling))
            ).any()
        )

    def _failed_checks(self) -> list[str]:
        failed = []
        y_std = self.model.policy.scales.y_std.numpy()
        if (self.audit.y_error > LARGEST_VALUE_ERROR * y_std + 100 * self._floor).any():
            failed.append(
                "The learned Y doesn't match its own simulated future, so the error bar may be too "
                "small. Raise max_iterations, or shorten the horizon."
            )
        if not self.shortfall <= LARGEST_SHORTFALL:
            remedy = (
                "Raise max_iterations, or add bounds"
                if self.equation.learns_control
                else "Check argmax"
            )
            failed.append(
                f"u doesn't maximise the Hamiltonian (shortfall {self.shortfall:.1%}, where "
                f"{LARGEST_SHORTFALL:.0%} passes). {remedy}."
            )
        return failed

    def _limits(self, estimate: Estimate, name: str, spread: Array) -> list[str]:
        over = estimate.error - self._tolerance(estimate, spread)
        if (over <= 0).all():
            return []
        k = int((over / np.maximum(estimate.error, 1e-300)).argmax())
        floor = self._floor[k] if name == "Y0" else estimate.other[k]
        causes = {
            f"sampling noise, after {estimate.paths:,} paths. Raise max_paths": estimate.sampling[
                k
            ],
            f"time-step bias, at {estimate.steps} steps. Smooth the coefficients": estimate.step[k],
            "errors in the learned Y, Z and R. Raise max_iterations": estimate.other[k] - floor,
            "rounding or a cut-off for small jumps. Use dtype='float64' or a smaller cutoff": floor,
        }
        which = f"{name}[{k}]" if len(over) > 1 else name
        return [
            f"The error of {which} is mostly {max(causes, key=causes.__getitem__)}, or loosen rtol."
        ]
