"""The table of a multivariate SciPy distribution. A continuous one is a map of normal scores."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from fbsde_keras.errors import Array, brief
from fbsde_keras.marks import scores
from fbsde_keras.marks.law import Law

MOST_COMPONENTS = 512
MOST_SCENARIOS, MOST_NUMBERS = 2**20, 2**24  # With R's basis beside it, a table is under 1 GB.
COPIES = 4  # Independent parts of a table. Their differences show its error.
# Atoms in a copy. With Sobol points a price is then off by about a hundredth of a percent.
SOBOL_POINTS, RANDOM_POINTS, USUAL_RTOL = 2**13, 2**16, 1e-3
AIMED_FACTOR = 4  # For a table that is aimed at a tail, where only part of its atoms count.
MOST_STRETCHED = 4  # Each stretched score wastes a fifth of the points.
UNSEEN = 1e-4  # Where nothing is stretched, a table may hold no mark from a set of this chance.

NORMAL, STUDENT = type(stats.multivariate_normal()), type(stats.multivariate_t())
DIRICHLET = type(stats.dirichlet([1, 1]))


@dataclasses.dataclass(frozen=True)
class VectorLaw(Law):
    """A law whose atoms are [N, k]. Any run of them is a fair sample.

    Attributes:
        distances: How far out each atom is, if the law has unbounded tails.
        aimed: For a continuous law: given how much each atom matters, [N], makes a table with more
            atoms there.
        integrands: What the functions given to `s.integrate` make of each atom, [N, .].
    """

    distances: Array | None = None
    aimed: "Callable[[Array], VectorLaw] | None" = None
    integrands: Array | None = None

    @functools.cached_property
    def outermost(self) -> Array:
        found = np.zeros(len(self.atoms), bool)
        if self.distances is not None:
            order = np.argsort(-self.distances)
            found[order] = np.cumsum(self.weights[order]) < 10 * self.left_out
        return found


class _Map(NamedTuple):
    """From `scores` normal ones [N, scores] to marks [N, k]. The first few are `stretched`."""

    to_marks: Callable[[Array], Array]
    scores: int
    stretched: int
    parameters: list[Any]


def is_vector_law(marks: Any) -> bool:
    return any(hasattr(marks, name) for name in ("rvs", "resample", "pmf"))


def check_vector_law(marks: Any) -> None:
    """Refuses anything but one distribution of vectors, with valid parameters."""
    if callable(marks) and not isinstance(marks, stats.gaussian_kde):
        raise TypeError(f"marks needs its parameters; got {brief(marks)}.")
    if isinstance(marks, NORMAL | STUDENT):
        centre = marks.mean if isinstance(marks, NORMAL) else marks.loc
        if not np.isfinite(centre).all():
            raise ValueError(f"marks must have a finite centre; got {brief(centre)}.")
        shape = centre.shape
    else:
        shape = (_compositions(marks) if _is_countable(marks) else _drawn(marks, 2, 0)).shape[1:]
    if len(shape) != 1:
        raise ValueError(
            f"marks must be one law of vectors; got draws of shape {list(shape)}. Give its "
            "samples as scenarios, one flat row each."
        )
    check_components(shape[0])


def check_components(k: int) -> None:
    if k > MOST_COMPONENTS:
        raise ValueError(f"marks may have at most {MOST_COMPONENTS} components; got {k:,}.")


def listed(rows: Array, weights: Array | None = None) -> VectorLaw:
    """The law of rows [N, k], whatever their order; by default they are equally likely."""
    atoms, places = np.unique(rows + 0.0, axis=0, return_inverse=True)
    weights = np.bincount(places.ravel(), weights)
    order = np.random.RandomState(0).permutation(np.flatnonzero(weights > 0))
    return VectorLaw(atoms[order], weights[order] / weights.sum(), left_out=0.0)


def tabulate_vectors(marks: Any, rtol: float) -> tuple[VectorLaw, Array]:
    """The table, which is longer for a tighter tolerance; and numbers that identify the law."""
    if _is_countable(marks):
        counts = _compositions(marks)
        chances = marks.pmf(counts)
        return listed(counts.astype(float), chances), chances
    mapping = _map_of(marks)
    one = mapping.to_marks(np.zeros((1, mapping.scores))) if mapping else _drawn(marks, 2, 0)
    wanted = (SOBOL_POINTS if mapping else RANDOM_POINTS) * max(1, USUAL_RTOL / rtol)
    points = _points(wanted, one.shape[1])
    if mapping is None:
        atoms = _drawn(marks, COPIES * points, 0)
        law = VectorLaw(atoms, np.full(len(atoms), 1 / len(atoms)), unseen=UNSEEN, copies=COPIES)
        return _checked(law, marks), np.abs(_drawn(marks, RANDOM_POINTS, 1)).mean(0)
    identity = np.concatenate([np.ravel(each) for each in mapping.parameters])
    return _checked(_mapped(mapping, points, np.zeros((0, mapping.scores))), marks), identity


def _points(wanted: float, k: int) -> int:
    """For each copy: a power of two, as Sobol points need."""
    return 2 ** int(np.log2(min(wanted, MOST_SCENARIOS / COPIES, MOST_NUMBERS / (COPIES * k))))


def _checked(law: VectorLaw, marks: Any) -> VectorLaw:
    if not np.isfinite(law.atoms).all():
        raise ValueError(f"marks must have finite draws; got {brief(marks)}.")
    return law


def _mapped(mapping: _Map, points: int, aims: Array) -> VectorLaw:
    def table() -> tuple[Array, ...]:
        parts = [scores.sample(points, mapping.stretched, aims, copy) for copy in range(COPIES)]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def aimed(importance: Array) -> VectorLaw:
        more = _points(AIMED_FACTOR * points, atoms.shape[1])
        return _mapped(mapping, more, scores.centres(table()[0], importance))

    normal, weights = table()
    atoms = mapping.to_marks(normal)
    offsets = np.abs(atoms - np.median(atoms[:points], 0))
    return VectorLaw(
        atoms,
        weights / COPIES,
        unseen=UNSEEN * (mapping.stretched < mapping.scores),
        copies=COPIES,
        distances=(offsets / (np.median(offsets[:points], 0) + 1e-300)).max(1),
        aimed=aimed,
    )


def _map_of(marks: Any) -> _Map | None:
    if isinstance(marks, NORMAL):
        return _normal(marks.mean, marks.cov)
    if isinstance(marks, STUDENT):
        inner = _normal(0 * marks.loc, marks.shape)

        def student(z: Array) -> Array:
            squares = _gamma(marks.df / 2, z[:, :1]) / (marks.df / 2)
            return marks.loc + inner.to_marks(z[:, 1:]) / np.sqrt(squares)

        parameters = [marks.df, marks.loc, marks.shape]
        return _Map(student, inner.scores + 1, inner.stretched + 1, parameters)
    if isinstance(marks, DIRICHLET):

        def shares(z: Array) -> Array:
            parts = _gamma(marks.alpha, z)
            return parts / parts.sum(1, keepdims=True)

        k = len(marks.alpha)
        return _Map(shares, k, k * (k <= MOST_STRETCHED), [marks.alpha])
    if isinstance(marks, stats.gaussian_kde):
        inner, ends = _normal(np.zeros(marks.d), marks.covariance), np.cumsum(marks.weights)[:-1]

        def smoothed(z: Array) -> Array:
            chosen = np.searchsorted(ends, special.ndtr(z[:, -1]))
            return marks.dataset.T[chosen] + inner.to_marks(z[:, :-1])

        parameters = [marks.dataset, marks.weights, marks.covariance]
        return _Map(smoothed, inner.scores + 1, min(1, inner.stretched), parameters)
    return None


def _normal(mean: Array, covariance: Array) -> _Map:
    """Each component rests mostly on a score of its own, since Sobol points are best one by one.

    With many components, the leading factor gets a score too, and only that one is stretched.
    """
    k, deviations = len(mean), np.sqrt(np.diag(covariance))
    units = np.where(deviations > 0, deviations, 1)
    variances, axes = np.linalg.eigh(covariance / np.outer(units, units))
    variances = np.where(variances > 1e-12 * variances[-1], variances, 0)
    factors = np.zeros((0, k))
    if k > MOST_STRETCHED:
        leading = axes[:, -1] * np.sign(axes[:, -1] @ np.exp(np.linspace(0, 1, k)))
        factors = leading[None] * np.sqrt(variances[-1] - variances[-2])
        variances[-1] = variances[-2]
    loadings = np.vstack([factors, (axes * np.sqrt(variances)) @ axes.T]) * deviations
    return _Map(lambda z: mean + z @ loadings, len(loadings), len(factors) or k, [mean, covariance])


def _gamma(shape: Any, z: Array) -> Array:
    """Gamma variables of scale 1, and never zero."""
    return np.maximum(special.gammaincinv(shape, special.ndtr(np.minimum(z, 8))), 1e-300)


def _drawn(marks: Any, count: int, seed: int) -> Array:
    if isinstance(marks, stats.gaussian_kde):
        return marks.resample(count, seed).T
    if not hasattr(marks, "rvs"):
        raise ValueError(
            f"marks has over {RANDOM_POINTS:,} outcomes, and SciPy can't draw from it. Give "
            f"samples of it as scenarios; got {brief(marks)}."
        )
    draws = marks.rvs(size=count, random_state=np.random.RandomState(seed))
    return np.asarray(np.column_stack(draws) if isinstance(draws, tuple) else draws, float)


def _is_countable(marks: Any) -> bool:
    """Whether it shares out a number of trials among k classes, in few enough ways to list."""
    if not hasattr(marks, "pmf") or np.ndim(means := marks.mean()) != 1:
        return False
    if not np.isfinite(means).all():
        raise ValueError("marks has invalid parameters, such as a NaN or a negative chance.")
    ways = math.comb(round(means.sum()) + len(means) - 1, len(means) - 1)
    return ways <= RANDOM_POINTS and ways * len(means) <= MOST_NUMBERS


def _compositions(marks: Any) -> Array:
    """All of those ways, [N, k]."""
    k, trials = len(marks.mean()), round(marks.mean().sum())
    bars = np.array([*itertools.combinations(range(trials + k - 1), k - 1)], int)
    return np.diff(bars, prepend=-1, append=trials + k - 1) - 1
