"""Proves, from a graph, that its output is never negative.

An operation that is not listed here may give any sign, so a proof can fail but can't be wrong.
"""

from collections.abc import Collection

from fbsde_keras.capture.graph import INPUT, LITERAL, NUMBER, Graph, Node

# What is known of all of a tensor's entries. Each is a special case of the next.
ZERO, NOT_NEGATIVE, UNKNOWN = range(3)

_ZERO_AT_ZERO = "Relu Abs Square Sqrt"
_NEVER_NEGATIVE = "Exp Softplus Sigmoid Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr"
_LIKE_THE_WORST = "Add AddV2 AddN Minimum Pack"
# These keep the sign of their first argument. The others are shapes, axes and indices.
_LIKE_THE_FIRST = "Reshape StridedSlice ExpandDims Squeeze BroadcastTo Sum Mean Max Min"


def never_negative(graph: Graph, zeros: Collection[str] = ()) -> bool:
    """Whether that holds for the first output, when the inputs named in `zeros` are zero."""
    signs: list[int] = []
    for node in graph.nodes:
        if node.op == INPUT:
            signs.append(ZERO if node.attributes["name"] in zeros else UNKNOWN)
        else:
            signs.append(_sign(node, [signs[earlier] for earlier, _ in node.sources]))
    return signs[graph.outputs[0][0]] != UNKNOWN


def _sign(node: Node, inputs: list[int]) -> int:
    op = node.op
    if op in (NUMBER, LITERAL):
        values = node.value.array
        return ZERO if not values.any() else NOT_NEGATIVE if (values >= 0).all() else UNKNOWN
    if op in _ZERO_AT_ZERO.split():
        return min(inputs[0], NOT_NEGATIVE)
    if op in _NEVER_NEGATIVE.split():
        return NOT_NEGATIVE
    if op in _LIKE_THE_WORST.split():
        return max(inputs)
    if op in _LIKE_THE_FIRST.split() or (op == "Sub" and inputs[1] == ZERO):
        return inputs[0]
    if op == "Cast":  # To an integer, a large number can wrap around.
        return inputs[0] if node.attributes["DstT"] in ("float32", "float64") else UNKNOWN
    if op == "Maximum":
        return min(max(inputs), NOT_NEGATIVE) if min(inputs) < UNKNOWN else UNKNOWN
    if op == "Mul":
        return ZERO if ZERO in inputs else max(inputs)
    if op == "RealDiv":
        return ZERO if inputs[0] == ZERO else max(inputs)
    if op == "SelectV2":
        return max(inputs[1:])
    return ZERO if op == "Neg" and inputs[0] == ZERO else UNKNOWN
