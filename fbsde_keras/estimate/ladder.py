"""Monte Carlo on three grids at once, extrapolated to continuous time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.simulate.grid import MOST_FED_STEPS, Grid
from fbsde_keras.simulate.timeline import Timeline

# Rows: the value, extrapolated from the two finer grids; that value's own leading error;
# and each grid by itself. Columns: grids of N, 2N and 4N steps.
COMBINATIONS = np.vstack([[0, -1, 2], np.array([1, -3, 2]) / 3, np.eye(3)])
VALUE, LEFTOVER, COARSE, MIDDLE, FINE = range(5)
Z95 = 1.96
MISSED_SAMPLES = 2  # Where three were due, one or none comes in a fifth of all runs.
# If the bias falls by the factor q with each doubling of the steps, extrapolation leaves
# 3 q / (1 - q) times the leftover: 1 at second order, 3 near first order, and 7.2 at order a half.
SMOOTH_FACTOR = 2.0  # Twice what second order leaves.
ROUGH_FALL = 2**-0.5  # Order a half, which a step or a root in a coefficient can bring.
SLOWEST_FALL = 0.9  # Grids that seem to converge more slowly still are far from any order.
MOST_BASE = MOST_FED_STEPS // 8  # The audit splits the coarsest grid's steps in 8 or more.
Sample = Callable[[int, Grid], Array]
Samples = Callable[[int, list[Grid]], Array]
Mapper = Callable[[Callable[..., Array], Iterable[Any]], Iterator[Any]]


def on_each_grid(sample: Sample) -> Samples:
    return lambda first, grids: np.array([sample(first, grid) for grid in grids])


def planning_variance(variances: Array) -> Array:
    """The squared bar times the number of paths, from the variances of the `COMBINATIONS`."""
    return Z95**2 * variances[VALUE] + SMOOTH_FACTOR**2 * variances[LEFTOVER]


class Estimate(NamedTuple):
    """A value and the parts of its 95% error bar, each [k].

    Attributes:
        sampling: The half-width that sampling alone gives, in the value and in `step`.
        step: A bound on the bias that extrapolation leaves, as the three grids show it.
        other: Bounds on biases that more paths and steps can't reduce.
        steps: The finest grid.
    """

    value: Array
    sampling: Array
    step: Array
    other: Array
    paths: int
    steps: int

    @property
    def noise(self) -> Array:
        """The part of the error that more paths and steps can reduce."""
        return np.hypot(self.sampling, self.step)

    @property
    def error(self) -> Array:
        return self.noise + self.other


class Ladder:
    """Running moments of `sample(first_path, grids)` [3, B, k] on grids of N, 2N and 4N steps.

    The finer grids split the steps of the coarsest, so all three share its dates and its paths.
    `rough` says that the bias may hold a term of order a half, however the grids behave.
    `share` is the work of a sample, over that of a hedged path on each grid.
    """

    def __init__(
        self,
        sample: Samples,
        batch: int,
        first_path: int,
        timeline: Timeline,
        base: int,
        mapper: Mapper,
        rough: bool = False,
        share: float = 1.0,
    ) -> None:
        self._rough, self._share = rough, share
        self.sample, self.batch = sample, batch
        self._first_path, self._timeline, self._mapper = first_path, timeline, mapper
        coarse = timeline.grid(min(base, MOST_BASE))
        self.base = coarse.steps
        self.grids = [coarse.split(parts, 4 // parts) for parts in (1, 2, 4)]
        self.steps_per_path, self.paths = 7 * self.base * share, 0

    def finer(self, factor: int) -> "Ladder":
        """An empty ladder with more steps, on the same path numbers."""
        return self.of(self.sample, self.batch, self._share, factor)

    def of(self, sample: Samples, batch: int, share: float = 1.0, factor: int = 1) -> "Ladder":
        """The same for other samples."""
        parts = batch, self._first_path, self._timeline, self.base * factor, self._mapper
        return Ladder(sample, *parts, self._rough, share)

    def add(self, paths: float) -> None:
        """Samples at least this many more paths."""
        first = self._first_path + self.paths
        starts = range(first, first + max(1, int(np.ceil(paths))), self.batch)
        for grids in self._mapper(lambda start: self.sample(start, self.grids), starts):
            if not np.isfinite(grids).all():
                raise DivergenceError(f"Paths of {self.base} or more steps were not finite.")
            self._absorb(np.einsum("cg,gbk->cbk", COMBINATIONS, grids))

    @property
    def means(self) -> Array:
        """Of each of `COMBINATIONS`, [5, k]."""
        return self._origin + self._sum / self.paths

    @property
    def variances(self) -> Array:
        return np.maximum(self._squares / self.paths - (self._sum / self.paths) ** 2, 0)

    @property
    def clear_step_bias(self) -> Array:
        """The part of `Estimate.step` that sampling noise can't explain."""
        return self._factor * self._leftover(-2)

    @property
    def certain_step_bias(self) -> Array:
        """The same beyond three standard errors, which repeated looks seldom pass by chance."""
        return self._factor * self._leftover(-3)

    @property
    def _factor(self) -> Array:
        """The bias over the leftover, from the order that the three grids show."""
        first, second = np.diff(self.means[[COARSE, MIDDLE, FINE]], axis=0)
        # The leftover is (2 second - first) / 3. Only its clear part says anything of the order.
        slower = np.sign(second) * (2 * second - first) > 0
        excess = np.divide(1.5 * self._leftover(-2), np.abs(first), out=0 * first, where=first != 0)
        fall = np.where(slower & (excess > 0), np.minimum(0.5 + excess, SLOWEST_FALL), 0)
        fall = np.maximum(fall, ROUGH_FALL * self._rough)
        return np.maximum(SMOOTH_FACTOR, 3 * fall / (1 - fall))

    def _leftover(self, errors: float) -> Array:
        """Its size, plus so many standard errors."""
        noise = np.sqrt(self.variances[LEFTOVER] / self.paths)
        return np.maximum(np.abs(self.means[LEFTOVER]) + errors * noise, 0)

    @property
    def value_noise(self) -> Array:
        """The 95% half-width of the value's own samples."""
        # With heavy tails, samples as large as the largest may have been missed, and the variance
        # is then too small as well. As in Bernstein's inequality, that adds to the width.
        usual = Z95 * np.sqrt(self.variances[VALUE] / self.paths)
        return usual + MISSED_SAMPLES * self._largest / self.paths

    def estimate(self, other: Array) -> Estimate:
        # Noise can hide a step bias, and it then pushes the value the same way as that bias does.
        # So the bar allows for one standard error more of it, and counts that part as sampling.
        slow = (self._factor - SMOOTH_FACTOR) * self._leftover(-1)
        step, bound = (SMOOTH_FACTOR * self._leftover(errors) + slow for errors in (0, 1))
        sampling = np.sqrt(self.value_noise**2 + (bound**2 - step**2))
        return Estimate(self.means[VALUE], sampling, step, other, self.paths, 4 * self.base)

    def _absorb(self, values: Array) -> None:
        if not self.paths:
            self._origin = values.mean(1)
            self._sum, self._squares = np.zeros_like(self._origin), np.zeros_like(self._origin)
            self._largest = np.zeros(values.shape[2])
        values = values - self._origin[:, None]
        self._sum += values.sum(1)
        self._squares += np.square(values).sum(1)
        self._largest = np.maximum(self._largest, np.abs(values[VALUE]).max(0))
        self.paths += self.batch
