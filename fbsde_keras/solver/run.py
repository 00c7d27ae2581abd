"""One solve from start to finish: rounds of training, each followed by an assessment."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.model.deep_fbsde import DeepFBSDE
from fbsde_keras.scheme.jumps import RateError
from fbsde_keras.solver.assessment import Assessment
from fbsde_keras.solver.monitor import Monitor
from fbsde_keras.solver.optimiser import Optimiser
from fbsde_keras.solver.plan import Settings
from fbsde_keras.solver.sampling import Sampler
from fbsde_keras.solver.stage import Stage
from fbsde_keras.solver.training import CHUNK, Trainer, learning_rate

MOST_SETBACKS = 4
BLOW_UP = 1e3
UNBOUNDED = " The objective may be unbounded: Control maximises, so a cost needs a minus sign."


class Run:
    """Drives a `Stage` forward. The stage and `variables` are all that a resumed run needs."""

    def __init__(
        self, equation: Equation, settings: Settings, stage: Stage, monitor: Monitor, strategy: Any
    ) -> None:
        self.equation, self.settings, self.stage = equation, settings, stage
        self.monitor, self.strategy = monitor, strategy
        with monitor.timing("set-up"):
            self._build()

    @property
    def variables(self) -> dict[str, Any]:
        named = {f"model/{name}": weight for name, weight in self.model.named_weights.items()}
        return named | {f"optimiser/{i}": v for i, v in enumerate(self._optimiser.variables)}

    def restore(self, arrays: dict[str, Array]) -> None:
        for name, variable in self.variables.items():
            variable.assign(arrays[name])

    def finish(self, pause: Callable[[bool], None]) -> None:
        """Works until there is a verdict.

        `pause(due)` is called wherever the state is fit to save, and `due` says that the next
        such point may be far off.
        """
        stage = self.stage
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as self._pool:
            while stage.verdict is None:
                try:
                    self._train(pause)
                    pause(True)
                    with self.monitor.timing("estimation"):
                        self._assess()
                except (DivergenceError, RateError) as error:
                    self._recover(error)
            pause(True)

    def _build(self, start_from: DeepFBSDE | None = None) -> None:
        plan, settings = self.stage.plan, self.settings
        with self.strategy.scope() if self.strategy else contextlib.nullcontext():
            self.model = DeepFBSDE(self.equation, plan.steps, width=plan.width, seed=settings.seed)
        if start_from is not None:
            self.model.policy.inherit(start_from.policy)
            self.model.drawn.assign(start_from.drawn)
        self._optimiser = Optimiser(self.model.trainable_weights)
        self._sampler = Sampler(self.model.policy, settings.seed)
        self._trainer: tuple[tuple, Trainer] | None = None

    def _compiled_trainer(self) -> Trainer:
        plan, model = self.stage.plan, self.model
        shape = (plan.steps, plan.batch, plan.steered)
        if self._trainer is None or self._trainer[0] != shape:
            model.regrid(plan.steps)
            model.steered = plan.steered
            if self._trainer is None:
                # XLA compiles without Python's lock, so the trainer can be traced meanwhile.
                self._pool.submit(self._sampler.prepare())
            self._trainer = (shape, Trainer(model, self._optimiser, plan.batch, self.strategy))
        return self._trainer[1]

    def _train(self, pause: Callable[[bool], None]) -> None:
        stage, plan = self.stage, self.stage.plan
        length = min(
            plan.iterations, self.settings.max_iterations - stage.iterations + stage.position
        )
        self.monitor.expect(stage.iterations, stage.iterations - stage.position + length)
        while stage.position < length:
            # The first iteration stands alone, to give the optimiser its first bases.
            end = min(length, stage.position // CHUNK * CHUNK + CHUNK if stage.position else 1)
            rates = [learning_rate(plan.rate, i, length) for i in range(stage.position, end)]
            with self.monitor.timing("training" if stage.position else "compilation"):
                losses = self._compiled_trainer().run(rates)
            stage.iterations += len(rates)
            stage.position = end
            self._check(losses)
            loss = float(np.nanmean(losses.sum(1)))
            self.monitor.trained(stage.note(loss, self.model.y0.numpy(), rates[-1]))
            pause(False)

    def _check(self, losses: Array) -> None:
        scales = self.model.policy.scales
        size = scales.y_std.numpy().astype(float) ** 2 + scales.y0.numpy().astype(float) ** 2
        relative = (losses[:, size > 0] / size[size > 0]).max(1, initial=0)
        if np.isnan(losses).any(1).mean() > 0.2 or np.nanmedian(relative) > BLOW_UP:
            raise DivergenceError("The terminal mismatch grew without bound or turned NaN.")

    def _assess(self) -> None:
        stage, settings = self.stage, self.settings
        assessment = Assessment(self.model, self._sampler, settings, self._map, self.monitor.say)
        stage.rounds += stage.position == stage.plan.iterations
        plan = assessment.next_round(stage.plan, stage.flaws)
        left = settings.max_iterations - stage.iterations
        # A much shorter round would only shake up what the last one settled.
        if plan is None or left < stage.plan.iterations / 2:
            verdict = assessment.finish()
            if not stage.rounds:
                verdict.limits.insert(
                    0, f"Training was cut at {stage.iterations:,} iterations. Raise max_iterations."
                )
            stage.verdict = verdict
            return
        wider = plan.width != stage.plan.width
        plan = dataclasses.replace(plan, iterations=min(plan.iterations, left))
        stage.begin(plan, [*stage.flaws, assessment.flaws])
        if wider:
            self._build(self.model)

    def _recover(self, error: Exception) -> None:
        """Starts afresh with a safer plan, or gives up."""
        stage = self.stage
        stage.setbacks += 1
        spent = stage.setbacks > MOST_SETBACKS or stage.iterations >= self.settings.max_iterations
        # Only a finer grid can cure a rate.
        if isinstance(error, RateError) and (spent or self.settings.steps or stage.setbacks > 2):
            raise error from None
        if spent:
            hint = UNBOUNDED if self.equation.controls else ""
            raise DivergenceError(
                f"{error} That was attempt {stage.setbacks}, with {stage.plan.steps} steps. Check "
                "that the coefficients stay finite wherever X can go, and that a solution exists "
                f"up to the horizon; a shorter one may show where it blows up.{hint}"
            ) from None
        self.monitor.say("recovering from a blow-up")
        stage.rounds = 0
        stage.begin(stage.plan.safer(self.settings), [])
        self._build()

    def _map(self, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        """Runs jobs side by side, since XLA keeps a batch of this size on one core."""
        jobs = list(jobs)
        for first in range(0, len(jobs), 12):
            self.monitor.check_signals()
            yield from self._pool.map(function, jobs[first : first + 12])
