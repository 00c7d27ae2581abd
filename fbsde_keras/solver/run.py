"""One solve from start to finish: rounds of training, each followed by an assessment."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.solver import decisions
from fbsde_keras.solver.answer import Answer
from fbsde_keras.solver.assessment import Assessor
from fbsde_keras.solver.callbacks import STOPPED
from fbsde_keras.solver.monitor import Monitor
from fbsde_keras.solver.plan import CHUNK
from fbsde_keras.solver.pool import shared, side_by_side
from fbsde_keras.solver.settings import Settings
from fbsde_keras.solver.stage import Stage
from fbsde_keras.train.batches import FRESH
from fbsde_keras.train.deep_fbsde import DeepFBSDE, assign
from fbsde_keras.train.loop import Loop
from fbsde_keras.train.memory import check_memory
from fbsde_keras.train.optimiser import RoundSchedule, Soap
from fbsde_keras.train.survey import Survey

BLOW_UP = 1e3  # The squared mismatch over Y's squared size. An untrained model has about 1.
MOST_NOT_FINITE = 0.2  # Of a chunk's batches. A few may meet a wild path, and are skipped.


class Run:
    """Drives a `Stage` forward. The stage and `variables` are all that a resumed run needs."""

    def __init__(
        self, survey: Survey, settings: Settings, stage: Stage, monitor: Monitor, strategy: Any
    ) -> None:
        self.survey, self.settings, self.stage = survey, settings, stage
        self.monitor, self.strategy = monitor, strategy
        self._build()

    @property
    def variables(self) -> dict[str, Any]:
        named = {f"model/{name}": weight for name, weight in self.model.named_weights.items()}
        return named | {f"optimiser/{i}": v for i, v in enumerate(self._optimiser.state)}

    @property
    def answer(self) -> Answer:
        model, stage = self.model, self.stage
        assert stage.verdict is not None
        parts = model.policy, self.survey, model.grid
        return Answer(stage.verdict, *parts, stage.history, stage.iterations, model)

    def restore(self, arrays: dict[str, Array]) -> bool:
        """Takes the stored variables, and says so, if they have this model's names and shapes."""
        return assign(self.variables, arrays)

    def finish(self, pause: Callable[[bool], None]) -> None:
        """Works until there is a verdict.

        `pause(due)` is called wherever the state is fit to save, and `due` says that the next
        such point may be far off.
        """
        stage = self.stage
        with ThreadPoolExecutor(2) as self._pool:
            while stage.verdict is None:
                try:
                    self._train(pause)
                    pause(True)
                    with self.monitor.timing("estimation"):
                        self._assess()
                except (DivergenceError, RateError) as error:
                    self._recover(error)
            pause(True)

    @property
    def _iterations_left(self) -> int:
        return self.settings.max_iterations - self.stage.iterations

    def _build(self, start_from: DeepFBSDE | None = None) -> None:
        plan, seed = self.stage.plan, self.settings.seed
        with self.strategy.scope() if self.strategy else contextlib.nullcontext():
            self.model = model = DeepFBSDE(self.survey, plan.steps, width=plan.width, seed=seed)
            self._schedule = RoundSchedule()
            self._optimiser = Soap(self._schedule)
            self._optimiser.build(model.trainable_weights)
        model.stabilised = plan.stabilised
        if start_from is not None:
            model.policy.inherit(start_from.policy)
            model.drawn.assign(start_from.drawn)
        self._sampler = ValueSampler(model.policy, seed, model.formulation.audited)
        self._scorer = model.formulation.scorer(model.policy, seed)
        self._loops: dict[tuple, Loop] = {}

    def _loop(self, share: int) -> Loop:
        """The compiled training for the present plan, with `share` paths on each replica."""
        plan, model = self.stage.plan, self.model
        shape = (plan.steps, share, plan.stabilised)
        if shape not in self._loops:
            check_memory(model.equation, plan.steps, share, plan.width)
            model.regrid(plan.steps)
            model.stabilised = plan.stabilised
            # XLA compiles without Python's lock, so training can be traced meanwhile.
            self._pool.submit(self._sampler.prepare(model.grid))
            self._loops = {shape: Loop(model, self._optimiser, CHUNK, self.strategy)}
        return self._loops[shape]

    def _train(self, pause: Callable[[bool], None]) -> None:
        stage, plan, optimiser = self.stage, self.stage.plan, self._optimiser
        length = min(plan.iterations, stage.position + self._iterations_left)
        share, callbacks = -(-plan.batch // self.settings.replicas), self.monitor.callbacks
        self.monitor.expect(stage.iterations, stage.iterations + max(0, length - stage.position))
        self._schedule.begin(
            plan.rate, int(optimiser.iterations.numpy()) - stage.position, max(1, length)
        )
        while stage.position < length and not callbacks.stopped:
            # The first iteration stands alone, to give the optimiser its first bases.
            end = min(length, stage.position // CHUNK * CHUNK + CHUNK if stage.position else 1)
            with callbacks.epoch(len(stage.history["loss"]), self.model, optimiser) as logs:
                logs["loss"] = self._descend(end - stage.position, share)
                logs["learning_rate"] = float(self._schedule(int(optimiser.iterations.numpy()) - 1))
                row = stage.note(logs["loss"], self.model.y0.numpy(), logs["learning_rate"])
                self.monitor.trained(row)
            pause(False)
        stage.trained |= stage.position == plan.iterations

    def _descend(self, iterations: int, share: int) -> float:
        """Returns the mean loss."""
        stage = self.stage
        with self.monitor.timing("training" if stage.position else "compilation"):
            losses = self._loop(share)(np.full((iterations, share), FRESH))
            stage.iterations += iterations
            stage.position += iterations
            self.model.check_fault()
            self._optimiser.realign()
        self._check(losses)
        if stage.position == 1 and self._scorer:  # Training leaves much of a second core idle.
            self._pool.submit(self._scorer.prepare, self.model.grid)
        return float(np.nanmean(losses.sum(1)))

    def _check(self, losses: Array) -> None:
        scales = self.model.policy.scales
        size = scales.y_std.numpy().astype(float) ** 2 + scales.y0.numpy().astype(float) ** 2
        if self.survey.tails:  # Y0 is then tiny beside the errors that early training gets over.
            size += scales.g_std.numpy().astype(float) ** 2
        relative = (losses[:, size > 0] / size[size > 0]).max(1, initial=0)
        if np.isnan(losses).any(1).mean() > MOST_NOT_FINITE or np.nanmedian(relative) > BLOW_UP:
            raise DivergenceError("The terminal mismatch grew without bound or turned NaN.")

    def _assess(self) -> None:
        stage, settings, survey = self.stage, self.settings, self.survey
        assessor = Assessor(
            self.model,
            self._sampler,
            self._scorer,
            settings,
            survey.stable_steps,
            self._map,
            self.monitor.say,
        )
        assessment = assessor.assess()
        may_retry = not (stage.setbacks or self.monitor.callbacks.stopped)
        if assessment.review.beaten and may_retry and self._iterations_left > 0:
            raise DivergenceError("Training stepped off the peak that it started on.")
        found, fit = assessor.findings(assessment), assessor.fit(assessment)
        if len(stage.earlier) > decisions.CATCH_UP_ROUNDS:
            stage.inherited = None
        if stage.inherited and decisions.is_stale(fit, stage.inherited):
            found = found._replace(failed=True)
        plan = decisions.next_round(
            stage.plan, found, stage.earlier, settings, self._iterations_left
        )
        callbacks = self.monitor.callbacks
        # No training can mend a guess that is wrongly said to be exact.
        if plan is None or callbacks.stopped or assessor.exact_check(assessment.y0):
            if callbacks.end():
                assessment = assessor.assess()
            verdict = assessor.conclude(assessment)
            if callbacks.stopped and (plan or stage.position < stage.plan.iterations):
                verdict.limits.insert(0, f"{STOPPED} after {stage.iterations:,} iterations.")
            elif not stage.trained:
                verdict.limits.insert(
                    0, f"Training was cut at {stage.iterations:,} iterations. Raise max_iterations."
                )
            stage.verdict = verdict._replace(fit=stage.inherited or fit)
            return
        equation, wider = assessment.review.equation, plan.width != stage.plan.width
        stage.begin(plan, [*stage.earlier, found.progress])
        if wider or equation is not self.model.equation:
            self.survey = dataclasses.replace(
                survey, formulation=type(survey.formulation)(equation)
            )
            self._build(self.model)

    def _recover(self, error: Exception) -> None:
        """Starts afresh with a safer plan, or gives up."""
        stage = self.stage
        stage.setbacks += 1
        left = 0 if self.monitor.callbacks.stopped else self._iterations_left
        plan = decisions.after_setback(stage.plan, error, stage.setbacks, self.settings, left)
        if plan is None and isinstance(error, RateError):
            raise error from None
        if plan is None:
            raise DivergenceError(
                f"{error} That was attempt {stage.setbacks}, with {stage.plan.steps} steps. Check "
                "that the coefficients stay finite wherever X can go, and that a solution exists "
                "up to the horizon; a shorter one may show where it blows up."
                + self.survey.formulation.divergence_hint
            ) from None
        self.monitor.say("recovering from a blow-up")
        stage.trained, stage.inherited = False, None
        stage.begin(plan, [])
        self._build()

    def _map(self, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        if self.strategy:
            return shared(self.strategy, function, jobs, self.monitor.check_signals)
        return side_by_side(function, jobs, self.monitor.check_signals)
