"""Where the piecewise-linear functions of R's basis bend."""

import numpy as np
from scipy import special

from fbsde_keras.errors import Array

OUTER_SCORE = 2.2  # Of the usual outer knots. One mark in 70 lies beyond each.
STRIDE, SWEEPS = 16, 4  # Knots are tried at every so many atoms, and then beside the best.


def usual_knots(atoms: Array, weights: Array, size: int) -> Array:
    """Evenly spaced in the normal score of a law with these weights."""
    levels = special.ndtr(np.linspace(-OUTER_SCORE, OUTER_SCORE, size)) * weights.sum()
    knots = np.unique(atoms[np.searchsorted(np.cumsum(weights), levels)])
    return knots if len(knots) > 1 else atoms[[0, -1]]


def misfit(table: Array, weights: Array, curves: Array) -> float:
    """How far the worst of `curves` [., atoms] is from the span of `table` [atoms, .]."""
    left = _beside(table * np.sqrt(weights)[:, None], _normalised(curves, weights))
    return float(np.linalg.norm(left, axis=0).max())


def fitted_knots(atoms: Array, weights: Array, knots: Array, curves: Array) -> Array:
    """As many knots, of which up to half have moved to where the curves bend."""
    root, targets = np.sqrt(weights)[:, None], _normalised(curves, weights)

    def ramps(places: Array) -> Array:
        return np.maximum(atoms[:, None] - atoms[places], 0) * root

    places = np.searchsorted(atoms, knots[1:-1])
    for _ in range(SWEEPS):
        for moving in range(1, len(places), 2):
            others = np.hstack([root, ramps(np.append(0, np.delete(places, moving)))])
            left = _beside(others, targets)
            if np.linalg.norm(_beside(np.hstack([others, ramps(places[[moving]])]), left)) < 1e-3:
                break
            near = places[:, None] + np.arange(-STRIDE, STRIDE + 1)
            tried = np.union1d(np.arange(1, len(atoms) - 1, STRIDE), near.clip(1, len(atoms) - 2))
            tried = np.setdiff1d(tried, np.delete(places, moving))
            new = _beside(others, ramps(tried))
            gains = np.square(left.T @ new).sum(0) / (np.square(new).sum(0) + 1e-300)
            places[moving] = tried[gains.argmax()]
    corners = np.sort(atoms[places])
    return np.concatenate([[min(knots[0], corners[0])], corners, [max(knots[-1], corners[-1])]])


def _normalised(curves: Array, weights: Array) -> Array:
    scaled = curves.T * np.sqrt(weights)[:, None]
    return scaled / np.maximum(np.linalg.norm(scaled, axis=0), 1e-300)


def _beside(span: Array, columns: Array) -> Array:
    """What is left of the columns after their projection on a span."""
    basis = np.linalg.qr(span)[0]
    return columns - basis @ (basis.T @ columns)
