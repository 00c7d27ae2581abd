"""TensorFlow itself: a quiet start, XLA compilation, and settings held for one call."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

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

    _GPUS = tf.config.list_physical_devices("GPU")

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"fbsde_keras needs Keras's tensorflow backend; got {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow."
    )

Tensor = Any


@functools.cache
def start() -> None:
    """Starts the devices and XLA, which announce themselves on first use."""
    with muted():
        # Refused once the user's own code has started the devices; their choice then stands.
        with contextlib.suppress(RuntimeError, ValueError):
            for gpu in _GPUS:
                tf.config.experimental.set_memory_growth(gpu, True)
        # A constant that XLA must fold makes the MLIR bridge speak too.
        Compiled(lambda x: tf.gather(x, [0]) + tf.einsum("i->i", x))(tf.ones([1]))


def on_gpu() -> bool:
    """Whether TensorFlow will place our work on a GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


class Compiled:
    """A function of arrays as one XLA program, traced for the shapes of its first call.

    TensorFlow never frees a compiled program, and each takes tens of megabytes. So a function
    whose graph equals an earlier one's runs that program, on its own variables.
    """

    _programs: ClassVar[dict[bytes, Any]] = {}

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = tf.function(function, jit_compile=True, autograph=False)
        self._traced: Any = None
        self._lock = threading.Lock()

    def trace(self, *like: Any) -> None:
        with self._lock:
            if self._traced is None:
                specs = [tf.TensorSpec(value.shape, value.dtype) for value in like]
                traced = self.function.get_concrete_function(*specs)
                self._program = self._programs.setdefault(_digest(traced.graph), traced)
                self._traced = traced

    def __call__(self, *inputs: Any) -> Any:
        tensors = [tf.convert_to_tensor(value) for value in inputs]
        self.trace(*tensors)
        # No public call takes the captured variables as arguments.
        outputs = self._program._call_flat(tensors, self._traced.captured_inputs)
        return tf.nest.pack_sequence_as(self._traced.structured_outputs, tf.nest.flatten(outputs))


def _digest(graph: Any) -> bytes:
    """A hash of what a graph computes, which ignores the names that each trace makes up."""
    places = {operation: index for index, operation in enumerate(graph.get_operations())}

    def ends(tensors: Any) -> list[tuple[int, int]]:
        return [(places[tensor.op], tensor.value_index) for tensor in tensors]

    shapes = [tensor.shape for tensor in graph.inputs]
    digest = hashlib.sha256(repr((ends(graph.inputs), ends(graph.outputs), shapes)).encode())
    for operation in places:
        after = sorted(places[earlier] for earlier in operation.control_inputs)
        digest.update(repr((operation.type, ends(operation.inputs), after)).encode())
        for name, value in sorted(operation.node_def.attr.items()):
            if value.HasField("func"):
                digest.update(_digest(graph._get_function(value.func.name).graph))
            elif not name.startswith("_"):
                digest.update(name.encode() + value.SerializeToString(deterministic=True))
    return digest.digest()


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
        found = re.search(r"unsupported operations.*?on XLA_\w+: (\w+)", error.message, re.DOTALL)
        if found is None:
            raise
        raise ValueError(
            f"A coefficient uses the operation {found[1]}, which XLA can't compile. "
            "Write it with other keras.ops or tf functions."
        ) from None
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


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
