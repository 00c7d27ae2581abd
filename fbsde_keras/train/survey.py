"""Everything that is found out about a problem before training."""

import dataclasses
from typing import Any

from fbsde_keras import runtime
from fbsde_keras.formulation.control import ControlFormulation
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.networks.blur import needs_blur
from fbsde_keras.networks.envelope import Tails
from fbsde_keras.networks.extremes import follows_extremes
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.captured import Captured, capture_problem
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.jump_effects import with_fitted_bases
from fbsde_keras.problem.statement import Control, Problem
from fbsde_keras.problem.structure import follows_time, prove_structure
from fbsde_keras.problem.trials import try_coefficients
from fbsde_keras.simulate.scan import scan
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.pilot import pilot
from fbsde_keras.train.tails import find_tails


@dataclasses.dataclass(frozen=True)
class Survey:
    """What training starts from.

    Attributes:
        stable_steps: The fewest steps on which Euler's scheme is stable.
        extremes, clocked, faded, blurred: As in `Design`.
        tails: The problem's rare events, if they were looked for and found.
        plain: Then also the survey without them.
    """

    formulation: Formulation
    timeline: Timeline
    scales: Scales
    stable_steps: int
    extremes: bool
    clocked: bool
    faded: bool
    blurred: bool
    tails: Tails | None = None
    plain: "Survey | None" = None


def formulate(
    problem: Problem, dtype: Any = "float32", rtol: float = 1e-3, fit_cutoff: bool = True
) -> Formulation:
    """Captures and checks a problem. Nothing reads the user's functions after this.

    Without `fit_cutoff`, a Levy density whose rate is a function is cut off as for a rate of 1.
    """
    with runtime.computing():
        formulation = _formulation(problem, capture_problem(problem, dtype, rtol))
        equation = formulation.equation
        if fit_cutoff and any(f.law.diffused and f.rate_term.reads for f in equation.families):
            timeline = _dated(Timeline.uniform(equation.horizon, equation.dtype), equation)
            every = equation.by_family(pilot(formulation, timeline, 0, None).rates)
            rates = [
                float(min(own[own > 0], default=family.law.mass) / family.law.mass)
                for own, family in zip(every, equation.families, strict=True)
            ]
            return _formulation(problem, capture_problem(problem, dtype, rtol, rates))
        return formulation


def _formulation(problem: Problem, captured: Captured) -> Formulation:
    parts = captured, prove_structure(captured)
    if isinstance(problem, Control):
        formulation: Formulation = ControlFormulation(Adjoint(*parts))
    else:
        formulation = Formulation(Equation(*parts))
    try_coefficients(equation := formulation.equation)
    if not captured.sizes.k:
        return formulation
    return type(formulation)(type(equation)(with_fitted_bases(equation), equation.structure))


def _dated(timeline: Timeline, equation: Equation) -> Timeline:
    schedule = equation.problem.schedule
    return timeline.with_events(schedule.dates[1:-1]) if schedule else timeline


def survey_of(formulation: Formulation, seed: int, steps: int | None, tails: bool = True) -> Survey:
    """Runs the pilot, and follows the coefficients through time at the states that it visits.

    `tails` says whether to look for rare events too.
    """
    equation = formulation.equation
    timeline = _dated(Timeline.uniform(equation.horizon, equation.dtype), equation)
    with runtime.computing():
        found = pilot(formulation, timeline, seed, steps)
        if any(follows_time(t, equation.structure.timers) for t in equation.problem.watched):
            signals = scan(equation, found.states.x, found.track)
            timeline = _dated(Timeline.from_scan(signals, equation.dtype), equation)
        uneven = timeline.patterns is not None
        if uneven:
            found = pilot(formulation, timeline, seed, steps)
        equation = equation.checked_on(found.states)
        stable, extremes = found.stable_steps, follows_extremes(equation)
        formulation = type(formulation)(equation)
        design = extremes, uneven, bool(equation.boundaries), needs_blur(equation)
        plain = Survey(formulation, timeline, found.scales, stable, *design)
        rare = find_tails(formulation, timeline, found, seed) if tails else None
    if rare is None:
        return plain
    formulation = type(formulation)(rare.equation)
    # An envelope is measured from the plain payoff.
    changes: dict[str, Any] = {"scales": rare.scales, "tails": rare.tails, "blurred": False}
    return dataclasses.replace(plain, formulation=formulation, plain=plain, **changes)
