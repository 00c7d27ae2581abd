"""The quantiles of a continuous law, also where SciPy has no formula for them.

SciPy then searches for each one by itself, which for a whole table can take minutes. Here the
distribution function is interpolated from a few hundred values, and that is inverted.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import interpolate, special, stats

from fbsde_keras.errors import Array, brief

Function = Callable[[Any], Array]
GENERIC = set(stats.rv_continuous.__mro__)
# These have a quantile function of their own, but it is a search.
SEARCHING = re.compile("ksone|kstwo(?!bign)", re.IGNORECASE)
TOLERANCE = 2e-5  # In normal scores, before the last halving; which gains a factor of about 60.
ROUNDING = 1e-10  # Of a probability that SciPy finds by quadrature.
FIRST_CELLS, HALVINGS, DENSE = 32, 7, 2**16
LEAST_SCORE = 3.7  # A table may not leave out more than 1e-4.
QUARTILES = np.array([0.25, 0.75])
FAR = 1e-5  # A tail this small that stops falling is rounding, and no hole in the law.


class Quantiles(NamedTuple):
    """The marks below and above which a given probability lies, as far as a normal `score`."""

    lower: Function
    upper: Function
    score: float


def quantiles_of(marks: Any, score: float) -> Quantiles:
    """As far as this score, or as far as SciPy's distribution function can be trusted."""
    if isinstance(marks, stats.gaussian_kde):
        return _of_kernel_estimate(marks, score)
    frozen = hasattr(marks, "ppf")
    lower, upper = (marks.ppf, marks.isf) if frozen else (marks.icdf, marks.iccdf)
    if _has_formula(marks):
        return Quantiles(lower, upper, score)
    try:
        with warnings.catch_warnings(action="ignore"):
            quartiles = _rough_quartiles(marks, lower)
            tails = marks.cdf, marks.sf if frozen else marks.ccdf
            found = _inverted(tails, _Axis(*quartiles, *np.ravel(marks.support())), score)
    except (ValueError, RuntimeError, OverflowError):
        found = None
    if found is None or not found.score > LEAST_SCORE:
        raise ValueError(
            "SciPy can't compute the distribution function of these marks accurately. Give the "
            f"law a formula for it, or give samples of it as scenarios; got {brief(marks)}."
        )
    return found


def _rough_quartiles(marks: Any, lower: Function) -> Array:
    try:
        return np.ravel(lower(QUARTILES))
    except (ValueError, RuntimeError):  # The search starts far out, and misses a narrow density.
        places = without_loc(marks)[1] + np.sinh(np.linspace(-40, 40, 2**12)) * 1e-9
        masses = np.nancumsum(np.ravel(marks.pdf(places)) * np.gradient(places))
        return np.interp(QUARTILES * masses[-1], masses, places)


def without_loc(marks: Any) -> tuple[Any, float]:
    """A frozen law with its shapes alone, and its `loc`. Any other law stays as it is."""
    if not hasattr(marks, "dist"):
        return marks, 0.0
    count, named = marks.dist.numargs, dict(marks.kwds)
    loc = named.pop("loc", marks.args[count : count + 1] or 0)
    return marks.dist(*marks.args[:count], **named), np.ravel(loc)[0]


def _has_formula(marks: Any) -> bool:
    law = getattr(marks, "dist", marks)
    if hasattr(marks, "icdf"):
        try:
            for quantile in (marks.icdf, marks.iccdf):
                quantile(QUARTILES, method="formula")
        except NotImplementedError:
            return False
    # SciPy's manual has a subclass give its formula under this name.
    elif not any("_ppf" in vars(each) for each in {*type(law).__mro__} - GENERIC):
        return False
    return not SEARCHING.search(repr(law))


