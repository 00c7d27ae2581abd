"""Finds the marks at which a function given to `s.integrate` has a step or a kink."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.graph import STEPPED, Node
from fbsde_keras.errors import Array
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.marks import Sources
from fbsde_keras.runtime import Tensor

MOST_BREAKS = 32  # Each takes one of a rule's 128 runs of atoms.
HALVINGS = 24  # Of the gap between two atoms, which comes down to float32's rounding.


def with_breaks(sources: Sources, terms: Sequence[Coefficient], l: int, dtype: str) -> Sources:  # noqa: E741
    """The same sources, with a rule for integrals that respects what reads the mark alone."""
    law, terms = sources.law, [term for term in terms if "rule_marks" in term.graph.reads]
    size = len(law.rule[0])
    if not terms or len(law.atoms) == size:
        return sources

    def branches(marks: Array) -> Array:
        """A code for each mark. The graphs take as many at once as they were traced for."""
        rows, codes = terms[0].specs["rule_marks"][0], []
        for chunk in np.resize(marks, (-(-len(marks) // rows), rows)):
            w = tf.constant(np.tile(chunk[:, None, None, None], l), dtype)
            found = [each for t in terms for each in t.graph.depending_only_on("rule_marks", w)]
            parts = [np.asarray(v, float) for each in found for v in _branches(*each)]
            columns = [part.reshape(rows, -1) for part in parts if part.shape[:1] == (rows,)]
            codes.append(np.hstack([np.zeros((rows, 1)), *columns]))
        return np.concatenate(codes)[: len(marks)]

    codes = branches(law.atoms)
    cells = np.flatnonzero(np.diff(codes, axis=0).any(1))[:MOST_BREAKS]
    if not len(cells):
        return sources
    low, high = law.atoms[cells], law.atoms[cells + 1]
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        same = (branches(middle) == codes[cells]).all(1)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    law = dataclasses.replace(law, breaks=tuple(((low + high) / 2).tolist()))
    return Sources(law, sources.count, sources.basis.size, dtype)


def _branches(node: Node, arguments: dict, outputs: list[Tensor]) -> list[Tensor]:
    """Values that change where an operation takes another branch, and only there."""
    if node.op in ("Relu", "Abs"):
        return [value > 0 for value in arguments.values()]
    if node.op in ("Maximum", "Minimum"):
        return [arguments["x"] > arguments["y"]]
    stepped = node.op in STEPPED and not node.op.endswith("Mod")
    return [value for value in outputs if stepped or not value.dtype.is_floating]
