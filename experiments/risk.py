"""How often the bars of `estimate`, `scenario` and `exposure` hold on random problems.

A family gives a function from the start, the time left and a relative change in one of its numbers
to a problem with a known Y0. Its coefficients don't read t, so that gives Y at any state too.
"""

import functools
import time
from collections.abc import Callable
from multiprocessing.pool import Pool
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import integrate, special, stats

import fbsde_keras as fk
from experiments import pages
from experiments.families import Random, log_uniform
from fbsde_keras import problems
from fbsde_keras.problems.reference import known

LEAST_INSIDE, FARTHEST = 0.9, 4.0
RTOL = 3e-3
KINDS = ("value", "far value", "delta", "gamma", "scenario", "exposure")


class Draw(NamedTuple):
    """One member of a family.

    Attributes:
        spread: Of X at the horizon.
        growth: The rate at which Y's mean grows, if it is known.
        dated: Whether it has dates, so that only t = 0 has a reference.
    """

    make: Callable[[float, float, float], fk.FBSDE]
    x0: float
    horizon: float
    spread: float
    growth: float | None = None
    dated: bool = False


def _market(random: Random, unit: float) -> tuple[float, ...]:
    """A strike, a horizon, an interest rate and a volatility, for a spot of one unit."""
    ends = (0.85, 1.15), (0.3, 2), (0, 0.06), (0.15, 0.35)
    strike, *rest = (random.uniform(*each) for each in ends)
    return unit * strike, *rest


def jump_call(random: Random, unit: float) -> Draw:
    strike, horizon, interest, vol = _market(random, unit)
    rate, marks = (
        log_uniform(random, 0.2, 3),
        (random.uniform(-0.2, 0.1), random.uniform(0.05, 0.2)),
    )

    def make(x: float, left: float, bump: float) -> fk.FBSDE:
        return problems.merton_call(x, strike, left, interest, vol, rate * (1 + 3 * bump), *marks)

    return Draw(make, unit, horizon, unit * vol * horizon**0.5, interest)


def digital(random: Random, unit: float) -> Draw:
    strike, horizon, _, vol = _market(random, unit)

    def make(x: float, left: float, bump: float) -> fk.FBSDE:
        level, deviation = strike * (1 + bump), vol * left**0.5
        problem = fk.FBSDE(
            x, left, None, lambda s: vol * s.x, terminal=lambda x: ops.where(x > level, 1.0, 0.0)
        )
        return known(problem, lambda: special.ndtr(np.log(x / level) / deviation - deviation / 2))

    return Draw(make, unit, horizon, unit * vol * horizon**0.5, 0.0)


def barrier(random: Random, unit: float) -> Draw:
    strike, horizon, interest, vol = _market(random, unit)
    level = unit * random.uniform(0.7, 0.85)

    def make(x: float, left: float, bump: float) -> fk.FBSDE:
        return problems.barrier_call(x, strike, level, left, None, interest, vol * (1 + bump))

    return Draw(make, unit, horizon, unit * vol * horizon**0.5, interest)


def bermudan(random: Random, unit: float) -> Draw:
    (strike, horizon, interest, vol), dates = _market(random, unit), int(random.integers(3, 13))

    def make(x: float, left: float, bump: float) -> fk.FBSDE:
        return problems.bermudan_put(x, strike, left, dates, interest + 0.02, vol * (1 + bump))

    return Draw(make, unit, horizon, unit * vol * horizon**0.5, dated=True)


def bond(random: Random, unit: float) -> Draw:
    start, horizon = random.uniform(0.03, 0.08), random.uniform(2, 8)
    speed, level, vol = (random.uniform(*ends) for ends in ((0.1, 0.6), (0.03, 0.08), (0.05, 0.3)))

    def make(x: float, left: float, bump: float) -> fk.FBSDE:
        return problems.cir_bond(x, left, speed, level * (1 + bump), vol, unit)

    return Draw(make, start, horizon, start / 2)


def indifference(random: Random, unit: float) -> Draw:
    """The price of a call spread under exponential utility, whose driver is quadratic in Z."""
    aversion, horizon, cap = (random.uniform(*ends) for ends in ((0.3, 1.5), (0.5, 2), (1, 2)))

    def make(x: float, left: float, bump: float) -> fk.FBSDE:
        own = aversion * (1 + 3 * bump)
        problem = fk.FBSDE(
            x,
            left,
            diffusion=1.0,
            driver=lambda s: -own / (2 * unit) * s.z[:, 0] ** 2,
            terminal=lambda x: unit * (1 + ops.clip(x, 0, cap)),
        )

        def y0() -> float:
            law = stats.norm(x, left**0.5)
            inside = integrate.quad(lambda v: np.exp(-own * v) * law.pdf(v), 0, cap, epsabs=1e-13)
            return unit * (
                1 - np.log(law.cdf(0) + inside[0] + np.exp(-own * cap) * law.sf(cap)) / own
            )

        return known(problem, y0)

    return Draw(make, random.uniform(-0.5, 1), horizon, horizon**0.5)


