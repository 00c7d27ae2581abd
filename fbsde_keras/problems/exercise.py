"""Contracts with early exercise."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from fbsde_keras.errors import Array, whole
from fbsde_keras.problem.events import Exercise, Payment, Reset
from fbsde_keras.problem.statement import FBSDE
from fbsde_keras.problems.dated import spot_of
from fbsde_keras.problems.lattice import Lattice, LogGrid, Market, evenly
from fbsde_keras.problems.reference import known
from fbsde_keras.problems.square_root import heston_call

# A Bermudan's value tends to the American's at first order in the time between its dates.
# Extrapolating from this many and twice as many leaves about 2 parts in 10^5.
AMERICAN_DATES, AMERICAN_ACCURACY = 448, 5e-5
# The 95% intervals of Becker, Cheridito and Jentzen (2019), by dimension. At 2, a lattice's value.
MAX_CALL = {
    2: (13.9015, 13.9025),
    5: (26.138, 26.174),
    10: (38.300, 38.367),
    50: (69.560, 69.945),
    100: (83.357, 83.862),
    500: (116.210, 116.685),
}
REVERSE_CONVERTIBLE = (94.837, 94.894)


def bermudan_put(
    x0: Any = 36.0,
    strike: float = 40.0,
    horizon: float = 1.0,
    dates: int = 50,
    interest: float = 0.06,
    vol: float = 0.2,
    rate: float = 0.0,
    jump_mean: float = -0.1,
    jump_std: float = 0.15,
    d: int = 1,
) -> FBSDE:
    """A Bermudan put on the geometric mean of d assets, with independent W and common jumps."""
    market, d = Market(interest, vol, rate, jump_mean, jump_std), whole("d", d)
    times = evenly(whole("dates", dates), horizon)

    def put(x: Any) -> Any:
        return ops.relu(strike - (x if d == 1 else ops.exp(ops.mean(ops.log(x), -1))))

    start = x0 if d == 1 else np.full(d, x0)
    events = [Exercise(times, lambda s: put(s.x))]
    problem = FBSDE(start, horizon, **market.dynamics(), terminal=put, events=events)
    # The geometric mean is one such asset, with less volatility and a dividend.
    mean = dataclasses.replace(market, vol=vol / d**0.5, dividend=vol**2 * (1 - 1 / d) / 2)
    lattice = _exercised(mean, spot_of(x0), horizon, times, lambda x: np.maximum(strike - x, 0))
    if d == 1:
        return known(problem, **lattice.fields)

    def at_mean(field: Callable[[float, Array], Array]) -> Callable[[float, Array], Array]:
        return lambda t, x: field(t, np.exp(np.log(x).mean(1, keepdims=True)))

    z = at_mean(lambda t, x: np.tile(lattice.z(t, x) / d**0.5, d))
    return known(problem, y=at_mean(lattice.y), z=z, r=at_mean(lattice.r) if rate else None)


def american_put(
    x0: Any = 100.0,
    strike: float = 100.0,
    horizon: float = 0.25,
    interest: float = 0.05,
    vol: float = 0.15,
    rate: float = 0.1,
    jump_mean: float = -0.9,
    jump_std: float = 0.45,
    dividend: float = 0.0,
) -> FBSDE:
    """A put that may be exercised at every moment, under Merton's jumps."""
    market = Market(interest, vol, rate, jump_mean, jump_std, dividend)
    return _american(market, x0, strike, horizon, -1)


def american_call(
    x0: Any = 2900.0,
    strike: float = 2800.0,
    horizon: float = 28 / 365,
    interest: float = 0.0,
    vol: float = 0.2,
    drop: float = 40.0,
    drop_date: float = 27 / 365,
) -> FBSDE:
    """A call that may be exercised at every moment, on an asset that drops by a dividend."""
    return _american(Market(interest, vol), x0, strike, horizon, 1, drop, drop_date)


def heston_american_put() -> FBSDE:
    """Ikonen and Toivanen's American put under Heston's model."""
    call = heston_call(10, 10, 0.25, 0.1, v0=0.0625, theta=0.16, kappa=5, xi=0.9, rho=0.1)

    def put(x: Any) -> Any:
        return ops.relu(10 - x[:, 0])

    events = [Exercise(None, lambda s: put(s.x))]
    problem = FBSDE(
        call.x0, 0.25, call.drift, call.diffusion, None, call.driver, put, events=events
    )
    return known(problem, lambda: 0.5200, accuracy=1e-4)


def max_call(d: int = 5) -> FBSDE:
    """A Bermudan call on the best of d independent assets (Becker, Cheridito and Jentzen)."""

    def call(x: Any) -> Any:
        return ops.relu(ops.max(x, -1) - 100)

    problem = FBSDE(
        np.full(whole("d", d), 100),
        3,
        **Market(0.05, 0.2, dividend=0.1).dynamics(),
        terminal=call,
        events=[Exercise(evenly(9, 3), lambda s: call(s.x))],
    )
    return _published(problem, MAX_CALL[d]) if d in MAX_CALL else known(problem, lambda: None)


