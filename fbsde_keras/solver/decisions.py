"""The choices that `solve` makes between rounds. They count work, and never read a clock."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.solver.answer import Fit
from fbsde_keras.solver.plan import Plan
from fbsde_keras.solver.settings import Settings

# Bias from the learned Y, Z and R, as a share of the tolerance.
SMALL_BIAS = 0.4  # Up to this, paths can easily make up for it.
TOLERABLE_BIAS = 0.6  # Up to this they still can, at about twice the cost.

STALLED = 0.7  # A round that leaves this much of a problem has gained little.
TRAINING_COST = 12  # Of one step of one path, over its cost in sampling.
OUT_OF_REACH = 10  # Times the budget of paths. No one round cuts the variance by as much.
ADDED_ERROR = Fit(0.01, 0.03)  # By a change of numbers. It is about what a first round leaves.
CATCH_UP_ROUNDS = 2  # For such blocks. The next round is as long as a first one.
MOST_SETBACKS = 4
MOST_RATE_SETBACKS = 2  # Only a finer grid can cure a rate, so if two didn't, it is the model's.


class Progress(NamedTuple):
    """Where a round left the model: its bias as a share of the tolerance, and the paths needed."""

    bias: float
    paths: float


class Findings(NamedTuple):
    """What an assessment found.

    Attributes:
        failed: Whether a check failed.
        most_paths: The budget for the estimate.
        path_cost: Of one sample, in steps of one path.
        grid_matters: Whether the training grid accounts for much of the error or the noise.
        coarseness: The bias that it leaves in Y, over what is allowed.
        steep: Whether the driver's slope in Z leads far from where training paths go.
    """

    progress: Progress
    failed: bool
    most_paths: float
    path_cost: float
    grid_matters: bool
    steep: bool
    coarseness: float = 0.0


def stalled_rounds(course: Sequence[float]) -> int:
    """How many of the latest rounds, in a row, each left most of what the one before had."""
    count = 0
    while count + 1 < len(course) and course[-1 - count] >= STALLED * course[-2 - count]:
        count += 1
    return count


def next_round(
    plan: Plan, found: Findings, earlier: Sequence[Progress], settings: Settings, left: int
) -> Plan | None:
    """More training, if the model is too biased or if that is cheaper than more paths.

    `earlier` holds the rounds before this one, and `left` is the iterations that the budget allows.
    """
    bias, paths = found.progress
    biased = found.failed or bias > SMALL_BIAS
    stalls = stalled_rounds([p.bias if biased else p.paths for p in (*earlier, found.progress)])
    finer = 4 if found.coarseness > 2 else 2 if found.coarseness > 1 or found.grid_matters else 1
    longer = plan.longer(settings, finer, wider=stalls >= 1, stabilised=found.steep)
    # Whatever would make `solve` advise more iterations gets all that there are.
    needed = found.failed or (biased and not (stalls >= 1 and bias < TOLERABLE_BIAS))
    next_training = TRAINING_COST * 2 * plan.iterations * plan.steps * plan.batch
    in_reach = paths < OUT_OF_REACH * found.most_paths
    cheaper = not (biased or stalls) and in_reach and paths * found.path_cost > next_training
    useful = cheaper or (found.coarseness > 1 and longer.steps > plan.steps)
    if left <= 0 or not (needed or (useful and left >= plan.iterations / 2)):
        return None
    # No stub of a round is left over, and a short one only nudges what has settled.
    iterations = left if left < 1.5 * longer.iterations else longer.iterations
    rate = longer.rate * min(1, iterations / plan.iterations)
    return dataclasses.replace(longer, iterations=iterations, rate=rate)


def is_stale(fit: Fit, inherited: Fit) -> bool:
    """Whether blocks fit a new problem so much worse than their own that they should train."""
    return any(
        now > math.hypot(before, added)
        for now, before, added in zip(fit, inherited, ADDED_ERROR, strict=True)
    )


def after_setback(
    plan: Plan, error: Exception, setbacks: int, settings: Settings, left: int
) -> Plan | None:
    """A safer plan to start afresh with, or None to give up. `setbacks` counts this one."""
    if setbacks > MOST_SETBACKS or left <= 0:
        return None
    if isinstance(error, RateError) and (settings.steps or setbacks > MOST_RATE_SETBACKS):
        return None
    return plan.safer(settings)
