"""Proves, from a graph, which component of the state each entry of its output can depend on.

Each entry of each tensor gets a label, and labels follow the operations. An operation that is
not listed here may mix everything that it reads, so a proof can fail but can't be wrong.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.graph import INPUT, Graph, Node, run
from fbsde_keras.errors import Array

# Labels. Component j has the label FIRST + j.
ZERO = 0  # Always zero, which is also what padding adds.
SHARED = 1  # Depends on no component, as time and constants don't.
FIRST = 2
ADDITIVE = 10**6  # A sum of functions that each read one component.
MIXED = ADDITIVE + 1

BATCH = 2  # At 1, a squeeze could drop the batch axis.

_ENTRYWISE = (
    "Abs Relu Square Sqrt Tanh Sin Tan Sinh Expm1 Log1p Erf Sign LeakyRelu Elu Selu "
    "Exp Log Rsqrt Cos Cosh Sigmoid Softplus Softsign Erfc Erfinv Ndtri Reciprocal Relu6 Floor "
    "Ceil Round Rint Asin Acos Atan Atan2 Asinh Acosh Atanh Lgamma Digamma Pow Maximum Minimum "
    "SquaredDifference FloorMod FloorDiv Mod Xlogy Xlog1py Xdivy Less LessEqual Greater Equal "
    "GreaterEqual NotEqual LogicalAnd LogicalOr LogicalNot IsFinite IsNan IsInf ClipByValue "
    "SelectV2 Cast"
)
_SUMS = "Add AddV2 Sub AddN BiasAdd Neg StopGradient"
_PRODUCTS = "Mul MulNoNan RealDiv Div DivNoNan"
_CONTRACTIONS = "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum"
# Operations that only move entries, and the arguments that hold those entries.
_MOVES = {
    **dict.fromkeys(["Reshape", "ReverseV2"], ("tensor",)),
    **dict.fromkeys(
        ["StridedSlice", "Slice", "ExpandDims", "Squeeze", "Tile", "BroadcastTo", "Pad", "Roll"],
        ("input",),
    ),
    **dict.fromkeys(["Pack", "ConcatV2"], ("values",)),
    **dict.fromkeys(["Split", "SplitV", "Unpack", "Fill"], ("value",)),
    **dict.fromkeys(["GatherV2", "GatherNd"], ("params",)),
    "Transpose": ("x",),
    "MatrixDiagV3": ("diagonal", "padding_value"),
    "MatrixDiagPartV3": ("input", "padding_value"),
}


def labels(graph: Graph, label: Callable[[str], Array], dtype: str) -> Array:
    """The labels of the first output, given those of each input for a batch of `BATCH`."""
    values: list[list[Any]] = []  # At one state. They give shapes, and the constants.
    found: list[list[Array]] = []
    varying: set[int] = set()
    for index, node in enumerate(graph.nodes):
        values.append(run(node, values, lambda name: tf.cast(label(name) != ZERO, dtype), BATCH))
        if node.op == INPUT or any(earlier in varying for earlier, _ in node.sources):
            varying.add(index)
        if any(value.dtype == tf.variant for value in values[index]):
            found.append([np.array(MIXED)] * len(values[index]))
            varying.add(index)
        elif node.op == INPUT:
            found.append([label(node.attributes["name"])])
        elif index in varying:
            found.append(_through(node, values, found, varying))
        else:
            found.append([np.where(value.numpy() == 0, ZERO, SHARED) for value in values[index]])
    index, output = graph.outputs[0]
    return found[index][output]


def _through(node: Node, values: list[list[Any]], found: list[list[Array]], varying: set) -> list:
    """The labels of the latest node's outputs."""
    op, shapes = node.op, [value.shape for value in values[-1]]
    inputs = [found[index][output] for index, output in node.sources]
    entries = _MOVES.get(op, ("input",))
    indices = node._replace(inputs={k: v for k, v in node.inputs.items() if k not in entries})
    fixed_indices = not any(index in varying for index, _ in indices.sources)

    def applied(op: str, **replacements: Any) -> list[Array]:
        """The operation itself, on float64 arrays in place of some of its arguments."""
        arguments = node.mapped(lambda source: values[source[0]][source[1]])
        arguments |= tf.nest.map_structure(lambda v: tf.constant(v, tf.float64), replacements)
        attributes = {k: v for k, v in node.attributes.items() if k != "Tout"}
        attributes |= {"Tout": tf.float64} if "Tout" in node.attributes else {}
        outputs = getattr(tf.raw_ops, op)(**arguments, **attributes)
        return [output.numpy() for output in tf.nest.flatten(outputs)]

    if op in _MOVES and fixed_indices:
        labelled = node.mapped(lambda source: found[source[0]][source[1]])
        return [v.astype(int) for v in applied(op, **{name: labelled[name] for name in entries})]
    if op == "GatherV2" and inputs[0].ndim == 1 and (inputs[0] <= SHARED).all():  # A table.
        return [np.maximum(_bent(inputs[1]), SHARED)]
    if op in ("Sum", "Mean") and fixed_indices:
        return [_linear(inputs[0], lambda v: applied("Sum", input=v)[0])]
    if op in _CONTRACTIONS.split() and len(inputs) == 2:
        for side, other in ((0, 1), (1, 0)):
            if (inputs[other] <= SHARED).all():

                def contracted(v: Array, side: int = side, other: int = other) -> Array:
                    pair = [v, inputs[other]][:: 1 - 2 * side]
                    named = {"inputs": pair} if op == "Einsum" else zip(node.inputs, pair)  # noqa: B905
                    return applied(op, **dict(named))[0]

                return [_linear(inputs[side], contracted)]
    if op in ("ZerosLike", "OnesLike"):
        return [np.full(shapes[0], SHARED if op == "OnesLike" else ZERO)]
    if op in _SUMS.split() or (op == "Cast" and values[-1][0].dtype in (tf.float32, tf.float64)):
        return [functools.reduce(_sum, inputs)]
    if op in _PRODUCTS.split():
        left, right = inputs
        scaled = (right <= SHARED) | ((left <= SHARED) & op.startswith("Mul"))
        product = np.where(scaled, _sum(left, right), _bent(_sum(left, right)))
        return [np.where((left == ZERO) | ((right == ZERO) & op.startswith("Mul")), ZERO, product)]
    if op == "SelectV2" and (inputs[0] <= SHARED).all():
        return [np.broadcast_to(_sum(*inputs[1:]), shapes[0])]
    if op in _ENTRYWISE.split():
        # Where every argument that could vary is zero, the value at one state holds at all.
        zero = values[-1][0].numpy() == 0
        for (index, _), label in zip(node.sources, inputs, strict=True):
            zero = zero & ((label == ZERO) | (index not in varying))
        return [np.where(zero, ZERO, np.maximum(_bent(functools.reduce(_sum, inputs)), SHARED))]
    worst = SHARED if all((each <= SHARED).all() for each in inputs) else MIXED
    return [np.full(shape, worst) for shape in shapes]


def _sum(left: Array, right: Array) -> Array:
    low, high = np.minimum(left, right), np.maximum(left, right)
    return np.where((low >= FIRST) & (low < high), np.maximum(high, ADDITIVE), high)


def _bent(label: Array) -> Array:
    """After a function that is not linear."""
    return np.where(label == ADDITIVE, MIXED, label)


def _linear(label: Array, total: Callable[[Array], Array]) -> Array:
    """After a linear map. `total` sums an array over the entries that each output reads."""
    single = (label >= FIRST) & (label < ADDITIVE)
    count, first, second = (total(single * label.astype(float) ** power) for power in range(3))
    mean = np.round(first / np.maximum(count, 1))
    # The components are all the same one only if their variance is zero.
    several = (first != count * mean) | (second != count * mean**2)
    cases = [total(label == MIXED), several + total(label == ADDITIVE), count, total(label > ZERO)]
    return np.select([case > 0 for case in cases], [MIXED, ADDITIVE, mean, SHARED]).astype(int)
