"""Estimates that start from one state, at the first time of a timeline."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.estimate.estimator import Estimator, Goal
from fbsde_keras.estimate.ladder import Ladder, Mapper, Sample, on_each_grid
from fbsde_keras.estimate.sampling import ValueSampler, reweighted
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import ESTIMATE
from fbsde_keras.simulate.timeline import Timeline

CEILINGS = (20.0, 2.0, 0.0)  # For `ValueSampler`, from hedging nearly always to never.


@dataclasses.dataclass(frozen=True)
class Origin:
    """A state x, and how paths are run from it.

    Attributes:
        base: The steps of the coarsest grid, at first.
        mapper: Runs jobs side by side.
        report: Tells the user what is going on.
        ceiling, pace: As for `ValueSampler`.
    """

    sampler: ValueSampler
    timeline: Timeline
    x: Array
    base: int
    mapper: Mapper
    report: Callable[[str], None] = lambda doing: None
    ceiling: float = np.inf
    pace: Array | None = None

    def y(self, first: int, grid: Grid, move: Array | float = 0.0, hedged: bool = True) -> Array:
        """Samples of Y at x, or so far from it, [B, n]."""
        pace = 1.0 if self.pace is None else self.pace
        x = self.x + move
        batch = self.sampler(first, grid, x, ceiling=self.ceiling, pace=pace, hedged=hedged)
        return batch.value if self.pace is None else reweighted(batch.value, np.exp(batch.log_odds))

    def quietest(self, goal: Goal, spread: Array) -> tuple["Origin", Estimator]:
        """With the ceiling that leaves Y least noise; and a first estimate of Y."""
        ceilings = CEILINGS if self.sampler.shrinks else [np.inf]
        origins = (dataclasses.replace(self, ceiling=each) for each in ceilings)
        rivals = [(each, each.estimator(each.y, goal, spread)) for each in origins]
        return min(rivals, key=lambda pair: pair[1].paths_needed(rivals[0][1].tolerance))

    def estimator(
        self,
        sample: Sample,
        goal: Goal,
        spread: Array,
        runs: float = 1,
        batch: int | None = None,
        first_path: int = ESTIMATE,
    ) -> Estimator:
        """For a quantity of which one sample costs so many `runs` of a path."""
        equation, batch = self.sampler.equation, batch or self.sampler.batch
        # Of one step of one path: its numbers, and the blocks' products, which vectorise by 8.
        work = equation.breadth * equation.rows.stored + self.sampler.policy.width**2 / 8
        grids = self.timeline, self.base, self.mapper, equation.structure.rough
        ladder = Ladder(on_each_grid(sample), batch, first_path, *grids)
        return Estimator(ladder, goal, spread, runs * work, self.report)
