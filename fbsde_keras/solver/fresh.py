"""A quiet solve of a problem that is already captured, for a state that another solve never saw."""

import contextlib

from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.problem.captured import Captured
from fbsde_keras.solver.answer import Answer
from fbsde_keras.solver.contest import best_start
from fbsde_keras.solver.monitor import Monitor
from fbsde_keras.solver.plan import Plan
from fbsde_keras.solver.run import Run
from fbsde_keras.solver.settings import Settings
from fbsde_keras.solver.stage import Stage
from fbsde_keras.train.survey import Survey, equation_for, survey_of


def solve_captured(like: Formulation, problem: Captured, settings: Settings) -> Answer:
    """In the same formulation as `like`."""

    def new_run(survey: Survey, settings: Settings, stage: Stage | None) -> Run:
        return Run(survey, settings, stage or Stage(Plan.first(survey, settings)), monitor, None)

    formulation = type(like)(equation_for(type(like.equation), problem))
    survey = survey_of(formulation, settings.seed, settings.steps)
    with contextlib.closing(Monitor(progress=False)) as monitor:
        run = new_run(
            best_start(survey, settings, new_run) if survey.rivals else survey, settings, None
        )
        run.finish(lambda due: None)
    return run.answer
