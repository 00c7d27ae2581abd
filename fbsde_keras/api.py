"""`solve`, which joins the stages."""

import contextlib
import dataclasses
from typing import Any

from fbsde_keras import runtime
from fbsde_keras.equation.adjoint import equation_of
from fbsde_keras.equation.problem import FBSDE, Control
from fbsde_keras.errors import vector
from fbsde_keras.model.board import TensorBoard
from fbsde_keras.results.solution import Solution
from fbsde_keras.solver.directory import Directory
from fbsde_keras.solver.monitor import Monitor
from fbsde_keras.solver.plan import Plan, Settings
from fbsde_keras.solver.replicas import check_in_step, check_strategy, is_chief
from fbsde_keras.solver.run import Run
from fbsde_keras.solver.stage import Stage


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
) -> Solution:
    """Solves a problem to a tolerance, and chooses whatever isn't given.

    Args:
        rtol: The relative error allowed in each component of Y0, and in a control's objective.
        seed: Fixes the result.
        steps: The training grid. Y0 is extrapolated to continuous time in any case.
        directory: Holds TensorBoard events, the settings and a checkpoint. A second call there
            resumes. Without it nothing is written.
        atol: An absolute error that is small enough, whatever `rtol` says.
        max_iterations: The budget for training.
        max_paths: The budget for the final estimate; by default, a few minutes' worth.
        dtype: "float32" or "float64".
        strategy: A `tf.distribute` strategy to train under.
        progress: Whether to show a progress bar.
        reference: A known Y0 for TensorBoard to draw. It has no effect on the result.

    Raises:
        DivergenceError: Training blew up, and so did every safer attempt.
    """
    settings = Settings(rtol, atol, seed, steps, max_iterations, max_paths, dtype)
    check_strategy(strategy)
    reference = None if reference is None else vector("reference", reference)
    chief = is_chief(strategy)
    with contextlib.ExitStack() as stack:
        stack.enter_context(runtime.computing())
        monitor = stack.enter_context(contextlib.closing(Monitor(progress and chief)))
        with monitor.timing("set-up"):
            equation = equation_of(problem, dtype, settings.rtol)
        settings.dtype = equation.dtype
        recorded = dataclasses.asdict(settings)
        recorded["replicas"] = strategy.num_replicas_in_sync if strategy else 1
        folder, saved = None, None
        if directory is not None:
            folder = Directory(directory, equation, recorded, chief)
            stack.enter_context(monitor.deferring_signals())
            stack.enter_context(folder.claimed())
            saved = folder.read()
            monitor.board = TensorBoard(folder.path, reference, recorded) if chief else None
        stage = saved[0] if saved else Stage(Plan.first(equation, settings))
        check_in_step(strategy, stage.iterations)
        run = Run(equation, settings, stage, monitor, strategy)
        if saved:
            run.restore(saved[1])

        def pause(due: bool) -> None:
            if folder:
                folder.save(stage, run.variables, due or monitor.signal is not None)
            monitor.check_signals()

        if stage.verdict is None:
            run.finish(pause)
    return Solution(run.model, stage, recorded, monitor.seconds, chief)
