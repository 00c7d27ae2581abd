"""All derivatives of one order at one state, each sampled until it meets its tolerance."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.estimator import AIM, STEP_SHARE, Estimator, Goal
from fbsde_keras.estimate.multilevel import use_levels
from fbsde_keras.estimate.origin import Origin
from fbsde_keras.estimate.stencil import RICHARDSON, Probe, Stencil, width_bias
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.jumps import RateError

# The first width for each order, in `Place.lengths`. Higher orders have more noise to average.
WIDTH = {0: 1.0, 1: 0.45, 2: 0.65, 3: 0.7}
MOST_HALVINGS, MOST_TO_FIT = 5, 12  # Of the width: to cut its bias, and to keep clear of an edge.
WIDTH_SHARE = 0.3  # Of the tolerance, for that bias.
MOST_ONE_BY_ONE = 8  # Components. With more, a gradient is sampled in random directions.
MOST_ENTRIES = 256  # Distinct entries of a higher derivative, each of which takes its own paths.
MOST_LEADS = 2  # Up to this many components of Y, their guessed gradients get paths of their own.
RANDOM_WIDTH = 0.03  # In each component. Its square is the relative bias, at most.
SMALL_ENTRY = 0.5  # Of the root mean square entry. Smaller ones are measured against that.
BIAS_STEEPNESS = 2.0  # How much faster a bias may change with x than Y's own scale suggests.
CHEAP = 0.07  # Of the budget: a few seconds.
OUT_OF_REACH = 2  # Times the budget. An entry that needs more gets only those seconds.
UNWATCHED = 1e30  # A size at which a column always meets its tolerance.


class Place(NamedTuple):
    """What is known of the function around the state.

    Attributes:
        lengths: Over which it bends, along each component, [d].
        fits: Whether moves [P, d] all stay on the state's own side of every edge.
        value, slope: Guesses at it, [n], and at its gradient, [n, d].
        bias: A bound on the bias of the samples, [n].
    """

    lengths: Array
    fits: Callable[[Array], bool]
    value: Array
    slope: Array
    bias: Array


class Effort(NamedTuple):
    """What an estimate must reach, and what it may spend.

    Attributes:
        budget: Its share of an estimate's usual work.
        finer: It aims at up to so many times less error, as far as that is cheap.
    """

    goal: Goal
    budget: float = 1.0
    finer: float = 1.0

    def shared(self, parts: float) -> "Effort":
        return self._replace(budget=self.budget / parts)


class Derivatives(NamedTuple):
    """Values and 95% half-widths, [n, d, ...]; and a sentence for each tolerance that was missed.

    An entry is NaN if the problem is not defined on both sides of the state in that direction.
    """

    value: Array
    error: Array
    limits: list[str]


def check_order(d: int, order: int) -> None:
    if order > 1 and math.comb(d + order - 1, order) > MOST_ENTRIES:
        raise ValueError(
            f"A derivative of order {order} may have at most {MOST_ENTRIES} distinct entries, and "
            f"with {d} components it has more. Take differences of a lower order instead."
        )


def derivatives(
    origin: Origin, probe: Probe, place: Place, order: int, effort: Effort
) -> Derivatives:
    d, n = len(origin.x), len(place.value)
    if order == 1 and d > MOST_ONE_BY_ONE:
        # If X can't move along some component, such as a flag, each must be tried by itself.
        with contextlib.suppress(DivergenceError, RateError):
            return _wide_gradient(origin, probe, place, effort)
    indices, axes = _indices(d, order), np.diag(place.lengths)
    share = effort.shared(len(indices))
    entries = [_Entry(origin, probe, place, axes[list(each)], share) for each in indices]
    sizes = np.nan_to_num([each.value for each in entries])
    value, error = np.zeros((2, n, *[d] * order))
    limits = []
    for index, entry in zip(indices, entries, strict=True):
        entry.sharpen(SMALL_ENTRY * np.sqrt(np.square(sizes).mean(0)))
        unit = np.prod(place.lengths[list(index)])
        for each in itertools.permutations(index):
            value[:, *each], error[:, *each] = entry.value / unit, entry.error / unit
        limits += entry.limits(f"the derivative along {list(index)}" if order else "Y")
    return Derivatives(value, error, limits)


class _Entry:
    """The mixed derivative along some `ways` [order, d], in their units. It samples at once."""

    def __init__(
        self, origin: Origin, probe: Probe, place: Place, ways: Array, effort: Effort
    ) -> None:
        self._origin, self._probe, self._place, self._ways = origin, probe, place, ways
        self._effort, self._n = effort, len(place.value)
        self._width, self._least = WIDTH[len(ways)], np.zeros(self._n)
        self._estimator: Estimator | None = None
        for _ in range(MOST_TO_FIT):
            if place.fits(self._stencil.moves):
                self._start()
                break
            self._width /= 2

    @property
    def value(self) -> Array:
        return self._estimator.estimate.value[: self._n] if self._estimator else self._undefined

    @property
    def error(self) -> Array:
        return self._estimator.estimate.error[: self._n] if self._estimator else self._undefined

    def sharpen(self, least: Array) -> None:
        """An entry that is smaller than `least` [n] is measured against that."""
        self._least, halvings, sharp = least, 0, False
        while estimator := self._estimator:
            if not sharp:
                _aim(estimator, self._effort)
            bias, clear = self._width_bias(estimator)
            estimator.floor[: self._n] = self._rounding + bias
            too_wide = (clear > WIDTH_SHARE * estimator.tolerance[: self._n]).any()
            if too_wide and halvings < MOST_HALVINGS:
                self._width, halvings, sharp = self._width / 2, halvings + 1, False
                self._start()
                continue
            if sharp:
                return
            estimator.floor[: self._n] = self._rounding + clear
            use_levels(self._origin, estimator, self._sample)
            if estimator.paths_needed(estimator.tolerance) > OUT_OF_REACH * estimator.most_paths:
                estimator.budget = CHEAP
            estimator.sharpen()
            sharp = True

    def limits(self, name: str) -> list[str]:
        if self._estimator is None:
            return []
        self._estimator.goal = goal = self._effort.goal
        if (self.error <= (tolerance := self._estimator.tolerance[: self._n])).all():
            return []
        reached = goal.rtol * np.max(self.error / (tolerance + 1e-300))
        return [f"The error of {name} is {reached:.2g} of its size, where {goal.rtol:g} passes."]

    @property
    def _undefined(self) -> Array:
        return np.full(self._n, np.nan)

    @property
    def _stencil(self) -> Stencil:
        found = Stencil.along(list(self._ways * self._width), len(self._origin.x))
        return found._replace(weights=found.weights / self._width ** len(self._ways))

    @property
    def _rounding(self) -> Array:
        place, eps = self._place, np.finfo(self._origin.timeline.dtype).eps
        size = np.abs(place.value) + np.abs(place.slope) @ np.abs(self._origin.x)
        return eps * size * np.abs(self._stencil.weights[0]).sum()

    def _sample(self, first: int, grid: Grid, hedged: bool = True) -> Array:
        probe = functools.partial(self._probe, hedged=hedged)
        return np.hstack(list(self._stencil.apply(probe, first, grid)))

    def _start(self) -> None:
        stencil, place, n = self._stencil, self._place, self._n
        spread = np.tile(_usual_change(place), len(RICHARDSON))
        try:
            found = self._origin.estimator(
                self._sample, self._effort.goal, spread, len(stencil.moves) / self._effort.budget
            )
        except (DivergenceError, RateError):
            if not len(self._ways):
                raise
            self._estimator = None
            return
        checks = np.full(len(spread) - n, UNWATCHED)
        found.size = lambda v: np.append(np.maximum(np.abs(v[:n]), self._least), checks)
        found.bias[:n] = place.bias * BIAS_STEEPNESS ** len(self._ways)
        self._estimator = found

    def _width_bias(self, estimator: Estimator) -> tuple[Array, Array]:
        """A bound on it, and the part of that which noise can't explain."""
        found = estimator.ladder.estimate(0 * estimator.floor)
        sizes, noise = (np.split(np.abs(v), len(RICHARDSON)) for v in (found.value, found.sampling))
        _, last, earlier, missed = sizes
        clear, likely = (np.maximum(last - k * noise[1] - self._rounding, 0) for k in (1.5, 0.5))
        missed = 2 * np.maximum(missed - 1.5 * noise[3] - 8 * self._rounding, 0)
        bound = width_bias(likely, earlier + noise[2], self._width)
        return bound + missed, width_bias(
            clear, np.maximum(earlier, 2 * clear), self._width
        ) + missed


