"""What a better rule for exercise could gain, from a dual bound on the same paths as the rule.

Along an outer path, let e be the true continuation value less the learned one. Over one period it
is the mean miss of inner paths, plus what the next node's e changes there. With the learned rule at
each node, e has the mean of that rule's value. With the choice that is best for the path's own e,
Jensen's inequality makes it a bound (Andersen and Broadie, 2004; for BSDEs, Bender, Schweizer and
Zhuo, 2017). The two differ only where the choices do, so few paths measure the gap.
"""

import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.ladder import MISSED_SAMPLES, Z95, Mapper
from fbsde_keras.estimate.sampling import Batch, Stop, ValueSampler
from fbsde_keras.problem.contract import Arrival
from fbsde_keras.problem.schedule import EXERCISE, HOLDER, ISSUER
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import DUAL

FEWEST_OUTER = 1024  # Most paths show no gap at all, so fewer could miss it.
# Noise in the inner means widens the gap. They get more paths while doubling them takes this
# much off it.
WORTH_DOUBLING = 0.12
PRECISION = 0.3  # Of the gap. Outer paths are added until its own 95% bar is under this.


class Gap(NamedTuple):
    """How far the true Y0 may lie below and above the learned rule's, [n] each, at 95%.

    Attributes:
        monotone: Whether a larger Y later never made Y smaller earlier, which a true bound needs.
    """

    below: Array
    above: Array
    monotone: bool = True

    @property
    def width(self) -> Array:
        return self.below + self.above


class _Outer:
    """One batch of outer paths, each of which is also the first of its own inner paths."""

    def __init__(self, dual: "Dual") -> None:
        self._dual, self.inner = dual, 1
        self.stops = [dual.sampler(dual.new_paths(), dual.grid, dual.x0, (0, 0)).stop]
        self.misses = []
        for period in range(len(dual.spans)):
            batch = self._run(period, dual.new_paths())
            self.stops.append(batch.stop)
            self.misses.append(batch.correction)

    def extend(self, inner: int, mapper: Mapper) -> None:
        """Up to so many inner paths in each period."""
        periods = list(range(len(self.misses))) * (inner - self.inner)
        jobs = [(period, self._dual.new_paths()) for period in periods]
        found = mapper(lambda job: self._run(*job).correction, jobs)
        for period, miss in zip(periods, found, strict=True):
            self.misses[period] += miss
        self.inner = inner

    def gaps(self) -> Array:
        """What the issuer's and the holder's best choices add to the rule's value, [2, B, n]."""
        errors = np.zeros((3, *self.misses[0].shape))
        for period in reversed(range(len(self.misses))):
            carried = np.einsum("bij,cbj->cbi", self.stops[period + 1].weight, errors)
            errors = self._dual.before(
                self.stops[period], self.misses[period] / self.inner + carried
            )
        return errors[1:] - errors[0]

    def _run(self, period: int, first_path: int) -> Batch:
        dual = self._dual
        return dual.sampler(
            first_path, dual.grid, self.stops[period].x, dual.spans[period], settled=True
        )


class Dual:
    """Measures the `Gap` on one grid."""

    def __init__(self, sampler: ValueSampler, grid: Grid, x0: Array) -> None:
        assert sampler.equation.contract is not None
        self.sampler, self.grid, self.x0 = sampler, grid, x0
        self._contract = contract = sampler.equation.contract
        schedule, nodes = contract.schedule, np.arange(grid.steps + 1)
        if not schedule.is_american:
            places = [
                e.dates for e in schedule.events if e.kind in EXERCISE and e.dates is not None
            ]
            nodes = np.searchsorted(grid.nodes, schedule.dates[np.concatenate(places)])
        self.spans = list(itertools.pairwise(np.union1d(nodes, [0, grid.steps]).tolist()))
        self._paths = itertools.count(DUAL, sampler.batch)
        self._changes = Compiled(self._through_events, sampler.equation.data)

    def new_paths(self) -> int:
        """The first number of a batch that no other has used."""
        return next(self._paths)

    def before(self, stop: Stop, errors: Array) -> Array:
        """Errors [3, B, n] from after a node's events to before them."""
        return self._changes(*stop.arrival, stop.value, errors.astype(stop.value.dtype))

    def measure(self, harmless: Array, hopeless: Array, most_paths: float, mapper: Mapper) -> Gap:
        """Works until the gap is `harmless` [n], or until more paths would not make it so.

        One that is `hopeless` [n] is not measured precisely.
        """
        batches = [_Outer(self) for _ in range(-(-FEWEST_OUTER // self.sampler.batch))]
        inner, with_half = 1, np.inf * np.ones_like(harmless)
        while True:
            for outer in batches:
                outer.extend(inner, mapper)
            samples = np.concatenate([outer.gaps() for outer in batches], 1)
            if not np.isfinite(samples).all():
                raise DivergenceError("The paths of the dual bound were not finite.")
            count, means = samples.shape[1], samples.mean(1)
            noise = Z95 * samples.std(1) / count**0.5
            noise += MISSED_SAMPLES * np.abs(samples).max(1) / count
            weights = (stop.weight.min() for outer in batches for stop in outer.stops)
            gap = Gap(
                np.maximum(noise - means, 0).max(0),
                np.maximum(noise + means, 0).max(0),
                bool(min(weights) >= 0),
            )
            width, wide = np.abs(means).sum(0), gap.width > harmless
            if not wide.any() or 2 * inner * count > most_paths:
                return gap
            if (width < (1 - WORTH_DOUBLING) * with_half)[wide].any():
                inner, with_half = 2 * inner, width
            elif ((noise.sum(0) > PRECISION * width) & (width < hopeless))[wide].any():
                batches, with_half = batches + [_Outer(self) for _ in batches], 0 * width
            else:
                return gap

    def _through_events(self, *inputs: Tensor) -> Tensor:
        """With the learned rule; then with the issuer free to choose; then with the holder."""
        contract, (*arrival, value, errors) = self._contract, inputs
        passage = contract.meet(Arrival(*arrival))
        rule, changed = contract.rule(passage, value), []
        for index, free in enumerate((None, ISSUER, HOLDER)):
            fixed = {k: taken for k, taken in rule.items() if contract.events[k].kind != free}
            changed.append(contract.before(passage, value + errors[index], fixed))
        return tf.stack(changed) - contract.before(passage, value)
