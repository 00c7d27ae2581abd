"""One function or constant of the user's, tried out so that its mistakes get a clear message."""

import re
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.problem import Term
from fbsde_keras.errors import Array, brief
from fbsde_keras.runtime import Tensor

_NODE = " for '{{node"  # Where TensorFlow's message turns to its own graph.
Shape = tuple[int, ...]


class Coefficient:
    """Calls a term, and returns its value with a leading axis of B, or of 1 if it is constant.

    Attributes:
        reads: The fields of `s` that it asks for.
        shape: The shape of its value, without the batch axis.
        batched: Whether its value has a batch axis.
    """

    def __init__(
        self, name: str, term: Term, dtype: str, arguments: Callable[[Any, set[str]], tuple]
    ) -> None:
        """`arguments(inputs, reads)` turns a nest of tensors into the term's arguments."""
        self.name, self.dtype = name, dtype
        self.given = term is not None
        self.reads: set[str] = set()
        self.shape: Shape = ()
        self.batched = False
        self._term = np.zeros(()) if term is None else term
        self._arguments = arguments
        self._widened = self._varies = False

    def __call__(self, inputs: Any) -> Tensor:
        value = self._value(inputs)
        return tf.reshape(value, [value.shape[0] if self.batched else 1, *self.shape])

    def measure(self, first: Any, second: Any) -> None:
        """Finds the shape from inputs of two batch sizes, neither a size of the problem."""
        if callable(self._term):
            self._attempt(first)
        shapes = [tuple(self._guarded(self._value, inputs).shape) for inputs in (first, second)]
        axes = ["B" if a != b else a for a, b in zip(*shapes, strict=True)]
        self.batched = axes[:1] == ["B"] and shapes[0][0] == len(tf.nest.flatten(first)[0])
        self.shape = shapes[0][self.batched :]
        if "B" in axes[self.batched :]:
            raise ValueError(
                f"{self.name} must have the batch B as its first axis only; got {_text(axes)}. "
                "A [B] array beside a [B, 1] one broadcasts to [B, B]: write s.x[:, :1] for "
                "s.x[:, 0], use keepdims=True, and stack components on axis 1."
            )

    def expect(self, expected: str, *shapes: Shape) -> None:
        """Refuses a shape that is not listed. A number, or one number a path, fits `(1,)`."""
        if self.shape not in shapes and set(self.shape) == {1} and (1,) in shapes:
            self.shape = (1,)
        if (self.shape or (1,)) not in shapes and (self.batched or self.shape not in ((), (1,))):
            got = _text(["B"] * self.batched + list(self.shape))
            raise ValueError(f"{self.name} must give {expected}; got {got}.")
        self.shape = self.shape or (1,)

    def check_values(self, fewer: Any, inputs: Any) -> Array:
        """Refuses a term that is not finite at the start, or that mixes paths.

        The first path of `inputs` is at the start. Returns the term's value there.
        """
        count = tf.nest.flatten(fewer)[0].shape[0]
        picks = -np.arange(count) % tf.nest.flatten(inputs)[0].shape[0]
        reordered = tf.nest.map_structure(lambda v: tf.gather(v, picks), inputs)
        values, again = (self._guarded(self, batch).numpy() for batch in (inputs, reordered))
        if not np.isfinite(values[0]).all():
            raise ValueError(f"{self.name} must be finite at x0; got {brief(values[0].tolist())}.")
        if self.batched:
            slack = 1e-5 * np.abs(values[np.isfinite(values)]).max()
            mixes = not np.allclose(values[picks], again, 1e-3, slack, equal_nan=True)
        else:
            mixes = self._varies
        if mixes:
            raise ValueError(
                f"{self.name} must treat each path by itself, but its value depends on the other "
                "paths. Keep the batch axis, give sums, means and maxima axis=-1, and draw no "
                "random numbers."
            )
        return values[0]

    def _value(self, inputs: Any) -> Tensor:
        value = self._term
        if callable(value):
            if self._widened:
                inputs = tf.nest.map_structure(
                    lambda v: v if v is None else tf.cast(v, tf.float64), inputs
                )
            value = value(*self._arguments(inputs, self.reads))
        if value is None:
            raise TypeError("it returned None")
        if not any(tf.is_tensor(part) for part in tf.nest.flatten(value)):
            value = np.asarray(value, np.float64)
        return tf.cast(value, self.dtype)

    def _attempt(self, inputs: Any) -> None:
        """Traces the term. One that holds float64 arrays may need float64 inputs to work."""

        def trace(inputs: Any) -> None:
            with tf.__internal__.FuncGraph(self.name).as_default() as graph:
                value = self._value(tf.nest.map_structure(_placeholder, inputs))
            self._varies = _depends_on_input(value)
            if any("PyFunc" in operation.type for operation in graph.get_operations()):
                raise NotImplementedError("NumPy through py_function")

        try:
            self._guarded(trace, inputs)
        except ValueError as error:
            self._widened = self.dtype == "float32"
            try:
                self._guarded(trace, inputs)
            except ValueError:
                self._widened = False
                raise error from None

    def _guarded(self, call: Callable[[Any], Any], inputs: Any) -> Any:
        try:
            return call(inputs)
        except Exception as error:
            raise ValueError(f"{self.name} failed{_place(error)}: {_cause(error)}") from None


def _placeholder(value: Tensor) -> Tensor:
    return value if value is None else tf.compat.v1.placeholder(value.dtype, value.shape)


def _depends_on_input(value: Tensor) -> bool:
    """Whether a traced value depends on more than its inputs' shapes."""
    varying = set()
    for operation in value.graph.get_operations():
        fed = any(tensor.op in varying for tensor in operation.inputs)
        source = operation.type == "Placeholder" or "Random" in operation.type
        if source or (fed and operation.type not in ("Shape", "Size", "Rank")):
            varying.add(operation)
    return value.op in varying


def _text(axes: list[Any]) -> str:
    return f"[{', '.join(map(str, axes))}]"


def _place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__]
    inside = any(frame.name == "_value" for frame in frames[:-1])
    if not inside or "tensorflow" in theirs[0].filename:
        return ""
    return f" at {theirs[0].filename}:{theirs[0].lineno}"


_NOT_COMPILABLE = "NumPy, SciPy and math calls can't be compiled. Use keras.ops or tf instead."
# What TensorFlow and Python say about the usual mistakes, and what we say.
_CAUSES = {
    "Python `bool`": "Python's if, and, or, min and max can't act on a batch. "
    "Use ops.where or ops.maximum.",
    "Tensor' object has no attribute '[txyzru]'": "terminal functions get x itself, not s.",
    "to a numpy array|attribute 'numpy'|py_function": _NOT_COMPILABLE,
    "real number, not SymbolicTensor|SymbolicTensor' object cannot be": _NOT_COMPILABLE,
    "'State'|state.State": "its argument is the state s, not an array. Read s.t, s.x and so on.",
    "positional argument": "it takes the wrong arguments. "
    "Coefficients take (s), jump sizes (s, w), and terminal functions (x).",
}


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text):
            return cause
    return f"{type(error).__name__}: {text.partition(_NODE)[0][:240].rstrip('.')}."
