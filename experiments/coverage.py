"""How often the error bar holds on problems that are drawn at random."""

import time
from collections.abc import Callable
from multiprocessing.pool import Pool
from typing import NamedTuple

import numpy as np

import fbsde_keras as fk
from experiments import contracts, controls, crashes, families, pages

LEAST_CONVERGED, LEAST_INSIDE, FARTHEST = 0.95, 0.93, 3.0
FAMILIES: list[Callable] = [
    *families.FAMILIES,
    *contracts.FAMILIES,
    *crashes.FAMILIES,
    *controls.FAMILIES,
]
TOLERANCES = (1e-3, 3e-3, 1e-2)
# These take minutes at a tighter tolerance.
SLOW: dict[Callable, float] = {families.far_tail: 1e-2, families.jump_premium: 5e-3}


def draw(family: int, index: int, seed: int) -> tuple[fk.FBSDE, float]:
    """A problem and its rtol."""
    random, make = np.random.default_rng([seed, family, index]), FAMILIES[family]
    rtol = SLOW.get(make) or float(random.choice(TOLERANCES))
    return make(random, families.log_uniform(random, 1e-6, 1e9)), rtol


class Outcome(NamedTuple):
    """`bars` is how far off each component of Y0 is, and any objective; empty if not converged."""

    bars: list[float]
    seconds: float


def measure(job: tuple[int, int, int]) -> Outcome:
    (problem, rtol), start = draw(*job), time.perf_counter()
    bars, remark = [], ""
    try:
        solution = fk.solve(problem, rtol, seed=job[2] + job[1], progress=False)
        exact = problem.reference  # Its own error is no fault of the bar.
        miss = np.abs(solution.y0 - exact.y0) - exact.accuracy * np.abs(exact.y0)
        off = np.maximum(miss, 0) / solution.y0_error
        if exact.objective is not None:
            miss = abs(solution.objective - exact.objective) - exact.accuracy * abs(exact.objective)
            off = np.append(off, max(miss, 0) / np.float64(solution.objective_error))
        bars = off.tolist() * solution.converged
        remark = " ".join([f"{off.max():.2f} bars off", *solution.limits])
    except (fk.DivergenceError, ValueError) as error:
        remark = repr(error)
    seconds, name = time.perf_counter() - start, FAMILIES[job[0]].__name__
    print(f"{name} {job[1]}, rtol {rtol:g}, {seconds:.0f} s: {remark}", flush=True)
    return Outcome(bars, seconds)


def report(pool: Pool, chosen: list[int], draws: int, seed: int) -> tuple[str, list[str]]:
    """A table for so many draws from each chosen family, and the promises that they break."""
    jobs = [(family, index, seed) for family in chosen for index in range(draws)]
    # Neighbouring jobs have the same form, and so share their compiled programs.
    outcomes = pool.map(measure, jobs, chunksize=max(1, draws // 2))
    groups = {
        f"`{FAMILIES[family].__name__}`": outcomes[place * draws : (place + 1) * draws]
        for place, family in enumerate(chosen)
    }
    rows = []
    for name, group in (groups | {f"All, from seed {seed}": outcomes}).items():
        converged = [np.array(each.bars) for each in group if each.bars]
        # A solve counts once, as the share of its components that lie inside their bars.
        inside = sum((bars <= 1).mean() for bars in converged) / max(1, len(converged))
        farthest = max((bars.max() for bars in converged), default=0)
        seconds = [each.seconds for each in group]
        counts = [f"{len(converged)}/{len(group)}", f"{inside:.1%}", f"{farthest:.1f}"]
        rows.append([name, *counts, f"{np.median(seconds):.0f}", f"{max(seconds):.0f}"])
    checks = {
        "too few random problems converged": len(converged) < LEAST_CONVERGED * len(outcomes),
        "the bars cover too few random problems": inside < LEAST_INSIDE,
        "a random problem is over three bars off": farthest > FARTHEST,
    }
    header = ["Family", "Converged", "Inside the bar", "Most bars off", "Median s", "Longest s"]
    return pages.table(header, rows), [what for what, failed in checks.items() if failed]
