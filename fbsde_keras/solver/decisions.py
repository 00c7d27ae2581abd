"""The choices that `solve` makes between rounds. They count work, and never read a clock."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.solver.plan import Plan
from fbsde_keras.solver.settings import Settings

# Bias from the learned Y, Z and R, as a share of the tolerance.
SMALL_BIAS = 0.4  # Up to this, paths can easily make up for it.
TOLERABLE_BIAS = 0.6  # Up to this they still can, at about twice the cost.
NEAR_MISS = (0.8, 2.0)  # Here even a small gain may decide whether the solve converges.

STALLED = 0.7  # A round that leaves this much of a problem has gained little.
TRAINING_COST = 12  # Of one step of one path, over its cost in sampling.
OUT_OF_REACH = 10  # Times the budget of paths. No one round cuts the variance by as much.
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
        steep: Whether the driver's slope in Z leads far from where training paths go.
    """

    progress: Progress
    failed: bool
    most_paths: float
    path_cost: float
    grid_matters: bool
    steep: bool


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
    if left < plan.iterations / 2:  # A much shorter round would only shake up what has settled.
        return None
    bias, paths = found.progress
    biased = found.failed or bias > SMALL_BIAS
    stalls = stalled_rounds([p.bias if biased else p.paths for p in (*earlier, found.progress)])
    if found.failed:
        worthwhile = True
    elif biased:
        tolerable = stalls >= 1 and bias < TOLERABLE_BIAS
        stuck = stalls >= 2 and not NEAR_MISS[0] < bias < NEAR_MISS[1]
        worthwhile = not (tolerable or stuck)
    else:
        next_training = TRAINING_COST * 2 * plan.iterations * plan.steps * plan.batch
        in_reach = paths < OUT_OF_REACH * found.most_paths
        worthwhile = paths * found.path_cost > next_training and in_reach and not stalls
    if not worthwhile:
        return None
    longer = plan.longer(settings, found.grid_matters, wider=stalls >= 1, stabilised=found.steep)
    return dataclasses.replace(longer, iterations=min(longer.iterations, left))


def after_setback(
    plan: Plan, error: Exception, setbacks: int, settings: Settings, left: int
) -> Plan | None:
    """A safer plan to start afresh with, or None to give up. `setbacks` counts this one."""
    if setbacks > MOST_SETBACKS or left <= 0:
        return None
    if isinstance(error, RateError) and (settings.steps or setbacks > MOST_RATE_SETBACKS):
        return None
    return plan.safer(settings)
