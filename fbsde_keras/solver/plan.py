"""The rounds of training that `solve` chooses."""

import dataclasses
import math

import numpy as np

from fbsde_keras import runtime
from fbsde_keras.problem.schedule import EXERCISE, EXIT
from fbsde_keras.simulate.timeline import GENTLE
from fbsde_keras.solver.settings import Settings
from fbsde_keras.train.memory import MOST_BYTES, bytes_per_state
from fbsde_keras.train.survey import Survey

CHUNK = 25  # Iterations in one compiled call. The optimiser's eigenbases are renewed between them.
FINEST_TRAINING = 256  # Finer grids leave too few paths in a batch.
WIDEST = 128
FEWEST_PATHS, USUAL_FEWEST_PATHS = 8, 32  # The first holds when memory is short.

# Steps to the horizon. Z and R keep the grid's bias, which matters more where they move X, or
# where Y itself is wanted over a region or in a far tail.
STEPS, FINE_STEPS = 16, 32
MOST_FOR_BOUNDARIES = 128
STEP_UNIT = 8
# Exercise at every moment is learned on the grid's nodes, and loses in proportion to the step.
AMERICAN_STEPS = 64
STEPS_PER_JUMP = 4  # Beside a barrier. Then few steps hold two jumps, which could cross and return.
STEPS_PER_FILL = 8  # Of a source whose rate a control sets. With four, u is 2% off.
# That bias also grows with how fast the dynamics revert, so stiff problems get this many times
# the steps that stability needs, up to a limit.
STABILITY_MARGIN, MOST_FOR_STIFFNESS = 8, 64

# Iterations of a first round at rtol 1e-3.
SHORT_ROUND = 300  # One smooth function of time and state to learn.
LONG_ROUND = 600  # Feedback on X, a matrix Z, R over the marks, an envelope, a boundary or events.
REGION_ROUND = 1200  # The value block is the result or the rule, or a boundary bends Y sharply.
FEWEST_AFTER_BLOW_UP = 500  # The learning rate is halved then.

# Steps times paths in a batch. On a CPU, more would leave the cache.
STATES, WIDE_STATES, WIDE = 4096, 2048, 64
GPU_FACTOR = 16

# Width and learning rate. A matrix Z has many more outputs, whose errors feed each other.
VECTOR_BLOCKS, MATRIX_BLOCKS = (32, 0.015), (64, 0.005)
COOLING = 0.7  # Of the learning rate from round to round, since each starts nearer the answer.


