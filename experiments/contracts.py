"""Families of contracts with known values, from which `make validate` draws at random.

As in `families`, each takes a generator and the unit of money.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

import fbsde_keras as fk
from experiments.families import Random, log_uniform
from fbsde_keras import problems
from fbsde_keras.errors import Array
from fbsde_keras.problems.lattice import Lattice, LogGrid, Market
from fbsde_keras.problems.reference import known


def market_of(random: Random) -> Market:
    """Half of them have jumps."""
    rate = log_uniform(random, 0.2, 3) * random.integers(2)
    law = random.uniform(-0.25, 0.05), random.uniform(0.05, 0.2)
    return Market(random.uniform(-0.01, 0.08), random.uniform(0.12, 0.45), rate, *law)


def odd_dates(random: Random, horizon: float, most: int) -> Array:
    """Unevenly spaced and in no order. Any of 0 and the horizon may be among them."""
    ends = np.array([0, horizon])[random.integers(2, size=2, dtype=bool)]
    return np.append(random.uniform(0, horizon, random.integers(2, most)), ends)


def bermudan(random: Random, unit: float) -> fk.FBSDE:
    """A put or a call, with no payoff but that of exercise, on an asset with a dividend yield."""
    horizon, side = log_uniform(random, 0.2, 5), random.choice([-1, 1])
    market = Market(**vars(market_of(random)) | {"dividend": random.uniform(0, 0.08)})
    dates, strike = odd_dates(random, horizon, 30), unit * random.uniform(0.85, 1.15)
    events = [fk.Exercise(dates, lambda s: side * (s.x - strike))]
    problem = fk.FBSDE(unit, horizon, **market.dynamics(), events=events)
    grid = LogGrid(market, unit, horizon)

    def at_date(t: float, x: Array, y: Array) -> Array:
        return np.maximum(y, side * (x - strike))

    return known(problem, **Lattice(market, grid, horizon, 0 * grid.x, dates, at_date).fields)


def american(random: Random, unit: float) -> fk.FBSDE:
    market, horizon = market_of(random), log_uniform(random, 0.1, 3)
    strike = unit * random.uniform(0.9, 1.2)
    return problems.american_put(unit, strike, horizon, **vars(market))


def barrier(random: Random, unit: float) -> fk.FBSDE:
    """A down-and-out call, watched at every moment or, in any market, on up to 100 dates."""
    market, horizon = vars(market_of(random)), log_uniform(random, 0.1, 3)
    del market["dividend"]
    level = unit * np.exp(-random.uniform(0.1, 1.5) * market["vol"] * horizon**0.5)
    strike = max(level, unit * random.uniform(0.85, 1.1))
    dates = int(random.integers(3, 100)) if market["rate"] else None
    return problems.barrier_call(unit, strike, level, horizon, dates, **market)


def asian(random: Random, unit: float) -> fk.FBSDE:
    market, horizon = vars(market_of(random)), log_uniform(random, 0.2, 3)
    del market["dividend"]
    strike, fixings = unit * random.uniform(0.85, 1.1), int(log_uniform(random, 2, 100))
    return problems.asian_call(unit, strike, horizon, fixings, **market)


def callable_note(random: Random, unit: float) -> fk.FBSDE:
    """A convertible with coupons, a call, and a knock-out, each on dates of its own."""
    market, horizon = market_of(random), log_uniform(random, 0.5, 5)
    coupons, calls, puts, looks = (odd_dates(random, horizon, 8) for _ in range(4))
    coupon, level = unit * random.uniform(0, 0.03), unit * random.uniform(0.5, 0.85)
    redemption, share = unit * random.uniform(1.05, 1.3), random.uniform(0.7, 1)
    events = [
        fk.Exit(looks, lambda s: s.x - level, lambda s: s.x / 2),
        fk.Payment(coupons, coupon),
        fk.Exercise(puts, lambda s: share * s.x),
        fk.Exercise(calls, lambda s: ops.maximum(redemption, share * s.x), by="issuer"),
    ]
    terminal: Any = lambda x: ops.maximum(unit, share * x)  # noqa: E731
    problem = fk.FBSDE(unit, horizon, **market.dynamics(), terminal=terminal, events=events)
    grid = LogGrid(market, unit, horizon)

    def at_date(t: float, x: Array, y: Array) -> Array:
        y = np.minimum(y, np.maximum(redemption, share * x)) if t in calls else y
        y = (np.maximum(y, share * x) if t in puts else y) + coupon * (t in coupons)
        return x / 2 + grid.above(level) * (y - x / 2) if t in looks else y

    dates, last = np.concatenate([coupons, calls, puts, looks]), np.maximum(unit, share * grid.x)
    return known(problem, **Lattice(market, grid, horizon, last, dates, at_date).fields)


def swing(random: Random, unit: float) -> fk.FBSDE:
    market, horizon = market_of(random), log_uniform(random, 0.2, 2)
    strike, dates = unit * random.uniform(0.95, 1.15), int(random.integers(4, 25))
    return problems.swing(unit, strike, horizon, dates, 3, market.interest, market.vol, market.rate)


FAMILIES: list[Callable[[Random, float], fk.FBSDE]] = [
    bermudan,
    american,
    barrier,
    asian,
    callable_note,
    swing,
]
