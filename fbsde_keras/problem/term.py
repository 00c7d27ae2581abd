"""A coefficient as users give it: a function, a constant, or nothing."""

from collections.abc import Callable
from typing import Any

from fbsde_keras.errors import Array, finite_array

Term = Callable[..., Any] | Array | None


def optional_term(name: str, value: Any) -> Term:
    return value if value is None or callable(value) else finite_array(name, value)


def required_term(name: str, value: Any) -> Term:
    if value is None:
        raise TypeError(f"{name} must be a function or a constant; got None.")
    return optional_term(name, value)
