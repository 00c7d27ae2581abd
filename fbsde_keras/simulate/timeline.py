"""Where a problem's steps should fall: its dates, and its business time.

Business time runs with the calendar, and faster where a coefficient is large or changes quickly.
A grid has the dates as nodes, and between them takes equal steps in business time.
"""

import dataclasses
import heapq

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.simulate.grid import MOST_STEPS, Grid, last_time
from fbsde_keras.simulate.scan import Scan

# Up to this many breaks are all dates. Of more, only the large ones are; reading t at random
# within each step deals with the small ones at less cost.
FEW_BREAKS = 16
LARGE_BREAK = 0.25  # In `Scan.levels`: about a third of the coefficient's mean size.
MOST_DATES = 255  # Each is a step of the coarsest grid.
# One horizon of business time holds at most twice a signal's integral, and this much change in
# its level. Sixteen steps to the horizon then follow any change in steps of a quarter.
INTEGRAL_PER_HORIZON, CHANGE_PER_HORIZON = 2.0, 4.0
GENTLE = 1.25  # Up to this much business time, equal steps in calendar time do as well.
LONGEST = 16.0  # More business time than this buys no more steps.
SHORT_PERIOD = 1 / 64  # Of the horizon. Y changes little in such a time between two events.
PATTERNS = 2  # How many leading patterns of the signals the blocks get to read.

