"""`solve`, which joins the stages."""

import contextlib
import dataclasses
from typing import Any

from fbsde_keras import runtime
from fbsde_keras.errors import brief, vector
from fbsde_keras.problem.statement import FBSDE, Control
from fbsde_keras.results.solution import Solution
from fbsde_keras.solver.answer import Answer
from fbsde_keras.solver.callbacks import Callbacks
from fbsde_keras.solver.contest import best_start
from fbsde_keras.solver.monitor import Monitor
from fbsde_keras.solver.plan import Plan
from fbsde_keras.solver.replicas import check_in_step, check_strategy, is_chief
from fbsde_keras.solver.run import Run
from fbsde_keras.solver.settings import Settings
from fbsde_keras.solver.stage import Stage
from fbsde_keras.solver.warm import check_same_form, warm_run
from fbsde_keras.storage.directory import Directory
from fbsde_keras.storage.format1 import Fingerprint
from fbsde_keras.storage.resume import goes_on, resume, settings_for
from fbsde_keras.train.board import TensorBoard
from fbsde_keras.train.memory import check_memory
from fbsde_keras.train.survey import Survey, formulate, survey_of


def solve(
    problem: FBSDE | Control,
    rtol: float = 1e-3,
    seed: int = 0,
    steps: int | None = None,
    directory: Any = None,
    *,
    atol: float = 0.0,
    max_iterations: int = 10_000,
    max_paths: int | None = None,
    dtype: str = "float32",
    strategy: Any = None,
    progress: bool = True,
    reference: Any = None,
    callbacks: Any = None,
    start: Solution | None = None,
) -> Solution:
    """Solves a problem to a tolerance, and chooses whatever isn't given.

    Args:
        rtol: The relative error allowed in each component of Y0, or in a control's objective.
        seed: Fixes the result.
        steps: The training grid. Y0 is extrapolated to continuous time in any case.
        directory: Holds TensorBoard events, the settings and a checkpoint. A second call there
            resumes, or goes on to a tighter tolerance or a larger budget. Without it nothing is
            written.
        atol: An absolute error that is small enough, whatever `rtol` says.
        max_iterations: The budget for training.
        max_paths: The budget for the final estimate; by default, a few minutes' worth.
        dtype: "float32" or "float64".
        strategy: A `tf.distribute` strategy to train under.
        progress: Whether to show a progress bar.
        reference: A known Y0 for TensorBoard to draw. It has no effect on the result.
        callbacks: Keras callbacks. To them, each row of the history is an epoch.
        start: A solution of the same problem with other numbers. Its blocks train only if they
            must, and the result is held to the same checks. A stored run takes precedence.

    Raises:
        DivergenceError: Training blew up, and so did every safer attempt.
    """
    check_strategy(strategy)
    replicas, chief = strategy.num_replicas_in_sync if strategy else 1, is_chief(strategy)
    settings = Settings(rtol, atol, seed, steps, max_iterations, max_paths, dtype, replicas)
    reference = None if reference is None else vector("reference", reference)
    if not isinstance(start, Solution | None):
        raise TypeError(f"start must be an fk.Solution or None; got {brief(start)}.")
    listeners = Callbacks(callbacks)
    folder = None if directory is None else Directory(directory, chief)

    def new_run(survey: Survey, settings: Settings, stage: Stage | None) -> Run:
        stage = stage or Stage(Plan.first(survey, settings))
        return Run(survey, settings, stage, monitor, strategy)

    def pause(due: bool) -> None:
        if folder and isinstance(found, Run):
            folder.save(found, due or monitor.signal is not None)
        monitor.check_signals()

    with contextlib.ExitStack() as stack:
        stack.enter_context(runtime.computing())
        monitor = stack.enter_context(contextlib.closing(Monitor(progress and chief)))
        with monitor.timing("set-up"):
            stored = folder.read() if folder else None
            if folder:  # The tables of marks must be those that a stored result used.
                settings = settings_for(stored, settings, folder)
            format_1 = stored is not None and isinstance(stored.problem, Fingerprint)
            formulation = formulate(problem, settings.dtype, settings.rtol, format_1)
            if start:
                check_same_form("start", start.parts.answer.policy.equation, formulation.equation)
            check_memory(formulation.equation, settings.steps or 1, 1, 1)
            survey = survey_of(formulation, settings.seed, settings.steps)
            # A finished run can be reopened where nothing may be written.
            if folder and not (folder.is_read_only and stored and not goes_on(stored, settings)):
                stack.enter_context(monitor.deferring_signals())
                stack.enter_context(folder.claimed())
                stored = folder.read()  # Again, now that no other run can change it.
                settings = settings_for(stored, settings, folder)
            check_in_step(strategy, stored.stage.iterations if stored and stored.stage else 0)
            found: Answer | Run | None = None
            if folder and stored:
                found = resume(stored, survey, settings, folder, new_run)
            elif start:
                found = warm_run(start.parts.answer, survey, settings, new_run)
        if found is None:
            survey = best_start(survey, settings, new_run) if survey.rivals else survey
            with monitor.timing("set-up"):
                found = new_run(survey, settings, None)
        if isinstance(found, Run):
            if folder and chief:
                monitor.board = TensorBoard(folder.path, reference, dataclasses.asdict(settings))
            monitor.callbacks = listeners
            found.finish(pause)
    answer = found.answer if isinstance(found, Run) else found
    return Solution(answer, settings, monitor.seconds, chief)
