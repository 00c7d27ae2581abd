"""Finds what a problem's coefficients do in time: where they break, spike and cycle."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.graph import STEPPED, Node
from fbsde_keras.errors import Array
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.problem.structure import follows_time
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.grid import last_time

FIRST_TIMES = 2048
MOST_TIMES = 2**17  # Enough to locate ten years of daily breaks.
MOST_PASSES, SPLIT = 18, 8  # Each pass splits a cell in 8, so 18 reach float64's rounding.
STATES = 8  # A coefficient is followed through time at this many simulated states.
SIGNALS = 8  # A coefficient with more entries is followed in this many sums of them.
SMOOTH = 0.05  # The change in `Scan.levels` between two times that needs no closer look.
MOST_AT_ONCE = 2**22  # Numbers in one evaluation.


class Scan(NamedTuple):
    """Coefficients on a mesh of times, which is dense where they change.

    Attributes:
        times: From 0 to the horizon, [J + 1].
        values: Signals, each a coefficient's entry over its mean size: [J + 1, states, signals].
            Those of sigma and gamma are squares, which is how they add up over time.
        switches: For each cell, whether a function takes another branch there, [J].
        instant: For each cell, whether it is as short as rounding allows, [J].
        accruing: For each signal, whether it is of the driver or the reward.
    """

    times: Array
    values: Array
    switches: Array
    instant: Array
    accruing: Array

    @property
    def levels(self) -> Array:
        """The values on a scale that is linear near zero, and logarithmic in a tall spike."""
        return np.arcsinh(self.values)


def scan(equation: Equation, x: Tensor, track: Callable[[Array], Array]) -> Scan:
    """Follows each coefficient that reads t, at some of the simulated states x [., d].

    X's timers move along with t, as on the path `track`.
    """
    timers = equation.structure.timers
    terms = [term for term in equation.problem.watched if follows_time(term, timers)]
    horizon, dtype = equation.horizon, np.dtype(equation.dtype)
    random = np.random.default_rng(0)
    # Uneven, so that no cycle can hide between the times.
    uneven = (np.arange(FIRST_TIMES) + random.uniform(size=FIRST_TIMES)) / FIRST_TIMES
    first = np.unique((last_time(horizon, equation.dtype) * np.r_[0, uneven, 1]).astype(dtype))

    def instant(times: Array) -> Array:
        return np.diff(times) <= np.spacing(np.maximum(times[1:], horizon / 1000))

    def refined(times: Array, measure: Callable, unresolved: Callable) -> tuple[Array, Array]:
        values = measure(times)
        for _ in range(MOST_PASSES):
            cells = np.flatnonzero(unresolved(times, values) & ~instant(times))
            if not 0 < len(cells) * SPLIT < MOST_TIMES - len(times):
                break
            inside = np.linspace(times[cells], times[cells + 1], SPLIT + 1)[1:-1].astype(dtype)
            if not len(added := np.setdiff1d(inside, times)):
                break
            times, order = np.unique(np.concatenate([times, added]), return_index=True)
            values = np.concatenate([values, measure(added)])[order]
        return times, values

    # First the graphs alone. A window or a spike, however narrow, has at its centre or its edges
    # a time at which something inside the function changes sign or branch.
    branches = functools.partial(_branches, terms)
    times, codes = refined(first, branches, lambda _, codes: np.diff(codes, axis=0).any(1))
    changed = (np.diff(codes, axis=0) != 0) & instant(times)[:, None]
    switches, edges = times[1:][changed[:, 0]], changed.any(1)
    times = np.unique(np.concatenate([first, times[:-1][edges], times[1:][edges]]))

    widest = max(equation.breadth, *(int(np.prod(term.shape)) for term in terms))
    count = int(np.clip(MOST_AT_ONCE // (FIRST_TIMES * widest), 1, STATES))
    rows = random.integers(x.shape[0], size=count)
    # Z and R are scattered, since a zero could hide what they multiply. Probe 0 is all zeros.
    states = equation.probes(count + 1).map(lambda v: v[1:])._replace(x=tf.gather(x, rows))

    def rough(times: Array, values: Array) -> Array:
        levels = np.arcsinh(_relative(times, values))
        return np.abs(np.diff(levels, axis=0)).mean(1).max(1) > SMOOTH

    signals = functools.partial(_signals, equation, terms, states, track, widest)
    times, values = refined(times, signals, rough)
    columns = [_signals(equation, [term], states, track, widest, first[:1]) for term in terms]
    accruing = np.repeat(
        [t.name in ("driver", "reward") for t in terms], [c.shape[2] for c in columns]
    )
    ends = np.append(times[:-1].astype(float), horizon)
    return Scan(
        ends, _relative(times, values), np.isin(times[1:], switches), instant(times), accruing
    )


def _relative(times: Array, values: Array) -> Array:
    size = np.trapezoid(np.abs(values).mean(1), times.astype(float), axis=0) / times[-1]
    return np.divide(values, size, out=np.zeros_like(values), where=size > 0)


def _branches(terms: list[Coefficient], times: Array) -> Array:
    """Two codes for each time, [times, 2], from everything in the graphs that reads t alone.

    The first changes where a branch does, and the second where a sign does.
    """
    # A comparison of t with a table of pillars has an entry for each pillar.
    widest = max((each.array.size for term in terms for each in term.graph.data), default=1)
    chunk = int(np.clip(MOST_AT_ONCE // max(widest, 1), 256, MOST_TIMES))
    codes = np.zeros((len(times), 2), np.int64)
    for first in range(0, len(times), chunk):
        # Two rows at least, or the batch axis could be squeezed away.
        t = tf.constant(np.append(times[first : first + chunk], times[0])[:, None])
        random = np.random.default_rng(0)
        for term in terms:
            for found in term.graph.depending_only_on("t", t):
                for column, value in _landmarks(*found):
                    if t.shape[0] in value.shape:
                        rows = np.moveaxis(value, value.shape.index(t.shape[0]), 0)
                        rows = np.nan_to_num(rows.reshape(len(rows), -1), posinf=0, neginf=0)
                        weights = random.integers(1, 2**31, rows.shape[1])
                        codes[first : first + chunk, column] += rows[:-1].astype(np.int64) @ weights
    return codes


def _landmarks(node: Node, arguments: dict, outputs: list[Tensor]) -> list[tuple[int, Array]]:
    """Whole numbers that tell an operation's branches (0) or its signs (1) apart."""
    if node.op in ("FloorMod", "Mod"):
        return [(0, tf.math.floordiv(arguments["x"], arguments["y"]).numpy())]
    if node.op in ("Sin", "Cos"):  # Their peaks as well as their zeros.
        return [(1, np.floor(arguments["x"].numpy() / (np.pi / 2)))]
    return [
        (1, np.asarray(value.numpy() > 0))
        if value.dtype.is_floating and node.op not in STEPPED
        else (0, np.asarray(value.numpy()))
        for value in outputs
        if value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool
    ]


