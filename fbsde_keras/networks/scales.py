"""The units that the blocks work in."""

import math
from typing import Any, NamedTuple


class Scales(NamedTuple):
    """Typical values, which make training independent of the problem's units.

    Attributes:
        x_mean, x_std: Of X over time and paths, [d].
        g_mean, g_std: Of g(X) likewise, [n].
        slope: The mean gradient of g at the end, [stored rows, d].
        index_std: The spread of slope . X, [stored rows].
        y0: A first guess, [n].
        level: The value function's level at t = 0, [n]; at first, the same guess.
        y_std: How far Y strays from a blend of `level` and g, [n]. Zero if it never moved.
        spread: The spread of Y over paths alone, [n].
        rates: Each source's mean rate, [l].
        u_mean, u_std: A good constant control and a range around it, [controls].
        first_step: The part of business time in which the value function bends to meet Y0.
        moved: With events, for each period: how far resets have moved X's mean by then, [P + 1, d].
            `x_mean` and `x_std` leave that out.
        to_come: Likewise the mean of the payments between it and the horizon, [P + 1, n], which
            `level` and `y_std` leave out.
        latest: Likewise the latest time in it at which a training step starts, [P + 1].
    """

    x_mean: Any
    x_std: Any
    g_mean: Any
    g_std: Any
    slope: Any
    index_std: Any
    y0: Any
    level: Any
    y_std: Any
    spread: Any
    rates: Any
    u_mean: Any
    u_std: Any
    first_step: Any
    moved: Any = ()
    to_come: Any = ()
    latest: Any = ()


def width_divisor(count: int) -> float:
    """What to divide a group of inputs by, so that it weighs no more than four of them would."""
    return math.sqrt(max(1.0, count / 4))
