"""XLA programs that are shared between problems while they are useful, and freed afterwards."""

import contextlib
import functools
import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.data import Data, standing_for
from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor
from fbsde_keras.startup import muted

PROGRAMS_KEPT = 8  # A solve takes two or three, and each holds about 30 MB.
# A session spends 40 microseconds of Python on each array that it is fed, so arrays up to this size
# travel together.
MOST_PACKED = 2**13


@functools.cache
def start() -> None:
    """Starts XLA, which announces itself on first use."""
    with runtime.computing(), muted():
        # A constant that XLA must fold makes the MLIR bridge speak too.
        Compiled(lambda x: tf.gather(x, [0]) + tf.einsum("i->i", x))(np.ones(1, "float32"))


class Compiled:
    """A function of arrays as one XLA program, traced for the shapes of its first call.

    It returns NumPy arrays. If its graph equals a recent one's, it runs that program on its own
    variables and data.

    Args:
        data: Numbers that the function reads, and that other callers' graphs may differ in.
        weights: Keras weights that it only reads. If it has no other variables, threads can all
            run the one program at once.

    Attributes:
        function: The `tf.function`, of the inputs, the data's arrays and the weights.
    """

    def __init__(
        self, function: Callable[..., Any], data: Sequence[Data] = (), weights: Sequence[Any] = ()
    ) -> None:
        def of_everything(inputs: list[Tensor], numbers: list[Tensor], values: list[Tensor]) -> Any:
            read_only = keras.StatelessScope(list(zip(weights, values, strict=True)))
            with standing_for(data, numbers), read_only if weights else contextlib.nullcontext():
                return function(*inputs)

        self.function = tf.function(of_everything, jit_compile=True, autograph=False)
        self.numbers, self.weights = [each.array for each in data], weights
        self._data = data
        self._traced: Any = None
        self._lock = threading.Lock()

    def trace(self, *like: Array) -> None:
        with self._lock:
            if self._traced is not None:
                return
            groups, function = (like, self.numbers, self.weights), self.function
            specs = [[tf.TensorSpec(v.shape, v.dtype) for v in group] for group in groups]
            # The outer function's one node is the call that asks for XLA.
            outer = tf.function(lambda *all_three: function(*all_three), autograph=False)
            traced = outer.get_concrete_function(*specs)
            self.program = _shared(_Source(traced))
            self._numbers = [self.program.place(array) for array in self.numbers]
            self._captured, self._traced = captured(traced), traced

    def __call__(self, *inputs: Array, instead: Mapping[Data, Array] | None = None) -> Any:
        """`instead` gives some of the data other values, for this call alone."""
        self.trace(*inputs)
        instead = instead or {}
        numbers = [
            self.program.place(instead[key].astype(key.array.dtype)) if key in instead else own
            for key, own in zip(self._data, self._numbers, strict=True)
        ]
        values = [weight.value.read_value() for weight in self.weights]
        outputs = self.program([*inputs, *numbers, *values, *self._captured])
        return tf.nest.pack_sequence_as(self._traced.structured_outputs, outputs)


def captured(traced: Any) -> list[Tensor]:
    """The variables and constants that a traced function takes after its own arguments."""
    copies = tf.distribute.get_strategy().experimental_local_results
    variables = {id(copy.handle): copy for each in traced.variables for copy in copies(each)}
    return [variables.get(id(value), value) for value in traced.captured_inputs]


def definitions(traced: Any) -> dict[str, Any]:
    """The `FunctionDef` of each function that a traced one calls, by name."""
    library = traced.graph.as_graph_def().library
    return {function.signature.name: function for function in library.function}


class _Source:
    """A traced function, equal to any other that computes the same from the same shapes."""

    def __init__(self, traced: Any) -> None:
        self.traced, self.on_gpu = traced, runtime.on_gpu()
        held = captured(traced)
        # A handle's own shape is (), whatever its variable holds.
        self.arguments = [*traced.inputs[: len(traced.inputs) - len(held)], *held]
        shapes = tuple((tuple(value.shape), value.dtype) for value in self.arguments)
        self._key = (_digest(traced.function_def, definitions(traced)), shapes, self.on_gpu)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._key == other._key


