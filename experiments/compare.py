"""Times our solve in turn with another: a commit, plain NumPy or an outside command."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments import pages
from experiments.timing import ROOT, error, timed, work

# Problems of the first release: the four that other deep solvers ran, and one of each other kind.
RELEASED: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("hjb", {}, {}),
    ("hjb", {"strength": 10}, {}),
    ("allen_cahn", {}, {"rtol": 2e-4}),
    ("merton_call", {}, {}),
    ("merton_basket", {}, {}),
    ("merton_basket", {"d": 100}, {}),
    ("kou_call", {}, {}),
    ("default_risk", {}, {}),
    ("coupled_volatility", {}, {}),
    ("lq_jumps", {}, {}),
]
SPECIAL: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("merton_call", {}, {"rtol": 1e-4}),
    ("merton_call", {}, {"then": {"vol": 0.2625}}),
    ("merton_call", {}, {"then": {"strike": 0.945}}),
]
MARKET = {"strike": 0.9, "vol": 0.25, "jump_mean": 0.5, "jump_std": 0.25}
Side = Callable[[int], dict[str, Any]]  # One run, on a seed.


def label(name: str, parameters: dict[str, Any], options: dict[str, Any]) -> str:
    text = "`" + " ".join([name, *(f"{key}={value}" for key, value in parameters.items())]) + "`"
    text += f", `rtol` {options['rtol']:g}" if "rtol" in options else ""
    return text + "".join(f", again with `{k}={v}`" for k, v in options.get("then", {}).items())


def in_turn(sides: list[Side], pairs: int) -> list[list[dict[str, Any]]]:
    """Each side's runs."""
    turns = [[side(seed) for side in sides] for seed in range(pairs)]
    return [list(runs) for runs in zip(*turns, strict=True)]


def with_commit(commit: str, pairs: int) -> str:
    """The seconds of the call itself, as the first in its process."""
    rows, ratios = [], []
    with tempfile.TemporaryDirectory() as tree:
        archive = ["git", "archive", "--end-of-options", commit, "fbsde_keras"]
        packed = subprocess.run(archive, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", tree], input=packed, check=True)
        for case in RELEASED + SPECIAL:
            runs = in_turn([_solving(*case, tree=tree), _solving(*case)], pairs)
            theirs, ours = (np.median([run["call"] for run in side]) for side in runs)
            ratios.append(theirs / ours)
            missed = ", not converged" * (not all(run["converged"] for run in runs[1]))
            rows.append(
                [label(*case) + missed, f"{theirs:.1f}", f"{ours:.1f}", f"{ratios[-1]:.2f}"]
            )
            print(*rows[-1], flush=True)
    mean = np.exp(np.log(ratios[: len(RELEASED)]).mean())
    rows.insert(len(RELEASED), ["Geometric mean of those", "", "", f"{mean:.2f}"])
    return pages.table(["Problem", f"{commit} (s)", "This release (s)", "Times as fast"], rows)


def with_numpy(pairs: int) -> str:
    cases: list[tuple[str, dict[str, Any], str, dict[str, Any]]] = [
        ("merton_call", {}, "monte_carlo", MARKET | {"rtol": 1e-3, "d": 1}),
        ("merton_basket", {}, "monte_carlo", MARKET | {"rtol": 1e-3, "d": 5}),
        ("allen_cahn", {"horizon": 1}, "picard", {"level": 5, "d": 100, "horizon": 1.0}),
    ]
    rows = []
    for name, parameters, rival, options in cases:
        runs = in_turn([_numpy(rival, options), _solving(name, parameters, {})], pairs)
        cells = [label(name, parameters, {}), f"`{rival}`"]
        for side in runs:
            errors = [error(run, name, parameters) for run in side]
            seconds = np.median([run["call"] for run in side])
            cells += [f"{seconds:.1f}", f"{np.sqrt(np.mean(np.square(errors))):.3%}"]
        rows.append(cells)
    return pages.table(
        ["Problem", "Rival", "Its seconds", "Its error", "`solve`", "Our error"], rows
    )


def with_commands(commands: list[str], name: str, parameters: str, rtol: float, pairs: int) -> str:
    given = json.loads(parameters)

    def figures(run: dict[str, Any]) -> list[float]:
        net = run["total"] - run["seconds"].get("import", 0)
        return [run["total"], net, error(run, name, given), run.get("residual", np.nan)]

    def outside(command: str) -> Side:
        return lambda seed: timed(shlex.split(command))

    runs = in_turn([_solving(name, given, {"rtol": rtol}), *map(outside, commands)], pairs)
    medians = [np.median([figures(run) for run in side], 0) for side in runs]
    rows = [
        [side, *(f"{v:.3g} ({v / own:.3g}x)" for v, own in zip(values, medians[0], strict=True))]
        for side, values in zip(["ours", *commands], medians, strict=True)
    ]
    return pages.table(["Medians", "Whole (s)", "Less import (s)", "Y0 error", "Residual"], rows)


def _solving(name: str, parameters: dict, options: dict, tree: str | None = None) -> Side:
    return lambda seed: work("solve", name, parameters, tree, seed=seed, **options)


def _numpy(rival: str, options: dict[str, Any]) -> Side:
    return lambda seed: work("rival", rival, options, seed=seed)
