"""Whether a path crossed a barrier between two nodes, and if so where and when.

Given both ends of a step, the diffusion between them is a Brownian bridge, whose chance of touching
a plane is known. That keeps the first order of convergence (Gobet, 2000), where looking at the
nodes alone would leave a bias of order a half.
"""

from typing import NamedTuple

import tensorflow as tf

from fbsde_keras.problem.contract import Arrival, is_beyond
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor


class Move(NamedTuple):
    """One step of X.

    Attributes:
        point: Where its coefficients were read. Barriers stand still, as they are at that time.
        start, dt: Its first time [B, 1], and its length.
        diffused: X before the step's jumps, [B, d].
        chance: A uniform number, [B, 1].
    """

    point: Point
    start: Tensor
    dt: Tensor
    diffused: Tensor
    chance: Tensor


def cross_barriers(equation: Equation, move: Move, arrival: Arrival) -> tuple[Arrival, Tensor]:
    """The arrival with the paths that crossed marked, and the part of the step that each ran."""
    assert equation.contract is not None
    schedule, point = equation.contract.schedule, move.point
    share, landed = tf.ones_like(arrival.t), arrival.x
    barriers = [(k, event) for k, event in enumerate(schedule.events) if event.is_barrier]

    def stopped(here: Tensor, k: int, row: int, t: Tensor, x: Tensor) -> Arrival:
        new = (t, x, row, k, True)
        return Arrival(*(tf.where(here, *pair) for pair in zip(new, arrival, strict=True)))

    # A jump comes at the end of its step, and lands beyond the barrier.
    for k, event in reversed(barriers):
        assert event.distance is not None
        beyond = is_beyond(equation.evaluate(event.distance, Point(point.t, landed)))
        arrival = stopped(arrival.running & beyond, k, schedule.nothing, arrival.t, landed)
    for k, event in barriers:
        assert event.distance is not None
        first, normals = equation.clearance(event.distance, point.t, point.x)
        last = equation.evaluate(event.distance, Point(point.t, move.diffused))
        touched, when, where = _touch(equation, move, first, last, normals)
        touched &= arrival.running & (when < share)
        share = tf.where(touched, when, share)
        arrival = stopped(touched, k, schedule.touch, move.start + when * move.dt, where)
    return arrival, share


def _touch(
    equation: Equation, move: Move, first: Tensor, last: Tensor, normals: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether X touches [B, 1]; and at about which part of the step, and where on the barrier.

    `first` and `last` are the distances [B, k] at the two ends, and `normals` their gradients.
    """
    x, sigma = move.point.x, equation.diffusion(move.point)
    exposures = sigma.pull(normals)
    variances = tf.reduce_sum(tf.square(exposures), 2)
    inside = (first > 0) & (last > 0)
    # A touch has the chance exp(-depth).
    depths = tf.where(inside, 2 * first * last / (variances * move.dt), tf.zeros_like(first))
    parts = tf.math.divide_no_nan(tf.nn.relu(first), tf.abs(first) + tf.abs(last))
    parts = tf.where(tf.math.is_finite(parts), parts, 0.5)
    # One number decides for all columns, so a barrier that is stated twice counts once.
    touches = depths < -tf.math.log(move.chance)
    column = tf.one_hot(tf.argmin(tf.where(touches, parts, 2), 1), first.shape[1], True, False)

    def own(values: Tensor) -> Tensor:
        return tf.reduce_sum(tf.where(column, values, tf.zeros_like(values)), 1, keepdims=True)

    when = own(parts)
    place = x + when * (move.diffused - x)
    if equation.m:
        # On a path that came back, the straight line misses the barrier by this much.
        short = own(tf.where(inside, first + parts * (last - first), tf.zeros_like(first)))
        direction = tf.reduce_sum(exposures * tf.cast(column, x.dtype)[..., None], 1)
        place -= sigma.move(direction * tf.math.divide_no_nan(short, own(variances)))
    return tf.reduce_any(touches, 1, keepdims=True), when, place
