"""Exposure profiles, corrected for the grid's and the value block's bias, with error bars.

Outer paths give the law of the value block's Y on each date, on a grid and on one twice as fine.
From some of their states, hedged inner paths measure that block's error, to first order.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array, brief, vector
from fbsde_keras.estimate.ladder import COMBINATIONS, LEFTOVER, VALUE, Z95
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.events import MOST_DATES
from fbsde_keras.results.greeks import Greeks
from fbsde_keras.results.paths import gather
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import MOST_STEPS, Grid
from fbsde_keras.simulate.life import Life
from fbsde_keras.simulate.noise import AUDIT, SIMULATION
from fbsde_keras.simulate.rollout import Choice, Record, Step, rollout
from fbsde_keras.solver.pool import side_by_side

INNER_STATES = 1024  # On each date. Their paths are hedged, so these add less noise than the outer.
INNER_STEPS = 4  # Of the coarsest inner grid, at least.
NEIGHBOURS = 32  # The inner states that show the value block's error beside a quantile.


class Exposure(NamedTuple):
    """Undiscounted figures of Y(t, X_t) on K dates. A contract that has ended has none.

    Attributes:
        t: [K].
        positive: E max(Y, 0), [K, n].
        negative: E min(Y, 0), [K, n].
        quantiles: [levels, K, n].
        positive_error, negative_error, quantiles_error: Their 95% half-widths, with all biases.
    """

    t: Array
    positive: Array
    negative: Array
    quantiles: Array
    positive_error: Array
    negative_error: Array
    quantiles_error: Array


class _Outer(NamedTuple):
    """On each date: Y [paths, K, n], the paths' weights, and the first paths' X and holdings."""

    y: Array
    weight: Array
    x: Array
    held: Array


def exposure(
    endpoints: Endpoints,
    greeks: Greeks,
    paths: int,
    seed: int,
    quantiles: Any,
    x0: Array,
    dates: Any,
) -> Exposure:
    levels = vector("quantiles", quantiles)
    if ((levels < 0) | (levels > 1)).any():
        raise ValueError(f"quantiles must be fractions in [0, 1]; got {brief(quantiles)}.")
    grid, times = _grid_through(greeks, dates)
    distinct, order = np.unique(times, return_inverse=True)
    places = np.searchsorted(grid.nodes, distinct)
    coarse, fine = side_by_side(
        lambda parts: _outer(
            endpoints, grid.split(parts, 2 // parts), places * parts, paths, seed, x0
        ),
        (1, 2),
    )

    def on_date(k: int) -> tuple[Array, Array]:
        rough, sharp = (_Outer(*(v[:, k] for v in each)) for each in (coarse, fine))
        return _figures(rough, sharp, *_block_errors(greeks, distinct[k], sharp, k), levels)

    found = np.array(list(side_by_side(on_date, range(len(distinct)))))
    values, errors = np.moveaxis(found[order], 0, 2)
    if endpoints.equation.structure.non_negative:
        values = np.maximum(values, 0)
    if np.array_equal(x0, endpoints.equation.x0) and not endpoints.equation.controls:
        y0, first = greeks.answer.verdict.y0, times == 0  # The solve has this more sharply.
        figures = [np.maximum(y0.value, 0), np.minimum(y0.value, 0), *[y0.value] * len(levels)]
        values[:, first], errors[:, first] = np.array(figures)[:, None], y0.error
    means = np.maximum(values[0], 0), np.minimum(values[1], 0)
    return Exposure(times, *means, values[2:], errors[0], errors[1], errors[2:])


def _grid_through(greeks: Greeks, dates: Any) -> tuple[Grid, Array]:
    """A grid as fine as the training's, and the dates as its nodes have them."""
    timeline, grid, equation = greeks.answer.timeline, greeks.answer.grid, greeks.equation
    if dates is None:
        return grid, grid.nodes
    times = vector("dates", dates)
    if times.min() < 0 or times.max() > equation.horizon * (1 + 1e-6) or len(times) > MOST_DATES:
        raise ValueError(
            f"dates must be at most {MOST_DATES:,} times in [0, {equation.horizon:g}]; "
            f"got {brief(dates)}."
        )
    times = np.minimum(times, equation.horizon)
    times = equation.problem.schedule.snapped(times) if equation.problem.schedule else times
    timeline = timeline.with_events(np.setdiff1d([*timeline.events, *times], [0, equation.horizon]))
    share = round(grid.steps / greeks.answer.timeline.business[-1])
    return timeline.grid(min(MOST_STEPS, max(grid.steps, timeline.steps_for(share)))), times


