"""Reference values for contracts on one asset, by convolution on a grid of its logarithm."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from fbsde_keras.errors import Array
from fbsde_keras.problem.statement import Jumps
from fbsde_keras.problems.jumps import proportional

POINTS = 2**13  # A kink's error is then a few parts in 10^7.
REACH = 9.0  # Standard deviations. The convolution wraps around, and spoils the grid's ends.
AtDate = Callable[[float, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Market:
    """A risk-neutral asset with normal jumps in its logarithm, which a `rate` of 0 turns off."""

    interest: float = 0.05
    vol: float = 0.2
    rate: float = 0.0
    jump_mean: float = -0.1
    jump_std: float = 0.15
    dividend: float = 0.0

    def dynamics(self, assets: Any = 1.0) -> dict[str, Any]:
        """Arguments of `FBSDE`. `assets` is 1 for the components of X that are prices, else 0."""

        def size(s: Any, w: Any) -> Any:
            return proportional(s, w) * assets

        marks = stats.norm(self.jump_mean, self.jump_std)
        return {
            "drift": lambda s: (self.interest - self.dividend) * assets * s.x,
            "diffusion": (lambda s: self.vol * assets * s.x) if self.vol else None,
            "jumps": Jumps(self.rate, size, marks) if self.rate else None,
            "driver": lambda s: -self.interest * s.y,
        }

    def jump_moment(self, a: Any) -> Any:
        """E exp(a w) - 1."""
        return np.expm1(a * self.jump_mean + (a * self.jump_std) ** 2 / 2)

    def exponent(self, a: Any) -> Any:
        """E (X_t / X_0)^a = exp(t exponent(a))."""
        carry = self.interest - self.dividend - self.rate * self.jump_moment(1)
        return a * carry + self.vol**2 * a * (a - 1) / 2 + self.rate * self.jump_moment(a)


class LogGrid:
    """Prices `x` [POINTS, 1] around a spot, equally spaced in their logarithm."""

    def __init__(self, market: Market, spot: float, horizon: float) -> None:
        jump = np.hypot(market.jump_mean, market.jump_std) * (market.rate > 0)
        deviation = np.sqrt(market.vol**2 * horizon + (market.rate * horizon + 0.25) * jump**2)
        reach = REACH * deviation + abs(market.exponent(1)) * horizon
        self.cell = 2 * reach / POINTS
        self.logs = np.log(spot) + self.cell * (np.arange(POINTS) - POINTS // 2)
        self.x = np.exp(self.logs)[:, None]
        self.frequencies = 2j * np.pi * np.fft.rfftfreq(POINTS, self.cell)[:, None]

    def convolve(self, values: Array, transform: Array) -> Array:
        """E values(log x + S), where E exp(a S) is `transform` at the frequencies."""
        return np.fft.irfft(np.fft.rfft(values, axis=0) * transform, axis=0)

    def above(self, level: float) -> Array:
        """The part of each point's cell that is above a price, [POINTS, 1]."""
        return np.clip((self.logs[:, None] - np.log(level)) / self.cell + 0.5, 0, 1)

    def read(self, values: Array, x: Array) -> Array:
        """At prices [B, 1], as [B, n]."""
        logs = np.log(np.maximum(x[:, 0], 1e-300))
        return np.column_stack([np.interp(logs, self.logs, column) for column in values.T])


class Lattice:
    """A contract with the value `terminal` [POINTS, n] after the horizon's events.

    `at_date(t, x, y)` turns the values after a date's events into those before them.
    """

    def __init__(
        self,
        market: Market,
        grid: LogGrid,
        horizon: float,
        terminal: Array,
        dates: Any,
        at_date: AtDate,
    ) -> None:
        self.market, self.grid, self._terminal, self._at_date = market, grid, terminal, at_date
        self._dates, self._ends = np.asarray(dates), np.union1d(dates, [horizon])
        self._decay = market.exponent(grid.frequencies) - market.interest

    def y(self, t: float, x: Array) -> Array:
        return self.grid.read(self._values(t - 1e-9), x)

    def z(self, t: float, x: Array) -> Array:
        slope = np.gradient(self._values(t + 1e-9), self.grid.cell, axis=0)
        return self.market.vol * self.grid.read(slope, x)[..., None]

    def r(self, t: float, x: Array) -> Array:
        """Its mean over the marks."""
        grid = self.grid
        change = grid.convolve(self._values(t + 1e-9), self.market.jump_moment(grid.frequencies))
        return grid.read(change, x)[..., None]

    @property
    def fields(self) -> dict[str, Any]:
        """For `known`."""
        return {"y": self.y, "z": self.z, "r": self.r if self.market.rate else None}

    def _values(self, t: float) -> Array:
        following = min(int(np.searchsorted(self._ends, t)), len(self._ends) - 1)
        return self._back(self._before[following], max(self._ends[following] - t, 0))

    def _back(self, values: Array, time: float) -> Array:
        return self.grid.convolve(values, np.exp(self._decay * time))

    @functools.cached_property
    def _before(self) -> list[Array]:
        found, values, later = [], self._terminal, self._ends[-1]
        for t in self._ends[::-1]:
            values, later = self._back(values, later - t), t
            if t in self._dates:
                values = self._at_date(t, self.grid.x, values)
            found.append(values)
        return found[::-1]


def evenly(count: int, horizon: float) -> Array:
    """So many equally spaced dates, the last at the horizon."""
    return np.linspace(0, horizon, count + 1)[1:]
