"""What to do with a stored run: refuse it, hand it back, check it first, or go on with it."""

import copy
import dataclasses
import warnings

import numpy as np

from fbsde_keras import files
from fbsde_keras.errors import DivergenceError
from fbsde_keras.networks.frozen import FrozenPolicy
from fbsde_keras.problem.structure import has_diagonal_shapes
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.solver.answer import Answer, Verdict
from fbsde_keras.solver.callbacks import STOPPED
from fbsde_keras.solver.contest import NewRun
from fbsde_keras.solver.run import Run
from fbsde_keras.solver.settings import Settings
from fbsde_keras.storage.checkpoint import Checkpoint, Network
from fbsde_keras.storage.directory import Directory
from fbsde_keras.train.identity import DifferentProblem
from fbsde_keras.train.survey import Survey, survey_of, without_guess

FIXED = ("seed", "steps", "dtype", "replicas")  # A run can go on under any change to the rest.


def settings_for(stored: Checkpoint | None, asked: Settings, folder: Directory) -> Settings:
    """Those asked for; or a finished run's own, if its result already answers them."""
    if stored is None:
        return asked
    for name in FIXED:
        if stored.settings[name] != (value := getattr(asked, name)):
            raise ValueError(
                f"{folder.path} holds a run with {name}={stored.settings[name]!r}, and this one "
                f"has {name}={value!r}. Use the same {name}, or another directory."
            )
    return asked if goes_on(stored, asked) else Settings(**stored.settings)


def goes_on(stored: Checkpoint, asked: Settings) -> bool:
    """Whether more work could answer the request better than the stored run does."""
    if stored.result is None:
        return True
    before = Settings(**stored.settings)
    if asked.rtol < before.rtol or asked.atol < before.atol:
        return True
    if not stored.result.verdict.limits:
        return False
    if stored.result.verdict.limits[0].startswith(STOPPED):
        return True
    looser = asked.rtol > before.rtol or asked.atol > before.atol
    used = stored.result.verdict.y0.paths
    more_paths = asked.max_paths != before.max_paths and (asked.max_paths or np.inf) > used
    return looser or more_paths or asked.max_iterations > before.max_iterations


def resume(
    stored: Checkpoint, survey: Survey, settings: Settings, folder: Directory, new_run: NewRun
) -> Answer | Run:
    """The stored answer, or a run that is still to be finished."""
    try:
        as_stored = _as_stored(survey, stored.network, settings)
        certain = stored.problem.recognise(as_stored, stored.versions != files.versions())
    except DifferentProblem as error:
        raise ValueError(
            f"{folder.path} holds a run of a different problem, which differs in its {error}. "
            "Give another directory."
        ) from None

    def restored(settings: Settings) -> Run | None:
        """None if this release's blocks can't take the weights, or would read them otherwise."""
        if stored.stage is None:
            return None
        run = new_run(as_stored, settings, copy.deepcopy(stored.stage))
        fits = run.restore(stored.variables)
        return run if fits and (frozen is None or frozen.agrees_with(run.model.policy)) else None

    def afresh(reason: str) -> Run:
        kept = folder.set_aside()
        message = (
            f"{reason}, so {folder.path} starts afresh. Its checkpoint is kept as {kept.name}."
        )
        warnings.warn(message, stacklevel=4)
        return new_run(survey, settings, None)

    result, equation = stored.result, as_stored.formulation.equation
    frozen = FrozenPolicy(equation, result.functions) if result and result.functions else None
    # Weights for components that don't interact are no start where that can't be proved.
    sound = survey.formulation.equation.rows.separable or not stored.network.separable
    sound &= stored.network.tails == bool(survey.tails)  # Nor are those that missed rare events.
    sound &= stored.network.guided == bool(survey.regulators)
    if goes_on(stored, settings):
        if any(family.law.diffused or family.law.copies > 1 for family in equation.families):
            frozen = None  # Such a table moves with rtol, and R's basis with it, a little.
        if run := sound and restored(settings):
            if result is not None:  # Earlier rounds were measured against another goal.
                run.stage.earlier = []
            return run
        return afresh("Training can't go on from the stored weights")

    assert result is not None
    if not certain and not result.verdict.limits:
        no_training = dataclasses.replace(settings, max_iterations=result.iterations)
        check = (sound and restored(no_training)) or new_run(survey, settings, None)
        if not _confirms(check, result.verdict):
            return afresh("A fresh estimate doesn't confirm the stored result")
    if run := restored(settings):
        run.stage.verdict = result.verdict
        return run.answer
    if frozen is None or result.nodes is None:
        raise ValueError(f"The weights in {folder.path} are damaged. Remove the run to restart.")
    grid = Grid(result.nodes, settings.dtype)
    return Answer(result.verdict, frozen, as_stored, grid, result.history, result.iterations, None)


def _as_stored(survey: Survey, network: Network, settings: Settings) -> Survey:
    """The survey, with the stored run's choices in place of this release's."""
    thorough = network.tails or network.guided
    if survey.formulation.equation.problem.guess and not network.guessed:
        survey = survey_of(without_guess(survey.formulation), settings.seed, settings.steps)
    survey = survey if thorough else survey.plain or survey
    formulation, equation = survey.formulation, survey.formulation.equation
    if network.separable != equation.rows.separable:
        if not has_diagonal_shapes(equation.problem):
            raise DifferentProblem("sizes")
        structure = equation.structure._replace(separable=network.separable)
        formulation = type(formulation)(type(equation)(equation.problem, structure))
        survey = survey_of(formulation, settings.seed, settings.steps, thorough)
    return dataclasses.replace(
        survey,
        extremes=network.extremes,
        clocked=network.clocked,
        faded=network.faded,
        blurred=network.blurred,
    )


def _confirms(check: Run, old: Verdict) -> bool:
    """Whether a fresh estimate overlaps each old one, and is sharp enough for that to count."""
    try:
        check.finish(lambda due: check.monitor.check_signals())
    except DivergenceError:
        return False
    fresh = check.answer.verdict
    for before, now in ((old.y0, fresh.y0), (old.objective, fresh.objective)):
        if before is not None and now is not None:
            overlap = np.abs(now.value - before.value) <= now.error + before.error
            sharp = not fresh.limits or (now.error <= 2 * before.error).all()
            if not (overlap.all() and sharp):
                return False
    return True
