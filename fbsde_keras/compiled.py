"""XLA programs that are shared while they are useful, and freed afterwards."""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor, muted

PROGRAMS_KEPT = 6


@functools.cache
def start() -> None:
    """Starts the devices and XLA, which announce themselves on first use."""
    with muted():
        # Refused once the user's own code has started the devices; their choice then stands.
        with contextlib.suppress(RuntimeError, ValueError):
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)
        # A constant that XLA must fold makes the MLIR bridge speak too.
        Compiled(lambda x: tf.gather(x, [0]) + tf.einsum("i->i", x))(np.ones(1, "float32"))


class Compiled:
    """A function of arrays as one XLA program, traced for the shapes of its first call.

    It returns NumPy arrays. It works on copies of its variables, which replace them afterwards
    if it `updates` them. If its graph equals a recent one's, it runs that program.
    """

    def __init__(self, function: Callable[..., Any], updates: bool = False) -> None:
        self.function = tf.function(function, jit_compile=True, autograph=False)
        self._updates = updates
        self._traced: Any = None
        self._lock = threading.Lock()

    def trace(self, *like: Array) -> None:
        with self._lock:
            if self._traced is None:
                specs = [tf.TensorSpec(value.shape, value.dtype) for value in like]
                traced = self.function.get_concrete_function(*specs)
                self.program = _shared(_Source(traced, self._updates))
                self._captured, self._traced = captured(traced), traced

    def __call__(self, *inputs: Array) -> Any:
        self.trace(*inputs)
        outputs, updated = self.program([value.numpy() for value in self._captured], inputs)
        for place, value in updated.items():
            self._captured[place].assign(value, read_value=False)
        return tf.nest.pack_sequence_as(self._traced.structured_outputs, outputs)


def captured(traced: Any) -> list[Tensor]:
    """The variables and constants that a traced function takes after its own arguments."""
    copies = tf.distribute.get_strategy().experimental_local_results
    variables = {id(copy.handle): copy for each in traced.variables for copy in copies(each)}
    return [variables.get(id(value), value) for value in traced.captured_inputs]


class _Source:
    """A traced function, equal to any other that computes the same on the same device."""

    def __init__(self, traced: Any, updates: bool) -> None:
        self.traced, self.updates = traced, updates
        place = tf.DeviceSpec.from_string((traced.captured_inputs or [tf.zeros([])])[0].device)
        self.device = f"/device:{place.device_type}:{place.device_index}"
        self._key = (_digest(traced.graph), updates, self.device)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._key == other._key


class _Program:
    """A function in a `Session` of its own, which takes the compiled code with it when it goes.

    Eager TensorFlow keeps that code for ever: about 30 MB and 300 memory maps a program, of the
    65,530 maps that Linux allows a process.
    """

    def __init__(self, source: _Source) -> None:
        traced, held = source.traced, captured(source.traced)
        given = traced.inputs[: len(traced.inputs) - len(held)]
        with tf.Graph().as_default() as graph, graph.device(source.device):
            self._feeds = [tf.compat.v1.placeholder(v.dtype, v.shape) for v in (*given, *held)]
            arguments, feeds = self._feeds[: len(given)], self._feeds[len(given) :]
            places = [i for i, value in enumerate(held) if isinstance(value, tf.Variable)]
            handles = {i: _new_variable(feeds[i]) for i in places}
            arguments += [handles.get(i, feed) for i, feed in enumerate(feeds)]
            # No public call takes the captured variables as arguments.
            outputs = tf.nest.flatten(traced._call_flat(arguments, []))
            with tf.control_dependencies(outputs):
                updated = {
                    i: tf.raw_ops.ReadVariableOp(resource=handles[i], dtype=feeds[i].dtype)
                    for i in places * source.updates
                }
        self._fetches = outputs, updated
        config = context.context().config
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # XLA does that work.
        with muted():
            self._session = tf.compat.v1.Session(graph=graph, config=config)

    def __call__(self, held: list[Array], inputs: Any) -> tuple[list[Array], dict[int, Array]]:
        return self._session.run(
            self._fetches, dict(zip(self._feeds, (*inputs, *held), strict=True))
        )


_shared = functools.lru_cache(PROGRAMS_KEPT)(_Program)


def _new_variable(value: Tensor) -> Tensor:
    """A variable's handle. Each run makes its own, so that threads can share a program."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
    )
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)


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
