"""Whether a path crossed a barrier between two nodes, and if so where and when.

Given both ends of a step, the diffusion between them is a Brownian bridge, whose chance of touching
a plane is known. That keeps the first order of convergence (Gobet, 2000), where looking at the
nodes alone would leave a bias of order a half.
"""

from typing import NamedTuple

import tensorflow as tf

from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.contract import Arrival, is_beyond
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor


class Move(NamedTuple):
    """One step of X.

    Attributes:
        point: Where its coefficients were read. Barriers stand still, as they are at that time.
        start, dt: Its first time [B, 1], and its length.
        brownian: dW, [B, m].
        diffused: X before the step's jumps, [B, d].
        uniforms: [B, 3].
    """

    point: Point
    start: Tensor
    dt: Tensor
    brownian: Tensor
    diffused: Tensor
    uniforms: Tensor


class _Touch(NamedTuple):
    """Whether X touched a barrier and after which part of the step, [B, 1]; and X and dW then."""

    happened: Tensor
    share: Tensor
    x: Tensor
    brownian: Tensor


def cross_barriers(
    equation: Equation, move: Move, arrival: Arrival
) -> tuple[Arrival, Tensor, Tensor]:
    """The arrival with its crossings; the part of the step that each path ran; and its dW."""
    assert equation.contract is not None
    schedule, landed = equation.contract.schedule, arrival.x
    share, brownian = tf.ones_like(arrival.t), move.brownian
    barriers = {k: e.distance for k, e in enumerate(schedule.events) if e.distance and e.is_barrier}

    def stopped(here: Tensor, k: int, row: int, t: Tensor, x: Tensor) -> Arrival:
        new = (t, x, row, k, True)
        return Arrival(*(tf.where(here, *pair) for pair in zip(new, arrival, strict=True)))

    # A jump comes at the end of its step, and lands beyond the barrier.
    for k, distance in reversed(barriers.items()):
        beyond = is_beyond(equation.evaluate(distance, Point(move.point.t, landed)))
        arrival = stopped(arrival.running & beyond, k, schedule.nothing, arrival.t, landed)
    for k, distance in barriers.items():
        touch = _touch(equation, move, distance)
        first = touch.happened & arrival.running & (touch.share < share)
        share, brownian = (
            tf.where(first, touch.share, share),
            tf.where(first, touch.brownian, brownian),
        )
        arrival = stopped(first, k, schedule.touch, move.start + touch.share * move.dt, touch.x)
    return arrival, share, brownian


def _touch(equation: Equation, move: Move, distance: Coefficient) -> _Touch:
    point, sigma = move.point, equation.diffusion(move.point)
    first, normals = equation.with_gradients(distance, Point(point.t, point.x))
    last = equation.evaluate(distance, Point(point.t, move.diffused))
    last = tf.where(tf.math.is_nan(last), -first, last)
    exposures = sigma.pull(normals)
    variances = tf.reduce_sum(tf.square(exposures), 2)
    # Between two ends that are both inside, a touch has the chance exp(-depth). One number decides
    # for all columns, so a barrier that is stated twice counts once.
    depths = 2 * tf.abs(first * last) / (variances * move.dt)
    touches = ~(first > 0) | (last <= 0) | (depths < -tf.math.log(move.uniforms[:, :1]))
    straight = tf.math.divide_no_nan(tf.nn.relu(first), tf.abs(first) + tf.abs(last))
    column = tf.one_hot(tf.argmin(tf.where(touches, straight, 2), 1), first.shape[1], True, False)

    def own(values: Tensor) -> Tensor:
        return tf.reduce_sum(tf.where(column, values, tf.zeros_like(values)), 1, keepdims=True)

    first, last, was_inside = own(first), own(last), own(first) > 0
    share = _first_passage(first, tf.abs(last), own(depths), move.uniforms)
    share = tf.where(was_inside, share, tf.zeros_like(share))
    x, brownian = point.x + share * (move.diffused - point.x), share * move.brownian
    if equation.m:  # At that time the bridge is this far from its straight line.
        detour = tf.where(was_inside, first + share * (last - first), tf.zeros_like(first))
        direction = tf.reduce_sum(exposures * tf.cast(column, x.dtype)[..., None], 1)
        push = direction * tf.math.divide_no_nan(detour, own(variances))
        x, brownian = x - sigma.move(push), brownian - push
    return _Touch(tf.reduce_any(touches, 1, keepdims=True), share, x, brownian)


def _first_passage(first: Tensor, last: Tensor, depth: Tensor, uniforms: Tensor) -> Tensor:
    """The part of the step before a bridge that touches first does so.

    The time before over the time after is inverse Gaussian with the mean first / last, and is drawn
    by the method of Michael, Schucany and Haas (1976).
    """
    width = tf.square(tf.math.ndtri(uniforms[:, 1:2])) / depth
    root = 1 / (1 + width + tf.sqrt(width * (width + 2)))
    stretched = first * tf.where(uniforms[:, 2:] * (1 + root) < 1, root, 1 / root)
    return tf.where(depth > 0, stretched / (stretched + last), first / (first + last))
