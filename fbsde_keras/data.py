"""Numbers that reach a compiled program as arguments, so that changing them compiles nothing."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.runtime import Tensor

_ARGUMENTS: contextvars.ContextVar[dict["Data", Tensor]] = contextvars.ContextVar("arguments")


class Data:
    """An array that never changes."""

    def __init__(self, values: Any, dtype: Any = None) -> None:
        self.array = np.array(values, dtype, order="C")
        self.array.flags.writeable = False

    @property
    def tensor(self) -> Tensor:
        """An argument of the program that is being traced, if it has one; else a constant."""
        argument = _ARGUMENTS.get({}).get(self)
        return tf.constant(self.array) if argument is None else argument


@contextlib.contextmanager
def standing_for(data: Sequence[Data], arguments: Sequence[Tensor]) -> Iterator[None]:
    """Within this block, each of `data` reads as its argument."""
    token = _ARGUMENTS.set(dict(zip(data, arguments, strict=True)))
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)
