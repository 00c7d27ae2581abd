"""A traced function as plain data: a list of TensorFlow's raw operations, and their numbers."""

import functools
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor

Source = tuple[int, int]  # A node's index, and which of its outputs.
Read = Callable[[str], Tensor]

# Our own kinds of node, beside TensorFlow's:
INPUT = "input"  # The input called attributes["name"].
NUMBER = "number"  # `value`: real numbers, which reach a compiled program as data.
LITERAL = "literal"  # `value`: indices, masks and exponents, which XLA needs when it compiles.
SIZE = "size"  # Integers that grow with the batch B: value[0] + B value[1].
LOOP = "loop"  # `bodies` are a condition and a step, whose inputs are named by position.
BRANCH = "branch"  # The one of `bodies` that the first input chooses.
THE_BATCH = "<batch>"  # In place of an attribute that is the batch size.
OWN_KINDS = (INPUT, NUMBER, LITERAL, SIZE, LOOP, BRANCH)
# Operations whose value moves in steps, besides those that give integers or truth values.
STEPPED = ("Floor", "Ceil", "Round", "Rint", "Sign", "FloorDiv", "FloorMod", "Mod")
_COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "LowerBound", "UpperBound")
# Attributes of free text that are known to be no path or address, as `DebugIdentity`'s are.
HARMLESS_TEXT = {"equation", "bad_indices_policy", "message", "src_format", "dst_format"}
_NEUTRAL = {"Mul": 1, "AddV2": 0}


class Node(NamedTuple):
    """One operation.

    Attributes:
        op: A name in `tf.raw_ops`, or one of `OWN_KINDS`.
        inputs: For each of its arguments, a source or a list of sources.
        attributes: Its other arguments, as plain values.
    """

    op: str
    inputs: dict[str, Any]
    attributes: dict[str, Any]
    value: Any = None
    bodies: tuple["Graph", ...] = ()

    @property
    def sources(self) -> list[Source]:
        lists = (each if isinstance(each, list) else [each] for each in self.inputs.values())
        return [source for each in lists for source in each]

    def mapped(self, function: Callable[[Any], Any]) -> dict[str, Any]:
        """`inputs`, with the function applied to each source."""
        return {
            name: [function(source) for source in each]
            if isinstance(each, list)
            else function(each)
            for name, each in self.inputs.items()
        }


