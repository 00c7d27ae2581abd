"""A surveyed problem as JSON and named arrays. Reading one makes only the kinds listed here."""

import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import compiled, files
from fbsde_keras.capture.graph import Graph
from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.formulation.control import AdjointFormulation, BellmanFormulation
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.marks.basis import Basis, Hinges
from fbsde_keras.marks.law import Law
from fbsde_keras.marks.sources import Sources
from fbsde_keras.marks.vector import VectorLaw
from fbsde_keras.networks.envelope import Tails
from fbsde_keras.networks.guide import Regulator, Regulators
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.captured import Captured, CapturedJumps
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.entropic import Entropic
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.family import MarkTable
from fbsde_keras.problem.scalar_family import Nodes
from fbsde_keras.problem.schedule import CapturedEvent, Schedule
from fbsde_keras.problem.state import Point, Sizes
from fbsde_keras.problem.statement import Box
from fbsde_keras.problem.structure import Structure
from fbsde_keras.problem.vector_nodes import VectorNodes
from fbsde_keras.simulate.proposal import ExtraJumps, Proposal
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.identity import Identity
from fbsde_keras.train.survey import Survey

FORMAT = 1  # Of a record by itself, as in a Keras file.
# Each is made from its fields by name, so a field that is added needs a default.
TUPLES: list[Any] = [Basis, CapturedEvent, CapturedJumps, ExtraJumps, Hinges, Identity, MarkTable]
TUPLES += [Nodes, Point, Regulator, Regulators, Scales, Sizes, Structure, VectorNodes]
DATACLASSES = (Captured, Coefficient, Law, Survey, Tails, Timeline, VectorLaw)
# What only the search before training uses. The first two call SciPy's laws.
LEFT_OUT = ("farther", "aimed", "plain", "rivals")
ARGUMENTS: dict[type, tuple[str, ...]] = {
    Box: ("low", "high"),
    Proposal: ("tilts", "shares", "extra", "dtype"),
    Schedule: ("dates", "events", "dtype"),
    Sources: ("law", "count", "basis", "dtype"),
    **dict.fromkeys((Formulation, AdjointFormulation, BellmanFormulation), ("equation",)),
    **dict.fromkeys((Equation, Adjoint, Bellman, Entropic), ("problem", "structure", "nodes")),
    **{kind: kind._fields for kind in TUPLES},
    **{
        kind: tuple(field.name for field in dataclasses.fields(kind) if field.name not in LEFT_OUT)
        for kind in DATACLASSES
    },
}
MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in ARGUMENTS},
    "Graph": Graph.restored,
    "Data": lambda array: Data(array),
    "tensor": lambda array: tf.constant(array),
    "tuple": lambda items: tuple(items),
    "set": lambda items: frozenset(items),
    "dict": lambda keys, items: dict(zip(keys, items, strict=True)),
}


class Record(NamedTuple):
    """Each entry is a kind and its arguments, which may refer to arrays and to earlier entries.

    The last entry is the whole.
    """

    entries: Sequence[Any]
    arrays: Mapping[str, Array]

    @classmethod
    def of(cls, whole: Any) -> "Record":
        entries: list[Any] = []
        arrays: dict[str, Array] = {}
        written: dict[int, tuple[Any, Any]] = {}  # It holds each object, so that no id is reused.

        def plain(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if value is None or isinstance(value, int | float | str):
                return value
            if isinstance(value, list):
                return [plain(item) for item in value]
            if id(value) in written:
                return written[id(value)][1]
            if isinstance(value, np.ndarray):
                reference: dict[str, Any] = {"array": str(len(arrays))}
                arrays[reference["array"]] = value
            else:
                kind, arguments = _parts(value)
                entries.append([kind, {name: plain(each) for name, each in arguments.items()}])
                reference = {"entry": len(entries) - 1}
            written[id(value)] = value, reference
            return reference

        plain(whole)
        return cls(entries, arrays)

    def restored(self) -> Any:
        compiled.start()
        made: list[Any] = []

        def value_of(plain: Any) -> Any:
            if isinstance(plain, dict):
                return made[plain["entry"]] if "entry" in plain else self.arrays[plain["array"]]
            return [value_of(item) for item in plain] if isinstance(plain, list) else plain

        for kind, arguments in self.entries:
            made.append(MAKERS[kind](**{name: value_of(each) for name, each in arguments.items()}))
        return made[-1]

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        files.write_arrays(file, files.header(FORMAT, {}) | {"entries": self.entries}, self.arrays)
        return file.getvalue()


def from_bytes(name: Any, stored: bytes) -> tuple[Any, bool]:
    """What `Record.to_bytes` held, and whether other versions of the packages wrote it."""
    with files.reading(name):
        header, arrays = files.read_arrays(name, io.BytesIO(stored), FORMAT)
        return Record(header["entries"], arrays).restored(), header["versions"] != files.versions()


def _parts(value: Any) -> tuple[str, dict[str, Any]]:
    if names := ARGUMENTS.get(type(value)):
        return type(value).__name__, {name: getattr(value, name) for name in names}
    if isinstance(value, Graph):
        return "Graph", dict(zip(("text", "arrays"), value.stored(), strict=True))
    if isinstance(value, Data):
        return "Data", {"array": value.array}
    if tf.is_tensor(value):
        return "tensor", {"array": np.asarray(value)}
    if isinstance(value, dict):
        return "dict", {"keys": list(value), "items": list(value.values())}
    if isinstance(value, frozenset):
        return "set", {"items": sorted(value)}
    if type(value) is tuple:
        return "tuple", {"items": list(value)}
    raise TypeError(f"A record can't hold a {type(value).__name__}.")
