"""Nodes for a size with vector marks. Each entry of the size has an interpolation of its own.

Where asset i moves by x_i (e^(w_i) - 1), one node then serves any number of assets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.family import (
    MOST_NODES,
    Evaluate,
    as_loading,
    check_moments,
    missing_moment,
    over_marks,
)
from fbsde_keras.problem.state import Point

CANDIDATES = 256  # Usual atoms among which the nodes are chosen, beside each entry's largest.
CHECKED_ATOMS = 8
MOST_COMPARED = 512  # Entries that have a say in the choice.
GOOD_ENOUGH = 0.3  # Of the best candidate for an entry. A node should be fair for all entries.


class VectorNodes(NamedTuple):
    """A few marks at which a size gives its integrals. E is the shape of its `Loading`.

    Attributes:
        marks: [Q, k].
        projection: Each entry's coefficients in R's basis from its values there, [Q, *E, basis].
        checks: Likewise its values at the law's first atoms, [Q, *E, CHECKED_ATOMS].
        states: Those that they were fitted at, one each.
        exact: Whether they fit at all of those.
    """

    marks: Array
    projection: Array
    checks: Array
    states: list[Point]
    exact: bool


def most_nodes(k: int) -> int:
    """A portfolio's jump is a sum over k assets, and takes a node for each."""
    return MOST_NODES + 2 * k


def sizes_over(
    size: Coefficient, count: int, evaluate: Evaluate, state: Point, atoms: Array
) -> Iterator[Array]:
    """The size at one state and at runs of the atoms, each [., *E]."""
    d = state.x.shape[1]
    for point, w in over_marks(state, atoms, count, max(d, int(np.prod(size.shape)))):
        values = as_loading(evaluate(size, point, w), d, count).values.numpy()
        yield np.broadcast_to(values, (len(w), *values.shape[1:]))


def fit_vector_nodes(
    size: Coefficient, sources: Sources, evaluate: Evaluate, states: list[Point], spare: list[Point]
) -> VectorNodes:
    """At `states`, of which the first is the start; and at `spare` ones if those are too few."""
    law, table = sources.law, sources.basis.table
    rounding = 100 * np.finfo(sources.dtype).eps

    def over(state: Point, atoms: Array) -> Iterator[Array]:
        for values in sizes_over(size, sources.count, evaluate, state, atoms):
            yield values.reshape(len(values), -1).astype(float)

    def whole_table(state: Point, is_start: bool = False) -> tuple[Array, Array]:
        """Each entry's coefficients [entries, basis], and the atom at which it is largest."""
        done, coefficients, curves, peaks = 0, np.zeros(()), [], []
        for values in over(state, law.atoms):
            run = slice(done, done := done + len(values))
            coefficients = coefficients + (values.T * law.weights[run]) @ table[run]
            curves.append(np.abs(values).sum(1))
            heights = np.abs(values) * law.weights[run, None] ** 0.25
            peaks.append([heights.max(0), run.start + heights.argmax(0)])
        if is_start or np.isfinite(coefficients).all():
            curve = np.concatenate(curves)[None]
            check_moments(size, law, curve if is_start else None, missing_moment(law, [curve]))
        heights, places = np.swapaxes(peaks, 0, 1)
        return coefficients, np.take_along_axis(places, heights.argmax(0)[None], 0)[0].astype(int)

    with np.errstate(all="ignore"):
        known = {index: whole_table(states[index], not index) for index in range(2)}
        largest = np.unique([peaks for _, peaks in known.values()])[: most_nodes(law.k)]
        candidates = law.atoms[np.union1d(np.arange(min(len(law.atoms), CANDIDATES)), largest)]
        shape = next(sizes_over(size, sources.count, evaluate, states[0], law.atoms[:1])).shape[1:]
        compared = np.random.RandomState(0).permutation(np.prod(shape))[:MOST_COMPARED]
        samples: list[Array] = []
        sound, waiting = [], [*states, *spare]
        marks, exact = [0], False
        # Twice as many states as nodes show that the fit is no accident.
        while len(samples) < min(len(waiting), max(len(states), 2 * len(marks) + 2)):
            for state in waiting[len(samples) : max(len(states), 3 * len(samples))]:
                values = np.concatenate([part[:, compared] for part in over(state, candidates)])
                sound.append(np.isfinite(values).all())
                samples.append(np.nan_to_num(values / np.abs(values).max(0)) * sound[-1])
            marks, exact = _spanning(np.array(samples), most_nodes(law.k), rounding)
        rows = np.flatnonzero(sound).tolist()
        if exact:  # Then as many states as there are nodes settle the interpolation.
            at_nodes = np.swapaxes(np.array(samples)[:, marks], 0, 1)
            rows = sorted({*rows[:2], *_spanning(at_nodes, len(samples), rounding)[0]})
        nodes = np.concatenate([candidates[marks], np.resize(law.atoms, (CHECKED_ATOMS, law.k))])
        inputs, targets = [], []
        for row in rows:
            values = np.concatenate(list(over(waiting[row], nodes))).T
            coefficients = (known.get(row) or whole_table(waiting[row]))[0]
            outputs = np.hstack([coefficients, values[:, len(marks) :]])
            unit = np.abs(np.hstack([values, outputs])).max(1, keepdims=True)
            inputs.append(np.nan_to_num(values[:, : len(marks)] / unit))
            targets.append(np.nan_to_num(outputs / unit))
    # Nodes that don't fit must not magnify what they miss.
    inverse = np.linalg.pinv(np.stack(inputs, 1), rounding / 10 if exact else 1e-3)
    solved = np.swapaxes(inverse @ np.stack(targets, 1), 0, 1).reshape(len(marks), *shape, -1)
    parts = np.split(solved, [table.shape[1]], -1)
    return VectorNodes(candidates[marks], parts[0], parts[1], waiting[: len(samples)], exact)


def _spanning(samples: Array, most: int, rounding: float) -> tuple[list[int], bool]:
    """Of `samples` [rows, columns, entries]: columns that span all, in each entry; and if they do.

    It is Gram and Schmidt's method, with one pivot for all entries.
    """
    chosen: list[int] = []
    left = np.transpose(samples, [2, 0, 1]).copy()
    lengths = np.linalg.norm(left, axis=1)
    floor = rounding * lengths.max(1, keepdims=True)
    while len(chosen) < most:
        longest = lengths.max(1, keepdims=True)
        if not (unfit := longest > floor).any():
            return chosen or [0], True
        shares = lengths[unfit[:, 0]] / longest[unfit][:, None]
        chosen.append(int((np.minimum(shares, GOOD_ENOUGH) + 1e-3 * shares).sum(0).argmax()))
        length = lengths[:, chosen[-1], None]
        pivot = left[:, :, chosen[-1]] / np.where(length > floor, length, np.inf)
        left -= pivot[:, :, None] * (pivot[:, None] @ left)
        lengths = np.linalg.norm(left, axis=1)
    return chosen, False