def _outer(
    endpoints: Endpoints, grid: Grid, places: Array, paths: int, seed: int, x0: Array
) -> _Outer:
    equation, policy = endpoints.equation, endpoints.policy
    contract, nodes = equation.contract, grid.steps + 1

    def held_by(life: Any, x: Tensor) -> Tensor:
        return life.held if contract else tf.zeros([x.shape[0], 0, 0], x.dtype)

    def choose(moment: Moment, x: Tensor, life: Any) -> Choice:
        return policy.choice(moment, x, equation.forward_reads | {"y"})._replace(notes=life)

    def observe(step: Step, life: Any) -> Any:
        return life.through(equation, step.passage, step.choice.point.y) if step.passage else life

    def take(step: Step) -> tuple:
        (_, x, y, *_), life = step.choice.point, step.choice.notes
        if step.passage:
            x, y = (
                step.passage.arrival.x,
                life.worth(endpoints.before(step.passage, step.moment.t, y)),
            )
        return endpoints.in_range(y), x, held_by(life, x), step.increments.log_ratio

    def run(numbers: Tensor, seed: Tensor, x0: Tensor, places: Tensor) -> dict[str, Tensor]:
        scheme = Scheme(equation, seed, SIMULATION + numbers, grid.fixed(), policy.proposal)
        life, x = Life.at_start(equation, scheme.batch) if contract else (), scheme.start().x
        like = tf.zeros([scheme.batch, equation.n], x.dtype), x, held_by(life, x)
        record = Record(take, (*like, scheme.no_increments().log_ratio))
        end = rollout(scheme, choose, observe, life, record=record, x0=x0)
        last = end.state.worth(end.payoff) if contract else end.payoff, end.x, held_by(end.state, x)
        *records, log_ratio = end.records
        y, x, held = (
            tf.reshape(tf.concat(pair, 0), [nodes, *pair[1].shape])
            for pair in zip(records, last, strict=True)
        )
        weight = tf.ones_like(y[..., :1])
        if policy.proposal:
            changes = tf.reshape(log_ratio, [nodes - 1, -1, 1])
            weight = tf.exp(tf.cumsum(tf.pad(changes, [[1, 0], [0, 0], [0, 0]])))
        found = zip(_Outer._fields, (y, weight, x, held), strict=True)
        on_dates = {k: tf.einsum("kb...->bk...", tf.gather(v, places)) for k, v in found}
        return on_dates | {"fault": end.fault}

    program = Compiled(run, [*policy.data, grid.data, endpoints.grid.data], policy.weights)

    def gathered(count: int, floats: int, *names: str) -> list[Array]:
        def chunk(*both: Array) -> dict[str, Array]:
            found = program(*both, x0.astype(equation.dtype), places)
            return {name: found[name] for name in (*names, "fault")}

        found = gather(chunk, count, seed, endpoints.chunk, len(places) * floats, equation.dtype)
        return [found[name] for name in names]

    values = gathered(paths, equation.n + 1, "y", "weight")
    return _Outer(*values, *gathered(min(paths, INNER_STATES), equation.d, "x", "held"))


