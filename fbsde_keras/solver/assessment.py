"""After a round of training: estimate Y0, and decide whether to sample on or to train again."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.model.deep_fbsde import DeepFBSDE
from fbsde_keras.scheme.noise import ESTIMATE, SCORE
from fbsde_keras.solver import surface
from fbsde_keras.solver.audit import audit
from fbsde_keras.solver.estimator import AIM, FINEST_BASE, Estimator
from fbsde_keras.solver.ladder import Z95, Estimate, Ladder, Mapper, Sample
from fbsde_keras.solver.objective import Scorer, shortfall
from fbsde_keras.solver.plan import Plan, Settings
from fbsde_keras.solver.sampling import Sampler

BIAS_SHARE = 0.4  # Of the tolerance. A larger bias calls for more training.
STALLED = 0.7  # A round that leaves this much of a flaw has gained little.
LARGEST_SHORTFALL = 0.02
LARGEST_VALUE_ERROR = 0.25


class Verdict(NamedTuple):
    """The estimates, and what kept them from converging: a sentence for each cause."""

    y0: Estimate
    objective: Estimate | None
    limits: list[str]


class Assessment:
    """What is known about a model as it stands.

    Attributes:
        flaws: Its bias as a share of the tolerance, and the paths that its estimate will need.
    """

    def __init__(
        self,
        model: DeepFBSDE,
        sampler: Sampler,
        settings: Settings,
        mapper: Mapper,
        report: Callable[[str], None],
    ) -> None:
        self._model, self._sampler, self._settings = model, sampler, settings
        self._mapper, self._report = mapper, report
        equation, policy, scales = model.equation, model.policy, model.policy.scales
        self._spread = scales.spread.numpy().astype(float)
        self._epsilon = np.finfo(equation.dtype).eps

        def sample(first: int, steps: int, refine: int) -> Array:
            return sampler(first, steps, refine, equation.x0).value

        self._base = min(FINEST_BASE, max(8, model.steps // 2, equation.fewest_steps))
        self._y0 = y0 = self._estimator(sample, sampler.batch, ESTIMATE, self._spread)
        self._base, size = y0.ladder.base, np.abs(y0.estimate.value)
        policy.set_y0(y0.estimate.value)
        self._audit = audit(sampler, y0.ladder, mapper, BIAS_SHARE * settings.rtol * size)
        self._shortfall = shortfall(policy, settings.seed, model.steps) if equation.controls else 0
        y0.bias = self._audit.bias + 4 * self._shortfall**2 * size
        # Rounding in X and Y, and the Gaussian that stands in for a Levy density's small jumps.
        reach = size + equation.rows.total(abs(scales.slope[None] * equation.x0))[0].numpy()
        distortion = sum(family.law.distortion for family in equation.families)
        y0.floor = 4 * self._epsilon * reach + distortion * self._spread

        # Bias far below what the budget of paths can resolve is not worth training away.
        resolved = np.maximum(y0.tolerance, Z95 * np.sqrt(y0.ladder.variances[0] / y0.most_paths))
        bias = np.divide(y0.bias, resolved, out=0 * resolved, where=resolved > 0).max()
        self.flaws = [float(bias), float(y0.paths_needed(AIM * y0.tolerance))]

    def next_round(self, plan: Plan, earlier: list[list[float]]) -> Plan | None:
        """More training, if the model is too biased or if that is cheaper than more paths.

        `earlier` holds the `flaws` of the rounds before this one.
        """
        bias, needed = self.flaws
        failed = bool(self._failed_checks())
        biased = failed or bias > BIAS_SHARE
        course = np.array([*earlier, self.flaws])[:, 0 if biased else 1] + 1e-300
        stalls = [False, False, *(course[1:] / course[:-1] > STALLED)]
        if failed:
            go_on = True
        elif biased:
            # Stop if paths can make up for the bias, or if it won't move and isn't close.
            tolerable = stalls[-1] and bias < 0.6
            go_on = not (tolerable or (all(stalls[-2:]) and not 0.8 < bias < 2))
        else:
            # Both in steps of one path. A sample's Jacobian takes a pass for each row of Z.
            passes = 1 + self._model.equation.rows.stored * bool(self._sampler.reads)
            sampling = needed * self._y0.ladder.steps_per_path * passes / 2
            training = 12 * plan.iterations * plan.steps * plan.batch
            go_on = sampling > 2 * training and needed < 10 * self._y0.most_paths and not stalls[-1]
        if not go_on:
            return None
        return plan.longer(self._settings, self._grid_matters(), stalls[-1], self._audit.tilt > 1)

    def finish(self) -> Verdict:
        """Samples until the tolerance or the budget is reached."""
        equation, policy, y0 = self._model.equation, self._model.policy, self._y0
        y0.sharpen()
        policy.set_y0(y0.estimate.value)
        limits = self._failed_checks() + y0.limits("Y0")
        if equation.over_region:
            self._report("fitting the surface")
            # Y differs in size across the box, so aim well inside the centre's tolerance.
            paths = np.clip(8 * y0.paths_needed(y0.tolerance), 2**15, 2**15 + y0.most_paths / 2)
            surface.calibrate(self._sampler, y0.ladder.base, int(paths), self._mapper)
        if not equation.controls:
            return Verdict(y0.estimate, None, limits)
        scorer = Scorer(policy, self._settings.seed)
        spread = np.array([self._spread @ policy.scales.x_std.numpy()]) / np.sqrt(equation.d)
        objective = self._estimator(scorer, scorer.batch, SCORE, spread)
        objective.floor = 8 * self._epsilon * np.abs(objective.estimate.value)
        objective.sharpen()
        return Verdict(y0.estimate, objective.estimate, limits + objective.limits("the objective"))

    def _estimator(self, sample: Sample, batch: int, first_path: int, spread: Array) -> Estimator:
        equation = self._model.equation
        work = equation.breadth * equation.rows.stored + self._model.policy.width**2 / 8
        ladder = Ladder(sample, batch, first_path, self._base, self._mapper)
        return Estimator(ladder, self._settings, spread, work, self._report)

    def _grid_matters(self) -> bool:
        """Whether the training grid accounts for much of the model's error or of the noise."""
        ladder = self._y0.ladder
        gap = np.abs(ladder.means[3] - ladder.means[4]) * 4 * ladder.base / self._model.steps
        plain = gap > np.maximum(self._audit.y_error, 3 * self._y0.estimate.sampling)
        return bool((plain | (ladder.variances[3] > 1.5 * ladder.variances[4])).any())

    def _failed_checks(self) -> list[str]:
        failed = []
        y_std = self._model.policy.scales.y_std.numpy()
        if (self._audit.y_error > LARGEST_VALUE_ERROR * y_std + 100 * self._y0.floor).any():
            failed.append(
                "The learned Y doesn't match its own simulated future, so the error bar may be too "
                "small. Raise max_iterations, or shorten the horizon."
            )
        if not self._shortfall <= LARGEST_SHORTFALL:
            learned = self._model.equation.learns_control
            remedy = "Raise max_iterations, or add bounds" if learned else "Check argmax"
            failed.append(
                f"u doesn't maximise the Hamiltonian (shortfall {self._shortfall:.1%}, where "
                f"{LARGEST_SHORTFALL:.0%} passes). {remedy}."
            )
        return failed
