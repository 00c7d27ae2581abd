"""Families of problems with exact answers, from which `make validate` draws at random.

Each takes a generator and the unit of money, and gives a problem with a `reference`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, linalg, special, stats

import fbsde_keras as fk
from fbsde_keras import problems
from fbsde_keras.problems.reference import known, total

Random = np.random.Generator
NODES, WEIGHTS = special.roots_hermitenorm(200)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def log_uniform(random: Random, low: float, high: float) -> float:
    return float(stats.loguniform(low, high).rvs(random_state=random))


def black(forward: Any, strike: Any, variance: Any, side: int = 1) -> Any:
    """An undiscounted call, or with `side` -1 a put."""
    upper = np.log(forward / strike) / variance**0.5 + variance**0.5 / 2
    lower = upper - variance**0.5
    return side * (forward * special.ndtr(side * upper) - strike * special.ndtr(side * lower))


def stepped_curves(random: Random, unit: float) -> fk.FBSDE:
    """A put under step curves for the rate and the volatility."""
    horizon, strike = log_uniform(random, 0.1, 5), unit * random.uniform(0.9, 1.2)
    dates = np.append(0, np.sort(random.uniform(0, horizon, 4)))
    rates, vols = random.uniform(-0.01, 0.08, 5), random.uniform(0.1, 0.5, 5)
    rate, vol = (fk.interpolate(dates, each, "previous") for each in (rates, vols))
    problem = fk.FBSDE(
        x0=unit,
        horizon=horizon,
        drift=lambda s: rate(s.t) * s.x,
        diffusion=lambda s: vol(s.t) * s.x,
        driver=lambda s: -rate(s.t) * s.y,
        terminal=lambda x: ops.relu(strike - x),
    )
    lengths = np.diff(dates, append=horizon)
    discounted = strike * np.exp(-rates @ lengths)
    return known(problem, lambda: black(unit, discounted, vols**2 @ lengths, -1))


def merton(random: Random, unit: float) -> fk.FBSDE:
    """A call with jumps that may be few and large, or many."""
    rate, horizon = log_uniform(random, 0.01, 5), log_uniform(random, 0.2, 3)
    reach = min(1, rate**-0.5)
    law = random.uniform(-0.5, 0.2) * reach, random.uniform(0.05, 0.4) * reach
    market = random.uniform(0, 0.08), random.uniform(0.1, 0.4)
    strike = unit * random.uniform(0.8, 1.2)
    return problems.merton_call(unit, strike, horizon, *market, rate, *law)


def rare_default(random: Random, unit: float) -> fk.FBSDE:
    """A call, and a claim that a default pays: the rarer the default, the larger the claim."""
    rate, horizon = log_uniform(random, 1e-8, 1e-2), log_uniform(random, 0.25, 4)
    vol, claim = random.uniform(0.1, 0.4), unit * log_uniform(random, 0.003, 0.3) / rate
    default = fk.Jumps(
        rate=lambda s: rate * (1 - s.x[:, 1:]), size=np.array([0.0, 1.0]), compensated=False
    )
    problem = fk.FBSDE(
        x0=[unit, 0],
        horizon=horizon,
        diffusion=lambda s: s.x * np.array([vol, 0]),
        jumps=default,
        terminal=lambda x: ops.relu(x[:, 0] - unit) + claim * x[:, 1],
    )
    call = black(unit, unit, vol**2 * horizon)
    return known(problem, lambda: call - claim * np.expm1(-rate * horizon))


def excess_of_loss(random: Random, unit: float) -> fk.FBSDE:
    """Reinsurance of each claim's excess over a level that few claims reach, up to a limit."""
    laws = stats.lognorm(random.uniform(0.5, 1.5)), stats.pareto(random.uniform(1.5, 4))
    law, chance = laws[random.integers(2)], log_uniform(random, 1e-6, 1e-1)
    level = law.isf(chance)
    limit, rate = level * random.uniform(0.5, 3), log_uniform(random, 0.1, 20)
    horizon, interest = random.uniform(0.5, 3), random.uniform(0, 0.05)
    problem = fk.FBSDE(
        x0=0,
        horizon=horizon,
        jumps=fk.Jumps(rate, lambda s, w: unit * ops.clip(w - level, 0, limit), law, False),
        driver=lambda s: -interest * s.y,
        terminal=lambda x: x,
    )
    mean = integrate.quad(law.sf, level, level + limit, epsabs=0)[0]
    return known(problem, lambda: unit * mean * rate * horizon * np.exp(-interest * horizon))


