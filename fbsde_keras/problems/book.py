"""The trades of a netting set: what they pay, and about what they are worth until then."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from fbsde_keras.errors import Array, brief, finite_array, positive, whole
from fbsde_keras.problem.events import SAME_DATE
from fbsde_keras.problem.interpolate import interpolate
from fbsde_keras.problems.market import Market

Trade = tuple[Any, ...]
CALLS_AND_FORWARDS = {"call": (1, 0), "put": (1, -1), "forward": (0, 1)}
DIGITS = 9  # Of a date, which takes the rounding out of a maturity less some periods.
LEAST_VARIANCE = 1e-10  # Keeps Black's formula finite at maturity.


def split_trades(
    trades: Sequence[Trade], assets: int, horizon: float
) -> tuple["Options | None", "Swaps | None"]:
    """A trade that states no maturity has the horizon."""
    options, swaps = [], []
    for trade in trades:
        sized = isinstance(trade, Sequence) and not isinstance(trade, str) and len(trade) in (4, 5)
        if not sized or trade[0] not in ("swap", *CALLS_AND_FORWARDS):
            raise ValueError(
                "Each trade must be (kind, asset, strike, quantity, maturity), with the kind "
                "'call', 'put' or 'forward', or ('swap', period, fixed rate, notional, maturity); "
                f"got {brief(trade)}."
            )
        kind, subject, level, amount, maturity = (*trade, horizon)[:5]
        amount = finite_array("A trade's quantity", amount).item()
        maturity = positive("A trade's maturity", maturity)
        if kind == "swap":
            fixed = finite_array("A swap's fixed rate", level).item()
            swaps.append((positive("A swap's period", subject), fixed, amount, maturity))
        elif not assets:
            raise ValueError(f"spots must hold the asset of {brief(trade)}; got none.")
        else:
            asset = whole("A trade's asset", subject, 0, assets - 1)
            options.append((kind, asset, positive("A trade's strike", level), amount, maturity))
    if not (options or swaps):
        raise ValueError("trades must hold at least one trade; got none.")
    return Options(options) if options else None, Swaps(swaps) if swaps else None


class Options:
    """The net calls and forwards on each asset, strike and maturity. A put is their difference."""

    def __init__(self, trades: Sequence[Trade]) -> None:
        net: dict[tuple, Array] = collections.defaultdict(lambda: np.zeros(2))
        for kind, asset, strike, quantity, maturity in trades:
            net[asset, strike, maturity] += quantity * np.array(CALLS_AND_FORWARDS[kind])
        assets, self.strikes, self.dates = np.array(list(net)).T
        self.assets, (self.calls, self.forwards) = assets.astype(int), np.array([*net.values()]).T

    def payoff(self, x: Any, due: Any) -> Any:
        """Of the trades for which `due` is 1, [B, 1]. The assets are x's first columns."""
        moneyness = x @ np.eye(x.shape[1])[:, self.assets] - self.strikes
        each = ops.relu(moneyness) * (self.calls * due) + moneyness * (self.forwards * due)
        return ops.sum(each, 1, keepdims=True)

    def value(self, market: Market, t: Any, spots: Any, rate_state: Any) -> Any:
        """Of those after t, by Black's formula. Jumps and a random rate make it approximate."""
        picker, dates = np.eye(len(market.spots))[:, self.assets], self.dates[:, None]
        bonds = market.bond(t, rate_state, self.dates, market.forwards.integral(dates)[:, 0])
        total = market.log_variance(dates)[range(len(dates)), self.assets]
        deviation = ops.sqrt(ops.maximum(total - market.log_variance(t) @ picker, LEAST_VARIANCE))
        spots, strikes = ops.maximum(spots, 1e-30), bonds * self.strikes
        score = (ops.log(spots) @ picker - ops.log(strikes)) / deviation + deviation / 2
        above, exercised = ((1 + ops.erf(v * 0.5**0.5)) / 2 for v in (score, score - deviation))
        each = (spots @ picker) * (above * self.calls + self.forwards)
        each -= strikes * (exercised * self.calls + self.forwards)
        return ops.sum(ops.where(t < self.dates, each, 0.0), 1, keepdims=True)


class Swaps:
    """Swaps that pay a fixed rate, and receive one that is set at the start of each period.

    Periods run back from maturity, so the first may be short. Swaps whose dates coincide share a
    schedule, and each schedule needs one number of the state: its next floating coupon.

    Attributes:
        dates: Those of all schedules, with 0, [D].
        fixed: The net amount paid at fixed rates on each, [D].
        floating: The notional that receives each schedule's coupon then, [D, schedules].
        following: Each schedule's first date after each of those, or else that one, [D, schedules].
    """

    def __init__(self, trades: Sequence[Trade]) -> None:
        schedules: dict[tuple, list] = collections.defaultdict(list)
        for period, fixed, notional, maturity in trades:
            count = int(np.ceil(maturity / period * (1 - SAME_DATE)))
            own = np.round(maturity - period * np.arange(count)[::-1], DIGITS)
            schedules[period, own[0]].append((own, fixed, notional))
        every = (own for swaps in schedules.values() for own, *_ in swaps)
        self.dates = dates = np.unique(np.concatenate([[0], *every]))
        self.fixed, self._principal = np.zeros((2, len(dates)))
        self.floating, self.following, self._held = np.zeros((3, len(dates), len(schedules)))
        for k, swaps in enumerate(schedules.values()):
            for own, fixed, notional in swaps:
                places = np.searchsorted(dates, own)
                self.fixed[places] += notional * fixed * np.diff(own, prepend=0)
                self.floating[places, k] += notional
                self._held[: places[-1], k] += notional
                self._principal[places[-1]] += notional
            longest = max((own for own, *_ in swaps), key=len)
            upcoming = np.minimum(np.searchsorted(longest, dates, "right"), len(longest) - 1)
            self.following[:, k] = np.maximum(longest[upcoming], dates)

    def payment(self, t: Any, coupons: Any) -> Any:
        """On one of the dates, [B, 1]."""
        received = ops.sum(self._table(self.floating, t) * coupons, 1, keepdims=True)
        return received - self._table(self.fixed, t)

    def fixings(self, market: Market, t: Any, rate_state: Any, coupons: Any) -> Any:
        """The coupons after the fixings of one of the dates, [B, schedules]."""
        renewed = np.diff(self.following, axis=0, prepend=-1) != 0
        fresh = 1 / self._next_bonds(market, t, rate_state) - 1
        return coupons + self._table(1.0 * (renewed & (self._held != 0)), t) * (fresh - coupons)

    def value(self, market: Market, t: Any, rate_state: Any, coupons: Any) -> Any:
        """Of the payments after t, [B, 1]. A floating leg is worth par on each of its dates."""
        integrals = market.forwards.integral(self.dates[:, None])[:, 0]
        owed = market.bond(t, rate_state, self.dates, integrals) * (self.fixed + self._principal)
        legs = self._table(self._held, t) * (1 + coupons) * self._next_bonds(market, t, rate_state)
        owed = ops.where(t < self.dates, owed, 0.0)
        return ops.sum(legs, 1, keepdims=True) - ops.sum(owed, 1, keepdims=True)

    def _next_bonds(self, market: Market, t: Any, rate_state: Any) -> Any:
        integrals = market.forwards.integral(self.following.reshape(-1, 1))
        tables = self.following, integrals.reshape(self.following.shape)
        return market.bond(t, rate_state, *(self._table(each, t) for each in tables))

    def _table(self, values: Array, t: Any) -> Any:
        return interpolate(self.dates, values, "previous")(t)
