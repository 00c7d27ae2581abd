"""The choice between controls that training could start from, where they lie on several peaks."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fbsde_keras.errors import DivergenceError
from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.solver.run import Run
from fbsde_keras.solver.settings import Settings
from fbsde_keras.solver.stage import Stage
from fbsde_keras.train.survey import Survey, survey_of

# Enough to learn most of the feedback, and to rank objectives that differ by a percent.
ITERATIONS, PATHS = 400, 4096
NewRun = Callable[[Survey, Settings, Stage | None], Run]


def best_start(survey: Survey, settings: Settings, new_run: NewRun) -> Survey:
    """The survey, or that of one of its rivals: whichever earns most after a short training."""
    short = dataclasses.replace(settings, max_iterations=ITERATIONS, max_paths=PATHS)

    def objective(each: Survey) -> float:
        run = new_run(each, short, None)
        try:
            run.finish(lambda due: run.monitor.check_signals())
        except (DivergenceError, RateError):
            return -np.inf
        assert run.answer.verdict.objective is not None
        return run.answer.verdict.objective.value.item()

    formulation = (survey.plain or survey).formulation
    rivals = [survey_of(formulation, settings.seed, settings.steps, start=v) for v in survey.rivals]
    return max([survey, *rivals], key=objective)