def _config() -> Any:
    """The user's thread counts, and none of TensorFlow's graph rewriting: XLA does that work."""
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
        inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
        allow_soft_placement=True,
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def _call(traced: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Calls a traced function with other tensors and handles in place of those it captured."""
    types = [output.dtype for output in traced.outputs]
    return tf.raw_ops.StatefulPartitionedCall(
        args=arguments, Tout=types, f=traced, config_proto=_config().SerializeToString()
    )


class _DeviceProgram:
    """Works on the caller's variables where they are, so weights never leave a GPU."""

    def __init__(self, source: _Source) -> None:
        self._traced = source.traced

    place = staticmethod(tf.constant)

    def __call__(self, arguments: list[Any]) -> list[Array]:
        handles = [v.handle if isinstance(v, tf.Variable) else v for v in arguments]
        return [output.numpy() for output in _call(self._traced, handles)]


class _Call(NamedTuple):
    """A call in a session's graph, with its outputs, and its variables' values by position."""

    feeds: list[Tensor]
    outputs: list[Tensor]
    updated: dict[int, Tensor]


class _HostProgram:
    """Runs on the CPU in a `Session` of its own, which frees the compiled code when it goes.

    Eager TensorFlow keeps that code for ever: about 30 MB and 300 memory maps a program, of the
    65,530 maps that Linux allows a process. A session can't see eager variables, but here both
    are in the same memory, and their values are handed over.
    """

    def __init__(self, source: _Source) -> None:
        self._source, self._graph = source, tf.Graph()
        config = _config()
        config.device_count["GPU"] = 0
        with muted():
            self._session = tf.compat.v1.Session(graph=self._graph, config=config)
        # Runs that overlap in time can't share variables, so each takes a call that is idle.
        self._packs = _packs(source.arguments)
        self._names, self._lock = map(str, itertools.count()), threading.Lock()
        self._idle = [self._new_call()]

    place = staticmethod(np.asarray)

    def __call__(self, arguments: list[Any]) -> list[Array]:
        with self._lock:
            call = self._idle[-1] if self._idle else self._new_call()
            if call.updated and self._idle:
                self._idle.pop()
        arrays = [v.numpy() if isinstance(v, tf.Tensor | tf.Variable) else v for v in arguments]
        values = (
            np.concatenate([arrays[i] for i in pack], None)
            if len(pack) > 1
            else np.ravel(arrays[pack[0]])
            for pack in self._packs
        )
        outputs, updated = self._session.run(
            (call.outputs, call.updated), dict(zip(call.feeds, values, strict=True))
        )
        if call.updated:
            self._idle.append(call)
        for position, value in updated.items():
            arguments[position].assign(value, read_value=False)
        return outputs

    def _new_call(self) -> _Call:
        source = self._source
        with self._graph.as_default():
            packed, feeds = [], list(source.arguments)
            for pack in self._packs:
                sizes = [math.prod(feeds[i].shape) for i in pack]
                packed.append(tf.compat.v1.placeholder(feeds[pack[0]].dtype, [sum(sizes)]))
                for i, part in zip(pack, tf.split(packed[-1], sizes), strict=True):
                    feeds[i] = tf.reshape(part, feeds[i].shape)
            handles = {
                position: _new_variable(feeds[position], next(self._names))
                for position, value in enumerate(source.arguments)
                if isinstance(value, tf.Variable)
            }
            outputs = _call(source.traced, [handles.get(i, feed) for i, feed in enumerate(feeds)])
            with tf.control_dependencies(outputs):
                updated = {
                    position: tf.raw_ops.ReadVariableOp(resource=h, dtype=feeds[position].dtype)
                    for position, h in handles.items()
                }
        return _Call(packed, outputs, updated)


@functools.lru_cache(PROGRAMS_KEPT)
def _shared(source: _Source) -> _DeviceProgram | _HostProgram:
    return _DeviceProgram(source) if source.on_gpu else _HostProgram(source)


def _packs(arguments: Sequence[Tensor]) -> list[list[int]]:
    """Their positions, with the small ones of each type together."""
    packs: dict[Any, list[int]] = {}
    for position, value in enumerate(arguments):
        small = math.prod(value.shape) <= MOST_PACKED
        packs.setdefault(value.dtype.name if small else position, []).append(position)
    return list(packs.values())


def _new_variable(value: Tensor, name: str) -> Tensor:
    """The handle of a variable that starts each run at `value`."""
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)


def _digest(function: Any, library: dict[str, Any]) -> bytes:
    """A hash of what a `FunctionDef` computes, which ignores the names that a trace makes up."""
    named = [*function.signature.input_arg, *function.node_def]
    places = {each.name: index for index, each in enumerate(named)}

    def source(reference: str) -> tuple[int, str]:
        name, _, output = reference.partition(":")
        return places[name], output

    outputs = [source(function.ret[each.name]) for each in function.signature.output_arg]
    digest = hashlib.sha256(repr(outputs).encode())
    for node in function.node_def:
        inputs = [source(each) for each in node.input if each[0] != "^"]
        after = sorted(places[each[1:]] for each in node.input if each[0] == "^")
        digest.update(repr((node.op, inputs, after)).encode())
        for name in sorted(node.attr):
            value = node.attr[name]
            if value.HasField("func"):
                digest.update(_digest(library[value.func.name], library))
            elif not name.startswith("_"):
                digest.update(name.encode() + value.SerializeToString(deterministic=True))
    return digest.digest()
