"""The table of a one-dimensional SciPy distribution."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
from scipy import special, stats

from fbsde_keras.errors import Array, brief
from fbsde_keras.marks.law import ATOMS, Law
from fbsde_keras.marks.quantiles import quantiles_of, without_loc

# A table ends at this normal score, and leaves out tails of probability 1e-9; or where those matter
# at the second, and leaves out 6e-16.
WIDEST_SCORE, FARTHEST_SCORE = 6.0, 8.0
LONGEST_LATTICE = 2**16
LEAST_ATOM, MOST_LOST = 1e-14, 1e-8  # Probabilities, of one atom and of all that are dropped.


def is_scalar_law(marks: Any) -> bool:
    smoothed = isinstance(marks, stats.gaussian_kde) and marks.d == 1
    return smoothed or hasattr(marks, "ppf") or hasattr(marks, "icdf")


def check_scalar_law(marks: Any) -> None:
    """Refuses anything but one distribution with valid parameters."""
    if isinstance(marks, stats.gaussian_kde):
        return
    try:
        low = np.asarray(marks.support()[0], float)
    except TypeError:
        raise TypeError(f"marks needs its shape parameters; got {brief(marks)}.") from None
    if low.size != 1:
        raise ValueError(
            f"marks must be one distribution; got parameters of shape {list(low.shape)}. "
            "Give a multivariate one, rescale w inside size, or give a list of Jumps."
        )
    if np.isnan(low).any():
        raise ValueError("marks has invalid parameters, such as a NaN or a negative scale.")


def tabulate(marks: Any, score: float = WIDEST_SCORE) -> Law:
    """The table of a SciPy distribution, frozen or new-style."""
    with np.errstate(all="ignore"):
        atoms, weights, widths = _atoms(marks, score)
    if not (np.isfinite(atoms).all() and np.isfinite(weights).all()):
        raise ValueError(f"marks must have finite quantiles; got {brief(marks)}.")
    left_out = float(special.ndtr(-score))
    if 1 - weights.sum() > max(MOST_LOST, 4 * left_out):  # SciPy couldn't reach that score.
        left_out = (1 - weights.sum()) / 2
    atoms, first, place = np.unique(atoms[weights > 0], return_index=True, return_inverse=True)
    weights, widths = np.bincount(place, weights[weights > 0]), widths[weights > 0][first]
    law = Law(atoms, weights / weights.sum(), left_out=left_out)
    if not widths.any():
        return law

    @functools.cache
    def farther() -> Law | None:
        with contextlib.suppress(ValueError, RuntimeError):
            longer = tabulate(marks, FARTHEST_SCORE) if score < FARTHEST_SCORE else law
            return longer if longer.left_out < left_out / 10 else None
        return None

    return dataclasses.replace(law, widths=widths, farther=farther)


def _atoms(marks: Any, score: float) -> tuple[Array, Array, Array]:
    """With their weights and widths."""
    if hasattr(marks, "components"):
        parts = [_atoms(component, score) for component in marks.components]
        atoms, weights, widths = zip(*parts, strict=True)
        weights = tuple(share * each for share, each in zip(marks.weights, weights, strict=True))
        return np.concatenate(atoms), np.concatenate(weights), np.concatenate(widths)
    listed = getattr(marks, "dist", marks)
    if hasattr(listed, "xk"):
        return listed.xk + (marks.support()[0] - listed.xk[0]), listed.pk, 0 * listed.pk
    if _is_discrete(marks):
        return _lattice(marks)
    lower, upper, score = quantiles_of(marks, score)
    edges = np.linspace(-score, 0, ATOMS // 2 + 1)
    tails = special.ndtr((edges[:-1] + edges[1:]) / 2)
    weights = np.diff(special.ndtr(edges))
    sides = np.array([np.ravel(lower(tails)), np.ravel(upper(tails))], float)
    # The smaller gap to a neighbour, which keeps a cell out of any hole in the law.
    gaps = np.pad(np.abs(np.diff(sides)), [(0, 0), (1, 1)], "edge")
    return sides.ravel(), np.tile(weights, 2), np.minimum(gaps[:, :-1], gaps[:, 1:]).ravel()


def _is_discrete(marks: Any) -> bool:
    if not hasattr(marks, "icdf"):
        return isinstance(getattr(marks, "dist", marks), stats.rv_discrete)
    # SciPy transforms only continuous laws, and the pmf of a transformed one calls itself.
    with contextlib.suppress(RecursionError):
        return bool(np.all(marks.pmf(marks.median()) > 0))
    return False


def _lattice(marks: Any) -> tuple[Array, Array, Array]:
    """SciPy finds far discrete quantiles by summing, which heavy tails make endless."""
    marks, shift = without_loc(marks)  # With rounding, 3.1 less 0.1 is not on the lattice.
    middle = np.ravel(marks.median())[0]
    for reach in LONGEST_LATTICE // 4 ** np.arange(6)[::-1]:
        lattice = middle + np.arange(-reach, reach + 1)
        weights = np.ravel(marks.pmf(lattice))
        if max(weights[0], weights[-1]) <= LEAST_ATOM and weights.sum() > 1 - MOST_LOST:
            break
    if weights.sum() < 1 - MOST_LOST:
        raise ValueError(
            f"Discrete marks must lie within {LONGEST_LATTICE:,} steps of their median; "
            f"{1 - weights.sum():.1e} of the probability lies beyond. Use a continuous law."
        )
    kept = ~(weights <= LEAST_ATOM)
    return lattice[kept] + shift, weights[kept], np.zeros(kept.sum())
