"""Runs a graph with its steps blurred, as noise in its input would blur them on average.

Each comparison also gives a rough chance of being true, and whatever it chooses between is mixed by
that chance. An operation that is not listed here sees the plain comparison.
"""

from collections.abc import Callable

import tensorflow as tf

from fbsde_keras.capture.graph import Graph, Node, Read, Source, run
from fbsde_keras.runtime import Tensor, finite

LIKE_ERF = 0.85  # tanh of this times u is within 0.04 of the chance that abs(N(0, 1)) < u.
_SIDES = {"Greater": 1, "GreaterEqual": 1, "Less": -1, "LessEqual": -1}
_MOVES = ("Reshape", "ExpandDims", "Squeeze", "StridedSlice", "BroadcastTo")


def has_steps(graph: Graph) -> bool:
    """Whether `blurred` could differ from the graph itself."""
    return graph.applies_to("x", (*_SIDES, "Sign"))


def blurred(graph: Graph, read: Read, batch: int, spread: Callable[[Tensor], Tensor]) -> Tensor:
    """Its first output. `spread` gives the noise [B] in a function from its x-gradient [B, d]."""
    x = tf.identity(read("x"))
    values: list[list[Tensor]] = []
    chances: dict[Source, Tensor] = {}

    def chance_above(distance: Tensor, hard: Tensor) -> Tensor:
        hard = tf.cast(hard, distance.dtype)
        with tape.stop_recording():
            slope = tape.gradient(distance, x) if distance.shape[:1] == [batch] else None
        if slope is None:
            return hard
        # Several columns are taken to be alike and independent.
        columns = distance.shape.num_elements() // batch
        noise = tf.stop_gradient(spread(finite(tf.convert_to_tensor(slope))) / columns**0.5)
        noise = tf.reshape(tf.cast(noise, hard.dtype), [batch] + [1] * (len(hard.shape) - 1))
        soft = (1 + tf.tanh(LIKE_ERF * tf.math.divide_no_nan(distance, noise))) / 2
        return tf.where(noise > 0, soft, hard)

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(x)
        for index, node in enumerate(graph.nodes):
            values.append(run(node, values, lambda name: x if name == "x" else read(name), batch))
            inputs, hard = [values[i][output] for i, output in node.sources], values[-1][0]
            if node.op in _SIDES and inputs[0].dtype.is_floating:
                chances[index, 0] = chance_above(_SIDES[node.op] * (inputs[0] - inputs[1]), hard)
            elif node.op == "Sign" and hard.dtype.is_floating:
                values[-1] = [2 * chance_above(inputs[0], (hard + 1) / 2) - 1]
            elif any(source in chances for source in node.sources):
                inputs = [chances.get(*pair) for pair in zip(node.sources, inputs, strict=True)]
                if (found := _on_chances(node, inputs, hard)) is not None and hard.dtype == tf.bool:
                    chances[index, 0] = found
                elif found is not None:
                    values[-1] = [found]
    index, output = graph.outputs[0]
    return values[index][output]


def _on_chances(node: Node, inputs: list[Tensor], hard: Tensor) -> Tensor:
    """An operation with chances in place of some truth values; None if it is not known."""
    first = inputs[0]
    if node.op in _MOVES:
        arguments = dict(zip(node.inputs, inputs, strict=True))
        return getattr(tf.raw_ops, node.op)(**arguments, **node.attributes)
    if node.op == "LogicalNot":
        return 1 - first
    if node.op in ("LogicalAnd", "LogicalOr"):
        a, b = (tf.cast(each, tf.float32) for each in inputs)
        return a * b if node.op == "LogicalAnd" else a + b - a * b
    if node.op in ("All", "Any"):
        # In logarithms, since the gradient of a product has no fixed shapes under XLA.
        each = tf.math.log(tf.maximum(first if node.op == "All" else 1 - first, 1e-20))
        every = tf.exp(tf.reshape(tf.reduce_sum(each, inputs[1]), hard.shape))
        return every if node.op == "All" else 1 - every
    if not hard.dtype.is_floating:
        return None
    if node.op == "Cast":
        return tf.cast(first, hard.dtype)
    if node.op == "SelectV2":
        chance = tf.cast(first, hard.dtype)
        mixed = chance * inputs[1] + (1 - chance) * inputs[2]
        return tf.where(tf.math.is_finite(mixed), mixed, hard)
    return None
