"""What is left of a problem from a later time and another state, as a problem of its own."""

import dataclasses

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.schedule import CapturedEvent, Schedule
from fbsde_keras.problem.statement import Box


def restarted(problem: Captured, t: float, x: Array) -> Captured:
    """Its time 0 is t, before the events there. A t that is on a date must be exactly on it."""

    def later(term: Coefficient) -> Coefficient:
        return dataclasses.replace(term, origin=term.origin + t)

    def remaining(event: CapturedEvent, past: int, added: int) -> CapturedEvent | None:
        """A dated event is read at its own `times`, which stay as they are."""
        if event.dates is None or event.times is None:
            return event._replace(
                value=later(event.value), distance=event.distance and later(event.distance)
            )
        left = event.dates >= past
        dates = event.dates[left] - past + added
        return event._replace(dates=dates, times=event.times[left]) if left.any() else None

    if schedule := problem.schedule:
        past = int(np.searchsorted(schedule.dates, t))
        dates = np.union1d(0, schedule.dates[past:] - t)
        events = (remaining(each, past, int(t not in schedule.dates)) for each in schedule.events)
        kept = [each for each in events if each]
        schedule = Schedule(dates, kept, problem.dtype) if kept else None
    return dataclasses.replace(
        problem,
        horizon=problem.horizon - t,
        box=Box(x, x),
        terms={name: later(term) for name, term in problem.terms.items()},
        jumps=tuple(j._replace(rate=later(j.rate), size=later(j.size)) for j in problem.jumps),
        schedule=schedule,
        guess=problem.guess and later(problem.guess),
    )
