"""The functions of the mark in which R is expanded: piecewise linear, and orthonormal.

The first is the constant 1, so R's first coefficient is its mean over the marks.
"""

from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.marks.knots import usual_knots
from fbsde_keras.marks.law import Law

MOST_AT_ONCE = 2**20  # Values of hinges, which then stay in the cache.


class Hinges(NamedTuple):
    """H functions of the mark. Each clips it to its ends, and gives how far it is past a corner.

    Attributes:
        ends: [2] for all, or [2, H].
        corners: [H].
        directions: For vector marks, what each hinge projects them on first, [k, H].
    """

    ends: Array
    corners: Array
    directions: Array | None = None

    def __call__(self, w: Array) -> Array:
        """At Q marks, 1 and then each hinge: [Q, 1 + H]."""
        places = w[:, None] if self.directions is None else w @ self.directions
        past = np.maximum(np.clip(places, *self.ends) - self.corners, 0)
        return np.column_stack([np.ones(len(w)), past])

    def mixed(self, w: Array, mixing: Array) -> Array:
        """The same times `mixing` [1 + H, size]."""
        chunks = np.array_split(w, 1 + len(w) * len(mixing) // MOST_AT_ONCE)
        return np.concatenate([self(chunk) @ mixing for chunk in chunks])


class Basis(NamedTuple):
    """Combinations of hinges.

    Attributes:
        mixing: [1 + H, size].
        table: The functions at the law's atoms, [atoms, size].
        leading: For vector marks, the move of X that matters most, as a unit vector, [size].
    """

    hinges: Hinges
    mixing: Array
    table: Array
    leading: Array | None = None

    @property
    def size(self) -> int:
        return self.mixing.shape[1]

    def __call__(self, w: Array) -> Array:
        """The functions at Q marks, as [Q, size]."""
        return self.hinges.mixed(w, self.mixing)


def scalar_basis(law: Law, size: int, knots: Array | None = None) -> Basis:
    """Up to `size` functions of a scalar mark, which bend at the knots."""
    if len(law.atoms) <= size:
        knots = law.atoms
    elif knots is None:
        # Most of a Levy measure's mass is tiny jumps, so there the knots follow the variance.
        knots = usual_knots(law.atoms, law.weights * law.atoms ** (2 * bool(law.diffused)), size)
    span = knots[-1] - knots[0] or 1.0
    # Linear for a while past the outer knots, then flat, so heavy tails stay bounded.
    ends = np.array([knots[0] - span, knots[-1] + span])
    hinges = Hinges(ends, np.concatenate([ends[:1], knots[1:-1]])[: len(knots) - 1])
    values = hinges(law.atoms)
    mixing = orthonormalising(values, law.weights)
    return Basis(hinges, mixing, values @ mixing)


def orthonormalising(values: Array, weights: Array) -> Array:
    """The triangular matrix that makes the columns of `values` [atoms, size] orthonormal."""
    triangle = np.linalg.qr(values * np.sqrt(weights)[:, None], mode="r")
    return np.linalg.inv(triangle) * np.sign(np.diag(triangle))
