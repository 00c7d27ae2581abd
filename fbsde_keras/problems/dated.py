"""Contracts with payments, fixings and barriers. The default market has Merton's jumps."""

from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, stats

from fbsde_keras.errors import Array, positive, whole
from fbsde_keras.problem.events import Exit, Payment, Reset
from fbsde_keras.problem.interpolate import interpolate
from fbsde_keras.problem.statement import FBSDE, Box
from fbsde_keras.problems.formulas import Merton
from fbsde_keras.problems.jumps import kou_call
from fbsde_keras.problems.lattice import Lattice, LogGrid, Market, evenly
from fbsde_keras.problems.reference import known

ASSET_ONLY = np.array([1.0, 0.0])


def spot_of(x0: Any) -> float:
    return positive("x0", x0.centre if isinstance(x0, Box) else x0)


def asian_call(
    x0: float = 100.0,
    strike: float = 100.0,
    horizon: float = 1.0,
    fixings: int = 12,
    interest: float = 0.05,
    vol: float = 0.2,
    rate: float = 1.0,
    jump_mean: float = -0.1,
    jump_std: float = 0.15,
) -> FBSDE:
    """A call on the geometric mean of its fixings. X is the asset and that mean's logarithm."""
    market, fixings = Market(interest, vol, rate, jump_mean, jump_std), whole("fixings", fixings)
    dates, dynamics = evenly(fixings, horizon), market.dynamics(ASSET_ONLY)
    dynamics["diffusion"] = lambda s: (vol * s.x * ASSET_ONLY)[..., None]
    problem = FBSDE(
        [x0, 0],
        horizon,
        **dynamics,
        terminal=lambda x: ops.relu(ops.exp(x[:, 1]) - strike),
        events=[Reset(dates, lambda s: s.x + ops.log(s.x[:, :1]) / fixings * (1 - ASSET_ONLY))],
    )
    grid = LogGrid(market, x0, horizon)

    def price(t: float, x: Array, order: int = 0) -> Array:
        """Or its derivative in the asset's logarithm. The state is before any fixing at t."""
        left = dates[dates > t + (2 * order - 1) * 1e-9]
        weights, a = np.arange(len(left), 0, -1) / fixings, grid.frequencies
        growth = market.exponent(a * weights) @ np.diff(left, prepend=t)[:, None]
        share = len(left) / fixings
        transform = np.exp(growth - interest * (horizon - t)) * (a * share) ** order
        values = grid.convolve(np.maximum(grid.x - strike, 0), transform)
        return grid.read(values, np.exp(x[:, 1:]) * x[:, :1] ** share)

    def z(t: float, x: Array) -> Array:
        fixed = np.isclose(dates, t, 0, 1e-9).any() * np.log(x[:, :1]) / fixings
        return vol * price(t, x + fixed * (1 - ASSET_ONLY), 1)[..., None]

    return known(problem, y=price, z=z)


def autocall(
    x0: Any = 100.0,
    horizon: float = 2.0,
    dates: int = 8,
    trigger: float = 100.0,
    coupon: float = 8.0,
    protection: float = 70.0,
    interest: float = 0.03,
    vol: float = 0.2,
    rate: float = 1.0,
    jump_mean: float = -0.1,
    jump_std: float = 0.15,
) -> FBSDE:
    """Pays trigger + coupon t on the first date with X >= trigger.

    Otherwise it pays the trigger at the horizon, or X if that is under the protection.
    """
    market = Market(interest, vol, rate, jump_mean, jump_std)
    times = evenly(whole("dates", dates), horizon)
    problem = FBSDE(
        x0,
        horizon,
        **market.dynamics(),
        terminal=lambda x: ops.where(x < protection, x, trigger),
        events=[Exit(times, lambda s: trigger - s.x, lambda s: trigger + coupon * s.t)],
    )
    grid = LogGrid(market, spot_of(x0), horizon)
    terminal = grid.x + grid.above(protection) * (trigger - grid.x)

    def at_date(t: float, x: Array, y: Array) -> Array:
        return y + grid.above(trigger) * (trigger + coupon * t - y)

    return known(problem, **Lattice(market, grid, horizon, terminal, times, at_date).fields)


