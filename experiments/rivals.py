"""What a user might write instead, in plain NumPy. Each gives Y0 alone, and its 95% half-width."""

import numpy as np

from fbsde_keras.errors import Array

BATCH = 2**17  # Numbers at a time.


def monte_carlo(
    seed: int, rtol: float, d: int, strike: float, vol: float, jump_mean: float, jump_std: float
) -> tuple[float, float]:
    """A call on the mean of d Merton assets from 1, in one exact step, with that mean as a control.

    The horizon is 1, interest 0.05 and the jump rate 0.3, as in `fk.problems.merton_call`.
    """
    random, parts = np.random.default_rng(seed), []
    drift = 0.05 - vol**2 / 2 - 0.3 * np.expm1(jump_mean + jump_std**2 / 2)
    while True:
        counts = random.poisson(0.3, (BATCH // d, d))
        logs = random.normal(drift + jump_mean * counts, np.sqrt(vol**2 + jump_std**2 * counts))
        basket = np.exp(logs - 0.05).mean(1)
        payoff = np.maximum(basket - strike * np.exp(-0.05), 0)
        hedged = payoff - np.cov(payoff, basket)[0, 1] / basket.var(ddof=1) * (basket - 1)
        parts.append([hedged.mean(), hedged.var()])
        value, variance = np.mean(parts, 0)
        if (error := 1.96 * np.sqrt(variance / (len(parts) * len(basket)))) < 0.7 * rtol * value:
            return value, error


def picard(seed: int, level: int, d: int, horizon: float) -> tuple[float, float]:
    """Allen-Cahn's equation by multilevel Picard (E, Hutzenthaler, Jentzen and Kruse, 2021).

    The method gives no error bar.
    """
    random = np.random.default_rng(seed)

    def moved(x: Array, time: Array) -> Array:
        return x + np.sqrt(2 * time)[:, None] * random.standard_normal(x.shape)

    def driver(depth: int, left: Array, x: Array) -> Array:
        y = np.clip(value(depth, left, x), -4, 4)
        return y - y**3

    def value(depth: int, left: Array, x: Array) -> Array:
        if depth < 1:
            return np.zeros(len(x))
        ends = moved(*(np.repeat(each, level**depth, 0) for each in (x, left)))
        total = np.reshape(1 / (2 + 0.4 * np.square(ends).sum(1)), (len(x), -1)).mean(1)
        for lower in range(1, depth):
            starts, spans = (np.repeat(each, level ** (depth - lower), 0) for each in (x, left))
            passed = spans * random.uniform(size=len(spans))
            there = spans - passed, moved(starts, passed)
            change = driver(lower, *there) - driver(lower - 1, *there)
            total += left * change.reshape(len(x), -1).mean(1)
        return total

    return value(level, np.array([horizon]), np.zeros((1, d))).item(), np.nan
