"""One function or constant of the user's, captured, with a clear message for each mistake."""

import dataclasses
import functools
import re
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.capture import blur, tracing
from fbsde_keras.capture.graph import NUMBER, Graph, Node, Read
from fbsde_keras.capture.tracing import Specs
from fbsde_keras.data import Data
from fbsde_keras.problem.state import field_of
from fbsde_keras.problem.term import Term
from fbsde_keras.runtime import Tensor

_NODE = " for '{{node"  # Where TensorFlow's message turns to its own graph.
Shape = tuple[int, ...]
Arguments = Callable[[Read], tuple]  # Makes the user's arguments from the named inputs.


@dataclasses.dataclass(frozen=True, eq=False)
class Coefficient:
    """A term as it was when captured.

    Attributes:
        shape: The shape of its value, without the batch axis.
        batched: Whether its value has a batch axis.
        specs: The shapes of the inputs that the user's function asked for.
        origin: The user's time at the solver's time 0.
    """

    name: str
    graph: Graph
    shape: Shape = ()
    batched: bool = False
    specs: Specs = dataclasses.field(default_factory=dict)
    origin: float = 0.0

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The fields of `s` that its value depends on; and "w" for a mark."""
        return frozenset(map(field_of, self.graph.reads))

    @property
    def integrates(self) -> bool:
        return "rates" in self.graph.reads

    def __call__(self, read: Read, batch: int, spread: Any = None) -> Tensor:
        """Its value with a leading axis of B, or of 1 if it is the same on all paths.

        With a `spread`, its steps in x are blurred as `blur.blurred` does.
        """
        if self.origin:
            read = functools.partial(_shifted, read, self.origin)
        if spread and blur.has_steps(self.graph):
            value = blur.blurred(self.graph, read, batch, spread)
        else:
            (value,) = self.graph(read, batch)
        shape = [batch if self.batched else 1, *self.shape]
        return (
            value if value.shape.rank and list(value.shape) == shape else tf.reshape(value, shape)
        )

    def expecting(self, expected: str, *shapes: Shape) -> "Coefficient":
        """Refuses a shape that is not listed. A number, or one number a path, fits `(1,)`."""
        shape = self.shape
        if shape not in shapes and set(shape) == {1} and (1,) in shapes:
            shape = (1,)
        if (shape or (1,)) not in shapes and (self.batched or shape not in ((), (1,))):
            got = _text(["B"] * self.batched + list(shape))
            raise ValueError(f"{self.name} must give {expected}; got {got}.")
        return dataclasses.replace(self, shape=shape or (1,))


def capture(name: str, term: Term, arguments: Arguments, specs: Specs, dtype: str) -> Coefficient:
    """Traces a term, and finds its shape. A term that is left out is zero."""
    if not callable(term):
        value = Data(0 if term is None else term, dtype)
        return Coefficient(name, Graph([Node(NUMBER, {}, {}, value)], [(0, 0)]), value.array.shape)
    asked: Specs = {}
    shapes: list[tf.TensorShape] = []

    def traced(input_dtype: str, inputs: dict[str, Tensor]) -> list[Tensor]:
        def read(key: str) -> Tensor:
            asked[key] = specs[key]
            return tf.cast(inputs[key], input_dtype)

        value = term(*arguments(read))
        if value is None:
            raise TypeError("it returned None")
        if not any(tf.is_tensor(part) for part in tf.nest.flatten(value)):
            value = np.asarray(value, np.float64)
        value = tf.cast(value, dtype)
        shapes.append(value.shape)
        return [value]

    failures = []
    # A function that holds float64 arrays may need float64 inputs to work.
    for input_dtype in dict.fromkeys([dtype, "float64"]):
        try:
            graph = tracing.capture(functools.partial(traced, input_dtype), specs, dtype)
            found = [
                _shape(graph, specs, dtype, *each)
                for each in zip(tracing.BATCHES, shapes[-2:], strict=True)
            ]
        except Exception as error:
            failures.append(_message(name, error))
        else:
            return _with_shape(Coefficient(name, graph, specs=asked), *found)
    raise ValueError(failures[0])


def _shifted(read: Read, origin: float, name: str) -> Tensor:
    return read(name) + origin if name == "t" else read(name)


def mixes_paths(name: str) -> str:
    return (
        f"{name} must treat each path by itself, but its value depends on the other paths. Keep "
        "the batch axis, give sums, means and maxima axis=-1, and draw no random numbers."
    )


def _shape(graph: Graph, specs: Specs, dtype: str, batch: int, traced: tf.TensorShape) -> Shape:
    """The traced shape, or where that is open, as after a loaded model, the shape of a value."""
    if traced.is_fully_defined():
        return tuple(traced)

    def ones(name: str) -> Tensor:
        return tf.ones([batch if size is None else size for size in specs[name]], dtype)

    return tuple(graph(ones, batch)[0].shape)


def _with_shape(term: Coefficient, first: Shape, second: Shape) -> Coefficient:
    """From the shapes of its values at the two batch sizes."""
    axes = ["B" if a != b else a for a, b in zip(first, second, strict=True)]
    batched = (first[:1], second[:1]) == tuple((batch,) for batch in tracing.BATCHES)
    if "B" in axes[batched:]:
        raise ValueError(
            f"{term.name} must have the batch B as its first axis only; got {_text(axes)}. "
            "A [B] array beside a [B, 1] one broadcasts to [B, B]: write s.x[:, :1] for "
            "s.x[:, 0], use keepdims=True, and stack components on axis 1."
        )
    return dataclasses.replace(term, shape=first[batched:], batched=batched)


def _text(axes: list[Any]) -> str:
    return f"[{', '.join(map(str, axes))}]"


def _message(name: str, error: Exception) -> str:
    if isinstance(error, tracing.MixesPaths):
        return mixes_paths(name)
    if isinstance(error, tracing.Unsupported) and "PyFunc" not in str(error):
        return runtime.not_compilable(name, str(error))
    return f"{name} failed{_place(error)}: {_cause(error)}"


def _place(error: Exception) -> str:
    """The line of the user's function that failed, if it was entered."""
    frames = traceback.extract_tb(error.__traceback__)
    calls = [i for i, f in enumerate(frames[:-1]) if (f.filename, f.name) == (__file__, "traced")]
    frame = frames[calls[0] + 1] if calls else None
    if frame is None or "tensorflow" in frame.filename:
        return ""
    return f" at {frame.filename}:{frame.lineno}"


_NOT_COMPILABLE = (
    "NumPy, SciPy and math calls can't be compiled. Use keras.ops or tf instead, and "
    "fk.interpolate for np.interp or any other table."
)
# What TensorFlow and Python say about the usual mistakes, and what we say.
_CAUSES = {
    "Python `bool`": "Python's if, and, or, min and max can't act on a batch. "
    "Use ops.where or ops.maximum.",
    "Tensor' object has no attribute '[txyzru]'": "terminal functions get x itself, not s.",
    "to a numpy array|attribute 'numpy'|PyFunc": _NOT_COMPILABLE,
    "real number, not SymbolicTensor|SymbolicTensor' object cannot be": _NOT_COMPILABLE,
    "'State'|state.State": "its argument is the state s, not an array. Read s.t, s.x and so on.",
    "positional argument": "it takes the wrong arguments. "
    "Coefficients take (s), jump sizes (s, w), and terminal functions (x).",
    "singleton tf.Variables": "it makes new weights on each call. Make the layer or variable "
    "once, outside the function.",
}


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text):
            return cause
    text = re.sub(rf"\b{tracing.BATCHES[0]}\b", "B", text.partition(_NODE)[0])
    return f"{type(error).__name__}: {text[:240].rstrip('.')}."
