"""The step of a component with a boundary, which a Gaussian one could cross.

The noise is skewed so that it can't cross, and keeps the mean and the variance of Euler's
step. That keeps the first order of convergence, which clipping at the boundary would lose. The
skewed laws are those of Andersen's quadratic-exponential scheme (2008).

A component whose noise is in proportion to itself, as a price's is, takes a log-normal step.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

# Standard deviations. The skew has faded to nothing there. If it ended sooner, it would end in
# another place on each grid, and the step bias would not be in proportion to the step.
NEAR = 1e5
# Variance over squared mean. The quadratic law exists up to 2, and the exponential one from 1.
WIDEST_QUADRATIC = 1.5
WIDEST_LOGNORMAL = 25.0  # Variance of a step's logarithm. More means that X is not a price.
WIDEST_SKEW = 1e4  # Deviation over mean. Past it the step is on the boundary but for 2 in 10^8.
TINY = 1e-30


class _Skew(NamedTuple):
    """How W was skewed. In each of k directions it is a law of `_skewed`, standardised.

    Attributes:
        directions: [B, k, m]. Each has length 1, or 0 if it was left as it was.
        variance: That law's, [B, k].
    """

    directions: Tensor
    variance: Tensor


def diffuse(
    equation: Equation, point: Point, mean: Tensor, noise: Tensor, dt: Tensor
) -> tuple[Tensor, Tensor]:
    """X after the diffusion, from its `mean` [B, d] and a Gaussian dW [B, m]; and dW as skewed."""
    sigma, skew = equation.diffusion(point), None
    if equation.boundaries:
        move, noise, skew = _bounded(equation, point, sigma, mean, noise, dt)
    else:
        move = sigma.move(noise)
    if not equation.proportional:
        return mean + move, noise
    per_unit = tf.math.reciprocal_no_nan(point.x)
    variance = sigma.variance() * dt * tf.square(per_unit)
    chosen = np.isin(np.arange(equation.d), equation.proportional) & (variance < WIDEST_LOGNORMAL)
    logarithm = move * per_unit - variance / 2
    if skew:  # This keeps the step's mean exact.
        loads = tf.matmul(sigma.values, skew.directions, transpose_b=True) * per_unit[..., None]
        logarithm -= tf.reduce_sum(_cumulants(loads * tf.sqrt(dt), skew.variance[:, None]), 2)
    growth = tf.exp(tf.where(chosen, logarithm, 0))
    return tf.where(chosen & (point.x != 0), mean * growth, mean + move), noise


def _bounded(
    equation: Equation, point: Point, sigma: Loading, mean: Tensor, noise: Tensor, dt: Tensor
) -> tuple[Tensor, Tensor, _Skew | None]:
    """X's move [B, d] and dW, and W's skew if other components can feel it."""
    assert equation.boundaries is not None
    components, low, high = equation.boundaries

    def own(values: Tensor) -> Tensor:
        return tf.gather(values, components, axis=1)

    if sigma.diagonal:
        loads = own(sigma.values)
        deviation, gaussian = tf.abs(loads) * tf.sqrt(dt), loads * own(noise)
    else:
        rows = own(sigma.values)
        deviation = tf.sqrt(tf.reduce_sum(tf.square(rows), 2) * dt)
        gaussian = tf.reduce_sum(rows * noise[:, None], 2)
    between_jumps = own(mean + _compensation(equation, point) * dt)
    above, below = between_jumps - low.tensor, high.tensor - between_jumps
    side = tf.where(above <= below, tf.ones_like(above), -tf.ones_like(above))
    room = tf.minimum(above, below)
    near = (room > 0) & (room < NEAR * deviation)
    # Away from the boundary the law gets harmless arguments, and is not used.
    spread, unit = tf.where(near, deviation, 1), tf.where(near, room, 1)
    variance = tf.square(tf.minimum(spread / unit, WIDEST_SKEW))
    move = tf.where(near, side * unit * _skewed(side * gaussian / spread, variance), gaussian)

    # W takes the same skew in the component's direction, which keeps correlations and hedges.
    change, skew = (move - gaussian) / spread * tf.sqrt(dt), None
    if sigma.diagonal:
        noise = _with(noise, components, own(noise) + change * tf.sign(loads))
    else:
        directions = rows * (tf.cast(near, dt.dtype) * tf.sqrt(dt) / spread)[..., None]
        if len(components) > 1:  # Skews in two directions that overlap would change W's variance.
            overlap = tf.square(tf.matmul(directions, directions, transpose_b=True))
            directions *= tf.cast(tf.reduce_sum(overlap, 2, True) < 1.001, dt.dtype)
        noise += tf.reduce_sum(directions * change[..., None], 1)
        skew = _Skew(directions * side[..., None], variance)
    return _with(sigma.move(noise), components, move), noise, skew


def confine(equation: Equation, point: Point, diffused: Tensor, x: Tensor, dt: Tensor) -> Tensor:
    """Undoes a crossing that only rounding or the step's length made.

    One that the model itself makes is left: by its drift at the boundary, or by a jump.
    X is `diffused` before the step's jumps, and `x` after them.
    """
    assert equation.boundaries is not None
    components, low, high = equation.boundaries
    before, after = (tf.gather(state, components, axis=1) for state in (point.x, x))
    nearest = tf.clip_by_value(after, low.tensor, high.tensor)
    there = point._replace(x=_with(point.x, components, nearest))
    drift = equation.drift(there) + _compensation(equation, there)
    push = tf.gather(drift, components, axis=1)
    was_inside = (low.tensor <= before) & (before <= high.tensor)
    inwards = tf.sign(nearest - after)
    # A move of up to twice the compensation is taken to be no more than that.
    jumped, compensation = (
        tf.gather(move, components, axis=1)
        for move in (x - diffused, _compensation(equation, point) * dt)
    )
    by_jump = inwards * jumped < -2 * tf.abs(compensation)
    held = was_inside & (push * inwards >= 0) & ~by_jump
    return _with(x, components, tf.where(held, nearest, after))


def _with(values: Tensor, components: tuple[int, ...], columns: Tensor) -> Tensor:
    """`values` [B, d] with these columns [B, k] in the components' places."""
    every = np.arange(values.shape[1])
    places = np.minimum(np.searchsorted(components, every), len(components) - 1)
    return tf.where(np.isin(every, components), tf.gather(columns, places, axis=1), values)


