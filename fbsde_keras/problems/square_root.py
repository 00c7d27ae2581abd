"""Models whose noise dies out at zero: Heston and its kin, CIR and CEV, each with a bare root."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops
from scipy import special, stats

from fbsde_keras.errors import Array, positive
from fbsde_keras.problem.statement import FBSDE, Jumps
from fbsde_keras.problems.reference import known

# The trapezoidal rule in asinh of the frequency, which is fine near zero and reaches to 5,500.
_ANGLES, _ANGLE_STEP = np.linspace(0, 10, 8192, retstep=True)
FREQUENCIES = np.sinh(_ANGLES) / 2
WEIGHTS = np.cosh(_ANGLES) / 2 * _ANGLE_STEP * np.where(_ANGLES > 0, 1, 0.5)
TIME_NODES, TIME_WEIGHTS = special.roots_sh_legendre(32)  # In the root of the time that is left.


def heston_call(
    spot: float = 100.0,
    strike: float = 100.0,
    horizon: float = 1.0,
    interest: float = 0.03,
    v0: float = 0.04,
    theta: float = 0.04,
    kappa: float = 0.5,
    xi: float = 1.0,
    rho: float = -0.9,
) -> FBSDE:
    """A call under Heston's model. X is the price and its variance; Feller's condition may fail."""
    variance = (v0, theta, kappa, xi, rho)
    return _stochastic_volatility(spot, strike, horizon, interest, variance, None, None)


def bates_call(
    spot: float = 100.0,
    strike: float = 100.0,
    horizon: float = 1.0,
    interest: float = 0.03,
    v0: float = 0.04,
    theta: float = 0.04,
    kappa: float = 1.5,
    xi: float = 0.5,
    rho: float = -0.7,
    rate: float = 0.5,
    jump_mean: float = -0.1,
    jump_std: float = 0.15,
) -> FBSDE:
    """Heston's call, with Merton's jumps in the price."""

    def size(s: Any, w: Any) -> Any:
        return s.x * ops.expm1(w) * np.array([1, 0])

    def transform(a: Any, b: Any) -> Any:
        return np.exp(a * jump_mean + (a * jump_std) ** 2 / 2)

    jumps, variance = (
        Jumps(rate, size, stats.norm(jump_mean, jump_std)),
        (v0, theta, kappa, xi, rho),
    )
    return _stochastic_volatility(spot, strike, horizon, interest, variance, jumps, transform)


def svcj_call(
    spot: float = 100.0,
    strike: float = 100.0,
    horizon: float = 1.0,
    interest: float = 0.03,
    v0: float = 0.04,
    theta: float = 0.03,
    kappa: float = 3.0,
    xi: float = 0.3,
    rho: float = -0.7,
    rate: float = 0.5,
    jump_mean: float = -0.08,
    jump_std: float = 0.08,
    variance_jump: float = 0.05,
    leverage: float = -0.5,
) -> FBSDE:
    """Heston's call, where price and variance jump together (Duffie, Pan and Singleton).

    The variance jumps by an exponential amount with the mean `variance_jump`. The log-price jumps
    by a normal one, plus `leverage` times that. The marks are two independent normal scores.
    """
    variance_jump = positive("variance_jump", variance_jump, or_zero=True)
    if not leverage * variance_jump < 0.5:
        raise ValueError("leverage times variance_jump must be under 1/2 for a finite variance.")

    def size(s: Any, w: Any) -> Any:
        rise = -variance_jump * ops.log(tf.math.erfc(w[:, 0, 1] * 0.5**0.5) / 2)
        logarithm = jump_mean + jump_std * w[:, 0, 0] + leverage * rise
        return ops.stack([s.x[:, 0] * ops.expm1(logarithm), rise], 1)

    def transform(a: Any, b: Any) -> Any:
        normal = np.exp(a * jump_mean + (a * jump_std) ** 2 / 2)
        return normal / (1 - variance_jump * (leverage * a + b))

    jumps = Jumps(rate, size, stats.multivariate_normal(np.zeros(2)), compensated=False)
    variance = (v0, theta, kappa, xi, rho)
    return _stochastic_volatility(spot, strike, horizon, interest, variance, jumps, transform)


def _stochastic_volatility(
    spot: float,
    strike: float,
    horizon: float,
    interest: float,
    variance: tuple[float, ...],
    jumps: Jumps | None,
    transform: Callable[[Any, Any], Any] | None,
) -> FBSDE:
    """`transform(a, b)` is E exp(a times the log-price's jump + b times the variance's)."""
    v0, theta, kappa, xi, rho = variance
    rate, transform = (jumps.rate.item(), transform) if jumps and transform else (0, lambda a, b: 1)
    growth = transform(1, 0) - 1
    carry = interest - (rate * growth if jumps and not jumps.compensated else 0)
    strike, xi = positive("strike", strike), positive("xi", xi)
    if not -1 <= rho <= 1:
        raise ValueError(f"rho must be in [-1, 1]; got {rho!r}.")
    mixing = np.array([[1, 0], [xi * rho, xi * np.sqrt(1 - rho**2)]])

    def diffusion(s: Any) -> Any:
        price, root = s.x[:, 0], ops.sqrt(s.x[:, 1])
        return ops.stack([price * root, root], 1)[..., None] * mixing

    problem = FBSDE(
        x0=[spot, v0],
        horizon=horizon,
        drift=lambda s: ops.stack([carry * s.x[:, 0], kappa * (theta - s.x[:, 1])], 1),
        diffusion=diffusion,
        jumps=jumps,
        driver=lambda s: -interest * s.y,
        terminal=lambda x: ops.relu(x[:, 0] - strike),
    )

    def price_and_slopes(t: float, x: Array) -> list[Array]:
        """By Lewis's integral: the price, its slopes in the log-price and the variance, and R."""
        left, a, (price, v) = horizon - t, 0.5 + 1j * FREQUENCIES, np.hsplit(x, 2)
        pull = kappa - rho * xi * a
        root = np.sqrt(pull**2 + xi**2 * a * (1 - a))
        ratio, decay = (pull - root) / (pull + root), np.exp(-root * left)
        decays = np.exp(-root * left * np.append(TIME_NODES**2, 1)[:, None])
        *earlier, per_variance = (pull - root) / xi**2 * (1 - decays) / (1 - ratio * decays)
        jumping = 2 * TIME_NODES * TIME_WEIGHTS @ (transform(a, np.array(earlier)) + 0 * decays[1:])
        level = (pull - root) * left - 2 * np.log((1 - ratio * decay) / (1 - ratio))
        power = kappa * theta / xi**2 * level + left * rate * (jumping - 1 - a * growth)
        moneyness = np.log(price / strike) + interest * left
        terms = np.exp(a * moneyness + power + per_variance * v) * WEIGHTS / (a * (1 - a))
        terms *= strike * np.exp(-interest * left) / np.pi
        factors = a**0, a, per_variance, transform(a, per_variance) - a**0
        sums = [(terms @ factor).real[:, None] for factor in factors]
        return [price - sums[0], price - sums[1], -sums[2], price * growth - sums[3]]

    def z(t: float, x: Array) -> Array:
        return (np.hstack(price_and_slopes(t, x)[1:3]) * np.sqrt(x[:, 1:]) @ mixing)[:, None]

    def y(t: float, x: Array) -> Array:
        return price_and_slopes(t, x)[0]

    def r(t: float, x: Array, w: Array | None = None) -> Array:
        if w is None:
            return price_and_slopes(t, x)[3][..., None]
        assert jumps is not None and callable(jumps.size)
        marks = np.broadcast_to(w, (len(x), 1, *np.shape(jumps.marks.rvs(random_state=0))))
        move = jumps.size(types.SimpleNamespace(x=tf.constant(x, tf.float64)), tf.constant(marks))
        return (y(t, x + move.numpy()) - y(t, x))[..., None]

    return known(problem, y=y, z=z, r=r if jumps else None)


