"""Monte Carlo on three grids at once, extrapolated to continuous time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError

# Rows: the value, extrapolated from the two finer grids; that value's own leading error;
# and each grid by itself. Columns: grids of N, 2N and 4N steps.
COMBINATIONS = np.vstack([[0, -1, 2], np.array([1, -3, 2]) / 3, np.eye(3)])
Z95 = 1.96
Sample = Callable[[int, int, int], Array]
Mapper = Callable[[Callable[..., Array], Iterable[Any]], Iterator[Any]]


class Estimate(NamedTuple):
    """A value and the parts of its 95% error bar, each [k].

    Attributes:
        sampling: The half-width that sampling alone gives.
        step: Twice the bias that extrapolation leaves, as the three grids show it.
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
    """Running moments of `sample(first_path, steps, refine)` [B, k] on grids of N, 2N and 4N."""

    def __init__(
        self, sample: Sample, batch: int, first_path: int, base: int, mapper: Mapper
    ) -> None:
        self.sample, self.batch, self.base = sample, batch, base
        self._first_path, self._mapper = first_path, mapper
        self.steps_per_path, self.paths = 7 * base, 0

    def finer(self, factor: int) -> "Ladder":
        """An empty ladder with more steps, on the same paths."""
        return Ladder(self.sample, self.batch, self._first_path, self.base * factor, self._mapper)

    def add(self, paths: float) -> None:
        """Samples at least this many more paths."""
        first = self._first_path + self.paths
        starts = range(first, first + max(1, int(np.ceil(paths))), self.batch)
        jobs = [(start, self.base * k, 4 // k) for start in starts for k in (4, 2, 1)]
        results = self._mapper(lambda job: self.sample(*job), jobs)
        for _ in starts:
            grids = np.array([next(results) for _ in range(3)][::-1])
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
        return 2 * np.maximum(
            np.abs(self.means[1]) - 2 * np.sqrt(self.variances[1] / self.paths), 0
        )

    def estimate(self, other: Array) -> Estimate:
        # With heavy tails the variance is unreliable, and the largest sample says by how much.
        sampling = np.hypot(
            Z95 * np.sqrt(self.variances[0] / self.paths), self._largest / self.paths
        )
        step = 2 * np.abs(self.means[1])
        return Estimate(self.means[0], sampling, step, other, self.paths, 4 * self.base)

    def _absorb(self, values: Array) -> None:
        if not self.paths:
            self._origin = values.mean(1)
            self._sum, self._squares = np.zeros_like(self._origin), np.zeros_like(self._origin)
            self._largest = np.zeros(values.shape[2])
        values = values - self._origin[:, None]
        self._sum += values.sum(1)
        self._squares += np.square(values).sum(1)
        self._largest = np.maximum(self._largest, np.abs(values[0]).max(0))
        self.paths += self.batch