def _block_errors(greeks: Greeks, t: float, outer: _Outer, index: int) -> tuple[Array, Array]:
    """Samples of the true Y less the block's at the inner states, and of what bias those have."""
    equation, count = greeks.equation, len(outer.x)
    if t >= equation.horizon or not isinstance(greeks.answer.policy, Policy):
        unknown = 0 if t >= equation.horizon else np.inf
        return np.zeros((count, equation.n)), np.full(equation.n, unknown)
    sampler, whole = greeks.sampler, greeks.answer.timeline
    timeline, used = whole.after(t), greeks.answer.verdict.y0.steps / 4
    steps = max(timeline.steps_for(INNER_STEPS), int(used * (1 - whole.elapsed(np.array(t)))))
    grids = [timeline.grid(steps).split(parts, 4 // parts) for parts in (1, 2, 4)]
    starts = np.resize(outer.x, (-(-count // sampler.batch), sampler.batch, equation.d))
    firsts = AUDIT + sampler.batch * (index * len(starts) + np.arange(len(starts)))
    values = [
        np.vstack([sampler(first, grid, x).value for first, x in zip(firsts, starts, strict=True)])
        for grid in grids
    ]
    true, leftover = np.tensordot(COMBINATIONS[[VALUE, LEFTOVER]], values, 1)[:, :count]
    if equation.contract:
        true, leftover = (np.einsum("bij,bj->bi", outer.held, v) for v in (true, leftover))
    shares = outer.weight[:count] / outer.weight[:count].sum()
    return true - outer.y[:count], 2 * np.abs((shares * leftover).sum(0)) + greeks.bias


def _figures(
    coarse: _Outer, fine: _Outer, errors: Array, bias: Array, levels: Array
) -> tuple[Array, Array]:
    """The two means and then the quantiles, and their bars; [2 + levels, n] each."""
    inner, weight = fine.y[: len(errors)].astype(float), fine.weight[: len(errors)]
    values, bars = [], []
    for side in (1, -1):
        rough, sharp = (
            side * np.maximum(side * each.y.astype(float), 0) for each in (coarse, fine)
        )
        (mean, noise), before = _mean(sharp, fine.weight), _mean(rough, coarse.weight)[0]
        correction, inner_noise = _mean(errors * (side * inner > 0), weight)
        # An error that changes Y's sign is of second order. The samples' noise overstates it.
        crossing = _mean(np.maximum(np.abs(errors) - np.abs(inner), 0), weight)[0] / 2
        share = _mean(side * fine.y > 0, fine.weight)[0] ** 0.5
        values.append(2 * mean - before + correction)
        biases = np.abs(mean - before) + np.where(share > 0, share * bias, 0) + crossing
        bars.append(np.hypot(noise, inner_noise) + biases)
    for level in levels:
        quantile, noise = _quantile(fine, level)
        nearest = np.argsort(np.abs(inner - quantile), 0)[:NEIGHBOURS]
        local = np.take_along_axis(errors, nearest, 0)
        correction, inner_noise = _mean(local, np.ones((len(local), 1)))
        biases = np.abs(quantile - _quantile(coarse, level)[0]) + np.abs(correction) / 2 + bias
        values.append(quantile + correction * (quantile != 0))
        bars.append(np.hypot(noise, inner_noise) + biases)
    return np.array(values), np.array(bars)


def _mean(values: Array, weight: Array) -> tuple[Array, Array]:
    """Of weighted samples [B, n], and its 95% half-width."""
    shares = weight / weight.sum(dtype=float)
    mean = (shares * values).sum(0)
    return mean, Z95 * np.linalg.norm(shares * (values - mean), axis=0)


def _quantile(outer: _Outer, level: float) -> tuple[Array, Array]:
    """And its 95% half-width, from that of the chance of lying below it."""
    weights = np.broadcast_to(outer.weight.astype(float), outer.y.shape)
    found = np.quantile(outer.y, level, 0, method="inverted_cdf", weights=weights).astype(float)
    chances = _mean(outer.y <= found, outer.weight)[1] + 1 / len(outer.y)
    ends = [
        np.quantile(y, np.clip(level + np.array([-p, p]), 0, 1), method="inverted_cdf", weights=w)
        for y, w, p in zip(outer.y.T, weights.T, chances, strict=True)
    ]
    return found, np.abs(np.transpose(ends) - found).max(0)
