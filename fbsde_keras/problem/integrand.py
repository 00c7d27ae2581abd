"""What the functions given to `s.integrate` make of the mark alone, which its rule should know."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.graph import STEPPED, Node
from fbsde_keras.errors import Array
from fbsde_keras.marks.ridges import FITTED_ATOMS
from fbsde_keras.marks.sources import Sources
from fbsde_keras.marks.vector import VectorLaw
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.state import Sizes
from fbsde_keras.runtime import Tensor

MOST_BREAKS = 32  # Each takes one of a rule's 128 runs of atoms.
HALVINGS = 24  # Of the gap between two atoms, which comes down to float32's rounding.
MOST_INTEGRANDS = 8  # Principal components, of which each takes a few dozen of a rule's nodes.
Pick = Callable[[Node, dict, list[Tensor]], list[Tensor]]


def with_integrands(sources: Sources, terms: Sequence[Coefficient], sizes: Sizes) -> Sources:
    """The same sources, with a law that holds what its rule needs."""
    law, terms = sources.law, [term for term in terms if "rule_marks" in term.graph.reads]
    if not terms or len(law.atoms) == sources.rule_size:
        return sources

    def values(marks: Array, pick: Pick) -> Iterator[Array]:
        """A row for each mark. The graphs take as many at once as they were traced for."""
        shape = terms[0].specs["rule_marks"]
        rows = shape[0]
        if sizes.k:
            marks = np.pad(marks.reshape(len(marks), -1), [(0, 0), (0, sizes.k - marks[0].size)])
        for first in range(0, len(marks), rows):
            chunk = np.resize(marks[first : first + rows], (rows, 1, 1, 1, *marks.shape[1:]))
            w = tf.constant(np.broadcast_to(chunk, shape), sources.dtype)
            found = [each for t in terms for each in t.graph.depending_only_on("rule_marks", w)]
            parts = [np.asarray(v, float) for each in found for v in pick(*each)]
            columns = [part.reshape(rows, -1) for part in parts if part.shape[:1] == (rows,)]
            yield np.hstack([np.zeros((rows, 1)), *columns])[: len(marks) - first]

    if isinstance(law, VectorLaw):
        principal = _principal(lambda marks: values(marks, lambda _, __, outputs: outputs), law)
        return sources.changed(dataclasses.replace(law, integrands=principal))
    breaks = _breaks(lambda marks: np.concatenate(list(values(marks, _branches))), law.atoms)
    return sources.changed(dataclasses.replace(law, breaks=breaks)) if breaks else sources


def _principal(values: Callable[[Array], Iterator[Array]], law: VectorLaw) -> Array:
    """The leading components of those values at all atoms, each of variance 1."""
    some = np.nan_to_num(np.concatenate(list(values(law.atoms[:FITTED_ATOMS]))), False, 0, 0, 0)
    covariance = np.atleast_2d(np.cov(some.T, aweights=law.weights[: len(some)]))
    spreads = np.sqrt(np.diag(covariance))
    scale = np.divide(1, spreads, out=0 * spreads, where=spreads > 1e-9 * np.abs(some).mean(0))
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    kept = np.flatnonzero(variances > 1e-8)[-MOST_INTEGRANDS:]
    mixing = scale[:, None] * axes[:, kept] / np.sqrt(variances[kept])
    found = np.concatenate([np.nan_to_num(v, False, 0, 0, 0) @ mixing for v in values(law.atoms)])
    return found - law.weights @ found


def _breaks(branches: Callable[[Array], Array], atoms: Array) -> tuple[float, ...]:
    """The scalar marks at which a function has a step or a kink."""
    codes = branches(atoms)
    cells = np.flatnonzero(np.diff(codes, axis=0).any(1))[:MOST_BREAKS]
    if not len(cells):
        return ()
    low, high = atoms[cells], atoms[cells + 1]
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        same = (branches(middle) == codes[cells]).all(1)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return tuple(((low + high) / 2).tolist())


def _branches(node: Node, arguments: dict, outputs: list[Tensor]) -> list[Tensor]:
    """Values that change where an operation takes another branch, and only there."""
    if node.op in ("Relu", "Abs"):
        return [value > 0 for value in arguments.values()]
    if node.op in ("Maximum", "Minimum"):
        return [arguments["x"] > arguments["y"]]
    stepped = node.op in STEPPED and not node.op.endswith("Mod")
    return [value for value in outputs if stepped or not value.dtype.is_floating]
