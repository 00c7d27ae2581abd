"""Value adjustments of a netting set, as components of one FBSDE."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops
from scipy import integrate, stats

from fbsde_keras.errors import Array, finite_array, positive, vector
from fbsde_keras.problem.events import SAME_DATE, Event, Payment, Reset
from fbsde_keras.problem.statement import FBSDE, Jumps
from fbsde_keras.problems.book import Options, Swaps, Trade, split_trades
from fbsde_keras.problems.formulas import Merton
from fbsde_keras.problems.market import Curve, Market, correlations
from fbsde_keras.problems.reference import known

CLEAN = np.array([1.0, 0, 0, 0])


def xva(
    trades: Sequence[Trade] = (("call", 0, 100.0, 1.0),),
    spots: Any = 100.0,
    vols: Any = 0.2,
    correlation: Any = 0.0,
    horizon: float = 1.0,
    interest: Any = 0.05,
    default_rate: Any = 0.02,
    own_default_rate: Any = 0.0,
    recovery: float = 0.4,
    own_recovery: float = 0.4,
    borrowing_spread: Any = 0.0,
    lending_spread: Any = 0.0,
    rate_vol: float = 0.0,
    rate_speed: float = 0.05,
    jump_rate: float = 0.0,
    jump_mean: float = -0.1,
    jump_std: float = 0.15,
) -> FBSDE:
    """Y = (clean value, CVA, DVA, FVA), with close-out at the clean value on the first default.

    The netting set is worth clean - CVA + DVA - FVA. X is the assets; the indicators of the
    counterparty's default and of ours; the short rate's state, if that is random; and the next
    floating coupon of each schedule of swaps. The problem ends with the last trade.

    `vols`, `interest`, the default rates and the spreads may be step curves, as mappings
    {time: value from then on}.

    Args:
        trades: Tuples (kind, asset, strike, quantity, maturity), with the kind "call", "put" or
            "forward"; or ("swap", period, fixed rate, notional, maturity), which pays fixed.
        spots: None for a book of swaps alone.
        correlation: One number for every pair of assets, or their matrix. One more row and column
            are the short rate's.
        horizon: The maturity of trades that state none.
        interest: Today's instantaneous forward rate.
        default_rate, own_default_rate: Also functions of the assets [B, assets] that give [B] or
            [B, 1]. A rate that rises with the exposure is wrong-way risk.
        borrowing_spread, lending_spread: Over the short rate, to fund a positive value and on the
            cash from a negative one.
        rate_vol, rate_speed: Hull and White's volatility and mean reversion.
        jump_rate, jump_mean, jump_std: Each asset's own jumps, normal in the logarithm.
    """
    spots = np.zeros(0) if spots is None else vector("spots", spots)
    vols, rate_vol = Curve("vols", vols, len(spots)), positive("rate_vol", rate_vol, True)
    for name, share in (("recovery", recovery), ("own_recovery", own_recovery)):
        if positive(name, share, True) > 1:
            raise ValueError(f"{name} must be a fraction in [0, 1]; got {share}.")
    jumps = (
        positive("jump_rate", jump_rate, True),
        finite_array("jump_mean", jump_mean).item(),
        positive("jump_std", jump_std, True),
    )
    matrix, forwards = (
        correlations(correlation, len(spots), rate_vol > 0),
        Curve("interest", interest),
    )
    market = Market(
        spots, vols, matrix, forwards, rate_vol, positive("rate_speed", rate_speed), jumps
    )
    book = _Book(market, *split_trades(trades, len(spots), positive("horizon", horizon)))
    given = {"default_rate": default_rate, "own_default_rate": own_default_rate}
    hazards = [rate if callable(rate) else Curve(name, rate) for name, rate in given.items()]
    spreads = Curve("borrowing_spread", borrowing_spread), Curve("lending_spread", lending_spread)
    d, losses = len(spots), 1 - np.array([recovery, own_recovery])

    def alive(s: Any) -> Any:
        return (1 - s.x[:, d : d + 1]) * (1 - s.x[:, d + 1 : d + 2])

    def rates(s: Any) -> Any:
        given = (r(s.t if isinstance(r, Curve) else s.x[:, :d]) for r in hazards)
        columns = [alive(s) * (ops.reshape(r, (-1, 1)) if ops.is_tensor(r) else r) for r in given]
        return ops.concatenate(columns, 1)

    def driver(s: Any) -> Any:
        clean, cva, dva, fva = ops.split(s.y, 4, 1)
        theirs, ours = ops.split(rates(s), 2, 1)
        funded, (borrowing, lending) = clean - cva + dva - fva, (each(s.t) for each in spreads)
        flows = [
            0 * clean,
            theirs * losses[0] * ops.relu(clean),
            ours * losses[1] * ops.relu(-clean),
            alive(s) * (ops.relu(funded) * borrowing - ops.relu(-funded) * lending),
        ]
        return ops.concatenate(flows, 1) - s.y * book.short_rate(s)

    defaults = Jumps(rates, np.eye(len(book.x0))[:, d : d + 2], compensated=False)
    problem = FBSDE(
        x0=book.x0,
        horizon=book.horizon,
        drift=book.drift,
        diffusion=book.diffusion if len(matrix) else None,
        jumps=[defaults, *book.price_jumps],
        driver=driver,
        terminal=book.terminal,
        events=book.events,
        guess=book.clean_value,
        exact=not (book.options and book.options.calls.any() and (rate_vol or jump_rate)),
    )
    curves = [vols, forwards, *hazards, *spreads]
    flat = all(isinstance(curve, Curve) and curve.is_flat for curve in curves)
    plain = flat and d == 1 and not (book.events or rate_vol or jump_rate)
    if plain and not any(each.values.any() for each in spreads):
        return known(
            problem, lambda: _by_quadrature(book, [default_rate, own_default_rate], losses)
        )
    return known(problem, lambda: None)


def cva(kind: str = "call", strike: float = 100.0, default_rate: float = 0.02) -> FBSDE:
    """`xva` for one call, put or forward, when only the counterparty can default."""
    return xva([(kind, 0, strike, 1.0)], default_rate=default_rate)


class _Book:
    """The state of a market and its trades, with its dynamics and the trades' events."""

    def __init__(self, market: Market, options: Options | None, swaps: Swaps | None) -> None:
        self.market, self.options, self.swaps = market, options, swaps
        self.horizon = max(each.dates.max() for each in (options, swaps) if each)
        self._rate = len(market.spots) + 2  # The place of the short rate's state, if there is one.
        self._coupons = self._rate + bool(market.rate_vol)
        self.x0 = np.pad(market.spots, (0, self._coupons - len(market.spots)))
        if swaps:
            zero = tf.zeros([1, 1], tf.float64)
            self.x0 = np.append(self.x0, swaps.fixings(market, zero, zero, zero))
        self._is_asset = np.arange(len(self.x0)) < len(market.spots)
        self._is_rate = (np.arange(len(self.x0)) == self._rate) & bool(market.rate_vol)

    def short_rate(self, s: Any) -> Any:
        return self.market.short_rate(s.t, self._rate_state(s.x))

    def drift(self, s: Any) -> Any:
        return s.x * (self.short_rate(s) * self._is_asset - self.market.rate_speed * self._is_rate)

    def diffusion(self, s: Any) -> Any:
        market, assets = self.market, len(self.market.spots)
        loading = np.zeros((len(self.x0), len(market.correlation)))
        loading[self._is_asset | self._is_rate] = np.linalg.cholesky(market.correlation)
        vols = market.vols(s.t) * np.ones(assets) @ np.eye(assets, len(self.x0))
        return (s.x * vols + market.rate_vol * self._is_rate)[:, :, None] * loading

    @property
    def price_jumps(self) -> list[Jumps]:
        (rate, mean, deviation), assets = self.market.jumps, len(self.market.spots)
        if not (rate and assets):
            return []

        def size(s: Any, w: Any) -> Any:
            return (s.x[:, :assets] * ops.expm1(w))[:, None, :] * np.eye(len(self.x0), assets)

        return [Jumps([rate] * assets, size, stats.norm(mean, deviation) if deviation else [mean])]

    def terminal(self, x: Any) -> Any:
        if not self.options:
            return 0 * x[:, :1] * CLEAN
        return self.options.payoff(x, self._are_last(self.options.dates)) * CLEAN

    @property
    def events(self) -> list[Event]:
        options, swaps, found = self.options, self.swaps, list[Event]()
        if options and (early := ~self._are_last(options.dates)).any():
            # Dates that are within rounding of each other are one date.
            def expiring(s: Any) -> Any:
                due = ops.abs(s.t - options.dates) <= 2 * SAME_DATE * self.horizon
                return options.payoff(s.x, ops.cast(due, s.x.dtype) * early) * CLEAN

            found.append(Payment(np.unique(options.dates[early]), expiring))
        if swaps:

            def fixed(s: Any) -> Any:
                kept, coupons = s.x[:, : self._coupons], s.x[:, self._coupons :]
                fixings = swaps.fixings(self.market, s.t, self._rate_state(s.x), coupons)
                return ops.concatenate([kept, fixings], 1)

            dates = swaps.dates[1:]
            found.append(
                Payment(dates, lambda s: swaps.payment(s.t, s.x[:, self._coupons :]) * CLEAN)
            )
            found.append(Reset(dates, fixed))
        return found

    def clean_value(self, s: Any) -> Any:
        market, state, value = self.market, self._rate_state(s.x), 0
        if self.options:
            value += self.options.value(market, s.t, s.x[:, : len(market.spots)], state)
        if self.swaps:
            value += self.swaps.value(market, s.t, state, s.x[:, self._coupons :])
        return value * CLEAN

    def _rate_state(self, x: Any) -> Any:
        return x[:, self._rate : self._coupons]

    def _are_last(self, dates: Array) -> Array:
        return dates >= self.horizon * (1 - SAME_DATE)