def _of_kernel_estimate(kernel: stats.gaussian_kde, score: float) -> Quantiles:
    data, width = kernel.dataset[0], np.sqrt(kernel.covariance[0, 0])

    def tail(side: int) -> Function:
        return np.vectorize(lambda w: special.ndtr(side * (w - data) / width) @ kernel.weights)

    low, high = np.quantile(data, QUARTILES)
    return _inverted((tail(1), tail(-1)), _Axis(low - width, high + width, -np.inf, np.inf), score)


class _Axis:
    """Maps the real line onto a law's support, and -1/2 and 1/2 to about its quartiles.

    Along it, the normal score of the mark is a gentle curve, whatever the tails are.
    """

    def __init__(self, first: float, third: float, low: float, high: float) -> None:
        self._low, self._high = float(low), float(high)
        quartiles = np.array([first, third])
        if np.isfinite([low, high]).any():
            sides = ((1, quartiles - low), (-1, high - quartiles))
            quartiles = np.sum([a * np.log(room) for a, room in sides if np.isfinite(room[0])], 0)
        self._centre, self._unit = quartiles.mean(), quartiles[1] - quartiles[0]

    def __call__(self, place: Any) -> Array:
        low, high, free = self._low, self._high, self._centre + self._unit * np.sinh(place)
        if np.isfinite(high - low):
            return low + (high - low) * special.expit(free)
        if np.isfinite(low):
            return low + np.exp(free)
        return high - np.exp(-free) if np.isfinite(high) else free


def _inverted(tails: tuple[Function, Function], axis: _Axis, score: float) -> Quantiles:
    def scores_at(places: Array) -> Array:
        found = np.empty(len(places))
        for sign, tail, side in zip((1, -1), tails, (places < 0, places >= 0), strict=True):
            if side.any():
                found[side] = sign * special.ndtri(np.ravel(tail(axis(places[side]))))
        return found

    ends = [_end(scores_at, sign, score) for sign in (-1, 1)]
    dense = np.linspace(ends[0], ends[1], DENSE)
    scores = np.maximum.accumulate(_spline(scores_at, *ends)(dense))

    def quantile(sign: int) -> Function:
        return lambda chance: axis(np.interp(sign * special.ndtri(chance), scores, dense))

    # At an end of the support nothing lies beyond, however early rounding has stopped the search.
    bounded = np.isclose(axis(np.array(ends)), axis(np.array([-np.inf, np.inf])), 1e-12, 0)
    reached = np.where(bounded, np.inf, np.abs(scores[[0, -1]]))
    return Quantiles(quantile(1), quantile(-1), min(score, *reached))


def _end(scores_at: Function, sign: int, score: float) -> float:
    """A place on one side of the axis that is just past this score, or the farthest sound one."""
    place, reached, step = 0.0, 0.0, 0.5
    while reached < score and step > 1e-6 and place < 40:
        found = sign * scores_at(np.array([sign * (place + step)]))[0]
        least = reached + (1e-3 if special.ndtr(-reached) < FAR else -1e-3)
        if (least < found or not place) and found < score + 0.5:
            place, reached = place + step, found
        else:
            step /= 2
    return sign * place


def _spline(scores_at: Function, first: float, last: float) -> Function:
    """Halves the cells in turn, and asks for true values only near those that it got wrong."""
    places = np.linspace(first, last, FIRST_CELLS + 1)
    scores, doubtful = scores_at(places), np.ones(FIRST_CELLS, bool)
    for _ in range(HALVINGS):
        middles = (places[:-1] + places[1:]) / 2
        guesses = interpolate.make_interp_spline(places, scores, 5)(middles)
        found = guesses.copy()
        found[doubtful] = scores_at(middles[doubtful])
        found = np.where(np.isfinite(found), found, guesses)
        wrong = np.abs(found - guesses) > TOLERANCE + ROUNDING / stats.norm.pdf(found)
        between = np.arange(1, len(places))
        places, scores = np.insert(places, between, middles), np.insert(scores, between, found)
        doubtful = np.repeat(np.convolve(wrong, np.ones(3), "same") > 0, 2)
    return interpolate.make_interp_spline(places, scores, 5)
