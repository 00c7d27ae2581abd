"""A ladder with two levels: many hedged paths on one grid, and few unhedged ones on all three.

The grids share their paths, so their payoffs differ little, and far less than their hedges do.
Those differences then need neither the blocks nor many paths (Giles, 2008).
"""

import itertools
from collections.abc import Callable

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.estimate.estimator import AIM, Estimator
from fbsde_keras.estimate.ladder import COMBINATIONS, planning_variance
from fbsde_keras.estimate.origin import Origin
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import AUDIT

# In the units of `Equation.breadth`: a step's fixed cost, and that of each of X's numbers.
STEP_WORK, NUMBER_WORK = 60, 2
STEP_SHARES = np.array([1, 2, 4]) / 7
# Hedged batches for each one that runs on all grids. With more, few paths would show the step bias.
RATIOS = (1, 2, 4, 8)
LEAST_GAIN = 1.25  # The variances come from few paths.
TRIAL_SHARE = 0.02  # Of the paths that are wanted, if that is more than the first ones.
WORTH_TRYING = 4  # Times the first paths. Trying costs as much as those did.


def use_levels(origin: Origin, y: Estimator, sample: Callable[..., Array]) -> None:
    """Gives the estimator such a ladder, if that would reach its tolerance with less work.

    `sample(first_path, grid, hedged=True)` gives its samples.
    """
    sampler, ladder, tolerance = origin.sampler, y.ladder, y.tolerance
    wanted = min(y.paths_needed(AIM * tolerance), y.most_paths)
    if not sampler.linear or wanted < WORTH_TRYING * ladder.paths:
        return

    def parts(first: int) -> Array:
        return np.array([[sample(first, g, hedged=v) for g in ladder.grids] for v in (True, False)])

    firsts = range(AUDIT, AUDIT + max(ladder.paths, int(TRIAL_SHARE * wanted)), ladder.batch)
    hedged, payoffs = np.concatenate(list(origin.mapper(parts, firsts)), 2)
    plain = STEP_WORK + NUMBER_WORK * sampler.equation.breadth
    unhedged_share = plain / (plain + sampler.policy.width**2 / 8 + sampler.equation.breadth)

    def variances(samples: Array) -> Array:
        return np.tensordot(COMBINATIONS, samples, 1).var(1)

    def paths(variance: Array) -> float:
        return np.max(planning_variance(variance) / np.where(tolerance > 0, tolerance, np.inf) ** 2)

    def share(level: int, ratio: int) -> float:
        """Of the work of a path that is hedged on each grid."""
        return STEP_SHARES[level] + unhedged_share / ratio

    def work(level: int, ratio: int) -> float:
        differences = payoffs - payoffs[level]
        variance = variances(hedged[level] + differences) + (ratio - 1) * variances(differences)
        return share(level, ratio) * paths(variance)

    ratios = [each for each in RATIOS if each == 1 or WORTH_TRYING * each * ladder.batch <= wanted]
    level, ratio = min(itertools.product(range(3), ratios), key=lambda pair: work(*pair))
    if not LEAST_GAIN * work(level, ratio) < paths(variances(hedged)):
        return

    def two_levels(first: int, grids: list[Grid]) -> Array:
        starts = range(first, first + ratio * ladder.batch, ladder.batch)
        found = np.tile(np.concatenate([sample(each, grids[level]) for each in starts]), (3, 1, 1))
        payoffs = np.array([sample(first, grid, hedged=False) for grid in grids])
        found[:, : ladder.batch] += ratio * (payoffs - payoffs[level])
        return found

    y.begin(ladder.of(two_levels, ratio * ladder.batch, share(level, ratio)))
