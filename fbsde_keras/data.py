"""Numbers that reach a compiled program as arguments, so that changing them compiles nothing."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor

ALIGNMENT = 64  # Bytes. TensorFlow copies an array that starts anywhere else, each time it is fed.
_ARGUMENTS: contextvars.ContextVar[dict["Data", Tensor]] = contextvars.ContextVar("arguments")


class Data:
    """An array that never changes."""

    def __init__(self, values: Any, dtype: Any = None) -> None:
        self.array = _aligned(np.asarray(values, dtype))
        self.array.flags.writeable = False

    @property
    def tensor(self) -> Tensor:
        """An argument of the program that is being traced, if it has one; else a constant."""
        argument = _ARGUMENTS.get({}).get(self)
        if argument is not None:
            return argument
        return self._eager if tf.executing_eagerly() else tf.constant(self.array)

    @functools.cached_property
    def _eager(self) -> Tensor:
        """Kept, since a table of vector marks is too large to copy for each use."""
        return tf.constant(self.array)


@contextlib.contextmanager
def standing_for(data: Sequence[Data], arguments: Sequence[Tensor]) -> Iterator[None]:
    """Within this block, each of `data` reads as its argument."""
    token = _ARGUMENTS.set(dict(zip(data, arguments, strict=True)))
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Within this block operations run eagerly, even while a program is being traced."""
    with tf.init_scope(), standing_for([], []):
        yield


def _aligned(array: Array) -> Array:
    """A copy."""
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy
