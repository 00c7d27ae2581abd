"""Tries each coefficient on a few states, to refuse what its shape alone doesn't give away."""

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, brief
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.coefficient import Coefficient, mixes_paths
from fbsde_keras.problem.equation import Equation

PATHS, REORDERED = 7, np.array([0, 6, 5, 4, 3])


def try_coefficients(equation: Equation) -> None:
    for term in equation.terms.values():
        if not term.integrates:
            try_term(equation, term)
    for jumps, sources in zip(equation.problem.jumps, equation.problem.sizes.sources, strict=True):
        rate = try_term(equation, jumps.rate)
        if (rate < 0).any():
            raise ValueError(
                f"{jumps.rate.name} must be zero or more; got {brief(rate.tolist())} at x0."
            )
        try_term(equation, jumps.size, sources)
    for term in equation.terms.values():  # These read the rates, which are now known to be sound.
        if term.integrates:
            try_term(equation, term)
    schedule = equation.problem.schedule
    for event in schedule.events if schedule else ():
        first_date = None if event.times is None else event.times[0]
        for term in filter(None, (event.value, event.distance)):
            try_term(equation, term, t=first_date)


def try_term(
    equation: Equation, term: Coefficient, sources: Sources | None = None, t: float | None = None
) -> Array:
    """Refuses a term that is not finite at the start, or that mixes paths.

    Returns its value at the start. A jump size is tried near a usual mark of its `sources`,
    and an event's function at the time `t`.
    """
    point, w = equation.probes(PATHS, seed=PATHS), np.zeros((PATHS, 0))
    if t is not None:
        point = point._replace(t=tf.zeros_like(point.t) + t)
    if sources and sources.law.k:
        usual = np.resize(np.argsort(-sources.law.weights)[:PATHS], (sources.count, PATHS))
        w = sources.law.atoms[usual.T]
    elif sources:
        median = sources.law.atoms[np.searchsorted(np.cumsum(sources.law.weights), 0.5)]
        w = median * (1 + np.linspace(0, 1, PATHS)[:, None] * np.ones(sources.count) / PATHS)

    def value(rows: Array) -> Array:
        chosen = point.rows(rows)
        try:
            return equation.evaluate(term, chosen, tf.constant(w[rows], equation.dtype)).numpy()
        except tf.errors.OpError as error:
            cause = " ".join(error.message.split()).rpartition("}}")[2].strip()
            raise ValueError(f"{term.name} failed near x0: {cause[:240]}") from None

    values = value(np.arange(PATHS))
    if not np.isfinite(values[0]).all():
        raise ValueError(f"{term.name} must be finite at x0; got {brief(values[0].tolist())}.")
    if term.batched:
        rounding = 1e-5 * np.abs(values[np.isfinite(values)]).max()
        alone = np.allclose(values[REORDERED], value(REORDERED), 1e-3, rounding, equal_nan=True)
    else:
        alone = not term.reads
    if not alone:
        raise ValueError(mixes_paths(term.name))
    return values[0]
