"""Marks in any of the forms that users give them."""

import hashlib
from typing import Any

import numpy as np

from fbsde_keras.errors import Array, brief
from fbsde_keras.marks import scalar, vector
from fbsde_keras.marks.law import UNMARKED, Law
from fbsde_keras.marks.levy import LevyDensity

CUTOFF_SHARE = 0.1  # Of rtol: what replacing a Levy density's small jumps may change.


def checked_marks(marks: Any) -> Any:
    """A distribution as it is, or a copy of scenarios as float64."""
    if marks is None or isinstance(marks, LevyDensity):
        return marks
    if isinstance(marks, list | tuple) or hasattr(marks, "__array__"):
        return _scenarios(marks)
    if scalar.is_scalar_law(marks):
        scalar.check_scalar_law(marks)
    elif vector.is_vector_law(marks):
        vector.check_vector_law(marks)
    else:
        raise TypeError(
            "marks must be a SciPy distribution, such as stats.norm(0, 0.1), or an array of "
            f"scenarios; got {brief(marks)}."
        )
    return marks


def law_of(marks: Any, duration: float, rtol: float) -> tuple[Law, Array]:
    """The table of checked marks, and numbers that identify their law whatever the tolerance.

    `duration` is the horizon times the rate that multiplies a Levy density.
    """
    if isinstance(marks, LevyDensity):
        return marks.tabulate(duration, CUTOFF_SHARE * rtol), marks.profile()
    if isinstance(marks, np.ndarray):
        law: Law = vector.listed(marks.reshape(len(marks), -1))
        if marks.ndim == 1:
            order = np.argsort(law.atoms[:, 0])
            law = Law(law.atoms[order, 0], law.weights[order], left_out=0.0)
        digest = hashlib.sha256(law.atoms.tobytes() + law.weights.tobytes()).digest()
        return law, np.frombuffer(digest, np.uint8).astype(float)
    if marks is not None and not scalar.is_scalar_law(marks):
        return vector.tabulate_vectors(marks, rtol)
    law = UNMARKED if marks is None else scalar.tabulate(marks)
    return law, np.array([law.atoms, law.weights])


def _scenarios(marks: Any) -> Array:
    try:
        values = np.ma.asarray(marks)
    except ValueError:
        raise ValueError(f"marks must have rows of equal length; got {brief(marks)}.") from None
    try:  # A frame whose columns differ in type holds objects.
        rows = np.ma.filled(values.astype(float), np.nan) if values.dtype.kind in "fiubO" else None
    except (TypeError, ValueError):
        rows = None
    if rows is None:
        raise TypeError(
            "marks must be real numbers, with none missing and no column of dates or names; "
            f"or one SciPy distribution. Got {brief(marks)}."
        )
    if rows.ndim not in (1, 2) or not rows.size:
        raise ValueError(
            "marks must be scenarios of the shape [samples, k], or [samples] for scalar marks; "
            f"got shape {list(rows.shape)}."
        )
    if len(rows) > vector.MOST_SCENARIOS or rows.size > vector.MOST_NUMBERS:
        raise ValueError(
            f"marks may have at most {vector.MOST_SCENARIOS:,} scenarios and "
            f"{vector.MOST_NUMBERS:,} numbers; got shape {list(rows.shape)}."
        )
    vector.check_components(rows[0].size)
    if len(bad := np.argwhere(~np.isfinite(rows))):
        raise ValueError(
            f"marks must be finite; got {rows[tuple(bad[0])]} at {bad[0].tolist()}, and "
            f"{len(bad):,} such values in all. Drop or fill those scenarios."
        )
    return np.array(rows, order="C")