def cir_bond(
    r0: float = 0.05,
    horizon: float = 10.0,
    kappa: float = 0.1,
    theta: float = 0.1,
    sigma: float = 0.5,
    notional: float = 1.0,
) -> FBSDE:
    """A zero-coupon bond under the short rate of Cox, Ingersoll and Ross."""
    sigma = positive("sigma", sigma)
    problem = FBSDE(
        x0=r0,
        horizon=horizon,
        drift=lambda s: kappa * (theta - s.x),
        diffusion=lambda s: sigma * ops.sqrt(s.x),
        driver=lambda s: -s.x * s.y,
        terminal=notional,
    )
    root = np.sqrt(kappa**2 + 2 * sigma**2)

    def duration(t: float) -> float:
        return 2 / (kappa + root / np.tanh(root * max(horizon - t, 1e-300) / 2))

    def y(t: float, x: Array) -> Array:
        half = root * (horizon - t) / 2
        base = np.exp(kappa * half / root) / (np.cosh(half) + kappa / root * np.sinh(half))
        return notional * base ** (2 * kappa * theta / sigma**2) * np.exp(-duration(t) * x)

    return known(problem, y=y, z=lambda t, x: (-duration(t) * y(t, x) * sigma * x**0.5)[..., None])


def cev_call(
    spot: float = 1.0,
    strike: float = 1.0,
    horizon: float = 2.0,
    vol: float = 0.6,
    beta: float = 0.5,
) -> FBSDE:
    """A call on a price with the noise sigma X^beta, which zero absorbs. `vol` is that at x0."""
    if not 0 < beta < 1:
        raise ValueError(f"beta must be between 0 and 1; got {beta!r}.")
    sigma = positive("vol", vol) * positive("spot", spot) ** (1 - beta)
    problem = FBSDE(
        spot, horizon, None, lambda s: sigma * s.x**beta, terminal=lambda x: ops.relu(x - strike)
    )

    def y(t: float, x: Array) -> Array:
        """By Schroder's formula (1989)."""
        scale, freedom = ((1 - beta) * sigma) ** 2 * (horizon - t), 1 / (1 - beta)
        here, there = (np.power(each, 2 * (1 - beta)) / scale for each in (x, strike))
        paid = stats.ncx2.cdf(here, freedom, there)
        return x * stats.ncx2.sf(there, freedom + 2, here) - strike * paid

    def z(t: float, x: Array) -> Array:
        change = y(t, x * (1 + 1e-5)) - y(t, x * (1 - 1e-5))
        return (change / 2e-5 * sigma * np.maximum(x, 1e-300) ** (beta - 1))[..., None]

    return known(problem, y=y, z=z)