def far_tail(random: Random, unit: float) -> fk.FBSDE:
    """A call or a put on a geometric mean of up to five assets, struck 2 to 5 deviations out."""
    d, side = random.choice([1, 2, 5]), random.choice([-1, 1])
    vol, horizon = random.uniform(0.1, 0.4), log_uniform(random, 0.1, 2)
    variance, forward = vol**2 * horizon / d, unit * np.exp(vol**2 * horizon * (1 / d - 1) / 2)
    strike = forward * np.exp(side * random.uniform(2, 5) * variance**0.5)

    def terminal(x: Any) -> Any:
        mean = x if d == 1 else unit * ops.exp(total(ops.log(x / unit)) / d)
        return ops.relu(float(side) * (mean - strike))

    problem = fk.FBSDE(np.full(d, unit), horizon, None, lambda s: vol * s.x, terminal=terminal)
    return known(problem, lambda: black(forward, strike, variance, side))


def heston_or_bates(random: Random, unit: float) -> fk.FBSDE:
    contract = unit, unit * random.uniform(0.85, 1.1), log_uniform(random, 0.25, 3), 0.02
    v0, theta = random.uniform(0.02, 0.1, 2)
    variance = v0, theta, random.uniform(0.3, 3), random.uniform(0.2, 1), random.uniform(-0.9, 0.1)
    if random.integers(2):
        return problems.heston_call(*contract, *variance)
    return problems.bates_call(*contract, *variance, random.uniform(0.1, 1))


def cir(random: Random, unit: float) -> fk.FBSDE:
    r0, horizon = random.uniform(0, 0.08), random.uniform(1, 15)
    dynamics = log_uniform(random, 0.05, 1), random.uniform(0.02, 0.1), random.uniform(0.05, 0.6)
    return problems.cir_bond(r0, horizon, *dynamics, unit)


def cev(random: Random, unit: float) -> fk.FBSDE:
    contract = unit, unit * random.uniform(0.6, 1.3), random.uniform(0.5, 5)
    return problems.cev_call(*contract, random.uniform(0.2, 0.7), random.uniform(0.25, 0.9))


def entropic(random: Random, unit: float) -> fk.FBSDE:
    """The certainty equivalent of a payoff on an index of 1 or 10 noises: quadratic in Z."""
    d, horizon = random.choice([1, 10]), random.uniform(0.3, 2)
    aversion, bend = random.uniform(-1.5, 1.5), random.uniform(0.3, 1.5)
    problem = fk.FBSDE(
        x0=np.zeros(d),
        horizon=horizon,
        diffusion=1.0,
        driver=lambda s: -aversion * unit * total((s.z[:, 0] / unit) ** 2) / 2,
        terminal=lambda x: unit * (1.5 + ops.tanh(bend * total(x) / d**0.5)),
    )
    payoff = 1.5 + np.tanh(bend * horizon**0.5 * NODES)
    return known(problem, lambda: -unit * np.log(WEIGHTS @ np.exp(-aversion * payoff)) / aversion)


