"""Everything that is found out about a problem before training."""

import dataclasses
from typing import Any

from fbsde_keras import runtime
from fbsde_keras.formulation.control import ControlFormulation
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.networks.policy import follows_extremes
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.captured import capture_problem
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.statement import Control, Problem
from fbsde_keras.problem.structure import follows_time, prove_structure
from fbsde_keras.problem.trials import try_coefficients
from fbsde_keras.simulate.scan import scan
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.pilot import pilot


@dataclasses.dataclass(frozen=True)
class Survey:
    """What training starts from.

    Attributes:
        stable_steps: The fewest steps on which Euler's scheme is stable.
        extremes, clocked: As in `Design`.
    """

    formulation: Formulation
    timeline: Timeline
    scales: Scales
    stable_steps: int
    extremes: bool
    clocked: bool


def formulate(problem: Problem, dtype: Any = "float32", rtol: float = 1e-3) -> Formulation:
    """Captures and checks a problem. Nothing reads the user's functions after this."""
    with runtime.computing():
        captured = capture_problem(problem, dtype, rtol)
        parts = captured, prove_structure(captured)
        if isinstance(problem, Control):
            formulation: Formulation = ControlFormulation(Adjoint(*parts))
        else:
            formulation = Formulation(Equation(*parts))
        try_coefficients(formulation.equation)
        return formulation


def survey_of(formulation: Formulation, seed: int, steps: int | None) -> Survey:
    """Runs the pilot, and follows the coefficients through time at the states that it visits."""
    equation = formulation.equation
    timeline = Timeline.uniform(equation.horizon, equation.dtype)
    with runtime.computing():
        found = pilot(formulation, timeline, seed, steps)
        if any(follows_time(t, equation.structure.timers) for t in equation.problem.coefficients):
            timeline = Timeline.from_scan(
                scan(equation, found.states.x, found.track), equation.dtype
            )
        uneven = timeline.patterns is not None
        if uneven:
            found = pilot(formulation, timeline, seed, steps)
        equation = equation.checked_on(found.states)
        stable, extremes = found.stable_steps, follows_extremes(equation)
    return Survey(type(formulation)(equation), timeline, found.scales, stable, extremes, uneven)