@dataclasses.dataclass(frozen=True)
class Plan:
    """One round of training.

    Attributes:
        rate: The highest learning rate.
        most_states: The steps times paths that fit comfortably in memory.
        stabilised: Whether to train as `losses.stepwise` does for a steep driver.
    """

    steps: int
    batch: int
    iterations: int
    width: int
    rate: float
    most_states: int
    stabilised: bool = False

    @classmethod
    def first(cls, survey: Survey, settings: Settings) -> "Plan":
        equation, stable = survey.formulation.equation, survey.stable_steps
        feedback, matrix = bool(equation.forward_reads), equation.rows.stored > 1
        marked = any(family.marked for family in equation.families)

        fine = feedback or equation.over_region or equation.structure.lognormal
        plain = max(FINE_STEPS if fine else STEPS, _steps_for_boundaries(survey))
        plain = max(plain, _steps_for_events(survey), _steps_for_rates(survey))
        usual = survey.timeline.steps_for(plain)
        # Each number of steps is a compiled program, so a date that moves should seldom change it.
        near = usual <= GENTLE * plain and len(survey.timeline.dates) <= plain // 2
        usual = plain if near else STEP_UNIT * math.ceil(usual / STEP_UNIT)
        schedule, events = equation.problem.schedule, len(survey.timeline.events)
        if events:  # Each period gets its share, which makes steps of about one length.
            usual = survey.timeline.training_steps(plain)
        wanted = max(usual, min(MOST_FOR_STIFFNESS, STABILITY_MARGIN * stable), stable)
        steps = settings.steps or min(FINEST_TRAINING + events, wanted)
        steps = survey.timeline.grid(steps).steps

        ends_early = schedule and schedule.has(EXIT, *EXERCISE)
        if equation.over_region or (equation.boundaries and equation.d > 1) or ends_early:
            length = REGION_ROUND
        else:
            demanding = feedback or matrix or marked or survey.tails or equation.boundaries
            length = LONG_ROUND if demanding or schedule else SHORT_ROUND
        # Errors in the blocks reach Y0 at second order, so the length follows rtol only weakly.
        effort = np.clip((1e-3 / settings.rtol) ** 0.25, 0.5, 2) * survey.formulation.effort
        iterations = CHUNK * round(effort * length / CHUNK)

        states = WIDE_STATES if equation.breadth > WIDE else STATES
        states *= 2 if plain > FINE_STEPS else 1  # Fewer paths would leave Y noisy.
        states *= GPU_FACTOR if runtime.on_gpu() else 1
        most_states = MOST_BYTES // 4 // bytes_per_state(equation, WIDEST)
        batch = min(max(USUAL_FEWEST_PATHS, states // steps), most_states // steps)
        width, rate = MATRIX_BLOCKS if matrix else VECTOR_BLOCKS
        return cls(steps, max(FEWEST_PATHS, batch), iterations, width, rate, most_states)

    def longer(self, settings: Settings, finer: int, wider: bool, stabilised: bool) -> "Plan":
        """The round after one that fell short, with up to `finer` times the steps."""
        return dataclasses.replace(
            self.finer(settings, finer),
            iterations=self.iterations * 2,
            width=min(WIDEST, self.width * 2) if wider else self.width,
            rate=self.rate * COOLING,
            stabilised=self.stabilised or stabilised,
        )

    def safer(self, settings: Settings) -> "Plan":
        """The round to try after one that blew up."""
        return dataclasses.replace(
            self.finer(settings, 2),
            iterations=max(self.iterations, FEWEST_AFTER_BLOW_UP),
            rate=self.rate / 2,
            stabilised=True,
        )

    def finer(self, settings: Settings, factor: int) -> "Plan":
        """More steps, if the user and the limits allow, and then fewer paths."""
        steps = min(factor * self.steps, FINEST_TRAINING)
        halved = max(min(self.batch, 2 * USUAL_FEWEST_PATHS), self.batch // 2)
        batch = min(halved, self.most_states // steps)
        if settings.steps or steps <= self.steps or batch < FEWEST_PATHS:
            return self
        return dataclasses.replace(self, steps=steps, batch=batch)


def _steps_for_boundaries(survey: Survey) -> int:
    """Enough that a usual step's variance is under half its squared distance from a boundary."""
    equation = survey.formulation.equation
    if not equation.boundaries:
        return 0
    components, low, high = equation.boundaries
    usual = survey.scales.x_mean
    variance = equation.diffusion(equation.probe_at(usual)).finite().variance().numpy()[0]
    room = np.minimum(usual[list(components)] - low.array, high.array - usual[list(components)])
    wanted = 2 * equation.horizon * np.max(variance[list(components)] / (room**2 + 1e-300))
    return int(2 ** np.ceil(np.log2(np.clip(wanted, FINE_STEPS, MOST_FOR_BOUNDARIES))))


def _steps_for_events(survey: Survey) -> int:
    """Y bends sharply near an `Exit`; and a barrier is only looked at after a step's last jump."""
    equation = survey.formulation.equation
    schedule = equation.problem.schedule
    if schedule is None:
        return 0
    jumps = survey.scales.rates.sum() * equation.horizon
    for_jumps = schedule.has_barrier * min(MOST_FOR_BOUNDARIES, STEPS_PER_JUMP * jumps)
    for_exercise = AMERICAN_STEPS * schedule.is_american
    return max(FINE_STEPS * schedule.has(EXIT), math.ceil(for_jumps), for_exercise)


def _steps_for_rates(survey: Survey) -> int:
    """A control stands still through a step, while the jumps that it sets move the state on."""
    equation = survey.formulation.equation
    pairs = zip(equation.families, equation.by_family(survey.scales.rates), strict=True)
    fastest = max((own.max() for f, own in pairs if f.steered), default=0)
    wanted = min(MOST_FOR_BOUNDARIES, STEPS_PER_FILL * fastest * equation.horizon)
    return STEP_UNIT * math.ceil(wanted / STEP_UNIT)