class Graph:
    """A function of named tensors for any batch size. It holds no reference to what was traced.

    Calling it repeats its operations, eagerly or into the graph being traced, so gradients and
    XLA treat them like any others.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Source]) -> None:
        """Keeps only the nodes that the outputs need."""
        needed = {index for index, _ in outputs}
        for index in reversed(range(len(nodes))):
            if index in needed:
                needed.update(earlier for earlier, _ in nodes[index].sources)
        places = {old: new for new, old in enumerate(sorted(needed))}

        def moved(source: Source) -> Source:
            return places[source[0]], source[1]

        self.nodes = tuple(nodes[old]._replace(inputs=nodes[old].mapped(moved)) for old in places)
        self.outputs = tuple(map(moved, outputs))

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The inputs that the outputs depend on."""
        return frozenset(node.attributes["name"] for node in self.nodes if node.op == INPUT)

    @property
    def data(self) -> list[Data]:
        return [node.value for node in self.every_node() if node.op == NUMBER]

    def every_node(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.every_node()

    def __call__(self, read: Read, batch: int) -> list[Tensor]:
        values: list[list[Tensor]] = []
        for node in self.nodes:
            values.append(run(node, values, read, batch))
        return [values[index][output] for index, output in self.outputs]

    def depending_only_on(self, name: str, value: Tensor) -> list[tuple[Node, dict, list[Tensor]]]:
        """Each operation that reads this input and no other, with its arguments and outputs."""
        values: list[Any] = []
        reading, found = set(), []
        for index, node in enumerate(self.nodes):
            other = node.op == INPUT and node.attributes["name"] != name
            if other or any(values[earlier] is None for earlier, _ in node.sources):
                values.append(None)
                continue
            values.append(run(node, values, lambda _: value, value.shape[0]))
            if node.op == INPUT or any(earlier in reading for earlier, _ in node.sources):
                reading.add(index)
                found.append((node, node.mapped(lambda s: values[s[0]][s[1]]), values[index]))
        return found

    def switches_on(self, name: str) -> bool:
        """Whether an output may jump as this input moves."""
        return self.applies_to(name, STEPPED + _COMPARISONS)

    def applies_to(self, name: str, operations: tuple[str, ...]) -> bool:
        """Whether one of these operations is applied to something that reads this input."""
        return any(node.op in operations for node in self._reading(name))

    def takes_root_of(self, name: str) -> bool:
        """Whether a root or a fractional power is taken of something that reads this input."""

        def is_root(node: Node) -> bool:
            if node.op != "Pow":
                return node.op in ("Sqrt", "Rsqrt")
            exponent = self.nodes[node.inputs["y"][0]]
            return exponent.op != LITERAL or bool((exponent.value.array % 1).any())

        return any(map(is_root, self._reading(name)))

    def _reading(self, name: str) -> Iterator[Node]:
        """The operations whose value depends on this input."""
        reading: set[int] = set()
        for index, node in enumerate(self.nodes):
            if node.op == INPUT and node.attributes["name"] == name:
                reading.add(index)
            elif any(earlier in reading for earlier, _ in node.sources):
                reading.add(index)
                yield node

    def simplified(self) -> "Graph":
        """Without products by one and sums with zero, which leave it the same function."""
        nodes: list[Node] = []
        same: dict[Source, Source] = {}
        for index, node in enumerate(self.nodes):
            nodes.append(node._replace(inputs=node.mapped(lambda source: same.get(source, source))))
            if node.op in _NEUTRAL:
                for kept, other in itertools.permutations(nodes[-1].sources):
                    factor = nodes[other[0]]
                    if factor.op == NUMBER and factor.value.array.tolist() == _NEUTRAL[node.op]:
                        same[index, 0] = kept
        return Graph(nodes, [same.get(source, source) for source in self.outputs])

    def stored(self) -> tuple[str, list[Array]]:
        """Its operations as JSON, and its arrays."""
        arrays: list[Array] = []

        def plain(graph: Graph) -> dict[str, Any]:
            nodes = []
            for node in graph.nodes:
                if node.value is not None:
                    arrays.append(node.value.array)
                place = None if node.value is None else len(arrays) - 1
                inputs = node.mapped("{0[0]}:{0[1]}".format)
                nodes.append([node.op, inputs, node.attributes, place, [*map(plain, node.bodies)]])
            return {"nodes": nodes, "outputs": graph.outputs}

        return json.dumps(plain(self), sort_keys=True), arrays

    @classmethod
    def restored(cls, text: str, arrays: Mapping[int, Array] | Sequence[Array]) -> "Graph":
        """The inverse of `stored`. Refuses an operation that could do more than compute."""

        def graph(fields: dict[str, Any]) -> Graph:
            nodes = []
            for op, inputs, attributes, place, bodies in fields["nodes"]:
                if not (op in OWN_KINDS or only_computes(op)):
                    raise ValueError(f"it holds the operation {op}, which no function of ours has")
                if op not in OWN_KINDS:  # JSON has them by name, and `sources` must be in order.
                    inputs = {name: inputs[name] for name in parameters(op) if name in inputs}
                value = None if place is None else Data(arrays[place])
                node = Node(op, inputs, attributes, value, tuple(map(graph, bodies)))
                nodes.append(node._replace(inputs=node.mapped(_parsed)))
            return cls(nodes, fields["outputs"])

        return graph(json.loads(text))


def run(node: Node, values: Sequence[Sequence[Tensor]], read: Read, batch: int) -> list[Tensor]:
    """A node's outputs, given those of the nodes before it."""
    if node.op == INPUT:
        return [read(node.attributes["name"])]
    if node.op in (NUMBER, LITERAL):
        return [node.value.tensor]
    if node.op == SIZE:
        base, growth = node.value.array
        return [tf.constant(base + batch * growth, base.dtype)]
    arguments = node.mapped(lambda source: values[source[0]][source[1]])
    if node.op not in (LOOP, BRANCH):
        attributes = {k: batch if v == THE_BATCH else v for k, v in node.attributes.items()}
        return tf.nest.flatten(getattr(tf.raw_ops, node.op)(**arguments, **attributes))

    def call(body: Graph, *given: Tensor) -> list[Tensor]:
        return body(lambda position: given[int(position)], batch)

    if node.op == BRANCH:
        bodies = [functools.partial(call, body, *arguments["input"]) for body in node.bodies]
        return tf.nest.flatten(tf.switch_case(tf.cast(arguments["choice"], tf.int32), bodies))
    condition, step = node.bodies
    # TensorFlow's loops carry a counter and then its limit, which XLA needs for a gradient.
    limit = tf.get_static_value(arguments["input"][1])
    return tf.while_loop(
        lambda *state: call(condition, *state)[0],
        lambda *state: call(step, *state),
        arguments["input"],
        maximum_iterations=None if limit is None or limit < 0 else int(limit),
    )


@functools.cache
def definition(op: str) -> Any:
    """TensorFlow's `OpDef` for an operation."""
    return tf.Graph().op_def_for_type(op)


@functools.cache
def parameters(op: str) -> list[str]:
    """The keywords of `tf.raw_ops.<op>`: its inputs, and then the attributes it can't infer."""
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)


def only_computes(op: str) -> bool:
    """Whether an operation has no state, calls no other function and names no file or host."""
    if not (op[:1].isupper() and hasattr(tf.raw_ops, op)):
        return False
    found = definition(op)
    textual = any(each.type == tf.string.as_datatype_enum for each in found.input_arg)
    free = (v.name for v in found.attr if "string" in v.type and not v.allowed_values.list.s)
    textual |= not set(free) <= HARMLESS_TEXT
    return not (found.is_stateful or textual or any("func" in each.type for each in found.attr))


def _parsed(text: str) -> Source:
    index, output = text.split(":")
    return int(index), int(output)
