"""Events as users state them: what a contract does on its dates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fbsde_keras.errors import Array, brief, vector
from fbsde_keras.problem.term import required_term

MOST_DATES = 4000  # Each is a node of every grid. Ten years of calendar days are 3,653.
MOST_EVENTS = 64  # Each is compiled into the time step, however many dates it has.
SAME_DATE = 1e-6  # Of the horizon: eight roundings of a float32.


class Event:
    """Something that happens on its `dates`, or at every moment if they are None."""

    dates: Array | None

    def _on(self, dates: Any) -> Array:
        kind = type(self).__name__
        if dates is None:
            raise TypeError(f"{kind} needs dates; only Exit and Exercise take None.")
        return vector(f"{kind}'s dates", dates)


class Payment(Event):
    """Y(t-) = Y(t) + `amount(s)`, [B, n]. It may read `s.t`, `s.x` and `s.y`, which is Y(t)."""

    def __init__(self, dates: Any, amount: Any) -> None:
        self.dates, self.amount = self._on(dates), required_term("Payment's amount", amount)


class Reset(Event):
    """X becomes `state(s)`, [B, d]: a fixing, a dividend, a flag. It may read `s.t` and `s.x`."""

    def __init__(self, dates: Any, state: Any) -> None:
        self.dates, self.state = self._on(dates), required_term("Reset's state", state)


class Exit(Event):
    """Where any column of `distance(s)` is <= 0, the path ends with Y = `payoff(s)`, [B, n].

    Both may read `s.t` and `s.x`. With `dates=None` the barrier is watched at every moment.
    """

    def __init__(self, dates: Any, distance: Any, payoff: Any = 0) -> None:
        self.dates = None if dates is None else self._on(dates)
        self.distance = required_term("Exit's distance", distance)
        self.payoff = required_term("Exit's payoff", payoff)


class Exercise(Event):
    """Y(t-) = max(Y(t), `payoff(s)`) in each component; the minimum if `by="issuer"`.

    The payoff may read `s.t`, `s.x` and `s.y`. With `dates=None` it is open at every moment.
    """

    def __init__(self, dates: Any, payoff: Any, by: str = "holder") -> None:
        if not isinstance(by, str) or by not in ("holder", "issuer"):
            raise ValueError(f"Exercise's by must be 'holder' or 'issuer'; got {brief(by)}.")
        self.dates = None if dates is None else self._on(dates)
        self.payoff, self.by = required_term("Exercise's payoff", payoff), by


def checked_events(events: Any, horizon: float) -> tuple[Event, ...]:
    listed = [] if events is None else events if isinstance(events, list | tuple) else [events]
    if not all(isinstance(event, Payment | Reset | Exit | Exercise) for event in listed):
        raise TypeError(
            "events must be a list of fk.Payment, fk.Reset, fk.Exit and fk.Exercise; "
            f"got {brief(events)}."
        )
    if len(listed) > MOST_EVENTS:
        raise ValueError(
            f"There may be at most {MOST_EVENTS} events; got {len(listed):,}. Give one event "
            "many dates, and let its function read s.t."
        )
    merge_dates(listed, horizon)
    return tuple(listed)


def merge_dates(events: Sequence[Event], horizon: float) -> tuple[Array, list[Any]]:
    """All distinct dates, with 0 and the horizon.

    Also for each event: the places of its dates among those, and those dates as it states them; or
    two Nones.
    """
    rounding, every = SAME_DATE * horizon, [np.array([0, horizon])]
    for index, event in enumerate(events):
        if event.dates is not None:
            outside = (event.dates < -rounding) | (event.dates > horizon + rounding)
            if outside.any():
                raise ValueError(
                    f"The dates of events[{index}], {type(event).__name__}, must be in "
                    f"[0, {horizon:g}]; got {event.dates[outside][0]:.10g}."
                )
            every.append(event.dates)
    times = np.unique(np.concatenate(every).clip(0, horizon))
    firsts = times[np.diff(times, prepend=-np.inf) > rounding]
    if len(firsts) - 1 > MOST_DATES:
        raise ValueError(
            f"The events may have at most {MOST_DATES:,} dates in all; got {len(firsts) - 1:,}. "
            "For Exit and Exercise, dates=None means at every moment."
        )

    def placed(dates: Array) -> tuple[Array, Array]:
        own = np.sort(dates).clip(0, horizon)
        places, chosen = np.unique(np.searchsorted(firsts, own, "right") - 1, return_index=True)
        return places, own[chosen]

    places = [(None, None) if event.dates is None else placed(event.dates) for event in events]
    return np.append(firsts[:-1], horizon), places
