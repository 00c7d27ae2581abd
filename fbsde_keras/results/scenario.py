"""The change in Y0 when a problem's numbers change, from the old blocks on common paths."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.derivatives import Derivatives, Effort, derivatives
from fbsde_keras.estimate.origin import Origin
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.estimate.stencil import RICHARDSON
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.schedule import EXERCISE
from fbsde_keras.problem.statement import Problem
from fbsde_keras.results.greeks import Greeks
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.solver.assessment import Assessor
from fbsde_keras.solver.pool import side_by_side
from fbsde_keras.solver.warm import as_designed, check_same_form, take_blocks
from fbsde_keras.train import scout
from fbsde_keras.train.deep_fbsde import DeepFBSDE
from fbsde_keras.train.survey import Survey, formulate, survey_of

DEFAULT = 30, 3  # The tolerance of a change over the solve's, and how much finer if that is cheap.
# Of what the solve allows in Y0. A change is not measured more finely than that.
FINEST_CHANGE = 0.1
# Both estimates have the same blocks, so most of their bias cancels. This much of it may not.
UNSHARED_BIAS = 0.25
NEWLY_RARE = scout.RARE / 4  # Jumps to the horizon. Plain paths can't be trusted with fewer.
BUDGET = 0.5  # Of an estimate's usual work. Beyond that, two solves would do as well.
MOST_WEIGHT_NOISE = 0.5  # The variance of the logarithm of a path's weight.
TOO_LARGE = "The change is too large for the old Y, Z and R. Solve the new problem instead."


class Scenario(NamedTuple):
    """The new Y0 and its change, [n], with 95% half-widths. `converged` is about the change."""

    y0: Array
    y0_error: Array
    change: Array
    change_error: Array
    converged: bool
    limits: list[str]


def scenario(greeks: Greeks, problem: Problem, rtol: float | None) -> Scenario:
    old, settings = greeks.answer.verdict.y0, greeks.settings
    formulation = formulate(problem, settings.dtype, settings.rtol)
    check_same_form("scenario", greeks.equation, formulation.equation)
    effort = greeks.effort(rtol, *DEFAULT)._replace(budget=BUDGET)
    found = Derivatives(old.value + np.nan, old.value + np.inf, [TOO_LARGE])
    survey = survey_of(formulation, settings.seed, settings.steps)
    if isinstance(greeks.answer.policy, Policy) and (model := _with_old_blocks(greeks, survey)):
        try:
            found = _change(greeks, model, survey, effort)
        except (DivergenceError, RateError) as failure:
            found.limits.append(str(failure))
    change, error, limits = found
    return Scenario(old.value + change, old.error + error, change, error, not limits, limits)


def _with_old_blocks(greeks: Greeks, survey: Survey) -> DeepFBSDE | None:
    """A model of the new problem with the old weights; or None if they don't fit it."""
    old = greeks.sampler.policy
    design, equation = old.design, survey.formulation.equation
    if not (design.tails or design.regulators):
        counts = survey.scales.rates * equation.horizon
        if (
            survey.tails
            and (counts < np.minimum(NEWLY_RARE, old.scales.rates * equation.horizon / 2)).any()
        ):
            return None
        survey = survey.plain or survey
    if design.tails and survey.tails and _same_marks(old.equation, equation):
        tails = dataclasses.replace(survey.tails, proposal=design.tails.proposal)
        survey = dataclasses.replace(survey, tails=tails)
    steps, seed = greeks.answer.grid.steps, greeks.settings.seed
    model = DeepFBSDE(as_designed(survey, old), steps, width=design.width, seed=seed)
    return model if take_blocks(model, old) else None


def _paced(old: Policy, after: Origin, survey: Survey) -> Origin:
    """With as many jumps as before, and weights for the new ones, if those have little noise.

    Otherwise every jump would move in time, and the two paths would have little in common.
    """
    before = old.scales.rates.numpy().astype(float) * old.equation.horizon
    now = survey.scales.rates * survey.formulation.equation.horizon
    if old.tails or np.allclose(before, now, 1e-4, 0):
        return after
    noise = np.square(now - before) / before
    return (
        dataclasses.replace(after, pace=before / now) if noise.sum() < MOST_WEIGHT_NOISE else after
    )


def _same_marks(old: Equation, new: Equation) -> bool:
    laws = zip((f.law for f in old.families), (f.law for f in new.families), strict=True)
    return all(
        np.array_equal(a.atoms, b.atoms) and np.array_equal(a.weights, b.weights) for a, b in laws
    )


def _change(greeks: Greeks, model: DeepFBSDE, survey: Survey, effort: Effort) -> Derivatives:
    settings, equation = greeks.settings, model.equation
    before, _ = greeks.origin(0.0, greeks.equation.x0, settings.goal)
    sampler = ValueSampler(model.policy, settings.seed, model.formulation.audited)
    after = dataclasses.replace(before, sampler=sampler, timeline=model.timeline, x=equation.x0)
    bias = _bias(greeks, model, after, survey)
    after = _paced(greeks.sampler.policy, after, survey)
    old_probe, new_probe = greeks.probe(before), greeks.probe(after)

    def probe(first: int, grid: Grid, move: Array, hedged: bool = True) -> Array:
        parts = 4 // grid.draws  # As the ladder split its coarsest grid.
        same = model.timeline.grid(grid.steps // parts).split(parts, grid.draws)
        return new_probe(first, same, move, hedged) - old_probe(first, grid, move, hedged)

    of_value, place = isinstance(equation, Bellman), greeks.place(0.0, before.x, bias)
    least = FINEST_CHANGE * np.maximum(settings.rtol * np.abs(place.value), settings.atol)
    # The difference of two samples rounds as each does, but is as steep as neither.
    place = place._replace(slope=place.slope * of_value)
    effort = effort._replace(goal=effort.goal._replace(atol=np.tile(least, len(RICHARDSON))))
    found = derivatives(before, probe, place, int(of_value), effort)
    value, error = (each[0] if of_value else each for each in found[:2])
    return Derivatives(value, error, found.limits + [TOO_LARGE] * bool(found.limits))


def _bias(greeks: Greeks, model: DeepFBSDE, after: Origin, survey: Survey) -> Array:
    """What the old blocks' errors do to the change, [n]."""
    equation, old = model.equation, greeks.bias
    decides = equation.contract and equation.contract.schedule.has(*EXERCISE)
    if equation.structure.linear and not (decides or equation.controls):
        return UNSHARED_BIAS * old
    scorer = model.formulation.scorer(model.policy, greeks.settings.seed)
    parts = greeks.settings, survey.stable_steps, side_by_side, after.report
    assessor = Assessor(model, after.sampler, scorer, *parts)
    y0 = assessor.assess().y0
    if (y0.gap.width > y0.tolerance).any():
        assessor.bound(y0, np.inf)
    new = y0.learned
    return np.maximum(new - old, 0) + UNSHARED_BIAS * np.minimum(new, old)
