"""Problems with jumps. Assets are risk-neutral, and a mark w multiplies the price by e^w."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, special, stats

from fbsde_keras.errors import Array, positive, whole
from fbsde_keras.problem.statement import FBSDE, Jumps
from fbsde_keras.problems.formulas import Merton, levy_call
from fbsde_keras.problems.reference import known


def proportional(s: Any, w: Any) -> Any:
    return s.x * ops.expm1(w)


def _call(
    x0: Any,
    strike: float,
    horizon: float,
    interest: float,
    vol: float,
    jumps: Jumps,
    drift: Any = None,
) -> FBSDE:
    strike = positive("strike", strike)
    return FBSDE(
        x0=x0,
        horizon=horizon,
        drift=drift or (lambda s: interest * s.x),
        diffusion=(lambda s: vol * s.x) if vol else None,
        jumps=jumps,
        driver=lambda s: -interest * s.y,
        terminal=lambda x: ops.relu(ops.mean(x, axis=-1) - strike),
    )


def merton_call(
    x0: Any = 1.0,
    strike: float = 0.9,
    horizon: float = 1.0,
    interest: float = 0.05,
    vol: float = 0.25,
    rate: float = 0.3,
    jump_mean: float = 0.5,
    jump_std: float = 0.25,
) -> FBSDE:
    """A call under Merton's jump diffusion. x0 may be a Box."""
    jumps = Jumps(rate, proportional, stats.norm(jump_mean, jump_std))
    problem = _call(x0, strike, horizon, interest, vol, jumps)
    exact = Merton(strike, horizon, interest, vol, rate, jump_mean, jump_std)
    return known(problem, y=exact.price, z=exact.z, r=exact.r)


def merton_basket(
    d: int = 5,
    strike: float = 0.9,
    horizon: float = 1.0,
    interest: float = 0.05,
    vol: float = 0.25,
    rate: float = 0.3,
    jump_mean: float = 0.5,
    jump_std: float = 0.25,
) -> FBSDE:
    """A call on the mean of d independent Merton assets that start at 1."""
    d = whole("d", d)
    jumps = Jumps(np.full(d, rate), proportional, stats.norm(jump_mean, jump_std))
    problem = _call(np.ones(d), strike, horizon, interest, vol, jumps)
    exact = Merton(strike, horizon, interest, vol, rate, jump_mean, jump_std)
    return known(problem, lambda: exact.basket_price(1.0, d))


def crash_basket(
    d: int = 5,
    spot: float = 100.0,
    strike: float = 100.0,
    horizon: float = 1.0,
    interest: float = 0.05,
    vol: float = 0.2,
    rate: float = 1.0,
    jump_mean: float = -0.1,
    jump_std: float = 0.2,
    correlation: float = 0.5,
) -> FBSDE:
    """A call on the geometric mean of d assets, which one crash moves each by its own amount."""
    d, spot, strike = whole("d", d), positive("spot", spot), positive("strike", strike)
    if not -1 / max(1, d - 1) <= correlation <= 1:
        raise ValueError(f"correlation must be from -1 / (d - 1) to 1; got {correlation!r}.")
    covariance = jump_std**2 * (correlation + (1 - correlation) * np.eye(d))
    marks = stats.multivariate_normal(np.full(d, jump_mean), covariance, allow_singular=True)
    problem = FBSDE(
        x0=np.full(d, spot),
        horizon=horizon,
        drift=lambda s: interest * s.x,
        diffusion=lambda s: vol * s.x,
        jumps=Jumps(rate, lambda s, w: s.x * ops.expm1(w[:, 0]), marks),
        driver=lambda s: -interest * s.y,
        terminal=lambda x: ops.relu(spot * ops.exp(ops.mean(_log(x / spot), axis=-1)) - strike),
    )
    # The mean is a Merton asset too, which grows more slowly than the others by this yield.
    spread = np.sqrt(max(covariance.mean(), 0))
    exact = Merton(strike, horizon, interest, vol / d**0.5, rate, jump_mean, spread)
    lag = vol**2 * (1 - 1 / d) / 2 + rate * (np.exp(jump_mean + jump_std**2 / 2) - exact.growth)

    def asset(t: float, x: Array) -> Array:
        return np.exp(np.log(x).mean(1, keepdims=True) - lag * (horizon - t))

    def r(t: float, x: Array, w: Array | None = None) -> Array:
        return exact.r(t, asset(t, x), None if w is None else np.mean(w, -1))

    return known(
        problem,
        y=lambda t, x: exact.price(t, asset(t, x)),
        z=lambda t, x: np.repeat(exact.z(t, asset(t, x)) / d**0.5, d, 2),
        r=r,
    )


def _log(ratio: Any) -> Any:
    """Euler's step can take a price below zero, where it counts as next to nothing."""
    return ops.log(ops.maximum(ratio, 1e-12))


def kou_call(
    x0: float = 100.0,
    strike: float = 98.0,
    horizon: float = 0.5,
    interest: float = 0.05,
    vol: float = 0.16,
    rate: float = 1.0,
    up_share: float = 0.4,
    up_decay: float = 10.0,
    down_decay: float = 5.0,
) -> FBSDE:
    """A call under Kou's double-exponential jumps."""
    unit = stats.make_distribution(stats.expon)()
    marks = stats.Mixture([unit / up_decay, -unit / down_decay], weights=[up_share, 1 - up_share])

    def exponent(a: complex) -> complex:
        up, down = up_decay / (up_decay - a), down_decay / (down_decay + a)
        return vol**2 * a**2 / 2 + rate * (up_share * up + (1 - up_share) * down - 1)

    problem = _call(x0, strike, horizon, interest, vol, Jumps(rate, proportional, marks))
    return known(problem, lambda: levy_call(exponent, x0, strike, horizon, interest))