def reverse_convertible(callable: bool = True) -> FBSDE:
    """A callable note on the worst of five assets, with a daily barrier (the same authors).

    X is the assets, and a flag that is 1 once any of them has closed at or under 70.
    """
    assets, months = np.array([1.0] * 5 + [0]), evenly(12, 1)
    mixing = 0.2 * np.vstack([np.linalg.cholesky(0.6 + 0.4 * np.eye(5)), np.zeros(5)])

    def worst(x: Any) -> Any:
        return ops.min(x[:, :5], -1, keepdims=True)

    def close(s: Any) -> Any:
        return ops.concatenate([s.x[:, :5], ops.where(worst(s.x) <= 70, 1.0, s.x[:, 5:])], 1)

    problem = FBSDE(
        100 * assets,
        1,
        diffusion=lambda s: s.x[..., None] * mixing,
        terminal=lambda x: 100 - x[:, 5:] * ops.relu(100 - worst(x)),
        events=[
            Reset(0.5, lambda s: s.x * (1 - 0.05 * assets)),
            Reset(evenly(252, 1), close),
            Payment(months, 7 / 12),
            *[Exercise(months[:-1], 100, by="issuer")] * callable,
        ],
    )
    return _published(problem, REVERSE_CONVERTIBLE if callable else (105.52, 105.54))


def swing(
    x0: Any = 100.0,
    strike: float = 100.0,
    horizon: float = 1.0,
    dates: int = 12,
    rights: int = 3,
    interest: float = 0.05,
    vol: float = 0.3,
    rate: float = 0.0,
) -> FBSDE:
    """Rights to sell at the strike, one a date at most. Y[k] is the value of k + 1 rights."""
    market, times = Market(interest, vol, rate), evenly(whole("dates", dates), horizon)
    one_fewer = np.eye(whole("rights", rights), k=1)
    use_one = Exercise(times, lambda s: strike - s.x + s.y @ one_fewer)
    problem = FBSDE(x0, horizon, **market.dynamics(), terminal=np.zeros(rights), events=[use_one])
    grid = LogGrid(market, spot_of(x0), horizon)

    def at_date(t: float, x: Array, y: Array) -> Array:
        return np.maximum(y, strike - x + y @ one_fewer)

    terminal = np.zeros((len(grid.x), rights))
    return known(problem, **Lattice(market, grid, horizon, terminal, times, at_date).fields)


def _published(problem: FBSDE, interval: tuple[float, float]) -> FBSDE:
    low, high = interval
    return known(problem, lambda: (low + high) / 2, accuracy=(high - low) / (high + low))


def _exercised(
    market: Market,
    spot: float,
    horizon: float,
    dates: Array,
    payoff: Callable[[Array], Array],
    drops: dict[float, float] | None = None,
) -> Lattice:
    """On a date in `drops`, the asset falls by so much just after the chance to exercise."""
    grid, drops = LogGrid(market, spot, horizon), drops or {}

    def at_date(t: float, x: Array, y: Array) -> Array:
        return np.maximum(grid.read(y, x - drops[t]) if t in drops else y, payoff(x))

    return Lattice(market, grid, horizon, payoff(grid.x), np.union1d(dates, list(drops)), at_date)


def _american(
    market: Market,
    x0: Any,
    strike: float,
    horizon: float,
    side: int,
    drop: float = 0.0,
    drop_date: float = 0.0,
) -> FBSDE:
    """`side` is 1 for a call and -1 for a put."""

    def payoff(x: Any) -> Any:
        return ops.relu(side * (x - strike))

    events: list[Any] = [Exercise(None, lambda s: payoff(s.x))]
    events += [Reset(drop_date, lambda s: s.x - drop)] if drop else []
    problem = FBSDE(x0, horizon, **market.dynamics(), terminal=payoff, events=events)
    spot, drops = spot_of(x0), {drop_date: drop} if drop else {}

    def lattice(count: int) -> Lattice:
        dates = np.linspace(0, horizon, count + 1)
        return _exercised(
            market, spot, horizon, dates, lambda x: np.maximum(side * (x - strike), 0), drops
        )

    if not (market.vol or market.rate or drop):
        times = np.linspace(0, horizon, 10_001)
        gains = side * (
            spot * np.exp(-market.dividend * times) - strike * np.exp(-market.interest * times)
        )
        return known(problem, lambda: max(0, gains.max()))
    coarse, fine = lattice(AMERICAN_DATES), lattice(2 * AMERICAN_DATES)
    fields: dict[str, Any] = fine.fields | {"y": lambda t, x: 2 * fine.y(t, x) - coarse.y(t, x)}
    return known(problem, **fields, accuracy=AMERICAN_ACCURACY)
