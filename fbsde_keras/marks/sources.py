"""A jump family's sources and marks, as the numbers that a compiled program reads."""

import functools
from typing import NamedTuple

import numpy as np

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.marks import cubature
from fbsde_keras.marks.basis import Basis
from fbsde_keras.marks.law import Law
from fbsde_keras.marks.vector import VectorLaw


class Rule(NamedTuple):
    """For `s.integrate`: Q marks, their weights, and R's basis at them, [Q, size]."""

    nodes: Data
    weights: Data
    basis: Data


class Sources:
    """How many sources a jump family has, their law of marks, and R's basis for them.

    Attributes:
        data: The numbers that a compiled program takes as arguments, but for the `rule`.
    """

    def __init__(self, law: Law, count: int, basis: Basis, dtype: str) -> None:
        self.law, self.count, self.basis, self.dtype = law, count, basis, dtype
        ends, corners, directions = basis.hinges
        self.mass, self.mixing = Data(law.mass, dtype), Data(basis.mixing, dtype)
        self.ends, self.corners = Data(ends[..., None], dtype), Data(corners[:, None], dtype)
        # A scalar mark is a vector's first component.
        self.directions = Data(
            np.ones((1, len(corners))) if directions is None else directions, dtype
        )
        self.data = [self.mass, self.mixing, self.ends, self.corners, self.directions]

    def changed(self, law: Law | None = None, basis: Basis | None = None) -> "Sources":
        return Sources(law or self.law, self.count, basis or self.basis, self.dtype)

    @property
    def rule_size(self) -> int:
        return min(len(self.law.atoms), cubature.NODES) if self.law.k else len(self.law.rule[0])

    @functools.cached_property
    def rule(self) -> Rule:
        law = self.law
        parts = cubature.cubature(law, self.basis) if isinstance(law, VectorLaw) else law.rule
        return Rule(*(Data(each, self.dtype) for each in (*parts, self.basis(parts[0]))))

    def rule_checks(self) -> list[dict[Data, Array]]:
        """Rules of the same size, whose mean is the sum over the whole table; none if it is."""
        law, size = self.law, self.rule_size
        if len(law.atoms) == size:
            return []
        atoms, weights = (law.atoms, law.weights) if law.k else law.pieces
        count = -(-len(atoms) // size)
        places: Array = np.arange(count * size)
        # Each is a fair sample: a run of vector marks, or every so many of the sorted scalar ones.
        places = places.reshape(count, size) if law.k else places.reshape(size, count).T
        nodes = atoms[np.minimum(places, len(atoms) - 1)]
        weights = np.pad(weights, (0, places.size - len(weights)))[places] * count
        return [
            dict(zip(self.rule, (marks, part, self.basis(marks)), strict=True))
            for marks, part in zip(nodes, weights, strict=True)
        ]