def coupled_merton(
    coupling: float = 0.1,
    strike: float = 0.9,
    horizon: float = 1.0,
    interest: float = 0.1,
    vol: float = 0.3,
    rate: float = 3.0,
    jump_std: float = 0.2,
) -> FBSDE:
    """A Merton call whose asset drifts with Y's distance from the true price (Alasseur et al.)."""
    exact = Merton(strike, horizon, interest, vol, rate, 0.0, jump_std)
    counts, growth = exact.counts, float(exact.growth)

    def price(t: Any, x: Any) -> Any:
        left = ops.maximum(horizon - t, 1e-8)
        spread = ops.sqrt(vol**2 * left + counts * jump_std**2)
        carry = (interest - rate * (growth - 1)) * left + counts * np.log(growth)
        upper = (ops.log(ops.maximum(x, 1e-12) / strike) + carry) / spread + spread / 2
        mean = rate * growth * left
        weights = ops.exp(ops.log(mean) * counts - mean - special.gammaln(counts + 1))
        stock, cash = (1 + ops.erf(v * 0.5**0.5) for v in (upper, upper - spread))
        return ops.sum(weights * (x * stock - strike * ops.exp(-carry) * cash), 1, True) / 2

    def drift(s: Any) -> Any:
        return interest * s.x + coupling * ops.abs(s.y - price(s.t, s.x))

    jumps = Jumps(rate, proportional, stats.norm(0, jump_std))
    problem = _call(1.0, strike, horizon, interest, vol, jumps, drift)
    return known(problem, y=exact.price, z=exact.z, r=exact.r)


def _tempered_call(
    c: float, g: float, m: float, y: float, exponent: Callable[[complex], complex], *terms: float
) -> FBSDE:
    def density(w: Array) -> Array:
        return c * np.exp(np.where(w < 0, g * w, -m * w)) / np.abs(w) ** (1 + y)

    strike, horizon, interest = terms
    problem = _call(1.0, strike, horizon, interest, 0.0, Jumps.from_levy(density, proportional))
    return known(problem, lambda: levy_call(exponent, 1.0, strike, horizon, interest))


def variance_gamma_call(
    strike: float = 1.0,
    horizon: float = 1.0,
    interest: float = 0.1,
    theta: float = -0.1,
    kappa: float = 0.1,
    sigma: float = 0.2,
) -> FBSDE:
    """A call on a variance gamma asset that starts at 1."""
    decay, skew = np.sqrt(theta**2 + 2 * sigma**2 / kappa) / sigma**2, theta / sigma**2

    def exponent(a: complex) -> complex:
        return -np.log(1 - kappa * (theta * a + sigma**2 * a**2 / 2)) / kappa

    return _tempered_call(
        1 / kappa, decay + skew, decay - skew, 0, exponent, strike, horizon, interest
    )


def cgmy_call(
    strike: float = 0.9,
    horizon: float = 1.0,
    interest: float = 0.04,
    c: float = 0.15,
    g: float = 13.0,
    m: float = 14.0,
    y: float = 0.6,
) -> FBSDE:
    """A call on a CGMY asset that starts at 1."""

    def exponent(a: complex) -> complex:
        return c * special.gamma(-y) * ((m - a) ** y - m**y + (g + a) ** y - g**y)

    return _tempered_call(c, g, m, y, exponent, strike, horizon, interest)


def self_exciting(x0: float = 2.0, horizon: float = 1.0, reversion: float = 3.0) -> FBSDE:
    """E exp(-X_T / 2) for an intensity that jumps by 1 at its own rate."""
    problem = FBSDE(
        x0=x0,
        horizon=horizon,
        drift=lambda s: reversion * (1 - s.x),
        jumps=Jumps(lambda s: s.x, 1.0, compensated=False),
        terminal=lambda x: ops.exp(-x / 2),
    )
    # Y = exp(a + b x), with a and b functions of the time that is left.
    affine = integrate.solve_ivp(
        lambda _, v: [reversion * v[1], np.expm1(v[1]) - reversion * v[1]],
        (0, horizon),
        [0, -0.5],
        dense_output=True,
        rtol=1e-10,
        atol=1e-12,
    ).sol

    def y(t: float, x: Array) -> Array:
        a, b = affine(horizon - t)
        return np.exp(a + b * x)

    return known(problem, y=y, r=lambda t, x, w=None: (y(t, x + 1) - y(t, x))[..., None])


def jump_driver(z_weight: float = 0.3, r_weight: float = 0.2, horizon: float = 1.0) -> FBSDE:
    """A driver that is linear in Z and R, so that Y0 is right only if they are."""
    problem = FBSDE(
        x0=0.0,
        horizon=horizon,
        diffusion=1.0,
        jumps=Jumps(1.0, 1.0),
        driver=lambda s: z_weight * s.z[:, 0] + r_weight * s.r[:, 0],
        terminal=lambda x: x,
    )

    def ones(t: float, x: Array, w: Any = None) -> Array:
        return np.ones((len(x), 1, 1))

    return known(problem, y=lambda t, x: x + (z_weight + r_weight) * (horizon - t), z=ones, r=ones)
