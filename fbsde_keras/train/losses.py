"""The two ways to train a policy on a batch of paths."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.estimate.sensitivity import Sensitivity
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.networks.envelope import envelope_loss
from fbsde_keras.networks.policy import Policy
from fbsde_keras.networks.shooting import shoot
from fbsde_keras.problem.equation import LEARNED
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite, gradient
from fbsde_keras.simulate.euler import Increments, Moment, Scheme
from fbsde_keras.simulate.noise import PUSH
from fbsde_keras.simulate.rollout import End, trace_paths
from fbsde_keras.train.chain import Chain

EXPLORATION = 4.0  # The most that a path is pushed by the horizon, in standard deviations.
LARGEST_ERROR = 30.0  # In envelopes. A larger one is where the envelope itself is far off.
LEAST_LOG_WEIGHT = -60.0  # float32 can still divide by it.
MOST_GROWTH = 20.0  # In the logarithm, over the horizon; float32 can still hold its square.


class Outcome(NamedTuple):
    """What to descend (a scalar), the terminal mismatch g(X_T) - Y_T [B, n], and a fault code."""

    objective: Tensor
    mismatch: Tensor
    fault: Tensor


def end_to_end(policy: Policy, scheme: Scheme) -> Outcome:
    """The article's way: descend the terminal mismatch through every step of X and Y.

    The value block is regressed on the simulated Y on the side.
    """

    def keep(point: Point) -> tuple[Tensor, Tensor]:
        return tf.stop_gradient(point.x), tf.stop_gradient(point.y)

    end = shoot(policy, scheme, keep, policy.y0[None])
    x, y = map(tf.stop_gradient, end.records)
    mismatch = end.payoff - end.state.y
    fit = policy.value(scheme.moments().t, x, scheme.steps) - y
    return Outcome(mean_square(mismatch) + mean_square(fit), mismatch, end.fault)


def stepwise(
    formulation: Formulation, policy: Policy, scheme: Scheme, stabilised: bool
) -> Callable[[], Outcome]:
    """Simulates X, and returns a function that fits each step's blocks to what followed.

    Step i's Y, Z and R descend the terminal mismatch of the Y that starts from the value block
    at step i. Everything else is held fixed, so that the loss can't steer X or f.

    `stabilised` is for a driver so steep that this would run away. If it reads Z, W is tilted so
    that paths go where it draws its information from. Otherwise later misses are compounded
    at its slope in Y, which cancels the value block's own errors from them.
    """
    equation, steps = scheme.equation, scheme.steps
    reads_z = "z" in equation.reads and equation.m > 0 and formulation.may_tilt
    tilted = stabilised and reads_z

    # Z then shapes the paths that it is fitted on, and may keep them from what would correct it.
    explores = tilted or (reads_z and "z" in equation.forward_reads)

    def steer(moment: Moment, point: Point) -> Tensor:
        tilt = _exploration(scheme, point)
        if tilted:
            sensitivity = Sensitivity(policy, scheme, point, moment)
            tilt += sensitivity.tilt(sensitivity.slopes())
        return tf.clip_by_norm(tilt, tf.math.rsqrt(moment.dt), [1])

    def look(moment: Moment, x: Tensor) -> Point:
        return policy.choice(moment, x, LEARNED if tilted else equation.forward_reads).point

    x0 = formulation.training_starts(policy, scheme)
    end = trace_paths(scheme, look, steer if explores else None, x0)
    (x, increments, tilt, _), moments = end.records, scheme.moments()
    dt, from_x0 = moments.dt, x0 is None and not equation.over_region

    def outcome() -> Outcome:
        point, weights, *_ = policy.choice(moments, x, groups=steps, first_is_start=from_x0)
        fixed = point.map(tf.stop_gradient)
        driver = tf.stop_gradient(equation.driver(fixed))
        if equation.midpoint:
            arrived = end.records.arrival.x if equation.contract else x
            x_after = tf.concat([arrived[scheme.batch :], end.x], 0)
            driver = equation.step_driver(
                fixed, x_after, sum(scheme.martingales(fixed, increments)), dt
            )
        predicted = point.y + scheme.backward(point, increments, driver, dt, weights)
        if explores or (policy.tails and increments.jumps):
            # The tilt is no evidence about Z, so only the rest of dW may carry a gradient.
            surprise = (
                increments._replace(brownian=increments.brownian - tilt * increments.duration(dt))
                if explores
                else increments
            )
            surprise = _balanced(policy, fixed, surprise) if policy.tails else surprise
            informative = point.y + scheme.backward(point, surprise, driver, dt, weights)
            predicted = informative - tf.stop_gradient(informative) + tf.stop_gradient(predicted)
        chain = Chain(scheme, end, fixed.y)
        misses = chain.misses(predicted)
        growth = _compounding(scheme, fixed, dt) if stabilised and not tilted else 1
        extra = formulation.extra_loss(policy, scheme, point)
        if equation.contract:
            extra += _start_loss(policy, chain.first_value(0 * misses if policy.tails else misses))
        elif equation.over_region:
            # The block could learn to cancel any bend, and would be wrong once that is taken out.
            extra += mean_square(policy.bend())
        if policy.tails:
            gains = tf.reshape(driver * increments.duration(dt), misses.shape)
            objective, mismatch = _weighted(policy, scheme, end, chain, misses, gains, growth)
            return Outcome(objective + extra, mismatch, end.fault)
        ahead = chain.ahead(tf.stop_gradient(misses * growth)) / growth
        errors = misses + ahead
        y_std = policy.scales.y_std
        objective = mean_square(tf.math.divide_no_nan(tf.reshape(errors, [-1, equation.n]), y_std))
        return Outcome(objective + extra, chain.total(misses), end.fault)

    return outcome


def _weighted(
    policy: Policy,
    scheme: Scheme,
    end: End,
    chain: Chain,
    misses: Tensor,
    gains: Tensor,
    growth: Tensor,
) -> tuple[Tensor, Tensor]:
    """The objective and the weighted mismatch for paths that were drawn from a proposal.

    What follows each state is weighted back to the problem's own law, and measured in the
    envelope there. The states themselves are not, so rare ones are learned as well as usual ones.
    `misses`, and the driver's `gains`, are [steps, B * n].
    """
    equation, steps, (x, increments, *_) = scheme.equation, scheme.steps, end.records
    log_ratio = tf.reshape(tf.tile(increments.log_ratio, [1, equation.n]), misses.shape)
    after, before = (
        tf.exp(tf.maximum(tf.cumsum(log_ratio, exclusive=exclusive), LEAST_LOG_WEIGHT))
        for exclusive in (False, True)
    )
    envelope = policy.envelope(scheme.moments().t, x, steps)
    unit = tf.reshape(tf.stop_gradient(envelope) * policy.scales.y_std, misses.shape)
    weighted = tf.stop_gradient(misses * after * growth)
    errors = (weighted + chain.ahead(weighted)) / (before * growth)
    errors = tf.clip_by_value(tf.math.divide_no_nan(errors, unit), -LARGEST_ERROR, LARGEST_ERROR)
    slopes = tf.stop_gradient(tf.math.divide_no_nan(2 * errors, unit))
    objective = tf.reduce_sum(slopes * misses) / x.shape[0]
    if "envelope" in policy.blocks:
        guess = tf.reshape(finite(equation.first_guess(scheme.moments().t, x)), misses.shape)
        distance = tf.abs(chain.payoffs(gains) - guess) * chain.running
        sizes, weights = (
            tf.reshape(v, envelope.shape) for v in (distance * after[-1:] / before, before)
        )
        left = 1 - np.repeat(np.arange(steps), scheme.batch)[:, None] / steps
        sizes = tf.math.divide_no_nan(sizes, policy.scales.y_std * np.sqrt(left))
        objective += envelope_loss(envelope, sizes, weights)
    return objective, chain.total(misses * after)


def _start_loss(policy: Policy, samples: Tensor) -> Tensor:
    """Fits Y0 to samples of it, or over a box to the value block at the centre."""
    target = policy.value_at_start() if policy.equation.over_region else samples
    return mean_square(
        tf.math.divide_no_nan(policy.y0 - tf.stop_gradient(target), policy.scales.y_std)
    )


def _balanced(policy: Policy, point: Point, increments: Increments) -> Increments:
    """With each jump term scaled so that R's gradient has one size, however rare the jump."""
    equation, jumps = policy.equation, []
    y_std = equation.rows.across(policy.scales.y_std[None])[:, :, None]
    for family, noise, unit in zip(
        equation.families, increments.jumps, policy.r_scales(point), strict=True
    ):
        relative = tf.reduce_max(tf.math.divide_no_nan(unit, y_std), 1)
        power = tf.square(relative) * family.rate(point)[:, None] * equation.end.tensor
        jumps.append(noise._replace(basis=tf.math.divide_no_nan(noise.basis, power)))
    return increments._replace(jumps=tuple(jumps))