def jump_premium(random: Random, unit: float) -> fk.FBSDE:
    """A driver that charges for jumps by `s.integrate`, and charges more above a mark."""
    rate, horizon, spread = random.uniform(0.5, 4), random.uniform(0.5, 2), random.uniform(0.1, 0.4)
    level, charge = spread * random.uniform(-1, 2.5), random.uniform(0.2, 2)

    def premium(w: Any, r: Any) -> Any:
        return ops.expm1(r / unit) - r / unit + charge * ops.cast(w > level, w.dtype) * r / unit

    problem = fk.FBSDE(
        x0=0,
        horizon=horizon,
        jumps=fk.Jumps(rate, lambda s, w: w, stats.norm(0, spread)),
        driver=lambda s: unit * s.integrate(premium),
        terminal=lambda x: unit * (1 + x),
    )
    mean = np.expm1(spread**2 / 2) + charge * spread * stats.norm.pdf(level / spread)
    return known(problem, lambda: unit * (1 + rate * horizon * mean))


def coupled(random: Random, unit: float) -> fk.FBSDE:
    """Y moves X's drift and its volatility. The driver makes Y = unit (2 + sin(x + speed t))."""
    x0, horizon, speed = random.uniform(-1, 1), random.uniform(0.3, 1.5), random.uniform(-1, 1)
    pull, vol, feedback = (
        random.uniform(-0.5, 0.5),
        random.uniform(0.2, 0.8),
        random.uniform(0, 0.3),
    )

    def sigma(s: Any) -> Any:
        return vol * (1 + feedback * (s.y / unit - 2))

    def driver(s: Any) -> Any:
        along = (speed + pull * s.y / unit) * ops.cos(s.x + speed * s.t)
        return unit * (sigma(s) ** 2 * (s.y / unit - 2) / 2 - along)

    def terminal(x: Any) -> Any:
        return unit * (2 + ops.sin(x + speed * horizon))

    def z(t: float, x: Any) -> Any:
        angle = x + speed * t
        return (unit * vol * np.cos(angle) * (1 + feedback * np.sin(angle)))[..., None]

    problem = fk.FBSDE(x0, horizon, lambda s: pull * s.y / unit, sigma, None, driver, terminal)
    return known(problem, y=lambda t, x: unit * (2 + np.sin(x + speed * t)), z=z)


def regimes(random: Random, unit: float) -> fk.FBSDE:
    """Vector Y: a call's value in each of three states of a chain, which sets its strike."""
    strikes, vol = unit * random.uniform(0.8, 1.3, 3), random.uniform(0.15, 0.4)
    horizon, moves = random.uniform(0.3, 3), random.uniform(0, 1, (3, 3))
    generator = moves - np.diag(moves.sum(1) + random.uniform(0, 0.1, 3))
    problem = fk.FBSDE(
        x0=unit,
        horizon=horizon,
        diffusion=lambda s: vol * s.x,
        driver=lambda s: ops.matmul(s.y, generator.T.astype("float32")),
        terminal=lambda x: ops.relu(x - strikes),
    )
    calls = [black(unit, strike, vol**2 * horizon) for strike in strikes]
    return known(problem, lambda: linalg.expm(generator * horizon) @ calls)


def contagion(random: Random, unit: float) -> fk.FBSDE:
    """Pays on the second of two defaults. The first is rare, and raises the second's rate."""
    first, horizon = log_uniform(random, 1e-7, 0.3), random.uniform(0.5, 5)
    second = log_uniform(random, 1e-3, 1)

    def rate(s: Any) -> Any:
        return first * ops.relu(1 - s.x) + second * s.x * (2 - s.x)

    jumps = fk.Jumps(rate, 1, compensated=False)
    problem = fk.FBSDE(0, horizon, jumps=jumps, terminal=lambda x: unit * ops.relu(x - 1))

    def density(t: float) -> float:
        return first * np.exp(-first * t) * -np.expm1(-second * (horizon - t))

    return known(problem, lambda: unit * integrate.quad(density, 0, horizon, epsabs=0)[0])


FAMILIES: list[Callable[[Random, float], fk.FBSDE]] = [
    stepped_curves,
    merton,
    rare_default,
    excess_of_loss,
    far_tail,
    heston_or_bates,
    cir,
    cev,
    entropic,
    jump_premium,
    coupled,
    regimes,
    contagion,
]
