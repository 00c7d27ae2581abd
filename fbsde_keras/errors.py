"""The library's own exception, and the checks that raise Python's for bad arguments."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DivergenceError(RuntimeError):
    """Training could not keep its numbers finite."""


def brief(value: object) -> str:
    """A value's repr, on one line and short enough for a message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def finite_array(name: str, value: Any) -> Array:
    """Numbers in any container, as float64."""
    array = real_array(name, value)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; got {brief(value)}.")
    return array


def real_array(name: str, value: Any) -> Array:
    """Like `finite_array`, but lets infinities and NaN through."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must have rows of equal length; got {brief(value)}.") from None
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be real numbers; got {brief(value)}.")
    return array.astype(np.float64)


def vector(name: str, value: Any) -> Array:
    """A number or a flat sequence of them, as [size]."""
    array = np.atleast_1d(finite_array(name, value))
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{name} must be a number or a flat, non-empty list; got shape {list(array.shape)}."
        )
    return array


def positive(name: str, value: Any, or_zero: bool = False) -> float:
    """One finite number above zero."""
    array = finite_array(name, value)
    if array.size != 1 or array.item() < 0 or (array.item() == 0 and not or_zero):
        kind = "one number, zero or more" if or_zero else "one positive number"
        raise ValueError(f"{name} must be {kind}; got {brief(value)}.")
    return float(array.item())


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """An integer in a range. A float such as 1e5 counts if it is whole."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise TypeError(f"{name} must be a whole number; got {brief(value)}.")
    number = int(value)  # type: ignore[call-overload]
    if not least <= number <= most:
        span = f"at least {least:,}" if most == math.inf else f"from {least:,} to {int(most):,}"
        raise ValueError(f"{name} must be {span}; got {number:,}.")
    return number
