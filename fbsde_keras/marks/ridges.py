"""R's basis for vector marks, fitted to what a jump does to the problem's own functions.

No small basis holds every function of many variables. But R is the change in Y under a jump, and Y
is a mean of payoffs. So the basis is the principal components of the payoffs' changes at scattered
states, with the size's own entries. They are built from hinges along each component of the mark,
and along the directions in which those changes are steepest.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fbsde_keras.errors import Array
from fbsde_keras.marks.basis import Basis, Hinges, orthonormalising
from fbsde_keras.marks.law import Law

FITTED_ATOMS = 2**13  # Four for each hinge at the very least, and mostly forty.
RIDGES, RIDGE_KNOTS = 24, 5
# Along each component. Three leave 3% of a log-normal jump, and cost less where there are many.
KNOTS, FEW_KNOTS, MOST_WITH_ALL_KNOTS = 7, 3, 8
OUTER_SCORE = 2.4  # Of the outer knots, at most.
FARTHEST = 8.0  # In a component's spread. Farther marks would decide a regression by themselves.
# Shares in the principal components, beside 1 for the payoffs. The entries of the size are
# needed for hedging. Products stand in for what the payoffs don't show, such as a vega's change.
SIZE_SHARE, PRODUCT_SHARE, HINGE_SHARE = 0.1, 0.1, 1e-8
MOST_MULTIPLIED = 5
WEAKEST = 1e-7  # Of the hinges' largest variance. float32 can't resolve a weaker combination.


class Curves(NamedTuple):
    """Functions of the mark that R should be able to follow, each [., FITTED_ATOMS or all atoms].

    Attributes:
        payoffs: One array for each of the problem's functions: its changes at several states.
        sizes: Entries of the size.
    """

    payoffs: list[Array]
    sizes: Array


def blank_basis(law: Law, size: int) -> Basis:
    """The constant alone, in the shapes that the fitted basis will have."""
    count, k = law.atoms.shape
    hinges = k * (_component_knots(k) + 1) + RIDGES * (RIDGE_KNOTS + 1)
    first = np.eye(1, min(size, count))
    return Basis(
        Hinges(np.zeros((2, hinges)), np.zeros(hinges), np.zeros((k, hinges))),
        np.pad(first, [(0, hinges), (0, 0)]),
        np.broadcast_to(first, (count, first.size)),
        first[0],
    )


def fitted_basis(law: Law, size: int, curves: Curves) -> Basis:
    """If the law has too few independent functions, the last ones are zero."""
    if size == 1:
        return blank_basis(law, size)
    sample = _Sample(law)
    payoffs = np.vstack([sample.weighed(each) for each in curves.payoffs] + [curves.sizes[:0]])
    payoffs /= np.sqrt(max(1, len(payoffs)))
    sizes = sample.weighed(curves.sizes, alike=True)
    sizes *= np.sqrt(SIZE_SHARE / max(1, len(sizes)))
    targets = np.vstack([payoffs, sizes])
    hinges = _hinges(sample, targets)
    values, whitening, strengths = sample.orthonormal(hinges)

    def principal(functions: Array) -> tuple[Array, Array]:
        """Their components' variances and directions among the `values`, the largest first."""
        parts = (functions * sample.weights) @ values
        variances, axes = np.linalg.eigh(parts.T @ parts + HINGE_SHARE * np.diag(strengths))
        return variances[::-1], axes[:, ::-1]

    variances, axes = principal(sample.linear(targets))
    products = _products(sample, (values @ axes[:, :MOST_MULTIPLIED]).T, variances)
    chosen = principal(np.vstack([targets, products]))[1][:, : size - 1]
    # An eigenvector's sign is arbitrary, and stored weights must mean the same on any machine.
    chosen *= np.where(np.cos(np.arange(len(values))) @ values @ chosen < 0, -1, 1)
    mixing = np.column_stack([np.eye(len(whitening), 1), whitening @ chosen])
    table = hinges.mixed(law.atoms, mixing)
    correction = np.pad(orthonormalising(table, law.weights), [(0, 0), (0, size - mixing.shape[1])])
    table = table @ correction
    moves, changes = ((each * sample.weights) @ table[: len(values)] for each in (sizes, targets))
    along = changes @ np.linalg.pinv(moves, 0.02) @ moves
    leading = np.linalg.eigh(along.T @ along)[1][:, -1]
    return Basis(hinges, mixing @ correction, table, leading)


def _products(sample: "_Sample", factors: Array, variances: Array) -> Array:
    """Of pairs of the leading factors, and the next powers of the first. Y is smoother than g."""
    first, second = np.triu_indices(len(factors))
    shares = (variances[: len(factors)] / variances[0]) ** 0.5
    shares = np.append(shares[first] * shares[second], [0.3, 0.1])
    bent = np.tanh(factors[0] / 2)
    products = sample.centred(np.vstack([factors[first] * factors[second], bent**3, bent**4]))
    spreads = np.sqrt(np.square(products) @ sample.weights)
    return products * (np.sqrt(PRODUCT_SHARE * shares / shares.sum()) / (spreads + 1e-6))[:, None]