FAMILIES = [jump_call, digital, barrier, bermudan, bond, indifference]


def measure(job: tuple[int, int, int]) -> dict[str, tuple[list[float], bool, float]]:
    """For each kind of figure: how many bars off it is, whether it converged, and its seconds."""
    family, index, seed = job
    random = np.random.default_rng([seed, family, index])
    make, x0, horizon, spread, growth, dated = FAMILIES[family](
        random, log_uniform(random, 1e-2, 1e4)
    )
    solution, found = fk.solve(make(x0, horizon, 0), RTOL, seed + index, progress=False), {}
    t = 0.0 if dated or index % 2 else horizon * random.uniform(0.1, 0.9)
    x, step = x0 + spread * random.uniform(-0.2, 0.6) * bool(t), spread / 25
    far, bump = x0 + spread * random.uniform(2.5, 4), random.uniform(0.02, 0.05)

    def exact(x: float, t: float = t, bump: float = 0.0) -> float:
        return make(x, horizon - t, bump).reference.y0.item()

    def estimate(x: float, order: int) -> tuple:
        return solution.estimate(t, x, order)[:3]

    def record(kind: str, truth: Any, call: Callable[[], tuple], slack: float = 0.0) -> None:
        start = time.perf_counter()
        value, error, converged = call()
        off = np.maximum(np.abs(np.ravel(value) - truth) - slack, 0) / (np.ravel(error) + 1e-300)
        found[kind] = off.tolist(), converged, time.perf_counter() - start
        print(
            FAMILIES[family].__name__, index, kind, np.round(off, 2), *found[kind][1:], flush=True
        )

    # The reference's own error is no fault of the bar.
    own = make(x0, horizon, 0).reference.accuracy * exact(x0, 0)
    around = np.array([exact(x + k * step) for k in range(-2, 3)])
    truths = [around[2], around @ [1, -8, 0, 8, -1] / 12, around @ [-1, 16, -30, 16, -1] / 12]
    for order, kind in enumerate(("value", "delta", "gamma")):
        truth, slack = truths[order] / step**order, own / spread**order
        record(kind, truth, functools.partial(estimate, x, order), slack)
    record("far value", exact(far), functools.partial(estimate, far, 0), own)
    change = exact(x0, 0, bump) - exact(x0, 0)
    record("scenario", change, lambda: solution.scenario(make(x0, horizon, bump))[2:5], own)
    if growth is not None:
        dates = horizon * random.uniform(size=4)

        def profile() -> tuple:
            result = solution.exposure(seed=index, dates=dates)
            return result.positive, result.positive_error, True

        record("exposure", exact(x0, 0) * np.exp(growth * dates), profile)
    return found


def report(pool: Pool, chosen: list[int], draws: int, seed: int) -> tuple[str, list[str]]:
    """A table for so many draws from each chosen family, and the promises that they break."""
    jobs = [(family, index, seed) for family in chosen for index in range(draws)]
    runs, rows = pool.map(measure, jobs, chunksize=max(1, draws // 2)), []
    groups = {kind: [run[kind] for run in runs if kind in run] for kind in KINDS}
    groups[f"All, from seed {seed}"] = [each for group in groups.values() for each in group]
    for name, group in (pair for pair in groups.items() if pair[1]):
        bars, converged, seconds = zip(*group, strict=True)
        inside, farthest = (
            np.mean([np.mean(np.less_equal(v, 1)) for v in bars]),
            max(map(max, bars)),
        )
        counts = f"{sum(converged)}/{len(group)}", f"{inside:.0%}", f"{farthest:.1f}"
        rows.append([name, *counts, f"{np.median(seconds):.1f}", f"{max(seconds):.0f}"])
    checks = {
        "the bars of risk figures cover too few": inside < LEAST_INSIDE,
        "a risk figure is four bars off": farthest >= FARTHEST,
    }
    header = ["Figure", "Converged", "Inside the bar", "Most bars off", "Median s", "Longest s"]
    return pages.table(header, rows), [what for what, failed in checks.items() if failed]
