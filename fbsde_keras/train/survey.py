"""Everything that is found out about a problem before training."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fbsde_keras import runtime
from fbsde_keras.formulation.control import AdjointFormulation, BellmanFormulation
from fbsde_keras.formulation.first_control import Constant, Starts
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.networks.blur import needs_blur
from fbsde_keras.networks.envelope import Tails
from fbsde_keras.networks.extremes import follows_extremes
from fbsde_keras.networks.guide import Regulators
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.bellman import Bellman, steep_dates
from fbsde_keras.problem.captured import Captured, capture_problem
from fbsde_keras.problem.entropic import Entropic, utility_of
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.jump_effects import with_fitted_bases
from fbsde_keras.problem.smoothness import is_smooth, moves_rates
from fbsde_keras.problem.statement import Control, Problem
from fbsde_keras.problem.structure import follows_time, prove_structure
from fbsde_keras.problem.trials import try_coefficients
from fbsde_keras.simulate.scan import scan
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.pilot import guided_scales, pilot
from fbsde_keras.train.tails import find_tails

# A feedback undoes at most so many deviations in a horizon of business time. The coarsest grid of
# an estimate has 16 steps to that, so none of them undoes more than half of one.
UNDONE_PER_HORIZON = 8


@dataclasses.dataclass(frozen=True)
class Survey:
    """What training starts from.

    Attributes:
        stable_steps: The fewest steps on which Euler's scheme is stable.
        extremes, clocked, faded, blurred: As in `Design`.
        rivals: Other controls that training could start from.
        tails: The problem's rare events, if they were looked for and found.
        regulators: A control's first feedback, likewise.
        plain: With either, also the survey without it.
    """

    formulation: Formulation
    timeline: Timeline
    scales: Scales
    stable_steps: int
    extremes: bool
    clocked: bool
    faded: bool
    blurred: bool
    rivals: tuple[Constant, ...] = ()
    tails: Tails | None = None
    regulators: Regulators | None = None
    plain: "Survey | None" = None


def formulate(
    problem: Problem, dtype: Any = "float32", rtol: float = 1e-3, as_format_1: bool = False
) -> Formulation:
    """Captures and checks a problem. Nothing reads the user's functions after this.

    A run of format 1 cut off a Levy density as for a rate of 1, and always took the adjoint.
    """
    with runtime.computing():
        capture = functools.partial(capture_problem, problem, dtype, rtol)
        formulation = _formulation(problem, capture, as_format_1)
        equation = formulation.equation
        if as_format_1 or not any(f.law.diffused and f.rate_term.reads for f in equation.families):
            return formulation
        timeline = _dated(Timeline.uniform(equation.horizon, equation.dtype), equation)
        every = equation.by_family(pilot(formulation, timeline, 0, None).rates)
        rates = [
            float(min(own[own > 0], default=family.law.mass) / family.law.mass)
            for own, family in zip(every, equation.families, strict=True)
        ]
        return _formulation(problem, functools.partial(capture, rates), as_format_1)


def equation_for(kind: Any, captured: Captured) -> Any:
    """An `Equation` of this class, with its structure proved and its coefficients tried."""
    equation = kind(captured, prove_structure(captured))
    try_coefficients(equation)
    return kind(with_fitted_bases(equation), equation.structure) if captured.sizes.k else equation


def _formulation(
    problem: Problem, capture: Callable[..., Captured], as_format_1: bool
) -> Formulation:
    if not isinstance(problem, Control):
        return Formulation(equation_for(Equation, capture()))
    if not (problem.events or moves_rates(captured := capture())):
        adjoint = equation_for(Adjoint, captured)
        if as_format_1 or is_smooth(adjoint):
            return AdjointFormulation(adjoint)
    captured = capture(of_value=True)
    return BellmanFormulation(equation_for(Entropic if utility_of(captured) else Bellman, captured))


def without_guess(formulation: Formulation) -> Formulation:
    equation = formulation.equation
    if not equation.problem.guess:
        return formulation
    problem = dataclasses.replace(equation.problem, guess=None)
    return type(formulation)(type(equation)(problem, equation.structure))


def _dated(timeline: Timeline, equation: Equation) -> Timeline:
    schedule = equation.problem.schedule
    return timeline.with_events(schedule.dates[1:-1]) if schedule else timeline


def survey_of(
    formulation: Formulation,
    seed: int,
    steps: int | None,
    tails: bool = True,
    start: Constant | None = None,
) -> Survey:
    """Runs the pilot, and follows the coefficients through time at the states that it visits.

    `tails` says whether to look for rare events and stiffness too. `start` replaces the search for
    a control.
    """
    equation = formulation.equation
    timeline = _dated(Timeline.uniform(equation.horizon, equation.dtype), equation)
    with runtime.computing():
        found = pilot(formulation, timeline, seed, steps, start)
        if any(follows_time(t, equation.structure.timers) for t in equation.problem.watched):
            signals = scan(equation, found.states.x, found.track)
            timeline = _dated(Timeline.from_scan(signals, equation.dtype), equation)
        if len(steep := steep_dates(equation)):
            timeline = timeline.crowded(steep)
        uneven = timeline.patterns is not None
        if uneven:
            found = pilot(formulation, timeline, seed, steps, start)
        equation = equation.checked_on(found.states)
        assert found.starts is not None
        stable, extremes = found.stable_steps, follows_extremes(equation)
        formulation = type(formulation)(equation)
        design = extremes, uneven, bool(equation.boundaries), needs_blur(equation)
        plain = Survey(formulation, timeline, found.scales, stable, *design, found.starts.rivals)
        if tails and not start and (guided := _regulated(plain, found.starts, seed, steps)):
            return guided
        rare = find_tails(formulation, timeline, found, seed) if tails else None
    if rare is None:
        return plain
    formulation = type(formulation)(rare.equation)
    # An envelope is measured from the plain payoff.
    changes: dict[str, Any] = {"scales": rare.scales, "tails": rare.tails, "blurred": False}
    return dataclasses.replace(plain, formulation=formulation, plain=plain, **changes)


def _regulated(plain: Survey, starts: Starts, seed: int, steps: int | None) -> Survey | None:
    """With a `Guide`, if the problem needs one, and steps as short as its feedback needs."""
    formulation, every = plain.formulation, [starts.best, *starts.rivals, *starts.lower]
    with np.errstate(all="ignore"):
        if (found := formulation.regulators([each.mean for each in every])) is None:
            return None
    (regulators, best), scales = found, plain.scales
    if best:
        scales = pilot(formulation, plain.timeline, seed, steps, every[best]).scales
    rates = np.max([peak.rates for peak in regulators.peaks], 0)
    undone = np.append(0, np.cumsum(rates * np.diff(regulators.times)))
    return dataclasses.replace(
        plain,
        timeline=plain.timeline.quickened(regulators.times, undone / UNDONE_PER_HORIZON),
        scales=guided_scales(formulation.equation, scales, regulators),
        stable_steps=max(plain.stable_steps, int(undone[-1])),
        clocked=True,
        rivals=(),
        regulators=regulators,
        plain=plain,
    )