def _signals(
    equation: Equation,
    terms: list[Coefficient],
    states: Point,
    track: Callable,
    widest: int,
    times: Array,
) -> Array:
    """[times, states, signals]."""
    count, found = states.x.shape[0], []
    timers = np.isin(np.arange(equation.d), equation.structure.timers)
    sizes = {family.size_term: family for family in equation.families}
    for chunk in np.array_split(times, 1 + len(times) * count * widest // MOST_AT_ONCE):
        rows = np.tile(np.arange(count), len(chunk))
        point = states.map(functools.partial(tf.gather, indices=rows))
        t = np.repeat(chunk, count)
        x = tf.where(timers, track(t).astype(t.dtype), point.x) if timers.any() else point.x
        point = point._replace(t=tf.constant(t[:, None]), x=x)
        columns = []
        for term in terms:
            if term in sizes:
                values = [size.values for size in sizes[term].node_sizes(point)]
            else:
                values = [equation.evaluate(term, point)]
            entries = np.hstack([value.numpy().reshape(len(rows), -1) for value in values])
            entries = np.nan_to_num(entries, posinf=0, neginf=0).astype(float)
            if term in sizes or term.name == "diffusion":
                entries *= np.abs(entries)
            starts = np.linspace(
                0, entries.shape[1], min(SIGNALS, entries.shape[1]), False, dtype=int
            )
            columns.append(np.add.reduceat(entries, starts, 1))
        found.append(np.hstack(columns).reshape(len(chunk), count, -1))
    return np.concatenate(found)
