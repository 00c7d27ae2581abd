"""Families of problems with vector marks, from which `make validate` draws at random.

As in `families`, each takes a generator and the unit of money.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments.families import Random, log_uniform
from fbsde_keras import problems
from fbsde_keras.errors import Array
from fbsde_keras.problems.formulas import levy_call
from fbsde_keras.problems.reference import known, total


def geometric_call(
    marks: Any,
    moments: Callable[[Array], Any],
    shares: Array,
    vols: Array,
    rate: float = 1.0,
    spot: float = 1.0,
    strike: float = 1.0,
    horizon: float = 1.0,
) -> fk.FBSDE:
    """A call on the product of X_i to the power of `shares`. `moments(a)` is E exp(a . w)."""
    d, interest = len(shares), 0.03

    def terminal(x: Any) -> Any:
        logarithms = ops.log(ops.maximum(x / spot, 1e-12))
        return ops.relu(spot * ops.exp(total(logarithms * shares)) - strike)

    problem = fk.FBSDE(
        x0=np.full(d, spot),
        horizon=horizon,
        drift=lambda s: interest * s.x,
        diffusion=lambda s: vols * s.x,
        jumps=fk.Jumps(rate, lambda s, w: s.x * ops.expm1(w[:, 0]), marks),
        driver=lambda s: -interest * s.y,
        terminal=terminal,
    )

    def exponent(a: complex) -> complex:
        return a**2 * np.square(shares * vols).sum() / 2 + rate * (moments(a * shares) - 1)

    drifts = interest - vols**2 / 2 - rate * (np.array([moments(row) for row in np.eye(d)]) - 1)
    worth = np.exp((shares @ drifts + np.real(exponent(1)) - interest) * horizon)
    return known(
        problem, lambda: spot * levy_call(exponent, worth, strike / spot, horizon, interest)
    )


def _basket(random: Random, unit: float, marks: Any, moments: Callable, d: int) -> fk.FBSDE:
    shares, vols = random.dirichlet(np.ones(d)), random.uniform(0.1, 0.35, d)
    rate, horizon = log_uniform(random, 0.02, 3), log_uniform(random, 0.25, 2)
    strike = unit * random.uniform(0.8, 1.05)
    return geometric_call(marks, moments, shares, vols, rate, unit, strike, horizon)


def normal_crash(random: Random, unit: float) -> fk.FBSDE:
    """2 to 20 assets with unequal shares. Half of the covariances are singular."""
    d = int(random.choice([2, 3, 6, 20]))
    loadings = random.normal(0.08, 0.08, (d, random.integers(1, 3)))
    own = np.diag(random.uniform(0.02, 0.15, d) ** 2) * random.integers(2)
    mean, covariance = random.uniform(-0.25, 0.05, d), loadings @ loadings.T + own
    marks = stats.multivariate_normal(mean, covariance, allow_singular=True)
    return _basket(random, unit, marks, lambda a: np.exp(a @ mean + a @ covariance @ a / 2), d)


def historical_crash(random: Random, unit: float) -> fk.FBSDE:
    """From 3 to 3,000 scenarios with fat tails."""
    d, count = int(random.choice([2, 4, 12])), int(log_uniform(random, 3, 3000))
    common = random.standard_t(4, (count, 1)) * random.uniform(0.02, 0.1, d) - 0.08
    days = np.clip(common + 0.05 * random.standard_t(4, (count, d)), -1, 0.5)
    return _basket(random, unit, days, lambda a: np.exp(days @ a).mean(), d)


def svcj(random: Random, unit: float) -> fk.FBSDE:
    contract = unit, unit * random.uniform(0.85, 1.1), log_uniform(random, 0.25, 2), 0.02
    v0, theta = random.uniform(0.02, 0.08, 2)
    variance = v0, theta, random.uniform(1, 5), random.uniform(0.15, 0.6), random.uniform(-0.9, 0)
    price = random.uniform(-0.15, 0.02), random.uniform(0.02, 0.12)
    rise = random.uniform(0.01, 0.1), random.uniform(-1, 0)
    return problems.svcj_call(*contract, *variance, log_uniform(random, 0.1, 2), *price, *rise)


FAMILIES: list[Callable[[Random, float], fk.FBSDE]] = [normal_crash, historical_crash, svcj]