def barrier_call(
    x0: Any = 100.0,
    strike: float = 100.0,
    barrier: float = 90.0,
    horizon: float = 1.0,
    dates: int | None = None,
    interest: float = 0.05,
    vol: float = 0.2,
    rate: float = 0.0,
    jump_mean: float = -0.1,
    jump_std: float = 0.15,
) -> FBSDE:
    """A down-and-out call, watched on so many dates, or else at every moment.

    At every moment, it has a reference only without jumps, and with barrier <= strike.
    """
    market = Market(interest, vol, rate, jump_mean, jump_std)
    times = None if dates is None else evenly(whole("dates", dates), horizon)
    problem = FBSDE(
        x0,
        horizon,
        **market.dynamics(),
        terminal=lambda x: ops.relu(x - strike),
        events=[Exit(times, lambda s: s.x - barrier)],
    )
    if times is not None:
        grid = LogGrid(market, spot_of(x0), horizon)
        terminal, alive = np.maximum(grid.x - strike, 0), grid.above(barrier)
        lattice = Lattice(market, grid, horizon, terminal, times, lambda t, x, y: alive * y)
        return known(problem, **lattice.fields)
    if rate or barrier > strike:
        return known(problem, lambda: 0.0 if spot_of(x0) <= barrier else None)
    call = Merton(strike, horizon, interest, vol, 0, 0, 0)

    def price(t: float, x: Array) -> Array:
        """The call less its image in the barrier."""
        image = (barrier / x) ** (2 * interest / vol**2 - 1) * call.price(t, barrier**2 / x)
        return np.where(x > barrier, call.price(t, x) - image, 0)

    def z(t: float, x: Array) -> Array:
        return vol * (price(t, x * (1 + 1e-7)) - price(t, x))[..., None] / 1e-7

    return known(problem, y=price, z=z)


def kou_barrier() -> FBSDE:
    """Kou and Wang's (2004) up-and-in call. At the barrier, or beyond it, it pays a plain call."""
    plain = kou_call(100, 100, 1, 0.05, 0.2, 3, 0.3, 50, 25)
    grid = LogGrid(Market(vol=0.22), 100, 1)
    # A put is bounded, and the grid convolves it best. The table is densest near the horizon.
    lefts, prices = np.linspace(1, 0, 41) ** 2, np.geomspace(119, 200, 201)[:, None]

    def exponent(a: Any) -> Any:
        return 0.02 * a**2 + 3 * (0.3 * 50 / (50 - a) + 0.7 * 25 / (25 + a) - 1)

    a = grid.frequencies
    decay = exponent(a) + a * (0.05 - exponent(1)) - 0.05
    puts = grid.read(grid.convolve(np.maximum(100 - grid.x, 0), np.exp(decay * lefts)), prices)
    put = interpolate([1 - lefts, prices[:, 0]], puts.T)

    def call(s: Any) -> Any:
        return put(s.t, s.x) + s.x - 100 * ops.exp(-0.05 * (1 - s.t))

    knock_in = Exit(None, lambda s: 120 - s.x, call)
    problem = FBSDE(
        100, 1, plain.drift, plain.diffusion, plain.jumps, plain.driver, events=[knock_in]
    )
    return known(problem, lambda: 10.05307, accuracy=1e-5)


def swap(
    r0: float = 0.03,
    fixed: float = 0.033,
    horizon: float = 5.0,
    dates: int = 10,
    notional: float = 100.0,
    speed: float = 0.3,
    level: float = 0.04,
    vol: float = 0.012,
    default_rate: float = 0.02,
    loss: float = 0.6,
) -> FBSDE:
    """Y = (value, CVA) of a swap that receives Vasicek's short rate, set in arrears."""
    times = evenly(whole("dates", dates), horizon)
    accrual = notional * times[0]

    def driver(s: Any) -> Any:
        value, cva = s.y[:, :1], s.y[:, 1:]
        lost = default_rate * (loss * ops.relu(value) - cva)
        return ops.concatenate([-s.x * value, lost - s.x * cva], 1)

    problem = FBSDE(
        r0,
        horizon,
        lambda s: speed * (level - s.x),
        vol,
        driver=driver,
        terminal=[0, 0],
        events=[Payment(times, lambda s: accrual * (s.x - fixed) * ASSET_ONLY)],
    )

    def bond_and_forward(left: Any, r: Any) -> tuple[Array, Array]:
        duration = -np.expm1(-speed * left) / speed
        mean = level * left + (r - level) * duration
        variance = (vol / speed) ** 2 * (left - duration - speed * duration**2 / 2)
        forward = r + (level - r) * speed * duration - (vol * duration) ** 2 / 2
        return np.exp(variance / 2 - mean), forward

    def value(t: float, r: Array) -> Array:
        bonds, forwards = bond_and_forward(times[times > t] - t, r[:, None])
        return accrual * (bonds * (forwards - fixed)).sum(1)

    def loss_rate(t: float) -> float:
        """Under the forward measure of t, r is normal around its forward."""
        bond, forward = bond_and_forward(t, r0)
        deviation = vol * np.sqrt(-np.expm1(-2 * speed * t) / (2 * speed))
        scores = np.linspace(-8, 8, 4001)
        exposure = np.maximum(value(t, forward + deviation * scores), 0) * stats.norm.pdf(scores)
        return (
            bond * loss * default_rate * np.exp(-default_rate * t) * np.trapezoid(exposure, scores)
        )

    def y0() -> list[float]:
        periods = zip(times - times[0], times, strict=True)
        cva = sum(integrate.fixed_quad(np.vectorize(loss_rate), *ends, n=24)[0] for ends in periods)
        return [value(0, np.array([r0]))[0], cva]

    return known(problem, y0)
