"""Simulated paths under a solution."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fbsde_keras.errors import Array, whole
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.simulate import jumps
from fbsde_keras.train.memory import MOST_BYTES


class Paths(NamedTuple):
    """Paths on a grid of N steps.

    At a date, x and y are those before its events. Once a path has ended they stay as they were.

    Attributes:
        t: [N + 1].
        x: [paths, N + 1, d].
        y: As the scheme moves it from Y0, [paths, N + 1, n]. It ends near `payoff`.
        z: At each step's start, [paths, N, n, m].
        r: Its mean over marks, [paths, N, n, l].
        u: [paths, N, controls] for a `Control`.
        ended: When each path ended, [paths].
        reason: The index in `events` of the one that ended it, or -1 for the horizon, [paths].
        payoff: What Y should be then, [paths, n].
    """

    t: Array
    x: Array
    y: Array
    z: Array
    r: Array
    u: Array | None
    ended: Array
    reason: Array
    payoff: Array


def gather(
    run: Any, paths: Any, seed: Any, chunk: int, floats: int, dtype: str
) -> dict[str, Array]:
    """Joins `run(path numbers, seed)` over chunks. Each path's result has `floats` numbers."""
    paths, seed = whole("paths", paths), whole("seed", seed, 0, 2**62)
    needed = paths * floats * np.dtype(dtype).itemsize
    if needed > MOST_BYTES:
        raise ValueError(
            f"{paths:,} paths would need about {needed / 2**30:,.0f} GB, and the limit is "
            f"{MOST_BYTES / 2**30:.0f} GB. Ask for fewer at a time, with different seeds."
        )
    joined: dict[str, Array] = {}
    for first, found in _chunks(run, paths, seed, chunk):
        for name, value in found.items():
            if name not in joined:
                joined[name] = np.empty((paths, *value.shape[1:]), value.dtype)
            joined[name][first : first + chunk] = value[: paths - first]
    return joined


def simulate(endpoints: Endpoints, paths: int, seed: int, x0: Array) -> Paths:
    equation, steps = endpoints.equation, endpoints.grid.steps
    floats = (steps + 1) * (
        equation.d + equation.controls + equation.n * (1 + equation.m + equation.l)
    )

    def run(numbers: Array, seed: Array) -> dict[str, Array]:
        return endpoints.compiled_simulate(numbers, seed, x0.astype(equation.dtype))

    found = gather(run, paths, seed, endpoints.chunk, floats, equation.dtype)
    return Paths(endpoints.grid.nodes, u=found.pop("u", None), **found)


def _chunks(run: Any, paths: int, seed: int, chunk: int) -> Iterator[tuple[int, dict[str, Array]]]:
    for first in range(0, paths, chunk):
        found = run(np.minimum(first + np.arange(chunk), paths - 1), np.array(seed, np.int64))
        jumps.check(np.max(found.pop("fault")))
        yield first, found