def _skewed(normal: Tensor, variance: Tensor) -> Tensor:
    """A variable that is never below -1 and has mean 0, from a standard normal one."""
    centre_squared = _centre_squared(variance)
    quadratic = (normal * (2 * tf.sqrt(centre_squared) + normal) - 1) / (1 + centre_squared)
    mean = (1 + variance) / 2  # The other law is -1, plus at times an exponential with this mean.
    beyond = tf.maximum(tf.math.erfc(normal / math.sqrt(2)) / 2, TINY)
    exponential = mean * tf.nn.relu(-tf.math.log(mean * beyond)) - 1
    return tf.where(variance <= WIDEST_QUADRATIC, quadratic, exponential)


def _cumulants(load: Tensor, variance: Tensor) -> Tensor:
    """log E exp(load S) less its Gaussian value, where S is that variable standardised."""
    centre_squared, mean = _centre_squared(variance), (1 + variance) / 2
    a = load * tf.math.rsqrt(variance)
    # The caps keep the expectations finite. They bind only on grids that are far too coarse.
    twice = tf.minimum(2 * a / (1 + centre_squared), 0.9)
    quadratic = (centre_squared * twice**2 / (1 - twice) - tf.math.log1p(-twice) - twice) / 2
    exponential = tf.math.log1p(a / tf.maximum(1 - a * mean, 0.1)) - a
    return tf.where(variance <= WIDEST_QUADRATIC, quadratic, exponential) - tf.square(load) / 2


def _centre_squared(variance: Tensor) -> Tensor:
    inverse = 2 / tf.minimum(variance, WIDEST_QUADRATIC)
    return inverse - 1 + tf.sqrt(inverse * (inverse - 1))


def _compensation(equation: Equation, point: Point) -> Tensor:
    """The drift that compensated jumps add between their arrivals."""
    families = (family for family in equation.families if family.compensated)
    return -sum((f.mean_size(point).move(f.rate(point)) for f in families), tf.zeros_like(point.x))
