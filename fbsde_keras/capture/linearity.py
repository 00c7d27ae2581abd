"""Proves, from a graph, that its output is affine in some of its inputs.

An operation that is not listed here counts as nonlinear, so a proof can fail but can't be wrong.
"""

from collections.abc import Collection

from fbsde_keras.capture.graph import INPUT, Graph, Node

CONSTANT, AFFINE, NONLINEAR = range(3)

_SUMS = "Add AddV2 AddN Sub Neg Pack ConcatV2 PadV2"
_PRODUCTS = "Mul MatMul BatchMatMulV2 Einsum"
# These are linear in their first argument. The others are shapes, axes and indices.
_IN_THE_FIRST = (
    "Reshape StridedSlice Slice ExpandDims Squeeze BroadcastTo Tile Transpose Sum Mean Pad Roll "
    "Unpack SplitV GatherV2 ReverseV2 Cumsum RealDiv"
)


def is_affine(graph: Graph, inputs: Collection[str]) -> bool:
    """Whether that holds for the first output."""
    degrees: list[int] = []
    for node in graph.nodes:
        if node.op == INPUT:
            degrees.append(AFFINE if node.attributes["name"] in inputs else CONSTANT)
        else:
            degrees.append(_degree(node, [degrees[earlier] for earlier, _ in node.sources]))
    return degrees[graph.outputs[0][0]] < NONLINEAR


def _degree(node: Node, inputs: list[int]) -> int:
    op = node.op
    if not any(inputs) or op in ("ZerosLike", "OnesLike"):
        return CONSTANT
    if op in (*_SUMS.split(), "Split") or (op == "SelectV2" and inputs[0] == CONSTANT):
        return max(inputs)
    if op in _PRODUCTS.split():
        return sum(inputs)
    to_real = op == "Cast" and node.attributes["DstT"] in ("float32", "float64")
    return (
        inputs[0] if (to_real or op in _IN_THE_FIRST.split()) and not any(inputs[1:]) else NONLINEAR
    )
