"""Solves the library's problems and random ones, and writes the tables in docs/accuracy.md."""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
from absl import app, flags

import fbsde_keras as fk
from experiments import (
    cases,
    contracts,
    controls,
    coverage,
    crashes,
    curves,
    errors,
    families,
    pages,
    risk,
)
from fbsde_keras.solver.pool import THREADS

CASES = cases.LIBRARY | cases.VARIANTS | cases.CONTRACTS | cases.VECTOR_MARKS | cases.CONTROLS
SEEDS = flags.DEFINE_list("seeds", "101,102,103", "Seeds for the library; variants take the first.")
ONLY = flags.DEFINE_string(
    "only", None, "Solves the cases that match this pattern, and writes nothing."
)
PARTS = flags.DEFINE_list(
    "parts",
    "library,random,contracts,random_contracts,vector_marks,random_crashes,controls,"
    "random_controls,risk",
    "Which tables to make.",
)
DRAW_SEED = flags.DEFINE_integer("draw_seed", 1, "Fixes the random problems.")
DRAWS = flags.DEFINE_integer("draws", 16, "Random problems from each family.")
KNOTS, KNOTS_INSIDE = 40, 36  # A 95% interval holds in fewer for one set of dates in twenty.
ROUNDING = 1e-4  # Of u, in a reference that comes from quadrature.
FIELD_LIMITS = {"z": 0.05, "r": 0.05, "u": 0.02}
# With vector marks R is checked at each mark, and jumps leave Z a hundredth of Y's variance.
VECTOR_LIMITS = {"z": 0.1, "r": 0.1}


def measure(job: tuple[str, int]) -> dict[str, Any]:
    name, seed = job
    problem, start = CASES[name].make(), time.perf_counter()
    solution = fk.solve(problem, CASES[name].rtol, seed, progress=False)
    seconds, exact = time.perf_counter() - start, problem.reference
    values, bars, truths = solution.y0, solution.y0_error, exact.y0
    # The reference's own error is no fault of the bar.
    misses = np.maximum(np.abs(values - truths) - exact.accuracy * np.abs(truths), 0)
    uncertain = (bars > 0) | (misses > 0)
    row = {
        "name": name,
        "seconds": seconds,
        "converged": solution.converged,
        "error": errors.worst_relative(values, truths),
        "allowed": CASES[name].rtol + exact.accuracy,
        "bar": errors.worst_relative(truths + bars, truths),
        "bars off": (misses[uncertain] / np.maximum(bars[uncertain], 1e-300)).tolist() or [0.0],
        **{
            k: errors.relative_l2(*pair)
            for k, pair in errors.along_paths(problem, solution).items()
        },
    }
    if name in cases.VECTOR_MARKS:  # R at each mark takes the place of its mean.
        row["r"] = errors.relative_l2(*errors.at_marks(problem, solution))
    if exact.objective is not None:
        row["objective"] = abs(solution.objective / exact.objective - 1)
        row["u_error"] = solution.u_error
    if name in cases.CONTROLS:  # Their Y0 need only be inside its bar.
        row["allowed"] = np.inf
    print(
        f"{name}, seed {seed}: {row['error']:.3%} off, bar {row['bar']:.3%}, {seconds:.0f} s,",
        f"{solution.summary()['iterations']:,} iterations",
        *solution.limits,
        flush=True,
    )
    return row


def moved_knot(job: tuple[int, int]) -> float:
    """How many bars off a call is whose volatility steps on a random date; inf if unconverged."""
    problem = curves.moved_knot(*job)
    solution = fk.solve(problem, seed=sum(job), progress=False)
    off = abs(solution.y0 - problem.reference.y0) / solution.y0_error
    return off.item() if solution.converged else np.inf


def summarise(name: str, runs: list[dict[str, Any]]) -> list[str]:
    def worst(key: str, digits: int) -> str:
        return f"{max(run[key] for run in runs):.{digits}%}" if key in runs[0] else ""

    return [
        f"`{name}`",
        f"{CASES[name].rtol:g}",
        worst("error", 3),
        worst("bar", 3),
        f"{sum(run['converged'] for run in runs)}/{len(runs)}",
        *(worst(field, 1) for field in FIELD_LIMITS),
        worst("u_error", 1),
        worst("objective", 3),
        f"{np.median([run['seconds'] for run in runs]):.0f}",
    ]


