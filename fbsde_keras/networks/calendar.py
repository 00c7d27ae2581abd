"""What the blocks read of a problem's events.

Y jumps on a date, and bends sharply near a barrier. With these inputs a smooth block can follow
both, whatever the number of dates.
"""

from typing import NamedTuple

import tensorflow as tf

from fbsde_keras.capture.blur import LIKE_ERF
from fbsde_keras.networks.blur import Blur
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.schedule import EXIT, PAYMENT, RESET, CapturedEvent
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite

LEAST_NOISE = 0.01  # Of X's usual variance. It stands in where only jumps or drift move X.
LEAST_TIME = 1e-6  # Of the horizon.
LEAST_CHANCE = 1e-6  # Its logarithm and that one's gradient are finite.


class Gate(NamedTuple):
    """A value [B, n] that Y is drawn to, by `weight` times (`prior` + a learned factor)."""

    target: Tensor
    weight: Tensor
    prior: float


class Outlook(NamedTuple):
    """What the events still hold, at a batch of states.

    Attributes:
        inputs: For the blocks, each [B, .] and of about unit size.
        gates: One for each `Exit` and `Exercise`.
        slopes: Guesses at Y's gradient, each [B, n, d].
        moved, to_come: This period's rows of the `Scales` of those names.
    """

    inputs: list[Tensor]
    gates: list[Gate]
    slopes: list[Tensor]
    moved: Tensor
    to_come: Tensor


