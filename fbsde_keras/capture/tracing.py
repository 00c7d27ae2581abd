"""From a Python function to a `Graph`, with its arrays and weights copied in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import compiled
from fbsde_keras.capture import graph as graphs
from fbsde_keras.capture.graph import (
    BRANCH,
    INPUT,
    LITERAL,
    LOOP,
    NUMBER,
    SIZE,
    Graph,
    Node,
    Source,
)
from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor

# A function may read its batch size, so it is traced at two and the graphs are compared.
# From 1,000 entries on, tf.zeros and tf.ones always trace to the same operations.
BATCHES = (1009, 1013)
Specs = dict[str, tuple[Any, ...]]  # Each input's shape, with None for the batch.

_PASSED_ON = ("Identity", "IdentityN", "EnsureShape", "CheckNumerics", "ReadVariableOp")
_NO_VALUE = ("NoOp", "Assert", "PrintV2", "StringFormat")


class MixesPaths(Exception):
    """The function draws random numbers, or its values depend on the size of the batch."""


class Unsupported(Exception):
    """The function has an operation that a graph can't hold. The argument is its name."""


def capture(
    function: Callable[[dict[str, Tensor]], list[Tensor]], specs: Specs, dtype: str
) -> Graph:
    """The function as it is now. Nothing that changes afterwards can reach the graph."""
    names = sorted(specs)
    traceable = tf.function(
        lambda *inputs: function(dict(zip(names, inputs, strict=True))), autograph=False
    )

    def at(batch: int) -> Graph:
        shapes = ([batch if size is None else size for size in specs[name]] for name in names)
        traced = traceable.get_concrete_function(*(tf.TensorSpec(s, dtype) for s in shapes))
        reader = _Reader(compiled.definitions(traced))
        arguments = [reader.add(Node(INPUT, {}, {"name": name})) for name in names]
        for held in compiled.captured(traced):
            if held.dtype == tf.resource:
                raise Unsupported("LookupTable")
            arguments.append(reader.constant(held.numpy()))
        outputs = reader.inline(traced.function_def, arguments)
        return Graph(reader.nodes, outputs)

    return _for_any_batch(*map(at, BATCHES))


class _Reader:
    """Turns `FunctionDef`s into nodes. Calls are inlined, and a variable becomes its value."""

    def __init__(self, library: dict[str, Any]) -> None:
        self.nodes: list[Node] = []
        self._library = library

    def add(self, node: Node) -> Source:
        self.nodes.append(node)
        return len(self.nodes) - 1, 0

    def constant(self, value: Array) -> Source:
        return self.add(Node(LITERAL, {}, {}, Data(value)))

    def inline(self, function: Any, arguments: list[Source]) -> list[Source]:
        names = (each.name for each in function.signature.input_arg)
        sources: dict[str, Source] = dict(zip(names, arguments, strict=True))
        for proto in _in_order(function.node_def):
            if proto.op in _NO_VALUE:
                continue
            found = graphs.definition(proto.op)
            inputs = [sources[each] for each in proto.input if each[0] != "^"]
            names = (
                f"{proto.name}:{output.name}:{index}"
                for output in found.output_arg
                for index in range(_count(output, proto))
            )
            outputs = list(names)
            sources.update(zip(outputs, self._translated(proto, inputs, len(outputs)), strict=True))
        return [sources[function.ret[each.name]] for each in function.signature.output_arg]

    def _translated(self, proto: Any, inputs: list[Source], count: int) -> list[Source]:
        op, attributes = proto.op.removeprefix("Stateless"), proto.attr
        if op in _PASSED_ON:
            return inputs
        if op == "Const":
            return [self.constant(tf.make_ndarray(attributes["value"].tensor))]
        if op.endswith("PartitionedCall"):
            return self.inline(self._library[attributes["f"].func.name], inputs)
        if op == "While":
            bodies = (self._body(attributes[name].func) for name in ("cond", "body"))
            node = Node(LOOP, {"input": inputs}, {}, None, tuple(bodies))
        elif op in ("If", "Case"):
            ways = [attributes[f"{way}_branch"].func for way in ("else", "then") if op == "If"]
            bodies = (self._body(way) for way in ways or attributes["branches"].list.func)
            node = Node(BRANCH, {"choice": inputs[0], "input": inputs[1:]}, {}, None, tuple(bodies))
        elif op == "ResourceGather":
            batch_dims = attributes["batch_dims"].i
            axis = self.constant(np.array(batch_dims, np.int32))
            named = {"params": inputs[0], "indices": inputs[1], "axis": axis}
            node = Node("GatherV2", named, {"batch_dims": batch_dims})
        elif op == "ResourceGatherNd":
            node = Node("GatherNd", {"params": inputs[0], "indices": inputs[1]}, {})
        elif op == "VariableShape":
            node = Node("Shape", {"input": inputs[0]}, {"out_type": _plain(attributes["out_type"])})
        elif "Random" in op or "Assign" in op or "Rng" in op:
            raise MixesPaths
        elif graphs.only_computes(proto.op):
            node = _operation(proto, inputs)
        else:
            raise Unsupported(proto.op)
        index, _ = self.add(node)
        return [(index, output) for output in range(count)]

    def _body(self, reference: Any) -> Graph:
        function, reader = self._library[reference.name], _Reader(self._library)
        positions = range(len(function.signature.input_arg))
        arguments = [reader.add(Node(INPUT, {}, {"name": str(i)})) for i in positions]
        outputs = reader.inline(function, arguments)
        return Graph(reader.nodes, outputs)


def _in_order(protos: Any) -> list[Any]:
    """Each node after its inputs. A loop's gradient adds inputs to the loop after it is traced."""
    waiting, ordered = {proto.name: proto for proto in protos}, []

    def add(name: str) -> None:
        if (proto := waiting.pop(name, None)) is not None:
            for each in proto.input:
                add(each.partition(":")[0])
            ordered.append(proto)

    for proto in protos:
        add(proto.name)
    return ordered


