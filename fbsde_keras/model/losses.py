"""The two ways to train a policy on a batch of paths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.adjoint import Adjoint
from fbsde_keras.equation.state import Point
from fbsde_keras.model.policy import EVERYTHING, Policy
from fbsde_keras.model.sensitivity import Sensitivity
from fbsde_keras.runtime import Tensor, finite, gradient
from fbsde_keras.scheme.euler import START, Scheme, Walker

EXPLORATION = 4.0  # The most that a path is pushed by the horizon, in standard deviations.


class Outcome(NamedTuple):
    """What to descend (a scalar), the terminal mismatch g(X_T) - Y_T [B, n], and a fault code."""

    objective: Tensor
    mismatch: Tensor
    fault: Tensor


def shoot(
    policy: Policy, scheme: Scheme, keep: Callable[[Point], Any], x0: Tensor = None
) -> tuple[Walker, Tensor, Any]:
    """Steps X and Y together. Returns their ends, and `keep` of each step's starting point."""
    equation, look = scheme.equation, policy.stepper(scheme.steps)

    def body(step: Tensor, carry: tuple[Walker, Tensor]) -> tuple[Any, Any]:
        walker, y = carry
        point, bends = look(step, scheme.time(step), walker.x, y)
        walker, increments = scheme.forward(walker, point, step)
        change = scheme.backward(point, increments, equation.driver(point), bends)
        return (walker, y + change), keep(point._replace(y=y))

    walker, t = scheme.start(x0), scheme.time(0)
    y = (
        policy.value(t, walker.x)
        if equation.over_region or x0 is not None
        else tf.tile(policy.y0[None], [t.shape[0], 1])
    )
    u = tf.zeros([t.shape[0], equation.controls], equation.dtype)
    like = keep(equation.at_rest(t, walker.x, y, u))
    (walker, y), kept = scheme.record(body, (walker, y), like)
    return walker, y, kept


def end_to_end(policy: Policy, scheme: Scheme) -> Outcome:
    """The article's way: descend the terminal mismatch through every step of X and Y.

    The value block is regressed on the simulated Y on the side.
    """
    end, last, (x, y) = shoot(
        policy, scheme, lambda p: (tf.stop_gradient(p.x), tf.stop_gradient(p.y))
    )
    mismatch = scheme.equation.terminal(end.x) - last
    fit = policy.value(scheme.times(), tf.stop_gradient(x), scheme.steps) - tf.stop_gradient(y)
    return Outcome(mean_square(mismatch) + mean_square(fit), mismatch, end.fault)