# Crowding towards a date: the business time that it adds for one date and for all, the power of the
# time left in which that runs, and the part of a period in which it stops quickening.
CROWD, MOST_CROWD, CROWD_POWER, CLOSEST = 1.0, 3.0, 0.25, 1e-5


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """A problem's dates and business time.

    Attributes:
        times: A mesh from 0 to the horizon, [J + 1].
        business: The business time at each, in horizons.
        dates: Where a coefficient breaks, the largest break first.
        patterns: The signals' main patterns in each cell, then their integrals' at its end:
            [J, 2 PATTERNS]. None if time is so gentle that grids are uniform.
        rounding: The relative error in an integral over time that comes of rounding the breaks.
        events: The dates of events, between 0 and the horizon. Every grid has them all.
    """

    times: Array
    business: Array
    dtype: str
    dates: Array = dataclasses.field(default_factory=lambda: np.zeros(0))
    patterns: Array | None = None
    rounding: float = 0.0
    events: Array = dataclasses.field(default_factory=lambda: np.zeros(0))

    @classmethod
    def uniform(cls, horizon: float, dtype: str) -> "Timeline":
        return cls(np.array([0, horizon]), np.array([0.0, 1.0]), dtype)

    @classmethod
    def from_scan(cls, scan: Scan, dtype: str) -> "Timeline":
        times, horizon = scan.times, scan.times[-1]
        shares = np.diff(times) / horizon
        changes = np.abs(np.diff(scan.levels, axis=0)).mean(1).max(1)
        breaks = scan.instant & (scan.switches | (changes > LARGE_BREAK))
        # A break is up to half a unit of rounding off. The last instant is never read, and a
        # driver like 1 / sqrt(T - t) accrues twice its last value there.
        leaps = np.abs(np.diff(scan.values, axis=0)).mean(1)[breaks]
        shifts = np.spacing(times[1:][breaks].astype(dtype)) / (2 * horizon)
        last = 2 * scan.accruing * np.abs(scan.values[-1]).mean(0) * (1 - last_time(1, dtype))
        rounding = float((shifts @ leaps + last).max())
        dates = _dates(times[1:][breaks], changes[breaks], horizon, dtype)

        sizes = np.abs(scan.values).mean(1)
        integrals = (sizes[:-1] + sizes[1:]).max(1) / 2 * shares
        # A break that is on the grid needs no steps of its own.
        changes = np.where(breaks & _near(times[1:], dates, horizon, dtype), 0, changes)
        needs = [shares, integrals / INTEGRAL_PER_HORIZON, changes / CHANGE_PER_HORIZON]
        business = np.append(0, np.cumsum(np.max(needs, 0)))
        if not len(dates) and business[-1] <= GENTLE:
            return dataclasses.replace(cls.uniform(horizon, dtype), rounding=rounding)
        return cls(times, business, dtype, dates, _patterns(scan, shares), rounding)

    def with_events(self, events: Array) -> "Timeline":
        """With these in place of its own. A break on the date of an event needs no other node."""
        apart = ~_near(self.dates, events, self.times[-1], self.dtype)
        return dataclasses.replace(self, dates=self.dates[apart], events=events)

    def crowded(self, dates: Array) -> "Timeline":
        """With ever shorter steps towards these, which are events' dates or the horizon."""
        every = np.concatenate([[0], self.events, self.times[-1:]])
        periods = dates - every[np.searchsorted(every, dates) - 1]
        lefts = np.append(np.geomspace(1, CLOSEST, 32), 0)
        times = np.union1d(self.times, (dates - np.outer(lefts, periods)).clip(0))
        left = np.clip((dates - times[:, None]) / periods, 0, 1)
        added = (1 - left**CROWD_POWER).sum(1) * min(CROWD, MOST_CROWD / len(dates))
        return self.quickened(times, added)

    def quickened(self, mesh: Array, added: Array) -> "Timeline":
        """With so much more business time by each time of a mesh."""
        times = np.union1d(self.times, mesh)
        added, cells = (
            np.interp(times, mesh, added),
            np.searchsorted(self.times, times[:-1], "right") - 1,
        )
        patterns = (
            np.zeros((len(self.times), 2 * PATTERNS)) if self.patterns is None else self.patterns
        )
        changes = {"times": times, "business": self._at(times) + added, "patterns": patterns[cells]}
        return dataclasses.replace(self, **changes)

    def after(self, t: float) -> "Timeline":
        """From t on. It keeps a horizon of business time, since Y bends more as less is left."""
        times = np.append(t, self.times[self.times > t])
        business = self._at(times) - self._at(times[0])
        business *= max(1, 1 / business[-1])
        dates = self.dates[(self.dates > t) & ~_near(self.dates, times[:1], times[-1], self.dtype)]
        return Timeline(times, business, self.dtype, dates, events=self.events[self.events > t])

    @property
    def without_events(self) -> "Timeline":
        return self.with_events(np.zeros(0))

    def steps_for(self, per_horizon: int) -> int:
        """The steps that do here what so many equal ones do for constant coefficients."""
        return self._steps(per_horizon, 1)

    def training_steps(self, per_horizon: int) -> int:
        """The same, but enough that each long period between events has a node inside."""
        return self._steps(per_horizon, self._least_counts(self.fixed))

    @property
    def fixed(self) -> Array:
        """The times that a grid keeps as nodes, if it has the steps."""
        return self._with_ends(self.dates)

    def grid(self, steps: int) -> Grid:
        """So many steps, or more if the events need them.

        If they can't hold all breaks too, half of the spare ones go to the largest.
        """
        steps = steps if steps > len(self.events) else self.steps_for(steps)
        spare = steps - len(self.events)
        fixed = self._with_ends(self.dates if len(self.dates) < spare else self.dates[: spare // 2])
        marks = self._at(fixed)
        lengths, counts = np.diff(marks), self._least_counts(fixed)
        counts = counts if counts.sum() <= steps else np.ones_like(counts)
        longest = [(-length, index) for index, length in enumerate(lengths / counts)]
        heapq.heapify(longest)
        for _ in range(steps - counts.sum()):
            index = longest[0][1]
            counts[index] += 1
            heapq.heapreplace(longest, (-lengths[index] / counts[index], index))
        places = np.interp(range(steps + 1), np.append(0, np.cumsum(counts)), marks)
        nodes = np.interp(places, self.business, self.times)
        nodes[np.append(0, np.cumsum(counts))] = fixed
        return Grid(nodes, self.dtype)

    def elapsed(self, t: Array) -> Array:
        """The part of the business time that has passed by t."""
        return self._at(t) / self.business[-1]

    def _steps(self, per_horizon: int, least: Array | int) -> int:
        lengths = np.diff(self._at(self.fixed)) * min(1, LONGEST / self.business[-1])
        return int(min(MOST_STEPS, np.maximum(least, np.round(per_horizon * lengths)).sum()))

    def _least_counts(self, fixed: Array) -> Array:
        long = np.diff(self.elapsed(fixed)) > SHORT_PERIOD
        return 1 + (long & (len(self.events) > 0))

    def _with_ends(self, dates: Array) -> Array:
        return np.sort(np.concatenate([self.times[:1], dates, self.events, self.times[-1:]]))

    def _at(self, t: Array) -> Array:
        return np.interp(t, self.times, self.business)


def _near(times: Array, others: Array, horizon: float, dtype: str) -> Array:
    """Whether each time is one of the others, but for rounding."""
    padded = np.concatenate([[-np.inf], np.sort(others), [np.inf]])
    after = np.searchsorted(padded, times)
    distance = np.minimum(padded[after] - times, times - padded[after - 1])
    return distance <= 8 * np.finfo(dtype).eps * np.maximum(times, horizon / 1000)


def _dates(breaks: Array, changes: Array, horizon: float, dtype: str) -> Array:
    """The breaks that go on the grid, the largest first."""
    dates = np.array([0, horizon])
    for index in np.argsort(-changes, kind="stable"):
        if len(dates) < 2 + MOST_DATES and not _near(breaks[index], dates, horizon, dtype):
            dates = np.append(dates, breaks[index])
    dates = dates[2:]
    large = np.isin(dates, breaks[changes > LARGE_BREAK])
    return dates if len(dates) <= FEW_BREAKS else dates[large]


def _patterns(scan: Scan, shares: Array) -> Array:
    """Principal components of the signals' levels, and of their integrals less a straight line."""

    def leading(series: Array) -> Array:
        series = series.reshape(len(series), -1)
        series = series - shares @ series
        directions = np.linalg.eigh((series.T * shares) @ series)[1][:, ::-1][:, :PATTERNS]
        # The sign of an eigenvector is arbitrary, so fix it.
        directions *= np.sign(directions[np.abs(directions).argmax(0), range(directions.shape[1])])
        found = np.pad(series @ directions, [(0, 0), (0, PATTERNS - directions.shape[1])])
        # A pattern that hardly varies stays small, and isn't blown up into noise.
        return found / np.maximum(np.abs(found).max(0), 0.01)

    levels, values = ((v[:-1] + v[1:]) / 2 for v in (scan.levels, scan.values))
    areas = values * shares[:, None, None]
    integrals = np.cumsum(areas - areas.sum(0) * shares[:, None, None], 0)
    return np.hstack([leading(levels), leading(integrals)])
