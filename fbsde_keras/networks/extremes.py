"""Inputs for a payoff that follows one component at a time, as a best-of or a worst-of does."""

import math

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.schedule import RESET
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

LAST_SOFTNESS = 0.03  # Keeps the soft maximum about half a training step from a hard one.
# A rule for exercise turns on how far behind the next few rivals are. They are counted at this part
# of the usual sharpness, and then each time at twice the one before.
SOFTEST, COUNTS = 0.2, 3
# Past this many rivals, each one's own place is mostly noise to the blocks, and is scaled down.
MOST_HEARD = 8
PROBES = 32
Inputs = tuple[list[Tensor], list[Tensor]]  # Values [B, 1], and gradients [B, d] to go with them.


def follows_extremes(equation: Equation) -> bool:
    """Whether g, or a function of an event, seems to be such a payoff."""
    return equation.d >= 3 and not equation.rows.separable and _leaders(equation) is not None


class SoftExtremes:
    """A soft maximum and a soft minimum of x.

    Attributes:
        inputs, slopes: How many values and gradients `read` gives.
        damping: A factor for the blocks' inputs from x itself.
    """

    inputs = slopes = 2
    damping = 1.0

    def read(self, x: Tensor, left: Tensor, scales: Scales) -> Inputs:
        count, unit = x.shape[1], tf.reduce_mean(scales.x_std)
        sharpness, values, slopes = _sharpness(left, count), [], []
        for sign in (1, -1):
            scores = sign * sharpness * (x - tf.reduce_mean(scales.x_mean)) / unit
            top = tf.reduce_logsumexp(scores, 1, keepdims=True)
            values.append((top - math.log(count)) / sharpness - 1)
            slopes.append(tf.exp(scores - top) / unit)
        return values, slopes


class Race(SoftExtremes):
    """For contracts: the leader's place, and how many rivals are near it at several distances.

    Flags and fixings take no part. Assets race by their prices, or by their returns from x0.
    """

    inputs, slopes = 1 + COUNTS, COUNTS

    def __init__(self, equation: Equation) -> None:
        racing = _racing(equation)
        x, moved = equation.probes(PROBES).x.numpy()[1:], _leaders(equation)
        moved = np.zeros(x.shape, bool) if moved is None else moved
        with np.errstate(all="ignore"):
            returns = np.nan_to_num(1 / np.abs(equation.x0), posinf=1)
        ways = [sign * racing * weights for weights in (1.0, returns) for sign in (1, -1)]

        def agreement(weights: Array) -> int:
            first = np.where(racing, x * weights, -np.inf).argmax(1)
            return int(moved[np.arange(len(x)), first].sum())

        self._weights, self._count = max(ways, key=agreement), int(racing.sum())
        self.damping = min(1, MOST_HEARD / self._count)
        self._absent = np.where(racing, 0, -np.inf)

    def read(self, x: Tensor, left: Tensor, scales: Scales) -> Inputs:
        unit = tf.reduce_sum(scales.x_std * np.abs(self._weights)) / self._count
        centre = tf.reduce_sum(scales.x_mean * self._weights) / self._count
        places = (x * self._weights - centre) / unit + self._absent
        first = tf.reduce_max(places, 1, keepdims=True)
        # Twice the sharpness is a square, which is far cheaper than another exponential.
        shares = tf.exp((places - first) * (SOFTEST * _sharpness(left, self._count)))
        values, slopes = [first - math.sqrt(math.log(self._count))], []
        for _ in range(COUNTS):
            crowd = tf.reduce_sum(shares, 1, keepdims=True)
            values.append(tf.math.log(crowd) - 1)
            slopes.append(shares * self._weights / (crowd * unit))
            shares = tf.square(shares)
        return values, slopes


def _sharpness(left: Tensor, count: int) -> Tensor:
    """How sharply the chance of ending in the lead depends on a component's place."""
    return tf.math.rsqrt((left + LAST_SOFTNESS) / math.log(count))


def _racing(equation: Equation) -> Array:
    """The components that have a diffusion; or all, if fewer than two do."""
    noisy = equation.diffusion(equation.probes(1)).variance().numpy()[0] > 0
    return noisy if noisy.sum() > 1 else np.ones(equation.d, bool)


def _leaders(equation: Equation) -> Array | None:
    """Which component such a function moves with at each probe but the first, [B, d]; or None."""
    probes, schedule = equation.probes(PROBES), equation.problem.schedule
    gradients = [equation.jacobian(equation.final, probes.x)]
    for event in schedule.events if schedule else ():
        if event.kind != RESET:
            t = probes.t if event.times is None else 0 * probes.t + event.times[0]
            term = event.distance or event.value
            gradients.append(equation.with_gradients(term, Point(t, probes.x, probes.y))[1])
    for gradient in gradients:
        moved = gradient.numpy()[1:].any(1) & (_racing(equation) if schedule else True)
        if moved.sum(1).max() == 1 and moved.any(0).sum() > 2:
            return moved
    return None
