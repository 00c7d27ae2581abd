"""Simulated paths under a solution, and exposure profiles."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array, brief, vector, whole
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.noise import SIMULATION
from fbsde_keras.simulate.rollout import trace_paths
from fbsde_keras.train.memory import MOST_BYTES


class Paths(NamedTuple):
    """Paths on a grid of N steps.

    Attributes:
        t: [N + 1].
        x: [paths, N + 1, d].
        y: As the scheme moves it from Y0, [paths, N + 1, n]. It ends near g(X_T).
        z: At each step's start, [paths, N, n, m].
        r: Its mean over marks, [paths, N, n, l].
        u: [paths, N, controls] for a `Control`.
    """

    t: Array
    x: Array
    y: Array
    z: Array
    r: Array
    u: Array | None = None


class Exposure(NamedTuple):
    """Undiscounted figures of Y(t, X_t) on a grid of N steps.

    Attributes:
        t: [N + 1].
        positive: E max(Y, 0), [N + 1, n].
        negative: E min(Y, 0), [N + 1, n].
        quantiles: [levels, N + 1, n].
    """

    t: Array
    positive: Array
    negative: Array
    quantiles: Array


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
                joined[name] = np.empty((paths, *value.shape[1:]), dtype)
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
    return Paths(endpoints.grid.nodes, **found)


def exposure(endpoints: Endpoints, paths: int, seed: int, quantiles: Any, x0: Array) -> Exposure:
    equation, policy, steps = endpoints.equation, endpoints.policy, endpoints.grid.steps
    levels = vector("quantiles", quantiles)
    if ((levels < 0) | (levels > 1)).any():
        raise ValueError(f"quantiles must be fractions in [0, 1]; got {brief(quantiles)}.")

    def run(numbers: Tensor, seed: Tensor, x0: Tensor) -> dict[str, Tensor]:
        grid = endpoints.grid.fixed()
        scheme = Scheme(equation, seed, SIMULATION + numbers, grid, policy.proposal)
        end = trace_paths(scheme, policy.for_dynamics, x0=x0)
        y = endpoints.in_range(policy.value(scheme.moments().t, end.records.x, steps))
        y = tf.reshape(tf.concat([y, end.payoff], 0), [steps + 1, -1, equation.n])
        found = {"y": tf.transpose(y, [1, 0, 2]), "fault": end.fault}
        if policy.proposal:
            changes = tf.transpose(tf.reshape(end.records.increments.log_ratio, [steps, -1]))
            found["weight"] = tf.exp(tf.cumsum(tf.pad(changes, [[0, 0], [1, 0]]), 1))
        return found

    program = Compiled(run, [*policy.data, endpoints.grid.data], policy.weights)
    floats, start = (steps + 1) * (equation.n + 1), x0.astype(equation.dtype)
    found = gather(
        lambda *both: program(*both, start), paths, seed, endpoints.chunk, floats, equation.dtype
    )
    y = found["y"]
    if policy.proposal:
        weights = np.broadcast_to(found["weight"][..., None].astype(float), y.shape)
        means = [np.average(part(y, 0), 0, weights) for part in (np.maximum, np.minimum)]
        quantiles = np.quantile(y, levels, 0, method="inverted_cdf", weights=weights)
    else:
        means = [part(y, 0).mean(0, dtype=float) for part in (np.maximum, np.minimum)]
        quantiles = np.quantile(y, levels, 0)
    return Exposure(endpoints.grid.nodes, means[0], means[1], quantiles)


def _chunks(run: Any, paths: int, seed: int, chunk: int) -> Iterator[tuple[int, dict[str, Array]]]:
    for first in range(0, paths, chunk):
        with runtime.computing():
            found = run(np.minimum(first + np.arange(chunk), paths - 1), np.array(seed, np.int64))
        jumps.check(np.max(found.pop("fault")))
        yield first, found
