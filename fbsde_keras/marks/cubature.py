"""A rule for integrals over vector marks: a few atoms, with weights that keep many exact means."""

import numpy as np
from scipy import optimize

from fbsde_keras.errors import Array
from fbsde_keras.marks.basis import Basis
from fbsde_keras.marks.ridges import FITTED_ATOMS
from fbsde_keras.marks.vector import VectorLaw

NODES = 256
CANDIDATES = 2048  # With eight for each mean, positive weights nearly always exist.
MOST_PAIRED = 24  # The leading functions of the basis, whose products are kept.


def cubature(law: VectorLaw, basis: Basis) -> tuple[Array, Array]:
    """Nodes [Q, k] and weights [Q].

    The means that are kept are those of R's basis, of what the integrands make of the mark, and as
    far as there are nodes for them, of the products of those.
    """
    if len(law.atoms) <= NODES:
        return law.atoms, law.weights
    own = np.zeros((len(law.atoms), 0)) if law.integrands is None else law.integrands
    factors = np.column_stack([basis.table[:, :MOST_PAIRED], own])
    # Later functions of the basis carry less of R.
    shares = np.append(1 / (1 + np.arange(factors.shape[1] - own.shape[1])), np.ones(own.shape[1]))
    pairs = np.triu_indices(len(shares))
    emphasis = np.append(np.outer(shares, shares)[pairs], np.ones(basis.size))
    means = np.append(((factors.T * law.weights) @ factors)[pairs], law.weights @ basis.table)

    some, weights = factors[:FITTED_ATOMS], law.weights[:FITTED_ATOMS]
    values = np.column_stack([some[:, pairs[0]] * some[:, pairs[1]], basis.table[: len(some)]])
    values *= emphasis
    strengths, axes = np.linalg.eigh((values.T * weights) @ values / weights.sum())
    kept = np.flatnonzero(strengths > 1e-12 * strengths[-1])[-(NODES - 1) :]
    values, means = values @ axes[:, kept], (means * emphasis) @ axes[:, kept]
    chances = weights * np.sqrt(np.square(values) @ (1 / strengths[kept]))
    chosen = np.random.RandomState(0).choice(
        len(some), min(CANDIDATES, len(some)), False, chances / chances.sum()
    )
    found = optimize.nnls(values[chosen].T, means, maxiter=100 * NODES)[0]
    heaviest = np.argsort(-found)[:NODES]
    return law.atoms[chosen[heaviest]], found[heaviest] / found[heaviest].sum()
