"""What the events at one moment do: to X going forward, and to Y going back."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.layout import Rows
from fbsde_keras.problem.schedule import EXERCISE, EXIT, HOLDER, PAYMENT, RESET, Schedule
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite, gradient

NO_EVENT = -1
Rule = Mapping[int, Tensor]  # For each `Exercise`, by its place: whether it is taken, [B, n].


class Arrival(NamedTuple):
    """Paths as they come to a node, before its events. All but x are [B, 1].

    Attributes:
        t: The node's time; or the time at which the path crossed a barrier on its way there.
        x: [B, d].
        row: Of the schedule's tables.
        crossed: The place of the barrier that it crossed, or `NO_EVENT`.
        running: Whether no `Exit` had ended it earlier.
    """

    t: Tensor
    x: Tensor
    row: Tensor
    crossed: Tensor
    running: Tensor

    @classmethod
    def at(cls, t: Tensor, x: Tensor, row: Tensor) -> "Arrival":
        """Paths that are running, and have crossed nothing."""
        shape = [x.shape[0], 1]
        t, row = tf.broadcast_to(t, shape), tf.broadcast_to(row, shape)
        return cls(t, x, row, tf.fill(shape, NO_EVENT), tf.fill(shape, True))


class Stage(NamedTuple):
    """The t and x that one event reads, and on which paths it applies, [B, 1]."""

    t: Tensor
    x: Tensor
    applies: Tensor


class Passage(NamedTuple):
    """Paths on their way through a node's events.

    Attributes:
        stages: For each event, by its place.
        x: After them all. A path that has ended waits at x0, where every coefficient is finite.
        running: After them all, [B, 1].
    """

    arrival: Arrival
    stages: dict[int, Stage]
    x: Tensor
    running: Tensor


class Contract:
    """A problem's events as functions of the solver's states.

    The blocks learn the continuation value, which is Y just after a moment's events.
    """

    def __init__(
        self,
        schedule: Schedule,
        evaluate: Callable[[Coefficient, Point], Tensor],
        start: Data,
        rows: Rows,
        non_negative: bool,
    ) -> None:
        self.schedule, self.events, self._rows = schedule, schedule.events, rows
        self._evaluate, self._start, self._non_negative = evaluate, start, non_negative

    def meet(self, arrival: Arrival, among: Collection[int] | None = None) -> Passage:
        """Takes X through the events that are due, or through those `among` them."""
        due, readings = (
            tf.gather(table.tensor, arrival.row[:, 0])
            for table in (self.schedule.due, self.schedule.readings)
        )
        x, running, stages = arrival.x, arrival.running, {}
        for k, event in enumerate(self.events):
            if among is not None and k not in among:
                continue
            point = Point(arrival.t if event.dates is None else readings[:, k : k + 1], x)
            applies = due[:, k : k + 1] & running
            if event.kind == RESET:
                x = tf.where(applies, self._evaluate(event.value, point), x)
            if event.distance:
                applies &= is_beyond(self._evaluate(event.distance, point))
                if event.is_barrier:
                    applies |= arrival.crossed == k
                running &= ~applies
                x = tf.where(running, x, self._start.tensor)
            stages[k] = Stage(point.t, point.x, applies)
        return Passage(arrival, stages, x, running)

    def before(self, passage: Passage, y: Tensor, rule: Rule | None = None) -> Tensor:
        """Y before the events, from Y after them, [B, n]. It is 0 on paths that ended earlier.

        An `Exercise` that is not in the `rule` is taken where that is best for this y.
        """
        return self._back(passage, y, rule or {})[0]

    def rule(self, passage: Passage, y: Tensor) -> Rule:
        """The decisions that are best if Y after the events is y."""
        return self._back(passage, y, {})[1]

    def response(self, passage: Passage, y: Tensor) -> Tensor:
        """The slope of `before` in y, [B, n, n]."""
        return self._slope(passage, y, True)

    def kept(self, passage: Passage, y: Tensor) -> Tensor:
        """What the owner of each component holds of each one after the events, [B, n, n]."""
        return self._slope(passage, y, False)

    def paid(self, passage: Passage, y: Tensor) -> Tensor:
        """The sum of the payments that are due, each read at this y, [B, n]."""
        total = tf.zeros_like(y)
        for k, (t, x, applies) in passage.stages.items():
            if self.events[k].kind == PAYMENT:
                amount = self._evaluate(self.events[k].value, Point(t, x, y))
                total = tf.where(applies, total + amount, total)
        return total

    def final(self, x: Tensor, terminal: Callable[[Tensor], Tensor]) -> Tensor:
        """Y before the horizon's events, on paths that no `Exit` ends there."""
        row, horizon = self.schedule.nothing - 2, self.schedule.outlook.tensor[-1, 0, 0]
        among = [
            k
            for k, event in enumerate(self.events)
            if self.schedule.due.array[row, k] and event.kind != EXIT
        ]
        passage = self.meet(Arrival.at(horizon, x, row), among)
        return self.before(passage, terminal(passage.x))

    def _slope(self, passage: Passage, y: Tensor, through_payments: bool) -> Tensor:
        rows = self._rows
        copies = tf.nest.map_structure(rows.copies, passage)

        def own(values: Tensor) -> Tensor:
            return rows.own(self._back(copies, values, {}, through_payments)[0])

        return rows.stack(finite(gradient(own, rows.copies(y))))

    def _back(
        self, passage: Passage, y: Tensor, given: Rule, through_payments: bool = True
    ) -> tuple[Tensor, Rule]:
        rule = dict(given)
        for k, (t, x, applies) in reversed(passage.stages.items()):
            event = self.events[k]
            if event.kind == RESET:
                continue
            value = self._evaluate(event.value, Point(t, x, y))
            if event.kind == PAYMENT:
                value = y + (value if through_payments else tf.stop_gradient(value))
            if event.kind in EXERCISE:
                if k not in rule:
                    rule[k] = applies & self._is_better(event.kind, value, y)
                applies = rule[k]
            y = tf.where(applies, value, y)
        return tf.where(passage.arrival.running, y, tf.zeros_like(y)), rule

    def _is_better(self, side: str, payoff: Tensor, y: Tensor) -> Tensor:
        """A payoff that is NaN counts as better, so that it shows in the result."""
        if side != HOLDER:
            return ~(payoff >= y)
        # Near a price of zero, a small error in y must not make the holder settle for nothing.
        return ~(payoff <= (tf.nn.relu(y) if self._non_negative else y))


def is_beyond(distance: Tensor) -> Tensor:
    """[B, k] to [B, 1]. A distance such as log(x / barrier) is NaN only beyond its barrier."""
    return ~tf.reduce_all(distance > 0, 1, keepdims=True)
