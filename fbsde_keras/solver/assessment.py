"""After a round of training: what the model's estimates are, and how far they can be trusted."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.estimate import surface
from fbsde_keras.estimate.audit import Audit, audit
from fbsde_keras.estimate.duality import Dual
from fbsde_keras.estimate.estimator import AIM, FINEST_BASE, ROUNDING, STEP_SHARE, Estimator
from fbsde_keras.estimate.ladder import FINE, MIDDLE, VALUE, Z95, Ladder, Mapper
from fbsde_keras.estimate.marginal import in_rewards, marginal_value
from fbsde_keras.estimate.multilevel import use_levels
from fbsde_keras.estimate.origin import Origin
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.estimate.tables import distortion, quadrature_error, sampling_error
from fbsde_keras.formulation.objective import Scorer
from fbsde_keras.formulation.plain import Review
from fbsde_keras.problem.bellman import Bellman, steep_dates
from fbsde_keras.problem.schedule import EXERCISE
from fbsde_keras.runtime import finite
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.simulate.noise import SCORE
from fbsde_keras.solver.answer import Fit, Verdict
from fbsde_keras.solver.decisions import SMALL_BIAS, TOLERABLE_BIAS, Findings, Progress
from fbsde_keras.solver.settings import Settings
from fbsde_keras.train.deep_fbsde import DeepFBSDE

COARSEST = 8  # Steps to the horizon. On fewer, the step's bias isn't yet proportional to it.
LARGEST_VALUE_ERROR = 0.1  # Of Y's spread. Most problems end at a hundredth or less.
# For Z and R together, in relative L2. Most problems end under 0.05, and Z = R = 0 gives 1.
# A digital payoff keeps about 0.2, and the best of 100 assets 0.3 after thousands of iterations.
LARGEST_EXPOSURE_ERROR = 0.4
# Of Y's size, the bias that the training grid may leave in Y, and so in an exposure profile. Far in
# a tail the bias is much larger beside Y0, which is itself tiny beside Y where the payoff is.
GRID_BIAS, GRID_BIAS_IN_TAILS = 0.0075, 0.1
UNSEEN_CHANCE = 1e-9  # The wide pilot would have met an event that is likelier than this.
HARMLESS_GAP = 0.5  # Of the tolerance. Half of a gap goes into the bar.
HOPELESS_GAP = 1.5  # A wider one calls for more training, whatever its own bar.
FINE_ENOUGH = 128  # Steps for a gap between dates of exercise. Their bias enters it squared.
GRID_VARIANCE = 1.5  # A variance that falls this much on twice the steps calls for a finer grid.
POLICY_AIM = 0.75  # Of what u's error may be. Training goes on towards it while that helps.
POLICY_AIM_AT_STEPS = 0.5  # Beside a step in the value, `u_error` can be a fifth too small.
FEWEST_SURFACE_PATHS = 2**15  # About a thousand for each unit that the fit over a box weighs.
FEWEST_IN_WIDE_BOX = 2**17  # There, more of those units stand out from the noise.


@dataclasses.dataclass(frozen=True)
class Assessor:
    """Estimates for one model. Each estimate of Y0 also becomes the model's own.

    Attributes:
        mapper: Runs jobs side by side.
        report: Tells the user what is going on.
    """

    model: DeepFBSDE
    sampler: ValueSampler
    scorer: Scorer | None
    settings: Settings
    stable_steps: int
    mapper: Mapper
    report: Callable[[str], None]

    def assess(self) -> "Assessment":
        """A first estimate, with the audit and the formulation's checks."""
        model, equation, settings = self.model, self.model.equation, self.settings
        base = max(model.timeline.steps_for(COARSEST), model.steps // 2, self.stable_steps)
        base = min(base, FINEST_BASE + len(model.timeline.events))
        spread = model.policy.scales.spread.numpy().astype(float)

        origin, y0 = self._origin(base).quietest(settings.goal, spread)
        size = np.abs(y0.estimate.value)
        model.policy.set_y0(y0.estimate.value)
        audited = audit(self.sampler, y0.ladder, self.mapper, SMALL_BIAS * settings.rtol * size)
        review = model.formulation.review(
            self.sampler, self.scorer, model.grid, audited, settings.goal
        )
        y0.bias, y0.unseen = audited.bias + review.bias * size, self._unseen()
        model.formulation.measure(y0, model.policy, review)
        y0.scatter, floors = sampling_error(self.sampler, model.grid), self._floors(size)
        y0.floor = np.sum(list(floors.values()), 0)
        y0.floor_causes = [list(floors)[k] for k in np.argmax(list(floors.values()), 0)]
        if self._has_exercise:
            self.bound(y0, HOPELESS_GAP)
        # Y, Z and R matter to a control only through u, which the review has judged.
        checks = [] if equation.controls else self._function_checks(audited, y0)
        hedged = y0.ladder
        if not equation.over_region:
            use_levels(origin, y0, origin.y)
        return Assessment(y0, hedged, audited, review, [*checks, *review.failures])

    def fit(self, assessment: "Assessment") -> Fit:
        audited, y_std = assessment.audit, self.model.policy.scales.y_std.numpy()
        pairs = (audited.clear_y_error, y_std), (audited.residual, _exposure_unit(audited, y_std))
        return Fit(*(float(np.max(error / np.where(v > 0, v, np.inf))) for error, v in pairs))

    def findings(self, assessment: "Assessment") -> Findings:
        y0, audited, equation = assessment.y0, assessment.audit, self.model.equation
        ladder = assessment.hedged
        means, variances = ladder.means, ladder.variances
        # Bias far below what the budget of paths can resolve is not worth training away.
        finest = Z95 * np.sqrt(y0.ladder.variances[VALUE] / y0.most_paths)
        resolved = np.maximum(y0.tolerance, finest)
        # A gap or a loss is a bound, and no guess, so it may take a larger share than a bias.
        learned = y0.bias + (y0.gap.width / 2 + y0.loss) * (SMALL_BIAS / TOLERABLE_BIAS)
        noise_room = y0.tolerance - np.minimum(y0.gap.width / 2, TOLERABLE_BIAS * y0.tolerance)
        bias = np.divide(learned, resolved, out=0 * resolved, where=resolved > 0).max()
        aim = POLICY_AIM_AT_STEPS if len(steep_dates(equation)) else POLICY_AIM
        aimed = (assessment.review.u_error or 0) / (aim * self.settings.rtol**0.5)
        bias = np.fmax(bias, SMALL_BIAS * aimed)
        # The bias of the training grid, from the first-order bias that the ladder shows.
        gap = np.abs(means[MIDDLE] - means[FINE]) * 4 * ladder.base / self.model.steps
        visible = gap > np.maximum(audited.y_error, 3 * ladder.value_noise)
        noise = 3 * np.sqrt(2 * variances[[MIDDLE, FINE]].sum(0) / ladder.paths)
        size = np.maximum(np.abs(means[VALUE]), self.model.policy.scales.y_std.numpy())
        allowed = GRID_BIAS_IN_TAILS if equation.structure.lognormal else GRID_BIAS
        allowed = max(allowed, self.settings.rtol)
        coarseness = np.max((gap - noise) / np.where(size > 0, allowed * size, np.inf))
        if self._is_american and self._needs_finer_grid(y0):
            coarseness = max(coarseness, 2)
        # A sample's Jacobian takes a pass for each row of Z, and samples run on two cores.
        passes = 1 + equation.rows.stored * bool(equation.reads) * (not self.sampler.linear)
        return Findings(
            Progress(float(bias), float(y0.paths_needed(AIM * noise_room))),
            failed=bool(assessment.failures),
            most_paths=y0.most_paths,
            path_cost=y0.ladder.steps_per_path * passes / 2,
            grid_matters=bool(
                (visible | (variances[MIDDLE] > GRID_VARIANCE * variances[FINE])).any()
            ),
            steep=audited.tilt > 1,
            coarseness=float(coarseness),
        )

    def conclude(self, assessment: "Assessment") -> Verdict:
        """Samples until the tolerance or the budget is reached."""
        model, equation, y0 = self.model, self.model.equation, assessment.y0
        first_base = y0.ladder.base
        if (y0.gap.width > HOPELESS_GAP * y0.tolerance).any():
            self.bound(y0, np.inf)
        y0.sharpen()
        model.policy.set_y0(y0.estimate.value)
        if equation.over_region:
            self.report("fitting the surface")
            # Y differs in size across the box, so aim well inside the centre's tolerance.
            least = FEWEST_IN_WIDE_BOX if equation.over_wide_box else FEWEST_SURFACE_PATHS
            paths = np.clip(8 * y0.paths_needed(y0.tolerance), least, least + y0.most_paths / 2)
            surface.calibrate(self.sampler, y0.ladder, int(paths), self.mapper)
        if not equation.controls:
            proved = self._has_exercise and equation.structure.linear and y0.gap.monotone
            limits = assessment.failures + y0.limits("Y0") + self.exact_check(y0)
            return Verdict(y0.estimate, None, limits, y0.gap.width if proved else None)
        if isinstance(equation, Bellman):
            self.report("estimating the marginal value")
            judged, guess = (
                y0,
                Endpoints(model.policy, model.grid).gradient(*equation.probes(1)[:2]),
            )
            slopes = marginal_value(self.sampler, y0.ladder, guess["gradient"].numpy()[0, 0])
            marginal, objective = in_rewards(equation, slopes, y0.estimate)
        else:
            judged = self._objective(first_base, assessment.review.loss)
            marginal, objective = y0.estimate, judged.estimate
        limits = assessment.failures + judged.limits("the objective")
        return Verdict(marginal, objective, limits, None, assessment.review.u_error)

    def exact_check(self, y0: Estimator) -> list[str]:
        """The other components have taken an exact guess on trust."""
        policy, equation, found = self.model.policy, self.model.equation, y0.estimate
        if not equation.known.any():
            return []
        start = equation.probes(1)
        guess = policy.value_at_start() if equation.contract else equation.first_guess(*start[:2])
        wrong = equation.known & (np.abs(guess[0] - found.value) > 2 * found.error + y0.tolerance)
        return ["The guess is not the exact Y0. Mend it, or leave out exact=True."] * bool(
            wrong.any()
        )

    def _objective(self, base: int, loss: float) -> Estimator:
        """Where Y is the adjoint. `loss` is how much more the best policy may earn."""
        model, scorer, scales = self.model, self.scorer, self.model.policy.scales
        assert scorer is not None
        spread = (
            np.array([scales.spread.numpy() @ scales.x_std.numpy()], float) / model.equation.d**0.5
        )
        objective = self._origin(base).estimator(
            scorer, self.settings.goal, spread, 1, scorer.batch, SCORE
        )
        rounding = 8 * np.finfo(model.dtype).eps + model.timeline.rounding
        objective.floor, objective.loss = (
            rounding * np.abs(objective.estimate.value),
            np.array([loss]),
        )
        objective.sharpen()
        return objective

    @property
    def _has_exercise(self) -> bool:
        schedule = self.model.equation.problem.schedule
        return schedule is not None and schedule.has(*EXERCISE)

    @property
    def _is_american(self) -> bool:
        schedule = self.model.equation.problem.schedule
        return schedule is not None and schedule.is_american

    def bound(self, y0: Estimator, hopeless: float) -> None:
        """Gives the estimate its `gap`, which may take half as much work as its own paths."""
        self.report("bounding the value of exercise")
        # At every moment, the rule suits some grids better than others, and the ladder's step bias
        # shows by how much. The gap holds only for the grid that it was measured on.
        grid = y0.ladder.grids[-1]
        if self._is_american:
            y0.finest_base, y0.step_remedy = y0.ladder.base, "Give more steps"
        else:
            grid = next((each for each in y0.ladder.grids if each.steps >= FINE_ENOUGH), grid)
        most_paths = y0.most_paths * y0.ladder.steps_per_path / (2 * grid.steps)
        sizes = HARMLESS_GAP * y0.tolerance, hopeless * y0.tolerance
        y0.gap = Dual(self.sampler, grid, self.model.equation.x0).measure(
            *sizes, most_paths, self.mapper
        )

    def _needs_finer_grid(self, y0: Estimator) -> bool:
        """An American's ladder is refined only together with the training grid.

        So its estimate is finished now, if that is cheap, to see whether its steps will do.
        """
        cheap = y0.paths_needed(AIM * y0.tolerance) < y0.most_paths / 8
        if cheap and (y0.gap.width / 2 <= TOLERABLE_BIAS * y0.tolerance).all():
            y0.sharpen()
            return bool((y0.estimate.error > y0.tolerance).any())
        return bool((y0.ladder.clear_step_bias > STEP_SHARE * AIM * y0.tolerance).any())

    def _origin(self, base: int) -> Origin:
        start = self.model.timeline, self.model.equation.x0
        return Origin(self.sampler, *start, base, self.mapper, self.report)

    def _floors(self, size: Array) -> dict[str, Array]:
        """Errors that neither training nor paths can reduce, under their causes and remedies."""
        model, equation = self.model, self.model.equation
        scales, tails = model.policy.scales, model.policy.tails
        through_x = equation.rows.total(abs(scales.slope[None] * equation.x0))[0].numpy()
        rounding = 4 * np.finfo(equation.dtype).eps * (size + through_x)
        rounding += model.timeline.rounding * np.maximum(size, scales.y_std.numpy())
        cut_off = distortion(equation, scales.rates.numpy()) * scales.spread.numpy()
        return {
            ROUNDING: rounding,
            "the cut-off of small jumps. Give from_levy a smaller cutoff": cut_off,
            "marks too rare to tabulate. Give those a Jumps of their own, with a lower rate": (
                tails.beyond if tails else 0 * size
            ),
            "the quadrature of s.integrate. Smooth its function": quadrature_error(
                self.sampler, model.grid, model.timeline.grid(max(2, self.stable_steps))
            ),
        }

    def _unseen(self) -> Array:
        """Where there is noise and Y never moved: a tiny chance of a usual move of g."""
        equation, still = self.model.equation, self.model.policy.scales.y_std.numpy() == 0
        if not (still.any() and equation.m + equation.l):
            return np.zeros(equation.n)
        g = finite(equation.final(equation.probes(64).x)).numpy().astype(float)
        moves = np.ma.median(np.ma.masked_equal(np.abs(g - g[0]), 0), 0)
        counts = equation.by_family(self.model.policy.scales.rates.numpy() * equation.horizon)
        pairs = zip(equation.families, counts, strict=True)
        chance = UNSEEN_CHANCE + sum(family.law.unseen * own.sum() for family, own in pairs)
        return chance * still * moves.filled(np.where(g[0] == 0, 1, np.abs(g[0])))

    def _function_checks(self, audited: Audit, y0: Estimator) -> list[str]:
        # Where Y never moves, only rounding is left to compare with.
        rounding, y_std = 100 * y0.floor, self.model.policy.scales.y_std.numpy()
        remedy = "Raise max_iterations" + ", or give more steps" * bool(self.settings.steps)
        failures = []
        if not (audited.clear_y_error <= LARGEST_VALUE_ERROR * y_std + rounding).all():
            failures.append(
                "The learned Y doesn't match its own simulated future, so the error bar may be "
                f"too small. {remedy}."
            )
        size = _exposure_unit(audited, y_std)
        if not (audited.residual <= LARGEST_EXPOSURE_ERROR * size + rounding).all():
            error = np.divide(audited.residual, size, out=0 * size, where=size > 0).max()
            failures.append(
                f"The learned Z and R are about {error:.0%} off, where "
                f"{LARGEST_EXPOSURE_ERROR:.0%} passes. {remedy}."
            )
        return failures


def _exposure_unit(audited: Audit, y_std: Array) -> Array:
    """Where Y has next to no noise, Z and R are measured against how far Y moves."""
    return np.maximum(audited.martingale, y_std / 10)


@dataclasses.dataclass(frozen=True)
class Assessment:
    """What is known about a model as it stands.

    Attributes:
        hedged: The first samples of Y0, with each grid's own hedge.
        failures: A sentence for each failed check.
    """

    y0: Estimator
    hedged: Ladder
    audit: Audit
    review: Review
    failures: list[str]
