"""TensorFlow's devices, and the settings that it is held at during our calls."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.startup import muted

Tensor = Any


def on_gpu() -> bool:
    """Whether TensorFlow will place our work on a GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


def device_name() -> str:
    """Such as "CPU", or "GPU (NVIDIA H100)"."""
    if not on_gpu():
        return "CPU"
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    return f"GPU ({details.get('device_name', 'unnamed')})"


@functools.cache
def _start_devices() -> int:
    """Returns the process that started them."""
    with muted():
        # Refused once the user's own code has started the devices; their choice then stands.
        with contextlib.suppress(RuntimeError, ValueError):
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)
        tf.config.list_logical_devices()
    return os.getpid()


class _Switches:
    """TensorFlow's process-wide switches, held from the first caller's entry to the last's exit.

    TF32 keeps ten bits of a product, which is the size of the default tolerance. NumPy's promotion
    would make float64 of every float32 tensor that meets an array.
    """

    def __init__(self) -> None:
        self._lock, self._callers, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def hold(self) -> None:
        with self._lock:
            if not self._callers:
                self._turn_off()
            self._callers += 1

    def release(self) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._undo.close()

    def _turn_off(self) -> None:
        if not isinstance(tf.constant(1.0), tf.Tensor):
            raise ValueError(
                "fbsde_keras can't run under TensorFlow's dtype_conversion_mode 'safe' or 'all', "
                "which can't be switched off once it is on. Use 'legacy'."
            )
        config, numpy = tf.config.experimental, tf.experimental.numpy
        if (tf.constant(1.0) * np.ones(1)).dtype == tf.float64:
            prefers_float32 = numpy.asarray(1.0).dtype == tf.float32
            self._undo.callback(numpy.experimental_enable_numpy_behavior, prefers_float32)
            numpy.experimental_enable_numpy_behavior(prefers_float32, "off")
        before = config.tensor_float_32_execution_enabled()
        self._undo.callback(config.enable_tensor_float_32_execution, before)
        config.enable_tensor_float_32_execution(False)


_SWITCHES = _Switches()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Wraps each call that users make. It holds the switches, and puts XLA's refusals in words."""
    if _start_devices() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had already used TensorFlow, and would hang. "
            "Start workers with multiprocessing.get_context('spawn')."
        )
    _SWITCHES.hold()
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
        _SWITCHES.release()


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