def broken_promises(runs: list[dict[str, Any]], covered: float) -> list[str]:
    broken = [f"the bars cover only {covered:.0%}"] * (covered < 0.9 and len(runs) >= 100)
    for run in runs:
        limits = VECTOR_LIMITS if run["name"] in cases.VECTOR_MARKS else FIELD_LIMITS
        checks = {
            "did not converge": not run["converged"],
            "is outside its tolerance": run["error"] > run["allowed"],
            "has its objective outside the tolerance": run.get("objective", 0)
            > CASES[run["name"]].rtol,
            "has u over twice as far off as it says": run.get("u", 0)
            > 2 * run.get("u_error", 1) + ROUNDING,
            "is over three bars off": max(run["bars off"]) > 3,
            **{f"has {k} off by {run.get(k, 0):.1%}": run.get(k, 0) > v for k, v in limits.items()},
        }
        broken += [f"{run['name']} {what}" for what, failed in checks.items() if failed]
    return broken


def fixed_cases(pool: Pool, chosen: dict[str, cases.Case]) -> tuple[str, list[str]]:
    """The table, and the promises that it breaks."""
    seeds = [int(seed) for seed in SEEDS.value]
    names = [name for name in chosen if re.search(ONLY.value or "", name)]
    jobs = [
        (name, seed) for name in names for seed in seeds[: 1 if name in cases.VARIANTS else None]
    ]
    runs = pool.map(measure, jobs, chunksize=1)
    header = [
        "Problem",
        "rtol",
        "Y0 error",
        "Error bar",
        "Converged",
        "Z",
        "R",
        "u",
        "`u_error`",
        "Objective",
        "Seconds",
    ]
    rows = {name: summarise(name, [run for run in runs if run["name"] == name]) for name in names}
    variants = [rows.pop(name) for name in names if name in cases.VARIANTS]
    divider = [["**Variants**"] + [""] * (len(header) - 1)] * bool(variants)
    ordered = [*rows.values(), *divider, *variants]
    # A run counts once, as the share of its components that lie inside their bars.
    covered = float(np.mean([np.mean(np.array(run["bars off"]) <= 1) for run in runs]))
    farthest = max((max(run["bars off"]) for run in runs), default=0)
    text = (
        f"{pages.table(header, ordered)}\n\nOver these {len(runs)} runs the true Y0 was inside the "
        f"error bar in {covered:.0%}, and never more than {farthest:.1f} bars away."
    )
    return text, broken_promises(runs, covered)


def library(pool: Pool) -> tuple[str, list[str]]:
    text, broken = fixed_cases(pool, cases.LIBRARY | cases.VARIANTS)
    draws = range(KNOTS if re.search(ONLY.value or "", "moved knot") else 0)
    knots = np.array(pool.map(moved_knot, [(draw, int(SEEDS.value[0])) for draw in draws]))
    if len(knots):
        text += (
            f"\n\nFor {KNOTS} calls whose volatility steps on a random date, it was inside in "
            f"{(knots <= 1).sum()}, and never more than {knots.max():.1f} bars away."
        )
        if (knots <= 1).sum() < KNOTS_INSIDE or knots.max() > 3:
            broken.append("the bars don't cover a moved knot")
    return text, broken


def random(pool: Pool, among: list[Any]) -> tuple[str, list[str]]:
    chosen = [coverage.FAMILIES.index(f) for f in among if re.search(ONLY.value or "", f.__name__)]
    return coverage.report(pool, chosen, DRAWS.value, DRAW_SEED.value) if chosen else ("", [])


def random_risk(pool: Pool) -> tuple[str, list[str]]:
    chosen = [k for k, f in enumerate(risk.FAMILIES) if re.search(ONLY.value or "", f.__name__)]
    return risk.report(pool, chosen, DRAWS.value, DRAW_SEED.value) if chosen else ("", [])


def main(_: list[str]) -> None:
    broken = []
    parts: dict[str, Callable[[Pool], tuple[str, list[str]]]] = {
        "library": library,
        "random": lambda pool: random(pool, families.FAMILIES),
        "contracts": lambda pool: fixed_cases(pool, cases.CONTRACTS),
        "random_contracts": lambda pool: random(pool, contracts.FAMILIES),
        "vector_marks": lambda pool: fixed_cases(pool, cases.VECTOR_MARKS),
        "random_crashes": lambda pool: random(pool, crashes.FAMILIES),
        "controls": lambda pool: fixed_cases(pool, cases.CONTROLS),
        "random_controls": lambda pool: random(pool, controls.FAMILIES),
        "risk": random_risk,
    }
    with multiprocessing.get_context("spawn").Pool(min(4, THREADS)) as pool:
        for part in PARTS.value:
            text, failures = parts[part](pool)
            broken += failures
            print(text)
            if ONLY.value is None:
                pages.replace("accuracy.md", part, text)
    if broken:
        sys.exit("\n".join(broken))


if __name__ == "__main__":
    app.run(main)