class _Sample:
    """The first atoms of a law.

    Attributes:
        white: They with unit covariance, [M, rank], and `whitening` the map to those, [k, rank].
    """

    def __init__(self, law: Law) -> None:
        self.atoms, weights = law.atoms[:FITTED_ATOMS], law.weights[:FITTED_ATOMS]
        self.weights = weights / weights.sum()
        low, middle, high = self.quantiles(self.atoms, special.ndtr([-1, 0, 1]))
        spread = np.where(high > low, (high - low) / 2, np.ptp(self.atoms, axis=0))
        spread = np.where(spread > 0, spread, 1)
        scores = np.clip((self.atoms - middle) / spread, -FARTHEST, FARTHEST)
        scores -= self.weights @ scores
        variances, axes = np.linalg.eigh((scores.T * self.weights) @ scores)
        kept = variances > 1e-10 * variances[-1]
        whitening = axes[:, kept] / np.sqrt(variances[kept])
        self.white, self.whitening = scores @ whitening, whitening / spread[:, None]

    def quantiles(self, values: Array, levels: Array, emphasis: Array | float = 1.0) -> Array:
        return np.quantile(
            values, levels, 0, method="inverted_cdf", weights=self.weights * emphasis
        )

    def centred(self, curves: Array) -> Array:
        return curves - (curves @ self.weights)[:, None]

    def weighed(self, curves: Array, alike: bool = False) -> Array:
        """Those that vary, with a spread of 1; or unless `alike`, less for the smaller ones."""
        curves = curves[np.isfinite(curves).all(1)]
        spreads = np.sqrt(np.square(self.centred(curves)) @ self.weights)
        varying = spreads > 1e-5 * np.sqrt(np.square(curves) @ self.weights)
        least = 0 if alike or not varying.any() else np.quantile(spreads[varying], 0.75)
        return curves[varying] / np.maximum(spreads[varying], least)[:, None]

    def slopes(self, curves: Array) -> Array:
        """Of their regressions on `white`, [., rank]."""
        return (curves * self.weights) @ self.white

    def linear(self, curves: Array) -> Array:
        return self.slopes(curves) @ self.white.T

    def orthonormal(self, hinges: Hinges) -> tuple[Array, Array, Array]:
        """Combinations of mean 0: their values [M, .], weights [1 + H, .] and former variances."""
        values = hinges(self.atoms)
        means = self.weights @ values
        values -= means
        covariance = (values.T * self.weights) @ values
        spreads = np.sqrt(np.diag(covariance))
        scale = np.divide(1, spreads, out=0 * spreads, where=spreads > 1e-9 * means)
        variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
        kept = variances > WEAKEST * variances[-1]
        whitening = scale[:, None] * axes[:, kept] / np.sqrt(variances[kept])
        values = values @ whitening
        whitening[0] = -means @ whitening
        return values, whitening, variances[kept]


def _component_knots(k: int) -> int:
    return KNOTS if k <= MOST_WITH_ALL_KNOTS else FEW_KNOTS


def _hinges(sample: _Sample, targets: Array) -> Hinges:
    k = sample.atoms.shape[1]
    count = _component_knots(k)
    levels = special.ndtr(np.linspace(-1, 1, count) * OUTER_SCORE * (count - 1) / (count + 1))
    knots = sample.quantiles(sample.atoms, levels).T
    parts = [_segments(sample, *pair) for pair in zip(np.eye(k), knots, strict=True)]
    for index, (axis, emphasis) in enumerate(_ridges(sample, targets, _joined(parts))):
        direction = sample.whitening @ axis
        # Ridges in nearly one direction should not bend at the same places.
        scores = (np.arange(RIDGE_KNOTS) + (index * 0.618 + 0.5) % 1) * 2 / RIDGE_KNOTS - 1
        levels = special.ndtr(scores * OUTER_SCORE)
        knots = sample.quantiles(sample.atoms @ direction, levels, emphasis)
        parts.append(_segments(sample, direction, knots))
    return _joined(parts)


def _ridges(sample: _Sample, targets: Array, additive: Hinges) -> list[tuple[Array, Array]]:
    """Unit vectors in `white`, each with how much every atom counts for its knots.

    They go to the targets that hinges along components fit worst, and that are far from the others.
    """
    targets = np.vstack([targets, sample.white[:, -1]])  # The law's own leading factor.
    fitted = (targets * sample.weights) @ sample.orthonormal(additive)[0]
    needs = np.square(sample.centred(targets)) @ sample.weights - np.square(fitted).sum(1)
    needs, axes = np.maximum(needs, 0) + 1e-9, sample.slopes(targets)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True) + 1e-300
    common = np.linalg.eigh((axes.T * needs) @ axes)[1][:, -1]
    found = [(common * np.sign(common @ axes[needs.argmax()]), np.ones(len(sample.atoms)))]
    nearest = np.square(axes @ common)
    while len(found) < RIDGES:
        best = (needs * (1.02 - nearest)).argmax()
        # Knots also go where the target moves, which may be far in a tail.
        moves = np.abs(targets[best] - sample.quantiles(targets[best], np.array(0.5)))
        found.append((axes[best], 1 + 3 * moves / (moves @ sample.weights + 1e-300)))
        nearest, needs[best] = np.maximum(nearest, np.square(axes @ axes[best])), needs[best] / 4
    return found


def _segments(sample: _Sample, direction: Array, knots: Array) -> Hinges:
    """A hinge for each stretch between knots, and for those out to a little past all atoms."""
    places = sample.atoms @ direction
    low, high = places.min(), places.max()
    corners = np.append(-knots[0], knots)
    tops = np.concatenate([[high - 2 * low], knots[1:], [2 * high - low]])
    signs = np.append(-1, np.ones(len(knots)))
    return Hinges(np.array([corners, tops]), corners, np.outer(direction, signs))


def _joined(parts: list[Hinges]) -> Hinges:
    return Hinges(*(np.concatenate(each, -1) for each in zip(*parts, strict=True)))