def _wide_gradient(origin: Origin, probe: Probe, place: Place, effort: Effort) -> Derivatives:
    """Along the guessed gradients, and across them in a random direction for each path.

    A move across them leaves Y nearly unchanged on every path, and so has very little noise.
    """
    (n, d), lengths = place.slope.shape, place.lengths
    guess = place.slope * lengths
    leads = np.linalg.qr(guess.T)[0].T[: n * (n <= MOST_LEADS)]
    ahead = [
        _Entry(origin, probe, place, (each * lengths)[None], effort.shared(2)) for each in leads
    ]
    value, error, limits = np.zeros((n, d)), np.zeros((n, d)), []
    for lead, entry in zip(leads, ahead, strict=True):
        entry.sharpen(np.linalg.norm(guess, axis=1))
        value, error = value + np.outer(entry.value, lead), error + np.outer(entry.error, abs(lead))
        limits += entry.limits("the gradient along its guess")
    across, width = guess - guess @ leads.T @ leads, RANDOM_WIDTH
    while not place.fits(width * np.vstack([np.diag(lengths), -np.diag(lengths)])) and width > 1e-5:
        width /= 2

    def sample(first: int, grid: Grid, hedged: bool = True) -> Array:
        random = np.random.default_rng([origin.sampler.seed, first])
        ways = random.choice([-1.0, 1.0], (origin.sampler.batch, d))
        ways -= ways @ leads.T @ leads
        up, down = (probe(first, grid, side * width * ways * lengths, hedged) for side in (1, -1))
        surprise = (up - down) / (2 * width) - ways @ across.T
        return (across + surprise[:, :, None] * ways[:, None]).reshape(len(ways), -1)

    rest = origin.estimator(
        sample, effort.goal, np.repeat(_usual_change(place), d), 2 / effort.budget
    )

    def typical(found: Array) -> Array:
        whole = value + found.reshape(n, d)
        return np.repeat(np.sqrt(np.square(whole).mean(1)), d)

    rest.size = typical
    rest.bias = np.repeat(place.bias, d) * BIAS_STEEPNESS / d**0.5
    rest.floor = width**2 * typical(rest.estimate.value) / 2
    _aim(rest, effort._replace(finer=1))
    use_levels(origin, rest, sample)
    if not _sharpen_lengths(rest, n):
        limits.append(f"The error of the gradient is over {effort.goal.rtol:g} of its length.")
    found = rest.estimate
    value, error = value + found.value.reshape(n, d), np.hypot(error, found.error.reshape(n, d))
    return Derivatives(value / lengths, error / lengths, limits)


