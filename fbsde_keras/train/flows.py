"""What events do along a pilot's paths, before there is any rule for exercise."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.schedule import RESET
from fbsde_keras.problem.state import Point
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.rollout import End


class Flows(NamedTuple):
    """On each step of B paths, just after the events at its start.

    Attributes:
        y: The payoff that is left, [steps, B, n]. `Exercise` is taken with hindsight.
        first: The same before the events at time 0, [B, n].
        running: [steps, B].
    """

    y: Array
    first: Array
    running: Array


def flows_of(equation: Equation, point: Point, end: End, grid: Grid) -> Flows:
    """g(X_T), the integral of f and the events, from each step on."""
    steps, contract = grid.steps, equation.contract
    driver = equation.driver(point).numpy().astype(float).reshape(steps, -1, equation.n)
    gains = driver * np.diff(grid.nodes)[:, None, None]
    if contract is None:
        y = end.payoff.numpy() + np.cumsum(gains[::-1], 0)[::-1]
        return Flows(y, y[0], np.ones(y.shape[:2], bool))
    passages = contract.meet(end.records.arrival)
    by_step = tf.nest.map_structure(lambda v: np.reshape(v, (steps, -1, v.shape[1])), passages)
    gains *= np.reshape(end.records.increments.share, (steps, -1, 1))
    y, value = np.empty_like(gains), end.payoff.numpy()
    stages = [stage for k, stage in by_step.stages.items() if contract.events[k].kind != RESET]
    busy = np.any([np.zeros(steps), *(stage.applies.any((1, 2)) for stage in stages)], 0)
    for step in reversed(range(steps)):
        y[step] = value = value + gains[step]
        if busy[step]:
            here = tf.nest.map_structure(lambda v, step=step: tf.constant(v[step]), by_step)
            value = contract.before(here, tf.constant(value, equation.dtype)).numpy()
    return Flows(y, value, by_step.running[..., 0])


def periods_of(equation: Equation, grid: Grid) -> Array:
    """The period that each step is in."""
    assert equation.contract is not None
    return np.searchsorted(equation.contract.schedule.dates, grid.nodes[:-1], "right") - 1


def mean_effects(equation: Equation, end: End, flows: Flows, grid: Grid) -> tuple[Array, Array]:
    """`Scales.moved` and `Scales.to_come`."""
    contract, periods = equation.contract, periods_of(equation, grid)
    assert contract is not None
    passages = contract.meet(end.records.arrival)
    paid = contract.paid(passages, tf.constant(flows.y.reshape(-1, equation.n), equation.dtype))

    def by_date(values: tf.Tensor) -> Array:
        running = flows.running[..., None]
        counted = np.where(running, np.reshape(values, (*running.shape[:2], -1)), 0)
        means = counted.sum(1, dtype=float) / np.maximum(running.sum(1), 1)
        sums = np.zeros((len(contract.schedule.dates), means.shape[1]))
        np.add.at(sums, periods, means)
        return sums.cumsum(0)

    paid_so_far = by_date(paid)
    return by_date(passages.x - passages.arrival.x), paid_so_far[-1] - paid_so_far


def latest_times(equation: Equation, grid: Grid, room: Array) -> Array:
    """`Scales.latest`, for nodes that have this `Grid.room`."""
    assert equation.contract is not None
    ends = np.searchsorted(grid.nodes, equation.contract.schedule.dates[1:])
    return (grid.nodes + room[:, 1])[np.append(ends, ends[-1]) - 1]


def stand_ins(running: Array) -> Array:
    """For each row of [steps * B]: itself; or if its path has ended, a row that is running."""
    rows = np.arange(running.size).reshape(running.shape)
    for step, own in enumerate(running):
        living = rows[step, own] if own.any() else rows[max(step - 1, 0)]
        rows[step, ~own] = np.resize(living, (~own).sum())
    return rows.ravel()