def _count(argument: Any, proto: Any) -> int:
    """How many tensors one of an operation's arguments stands for."""
    if argument.number_attr:
        return proto.attr[argument.number_attr].i
    return len(proto.attr[argument.type_list_attr].list.type) if argument.type_list_attr else 1


def _operation(proto: Any, sources: list[Source]) -> Node:
    arguments, parameters = graphs.definition(proto.op).input_arg, graphs.parameters(proto.op)
    remaining, inputs = iter(sources), {}
    for name, argument in zip(parameters, arguments, strict=False):
        taken = [next(remaining) for _ in range(_count(argument, proto))]
        inputs[name] = taken if argument.number_attr or argument.type_list_attr else taken[0]
    if proto.op == "Squeeze":  # The one operation whose attribute has another name as a keyword.
        return Node(proto.op, inputs, {"axis": _plain(proto.attr["squeeze_dims"])})
    names = (name for name in parameters[len(arguments) :] if name in proto.attr)
    return Node(proto.op, inputs, {name: _plain(proto.attr[name]) for name in names})


def _plain(attribute: Any) -> Any:
    """An `AttrValue` as something that both JSON and `tf.raw_ops` take."""
    forms: dict[str, Callable[[Any], Any]] = {
        "s": bytes.decode,
        "type": lambda number: tf.as_dtype(number).name,
        "shape": lambda shape: None if shape.unknown_rank else tf.TensorShape(shape).as_list(),
    }
    kind = attribute.WhichOneof("value")
    if kind != "list":
        return forms.get(kind, lambda same: same)(getattr(attribute, kind))
    return [
        forms.get(field.name, lambda same: same)(value)
        for field, values in attribute.list.ListFields()
        for value in values
    ]


def _for_any_batch(first: Graph, second: Graph) -> Graph:
    """The graph of which these two, traced at `BATCHES`, are instances."""
    layouts = ([node[:2] for node in graph.nodes] for graph in (first, second))
    if next(layouts) != next(layouts):
        raise MixesPaths
    nodes: list[Node] = []
    sources: dict[Source, Source] = {}
    places: list[int] = []

    def moved(source: Source) -> Source:
        return sources.get(source, (places[source[0]], source[1]))

    for index, (node, twin) in enumerate(zip(first.nodes, second.nodes, strict=True)):
        bodies = tuple(map(_for_any_batch, node.bodies, twin.bodies))
        attributes = {k: _attribute(v, twin.attributes[k]) for k, v in node.attributes.items()}
        node = Node(node.op, node.mapped(moved), attributes, node.value, bodies)
        if node.op == LITERAL:
            nodes += _constant(node.value.array, twin.value.array, len(nodes))
        elif folded := _folded(node, nodes):
            sources |= {(index, k): (len(nodes) + k, 0) for k in range(len(folded))}
            nodes += folded
        else:
            nodes.append(_with_literal_exponent(node, nodes))
        places.append(len(nodes) - 1)
    return Graph(nodes, [moved(source) for source in first.outputs])


def _attribute(first: Any, second: Any) -> Any:
    if first == second:
        return first
    if (first, second) != BATCHES:
        raise MixesPaths
    return graphs.THE_BATCH


def _leaf(value: Array) -> Node:
    value = np.asarray(value)
    return Node(NUMBER if value.dtype.kind == "f" else LITERAL, {}, {}, Data(value))


def _size(first: Array, second: Array) -> Node:
    growth, remainder = np.divmod(second - first, BATCHES[1] - BATCHES[0])
    if remainder.any():
        raise MixesPaths
    return Node(SIZE, {}, {}, Data([first - BATCHES[0] * growth, growth], first.dtype))


def _constant(first: Array, second: Array, position: int) -> list[Node]:
    """Nodes, to stand from `position` on, of which the last gives a constant at any batch size."""
    if first.shape == second.shape:
        if first.tobytes() == second.tobytes():
            return [_leaf(first)]
        if first.dtype.kind != "i":
            raise MixesPaths
        return [_size(first, second)]
    # An array such as np.ones((B, 1)) must repeat along the batch.
    axes = zip(first.shape, second.shape, strict=True)
    row = first[tuple(slice(None if a == b else 1) for a, b in axes)]
    if not ((first == row).all() and (second == row).all()):
        raise MixesPaths
    shape = _size(*(np.array(each.shape, np.int32) for each in (first, second)))
    inputs = {"input": (position, 0), "shape": (position + 1, 0)}
    return [_leaf(row), shape, Node("BroadcastTo", inputs, {})]


def _folded(node: Node, nodes: list[Node]) -> list[Node]:
    """The outputs of an operation on constants alone, so that no path pays for it."""
    fixed = all(nodes[index].op in (NUMBER, LITERAL) for index, _ in node.sources)
    if not fixed or node.op in graphs.OWN_KINDS or "TensorList" in node.op:
        return []
    values: Any = {index: [nodes[index].value.tensor] for index, _ in node.sources}
    return [_leaf(output.numpy()) for output in graphs.run(node, values, str, 0)]


def _with_literal_exponent(node: Node, nodes: list[Node]) -> Node:
    """XLA turns x**2 and x**0.5 into a product and a root only if it sees the exponent."""
    exponent = nodes[node.inputs["y"][0]] if node.op == "Pow" else None
    if exponent is None or exponent.op != NUMBER or (2 * exponent.value.array % 1).any():
        return node
    nodes.append(exponent._replace(op=LITERAL))
    return node._replace(inputs={**node.inputs, "y": (len(nodes) - 1, 0)})
