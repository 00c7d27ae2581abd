"""TensorFlow itself: a quiet start, and settings held for one call."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

_STDERR = threading.RLock()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Holds back what C++ writes to stderr, and shows it only if the block fails.

    TF_CPP_MIN_LOG_LEVEL would do the same, but for the rest of the user's process.
    """
    sys.stderr.flush()
    with _STDERR, tempfile.TemporaryFile() as held:
        terminal = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(terminal, held.read())
            raise
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


with muted():
    import keras
    import tensorflow as tf

    tf.config.list_physical_devices("GPU")  # The first search for GPUs is noisy too.

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"fbsde_keras needs Keras's tensorflow backend; got {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow."
    )

Tensor = Any


def on_gpu() -> bool:
    """Whether TensorFlow will place our work on a GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Wraps our compiled calls: full float32 products, and XLA's refusals in plain words.

    TF32 keeps ten bits of a product, which is the size of the default tolerance.
    """
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if "fixed tensor list size" in error.message:
            raise ValueError(
                "A coefficient has a loop of unknown length, which XLA can't differentiate. Write "
                "it as a Python for loop, or give ops.while_loop its maximum_iterations."
            ) from None
        found = re.search(r"unsupported operations.*?on XLA_\w+: (\w+)", error.message, re.DOTALL)
        if found is None:
            raise
        raise ValueError(not_compilable("A coefficient", found[1])) from None
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def not_compilable(name: str, operation: str) -> str:
    return (
        f"{name} uses the operation {operation}, which XLA can't compile. "
        "Write it with other keras.ops or tf functions."
    )


def finite(value: Tensor) -> Tensor:
    """The tensor with zero in place of NaN and infinities."""
    return tf.where(tf.math.is_finite(value), value, tf.zeros_like(value))


def gradient(function: Callable[[Any], Tensor], at: Any) -> Any:
    """The gradient of the sum of `function` in a tensor, or in each tensor of a nest."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    found = tape.gradient(value, at, unconnected_gradients="zero")
    return tf.nest.map_structure(tf.convert_to_tensor, found)