class Calendar:
    """Makes an `Outlook`. It has no weights.

    Attributes:
        inputs, gates, slopes: How many of each an outlook has; inputs are counted by column.
    """

    def __init__(self, equation: Equation, blur: Blur | None) -> None:
        assert equation.contract is not None
        self._equation, self._schedule = equation, equation.contract.schedule
        self._blur = blur
        self._events = {k: e for k, e in enumerate(self._schedule.events) if not e.early}
        events = self._events.values()
        reaches = sum(
            (1 + (e.dates is not None)) * min(2, e.distance.shape[0]) for e in events if e.distance
        )
        valued = sum(map(_has_value_input, events))
        self.inputs = 2 * sum(e.dates is not None for e in events) + reaches + equation.n * valued
        self.gates = sum(event.kind not in (PAYMENT, RESET) for event in events)
        self.slopes = reaches + valued

    def period(self, t: Tensor) -> Tensor:
        """Times [G, 1] to [G]."""
        return self._schedule.period(t[:, 0])

    def seen(self, period: Tensor, t: Tensor, scales: Scales) -> Tensor:
        """t as the blocks read it. It stands still where training comes no closer to a date."""
        return tf.minimum(t, tf.gather(scales.latest, period)[:, None])

    def read(self, period: Tensor, t: Tensor, x: Tensor, g: Tensor, scales: Scales) -> Outlook:
        equation, schedule = self._equation, self._schedule
        ends, gaps, counts = tf.unstack(tf.gather(schedule.outlook.tensor, period), axis=1)
        readings = tf.gather(schedule.readings.tensor, 2 * period + 1)
        seen = self.seen(period, t, scales)
        phases = 2 * tf.sqrt(tf.math.divide_no_nan(tf.nn.relu(ends - seen), gaps)) - 1
        shares = tf.math.divide_no_nan(counts, schedule.outlook.tensor[0, 2])
        moved, to_come = (tf.gather(table, period) for table in (scales.moved, scales.to_come))
        outlook = Outlook([], [], [], moved, to_come)
        for k, event in self._events.items():
            end, count = ends[:, k : k + 1], counts[:, k : k + 1]
            point, lefts = Point(t, x, g), [equation.end.tensor - seen]
            if event.dates is not None:
                outlook.inputs.extend([phases[:, k : k + 1], 2 * shares[:, k : k + 1] - 1])
                point, lefts = Point(readings[:, k : k + 1], x, g), [*lefts, end - seen]
            if event.kind != RESET:
                self._add(outlook, event, point, count, lefts, scales)
        return outlook

    def _add(
        self,
        outlook: Outlook,
        event: CapturedEvent,
        point: Point,
        count: Tensor,
        lefts: list[Tensor],
        scales: Scales,
    ) -> None:
        """For an event with `count` dates to come. `lefts` are the times to T and to the next."""
        equation = self._equation
        if self._blur and event.dates is not None:
            equation = self._blur.over(lefts[-1], point.t, point.x)
        value, gradient = _value(equation, event, point.t, point.x)
        usual = point.y
        if event.kind == PAYMENT:
            usual = _value(equation, event, point.t, scales.x_mean + outlook.moved)[0]
        else:  # It pays once at most.
            count = tf.minimum(count, 1)
        if _has_value_input(event):
            excess = tf.math.divide_no_nan((value - usual) * count, scales.y_std)
            outlook.inputs.append(tf.asinh(excess))
            outlook.slopes.append(gradient * count[..., None])
        if event.kind == EXIT:
            for chance, slope in self._survival(event, point, lefts, scales):
                outlook.inputs.append((2 * chance - 1) * count)
                outlook.slopes.append(slope * count[..., None] * scales.spread[:, None])
            # The last chance is that of the nearest time, and of all columns.
            outlook.gates.append(Gate(value, (1 - chance) * count, 1.0))
        elif event.kind != PAYMENT:
            left = tf.nn.relu(lefts[0]) * self._equation.per_horizon.tensor
            outlook.gates.append(Gate(value, tf.sqrt(left) * count, 0.0))

    def _survival(
        self, event: CapturedEvent, point: Point, lefts: list[Tensor], scales: Scales
    ) -> list[tuple[Tensor, Tensor]]:
        """Rough chances [B, 1] of no exit over each time left, with their gradients [B, 1, d].

        With several columns there are two: the nearest one's, and as if all were independent.
        """
        equation = self._equation
        assert event.distance is not None
        distances, normals = map(finite, equation.with_gradients(event.distance, point))
        sigma = equation.diffusion(equation.at_rest(point.t, point.x, point.y)).finite()
        usual = tf.square(normals * scales.x_std) * (LEAST_NOISE * equation.per_horizon.tensor)
        variances = tf.reduce_sum(tf.square(sigma.pull(normals)), 2) + tf.reduce_sum(usual, 2)
        # A column that X doesn't move is as far as can be.
        pace = tf.stop_gradient(LIKE_ERF * tf.math.rsqrt(variances + 1e-30))
        scores, normals = distances * pace, normals * pace[..., None]
        nearest = tf.one_hot(tf.argmin(scores, 1), scores.shape[1], dtype=scores.dtype)
        found = []
        for left in lefts:
            sharpness = tf.math.rsqrt(tf.maximum(left, LEAST_TIME * equation.end.tensor))
            safe = tf.tanh(scores * sharpness)
            chances, rises = tf.nn.relu(safe), (1 - tf.square(safe)) * sharpness
            if not event.is_barrier:  # A path may cross and come back before the date.
                chances, rises = (1 + safe) / 2, rises / 2
            ways = [(tf.reduce_sum(chances * nearest, 1, keepdims=True), nearest)]
            if scores.shape[1] > 1:
                chances = tf.maximum(chances, LEAST_CHANCE)
                every = tf.exp(tf.reduce_sum(tf.math.log(chances), 1, keepdims=True))
                ways.append((every, every / chances))
            for chance, shares in ways:
                found.append(
                    (chance, tf.reduce_sum(normals * (shares * rises)[..., None], 1, True))
                )
        return found


def _value(equation: Equation, event: CapturedEvent, t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its amount or payoff [B, n], without what that takes from Y; and its gradient."""
    zero = tf.zeros([x.shape[0], equation.n], x.dtype)
    value, gradient = equation.with_gradients(event.value, Point(t, x, zero))
    return zero + finite(value), gradient


def _has_value_input(event: CapturedEvent) -> bool:
    return event.kind != RESET and "x" in event.value.reads
