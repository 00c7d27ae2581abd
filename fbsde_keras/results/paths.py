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
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.life import Life
from fbsde_keras.simulate.noise import SIMULATION
from fbsde_keras.simulate.rollout import Choice, End, Record, Step, rollout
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


class Exposure(NamedTuple):
    """Undiscounted figures of Y(t, X_t) on a grid of N steps. A contract that has ended has none.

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


def exposure(endpoints: Endpoints, paths: int, seed: int, quantiles: Any, x0: Array) -> Exposure:
    equation, policy, steps = endpoints.equation, endpoints.policy, endpoints.grid.steps
    levels = vector("quantiles", quantiles)
    if ((levels < 0) | (levels > 1)).any():
        raise ValueError(f"quantiles must be fractions in [0, 1]; got {brief(quantiles)}.")

    def run(numbers: Tensor, seed: Tensor, x0: Tensor) -> dict[str, Tensor]:
        grid = endpoints.grid.fixed()
        scheme = Scheme(equation, seed, SIMULATION + numbers, grid, policy.proposal)
        end = _values_along(endpoints, scheme, x0)
        (y, log_ratio), last = (
            end.records,
            end.state.worth(end.payoff) if end.passage else end.payoff,
        )
        y = tf.reshape(tf.concat([y, last], 0), [steps + 1, -1, equation.n])
        found = {"y": tf.transpose(y, [1, 0, 2]), "fault": end.fault}
        if policy.proposal:
            changes = tf.transpose(tf.reshape(log_ratio, [steps, -1]))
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


def _values_along(endpoints: Endpoints, scheme: Scheme, x0: Tensor) -> End:
    """Records the value of what is held at each node, and the change in the path's log-weight."""
    equation = endpoints.equation

    def choose(moment: Moment, x: Tensor, life: Any) -> Choice:
        return endpoints.policy.choice(moment, x, equation.forward_reads | {"y"})._replace(
            notes=life
        )

    def observe(step: Step, life: Any) -> Any:
        return life.through(equation, step.passage, step.choice.point.y) if step.passage else life

    def take(step: Step) -> tuple:
        y = step.choice.point.y
        if step.passage:
            y = step.choice.notes.worth(endpoints.before(step.passage, step.moment.t, y))
        return endpoints.in_range(y), step.increments.log_ratio

    like = tf.zeros([scheme.batch, equation.n], equation.dtype), scheme.no_increments().log_ratio
    life = Life.at_start(equation, scheme.batch) if equation.contract else ()
    return rollout(scheme, choose, observe, life, record=Record(take, like), x0=x0)


def _chunks(run: Any, paths: int, seed: int, chunk: int) -> Iterator[tuple[int, dict[str, Array]]]:
    for first in range(0, paths, chunk):
        with runtime.computing():
            found = run(np.minimum(first + np.arange(chunk), paths - 1), np.array(seed, np.int64))
        jumps.check(np.max(found.pop("fault")))
        yield first, found