def _by_quadrature(book: _Book, hazards: list[float], losses: Array) -> Array:
    """Y0 for options of one maturity on one asset, with constant rates and no funding costs."""
    assert book.options is not None
    market, horizon, strikes = book.market, book.horizon, book.options.strikes
    calls, forwards = book.options.calls, book.options.forwards
    spot, vol, interest = (
        v.item() for v in (market.spots, market.vols.values, market.forwards.values)
    )
    options = [Merton(strike, horizon, interest, vol, 0, 0, 0) for strike in strikes]
    scores = np.linspace(-8, 8, 4001)
    density = np.exp(-(scores**2) / 2) / np.exp(-(scores**2) / 2).sum()

    def clean(t: float) -> Array:
        x = spot * np.exp((interest - vol**2 / 2) * t + vol * np.sqrt(t) * scores)
        linear = (x[:, None] - strikes * np.exp(interest * (t - horizon))) @ forwards
        return linear + calls @ np.array([option.price(t, x) for option in options])

    def exposures(t: float) -> Array:
        discount = np.exp(-(interest + sum(hazards)) * t)
        return discount * np.maximum(np.outer([1, -1], clean(t)), 0) @ density

    exposed = integrate.quad_vec(exposures, 0, horizon, epsrel=1e-7)[0]
    return np.array([clean(0)[0], *(hazards * losses * exposed), 0])