def stepwise(policy: Policy, scheme: Scheme, steered: bool) -> Callable[[], Outcome]:
    """Simulates X, and returns a function that fits each step's blocks to what followed.

    Step i's Y, Z and R descend the terminal mismatch of the Y that starts from the value block
    at step i. Everything else is held fixed, so that the loss can't steer X or f.

    `steered` is for a driver so steep that this would run away. If it reads Z, W is tilted so
    that paths go where it draws its information from. Otherwise later misses are compounded
    at its slope in Y, which cancels the value block's own errors from them.
    """
    equation, steps, batch = scheme.equation, scheme.steps, scheme.batch
    reads_z = "z" in equation.driver_reads | equation.forward_reads and not equation.controls
    tilted = steered and reads_z and equation.m > 0

    # Z then shapes the paths that it is fitted on, and may keep them from what would correct it.
    explores = tilted or (reads_z and equation.m > 0 and "z" in equation.forward_reads)

    def steer(point: Point, step: Tensor) -> Tensor:
        tilt = _exploration(scheme, point)
        if tilted:
            sensitivity = Sensitivity(policy, scheme, point, step)
            tilt += sensitivity.tilt(sensitivity.slopes())
        return tf.clip_by_norm(tilt, tf.math.rsqrt(scheme.dt), [1])

    reads = EVERYTHING if tilted else equation.forward_reads
    x0 = _scattered(policy, scheme) if equation.controls and not equation.over_region else None
    end, x, increments, tilt = scheme.paths(
        lambda t, x: policy.point(t, x, reads), steer if explores else None, x0
    )
    last, from_x0 = equation.terminal(end.x), x0 is None and not equation.over_region

    def outcome() -> Outcome:
        point, bends = policy.evaluate(scheme.times(), x, groups=steps, from_x0=from_x0)
        fixed = point.map(tf.stop_gradient)
        driver = tf.stop_gradient(equation.driver(fixed))
        predicted = point.y + scheme.backward(point, increments, driver, bends)
        if explores:
            # The tilt is no evidence about Z, so only the rest of dW may carry a gradient.
            surprise = increments._replace(brownian=increments.brownian - tilt * scheme.dt)
            informative = point.y + scheme.backward(point, surprise, driver, bends)
            predicted = informative + tf.stop_gradient(predicted - informative)
        following = tf.concat([fixed.y[batch:], last], 0)
        misses = tf.reshape(following - predicted, [steps, batch * equation.n])
        growth = _compounding(scheme, fixed) if steered and not tilted else 1
        ahead = tf.cumsum(misses * growth, exclusive=True, reverse=True)
        errors = misses + tf.stop_gradient(ahead / growth)
        y_std = policy.scales.y_std
        objective = mean_square(tf.math.divide_no_nan(tf.reshape(errors, [-1, equation.n]), y_std))
        if isinstance(equation, Adjoint) and equation.learns_control:
            objective -= _ascent(equation, point.u, fixed)
        mismatch = tf.reshape(tf.reduce_sum(misses, 0), [batch, equation.n])
        return Outcome(objective, mismatch, end.fault)

    return outcome


def mean_square(values: Tensor) -> Tensor:
    """The mean over paths of the squared length of [B, n]."""
    return tf.reduce_sum(tf.square(values)) / values.shape[0]


def _exploration(scheme: Scheme, point: Point) -> Tensor:
    """A drift for W, [B, m], that pushes every fourth path with Z or against it."""
    direction = tf.reduce_sum(point.z, 1)
    direction = tf.math.divide_no_nan(direction, tf.norm(direction, axis=1, keepdims=True))
    push = (2 * scheme.noise.uniform(START, 1, 1) - 1) * (np.arange(scheme.batch) % 4 == 0)[:, None]
    return direction * push * (EXPLORATION / scheme.equation.horizon**0.5)


def _compounding(scheme: Scheme, point: Point) -> Tensor:
    """By how much each component of Y has compounded at each step, [steps, B * n]."""
    equation, rows = scheme.equation, scheme.equation.rows
    copies = point.map(rows.copies)
    slopes = gradient(lambda y: rows.own(equation.driver(copies._replace(y=y))), copies.y)
    rates = tf.reshape(rows.own(finite(slopes)), [scheme.steps, -1])
    return tf.exp(tf.cumsum(tf.clip_by_value(rates * equation.horizon, -20, 20)) / scheme.steps)


def _scattered(policy: Policy, scheme: Scheme) -> Tensor:
    """Starts near x0, with its signs and zeros. Without them, little noise teaches no feedback."""
    x0 = scheme.equation.x0
    reach = tf.minimum(policy.scales.x_std / 2, np.abs(x0) / 5)
    return x0 + reach * (2 * scheme.noise.uniform(START, 0, len(x0)) - 1)


def _ascent(equation: Adjoint, u: Tensor, fixed: Point) -> Tensor:
    """A term whose gradient moves u up the Hamiltonian, with outliers near a singularity tamed."""
    slope = tf.stop_gradient(equation.ascent(fixed))
    typical = tf.reduce_mean(tf.abs(slope), 0)
    return tf.reduce_sum(tf.clip_by_value(slope, -30 * typical, 30 * typical) * u) / u.shape[0]