def _sharpen_lengths(estimator: Estimator, rows: int) -> bool:
    """Works until each row's bars meet the tolerance in length, and says whether they do.

    Among many entries some always look biased by chance, so `Estimator.sharpen` would never stop.
    """

    def length(values: Array) -> Array:
        return np.linalg.norm(values.reshape(rows, -1), axis=1)

    while True:
        ladder, found, allowed = estimator.ladder, estimator.estimate, length(estimator.tolerance)
        short = length(found.error) > allowed
        hopeless = length(found.other) > np.maximum(allowed, length(found.noise))
        if not (short & ~hopeless).any() or ladder.paths >= estimator.most_paths:
            return not short.any()
        biased = length(ladder.certain_step_bias) > STEP_SHARE * allowed
        if biased.any() and ladder.base < estimator.finest_base:
            estimator.begin(ladder.finer(2))
        else:
            ladder.add(ladder.paths / 2)


def _aim(estimator: Estimator, effort: Effort) -> None:
    """Sets the tightest goal that the `effort` asks for and that is cheap."""
    estimator.goal = effort.goal
    tolerance = estimator.tolerance
    noisy = np.sqrt(estimator.paths_needed(AIM * tolerance) / (CHEAP * estimator.most_paths))
    biased = np.max(2 * estimator.learned / (tolerance + 1e-300))
    share = float(np.clip(max(noisy, biased), 1 / effort.finer, 1))
    estimator.goal = effort.goal._replace(rtol=share * effort.goal.rtol)


def _indices(d: int, order: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations_with_replacement(range(d), order))


def _usual_change(place: Place) -> Array:
    """Of the function over its lengths. An entry that can't be told from zero is measured by it."""
    return np.linalg.norm(place.slope * place.lengths, axis=1)