def mean_square(values: Tensor) -> Tensor:
    """The mean over paths of the squared length of [B, n]."""
    return tf.reduce_sum(tf.square(values)) / values.shape[0]


def _exploration(scheme: Scheme, point: Point) -> Tensor:
    """A drift for W, [B, m], that pushes every fourth path with Z or against it."""
    direction = tf.reduce_sum(point.z, 1)
    direction = tf.math.divide_no_nan(direction, tf.norm(direction, axis=1, keepdims=True))
    push = (2 * scheme.noise.uniform(PUSH, 0, 1) - 1) * (np.arange(scheme.batch) % 4 == 0)[:, None]
    return direction * push * EXPLORATION * scheme.equation.per_root_horizon.tensor


def _compounding(scheme: Scheme, point: Point, dt: Tensor) -> Tensor:
    """By how much each component of Y has compounded at each step, [steps, B * n]."""
    equation, rows = scheme.equation, scheme.equation.rows
    copies = point.map(rows.copies)
    slopes = gradient(lambda y: rows.own(equation.driver(copies._replace(y=y))), copies.y)
    most = MOST_GROWTH / scheme.steps
    growth = tf.clip_by_value(rows.own(finite(slopes)) * dt, -most, most)
    return tf.exp(tf.cumsum(tf.reshape(growth, [scheme.steps, -1])))
