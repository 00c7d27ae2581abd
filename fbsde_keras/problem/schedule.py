"""A problem's captured events, and which of them are due at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.events import SAME_DATE, Event, Exercise, Exit, Payment, Reset, merge_dates
from fbsde_keras.problem.term import Term
from fbsde_keras.runtime import Tensor

KINDS = ("payment", "reset", "exit", "holder", "issuer")  # Checkpoints hold places in this list.
PAYMENT, RESET, EXIT, HOLDER, ISSUER = KINDS
EXERCISE = (HOLDER, ISSUER)


class CapturedEvent(NamedTuple):
    """One event.

    Attributes:
        number: Its place in the user's list.
        dates: The places of its dates in the schedule's, or None for every moment.
        times: Those dates as the user stated them, at which a table of theirs has its pillars.
        value: Its amount, state or payoff.
        early: Whether it is a copy of an `Exercise` at every moment that stands for the instant
            before a date, or before X touches a barrier. A grid has no node for that instant.
    """

    kind: str
    number: int
    dates: Array | None
    times: Array | None
    value: Coefficient
    distance: Coefficient | None = None
    early: bool = False

    @property
    def is_barrier(self) -> bool:
        """Whether it is an `Exit` at every moment."""
        return self.kind == EXIT and self.dates is None


class Schedule:
    """The events, in order, and tables of them. Period p runs from date p up to date p + 1.

    A row of the tables stands for a kind of moment: 2 p for date p, 2 p + 1 for the rest of its
    period, `nothing` where no event is due, and `touch` where X has just reached a barrier.

    Attributes:
        dates: Those of all events, with 0 and the horizon, [P + 1].
        due: Whether each event happens, [rows, events].
        readings: When a dated event's functions are read, [rows, events]: on its date, or else on
            its next or its last. They need have no meaning at other times.
        outlook: For each period and event, its next date, the time from the one before to that,
            and how many dates it has left: [P + 1, 3, events].
    """

    def __init__(self, dates: Array, events: Sequence[CapturedEvent], dtype: str) -> None:
        self.dates, self.events, periods = dates, tuple(events), np.arange(len(dates))
        self.dtype, self.nothing, self.touch = dtype, 2 * len(dates), 2 * len(dates) + 1
        due = np.zeros((self.touch + 1, len(events)), bool)
        readings, outlook = np.zeros(due.shape), np.zeros((len(dates), 3, len(events)))
        for k, event in enumerate(events):
            if event.dates is None or event.times is None:
                due[slice(2, self.nothing, 2) if event.early else slice(self.nothing), k] = True
                due[self.touch, k] = event.early
                outlook[:, :, k] = dates[-1], dates[-1], 1
                continue
            own, past = dates[event.dates], np.searchsorted(event.dates, periods, "right")
            upcoming = event.times[np.minimum(past, len(own) - 1)]
            readings[:, k] = np.append(np.repeat(upcoming, 2), [event.times[-1]] * 2)
            due[2 * event.dates, k], readings[2 * event.dates, k] = True, event.times
            ends = np.concatenate([[0], own, dates[-1:]])
            outlook[:, :, k] = np.column_stack(
                [ends[past + 1], np.diff(ends)[past], len(own) - past]
            )
        self.due, self.readings = Data(due), Data(readings, dtype)
        self.outlook, self._dates = Data(outlook, dtype), Data(dates, dtype)

    @property
    def terms(self) -> list[Coefficient]:
        pairs = ((event.value, event.distance) for event in self.events if not event.early)
        return [term for pair in pairs for term in pair if term]

    @property
    def data(self) -> list[Data]:
        graphs = (each for term in self.terms for each in term.graph.data)
        return [self.due, self.readings, self.outlook, self._dates, *graphs]

    def has(self, *kinds: str) -> bool:
        return any(event.kind in kinds for event in self.events)

    @property
    def has_barrier(self) -> bool:
        return any(event.is_barrier for event in self.events)

    @property
    def is_american(self) -> bool:
        """Whether an `Exercise` is open at every moment."""
        return any(event.kind in EXERCISE and event.dates is None for event in self.events)

    def period(self, t: Tensor) -> Tensor:
        """Of each time, in the same shape."""
        passed = tf.searchsorted(self._dates.tensor[None, 1:], tf.reshape(t, [1, -1]), "right")
        return tf.reshape(passed, t.shape)

    def row_after(self, start: Tensor, end: Tensor) -> Tensor:
        """For the end of a step. Each date is passed once, however rounding places the nodes."""
        before, after = tf.unstack(self.period(tf.stack([start, end])))
        return 2 * after + tf.cast(after == before, tf.int32)

    def row_of(self, t: float) -> int:
        """For a time that is exactly on a date if it is on one at all."""
        return 2 * int(np.searchsorted(self.dates, t, "right") - 1) + int(t not in self.dates)

    def snapped(self, t: Array) -> Array:
        """Users' times, with those within rounding of a date moved onto it."""
        nearest = self.dates[np.abs(t[..., None] - self.dates).argmin(-1)]
        return np.where(np.abs(t - nearest) <= SAME_DATE / 2 * self.dates[-1], nearest, t)

    def locate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Users' times, with those within rounding of a date moved onto it; and their rows."""
        rounding = SAME_DATE / 2 * self._dates.tensor[-1]
        period = self.period(t + rounding)
        date = tf.gather(self._dates.tensor, period)
        between = t > date + rounding
        return tf.where(between, t, date), 2 * period + tf.cast(between, tf.int32)


def capture_events(
    events: Sequence[Event],
    horizon: float,
    capture: Callable[[str, Term, str], Coefficient],
    d: int,
    n: int,
    dtype: str,
) -> Schedule | None:
    """`capture(name, term, fields)` traces a function that may read those fields of `s`."""
    if not events:
        return None
    dates, places = merge_dates(events, horizon)

    def sized(name: str, term: Term, fields: str, size: int, expected: str) -> Coefficient:
        found = capture(name, term, fields)
        return found.expecting(expected, (size,), *[(1,)] * (found.reads <= {"t"}))

    def of_y(name: str, term: Term, fields: str = "txy") -> Coefficient:
        return sized(name, term, fields, n, f"[B, n] = [B, {n}], as terminal does")

    listed = []
    for number, (event, (own, times)) in enumerate(zip(events, places, strict=True)):
        name, distance = f"events[{number}].", None
        if isinstance(event, Payment):
            kind, value = PAYMENT, of_y(name + "amount", event.amount)
        elif isinstance(event, Reset):
            kind, value = RESET, sized(name + "state", event.state, "tx", d, f"[B, d] = [B, {d}]")
        elif isinstance(event, Exit):
            kind, value = EXIT, of_y(name + "payoff", event.payoff, "tx")
            distance = capture(name + "distance", event.distance, "tx")
            distance = distance.expecting("[B] or [B, k]", distance.shape[:1] or (1,))
        else:
            assert isinstance(event, Exercise)
            kind, value = event.by, of_y(name + "payoff", event.payoff)
        listed.append(CapturedEvent(kind, number, own, times, value, distance))
    barrier = any(event.is_barrier for event in listed)
    early = [
        event._replace(early=True)
        for event in listed
        if event.kind in EXERCISE
        and event.dates is None
        and (barrier or any(other.dates is not None for other in listed[: event.number]))
    ]
    return Schedule(dates, early + listed, dtype)
