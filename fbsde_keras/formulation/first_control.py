"""Where the search for a control starts: at the best constant one.

Training only climbs, so it would stay on level ground or on the nearest of several peaks. Feedback
can hold X on a peak that is too narrow for a constant control, so peaks are also sought without W.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.formulation.boundedness import check_bounded
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.problem.entropic import Entropic
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import PILOT
from fbsde_keras.simulate.rollout import run_paths
from fbsde_keras.simulate.timeline import Timeline

SIZES = 10.0 ** np.arange(-6, 9.1, 0.5)  # The ladder of controls: two to a decade, in any units.
FINE_SIZES = 10.0 ** np.arange(-6, 9, 1 / 16)  # For a peak that is a tenth as wide as it is far.
SCATTERED = 512  # Where there are several controls, so many in other directions are tried too.
STEPS = 8  # Only the order of magnitude is wanted.
NEGLIGIBLE = 1e-3  # A relative change in the objective that counts as level ground.
ROUNDING = 1e-5  # Of the objective, over a few steps in float32.
FINALISTS, MOST_NUMBERS = 8, 2**20
# A control is tried only if its jumps are at most this many times those at the ladder's anchor, or
# of a few; each one takes a turn of a loop.
MOST_CROWDING, FEW_JUMPS = 3, 16


class Constant(NamedTuple):
    """A constant control, and the range around it over which u matters; [controls] each."""

    mean: Array
    reach: Array


class Starts(NamedTuple):
    """The best constant control; one on a peak that feedback may favour; and on a lower one."""

    best: Constant
    rivals: tuple[Constant, ...] = ()
    lower: tuple[Constant, ...] = ()


def first_controls(equation: Controlled, timeline: Timeline, seed: int) -> Starts:
    check_bounded(equation)
    trials = _Trials(equation, timeline.grid(min(4 * STEPS, timeline.steps_for(STEPS))), seed)
    near = _nearest_peak(trials)
    best = _best_peak(trials, near) or near
    rivals: tuple[Constant, ...] = ()
    loadings = [equation.terms["diffusion"], *(family.size_term for family in equation.families)]
    if equation.m and not any("u" in term.reads for term in loadings):
        calm = trials._replace(noisy=False)
        rival = _best_peak(calm, best)
        if rival and _has_valley(calm, best.mean, rival.mean):
            rivals = (_inside(equation, rival),)
    return Starts(
        _inside(equation, best), rivals, () if best is near else (_inside(equation, near),)
    )


class _Trials(NamedTuple):
    equation: Controlled
    grid: Grid
    seed: int
    noisy: bool = True


def _inside(equation: Controlled, start: Constant) -> Constant:
    """A start on a bound would leave half the network without a gradient."""
    low, high = equation.low, equation.high
    reach = np.minimum((high - low) / 2, start.reach)
    return Constant(np.clip(start.mean, low + reach / 4, high - reach / 4), reach)


def _nearest_peak(trials: _Trials) -> Constant:
    """Walks uphill from zero. Far rungs can score well only because the grid is too coarse."""
    ladder, anchor = _ladder(trials.equation, SIZES), len(SIZES)
    gains = _gains(trials, ladder, 64)
    scores = _scores(gains)
    best = max((_climb(scores, anchor, way) for way in (-1, 1)), key=lambda i: scores[i])
    distance, rise = np.abs(ladder - ladder[best]).max(1), scores[best] - scores[anchor]
    # What the control gains is a better measure than the objective, which may hold any constant.
    size = rise if 0 < rise < abs(scores[best]) else abs(scores[best])
    level = max(gains[best].std() / 4, NEGLIGIBLE * size)
    reach = max(
        distance[anchor], distance[np.abs(scores[best] - scores) > level].min(initial=np.inf)
    )
    reach = reach if np.isfinite(reach) and level > 0 else max(1.0, distance[anchor])
    return Constant(ladder[best], np.full(ladder.shape[1], reach))


def _best_peak(trials: _Trials, near: Constant) -> Constant | None:
    """One that is out of the `near` one's range, and clearly better on two grids."""
    equation, grid, reach = trials.equation, trials.grid, near.reach.max()
    rivals, random = _ladder(equation, FINE_SIZES), np.random.default_rng(trials.seed)
    if (k := equation.controls) > 1:
        ways = random.normal(size=(SCATTERED, k))
        ways[::2] = np.sign(ways[::2]) * np.eye(k)[random.integers(k, size=SCATTERED // 2)]
        lengths = random.choice([reach, 1], SCATTERED) * 10 ** random.uniform(-1, 1.5, SCATTERED)
        scattered = np.clip(near.mean + ways * lengths[:, None], equation.low, equation.high)
        rivals = np.vstack([rivals, scattered])
    rivals = np.vstack([near.mean, np.unique(rivals, axis=0)])
    gains = _gains(trials, rivals, 16)
    scores = _scores(gains)
    better = np.flatnonzero(_lead(gains, 1) > ROUNDING * np.nan_to_num(abs(scores[0]), posinf=0))
    ranked = better[np.argsort(-scores[better])]
    if not len(ranked) or np.abs(rivals[ranked] - near.mean).max() <= reach:
        return None
    # The very best may all be artefacts of the grid, so the finalists come from every rank.
    ranks = np.unique(np.geomspace(1, len(ranked), FINALISTS).astype(int)) - 1
    chosen = np.append(0, ranked[ranks])
    grids = grid.split(1, 2), grid.split(2)
    coarse, fine = (_gains(trials._replace(grid=each), rivals[chosen], 256) for each in grids)
    leads = _lead(fine, 3) - 3 * np.abs(_lead(fine, 0) - _lead(coarse, 0))
    winner = chosen[np.nan_to_num(leads, nan=0).argmax()]
    distance = np.abs(rivals - rivals[winner]).max(1)
    if distance[0] <= reach:
        return None
    # A longer range than the peak's own would let training step right off it.
    lower = ~(scores > (scores[winner] + np.nan_to_num(scores[0])) / 2)
    return Constant(rivals[winner], np.full(k, max(distance[lower].min(), distance[0] / 20)))


def _has_valley(trials: _Trials, first: Array, second: Array) -> bool:
    scores = _scores(_gains(trials, np.linspace(first, second, 9), 16))
    return bool((scores < np.maximum.accumulate(scores) - NEGLIGIBLE * np.ptp(scores)).any())


def _anchor(equation: Controlled) -> Array:
    """The allowed control that is nearest to zero."""
    return np.clip(0.0, equation.low, equation.high)


def _ladder(equation: Controlled, sizes: Array) -> Array:
    rungs = np.concatenate([-sizes[::-1], [0], sizes])[:, None]
    return np.clip(_anchor(equation) + rungs, equation.low, equation.high)


def _scores(gains: Array) -> Array:
    return np.nan_to_num(gains.mean(1), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)


def _lead(gains: Array, errors: float) -> Array:
    """Of each control over the first, less so many standard errors."""
    leads = gains - np.nan_to_num(gains[0], nan=-1e30, neginf=-1e30)
    return leads.mean(1) - errors * leads.std(1) / np.sqrt(leads.shape[1])


def _gains(trials: _Trials, controls: Array, most: int) -> Array:
    """Total rewards under constant controls, on up to `most` common paths: [controls, paths]."""
    equation = trials.equation
    paths = int(np.clip(MOST_NUMBERS // (len(controls) * equation.breadth), 4, most))
    counts = _jump_counts(equation, np.vstack([_anchor(equation), controls]))
    most_jumps = MOST_CROWDING * max(counts[0], FEW_JUMPS)
    tried = counts[1:] <= most_jumps
    gains = np.full((len(controls), paths), np.nan)
    while tried.any():
        found, fault = _rewards(trials, controls[tried], paths, most_jumps)
        if not fault or tried.sum() == 1:
            gains[tried] = found
            break
        # A rate that fails on one path stops the jumps of all, so the farthest controls must go.
        sizes = np.abs(controls).max(1)
        tried &= (sizes < _nearer(sizes[tried].max())) | (np.arange(len(sizes)) == sizes.argmin())
    return gains


def _nearer(size: float) -> float:
    """Quickly down from absurd sizes, and then more gently."""
    return min(size / 10, max(size**0.5, 30))


def _jump_counts(equation: Controlled, controls: Array) -> Array:
    """The turns of the loops over jumps, to the horizon at x0's rates."""
    start = equation.probes(1).rows(np.zeros(len(controls), int))
    point = start._replace(u=equation.bounded(tf.constant(controls, equation.dtype)))
    counts = np.zeros(len(controls))
    for family in equation.families:
        rates = family.rate(point).numpy().astype(float)
        rates = np.where(rates < 0, np.inf, rates)
        # Sources jump side by side, unless their rates read x.
        counts += rates.sum(1) if "x" in family.rate_term.reads else rates.max(1)
    return counts * equation.horizon


def _rewards(trials: _Trials, controls: Array, paths: int, most_jumps: float) -> tuple[Array, int]:
    equation, grid, seed, noisy = trials
    steps, numbers = grid.fixed(), PILOT + np.tile(np.arange(paths), len(controls))
    if not noisy:
        steps = steps._replace(table=steps.table * [1, 1, 1, 0, 1])
    turns = FEW_JUMPS + int(2 * most_jumps / grid.steps)
    scheme = Scheme(equation, seed, numbers, steps, None, turns)
    u = equation.bounded(tf.constant(np.repeat(controls, paths, 0), equation.dtype))
    payoff = equation.terminal if isinstance(equation, Entropic) else equation.terminal_reward
    end = run_paths(scheme, lambda now, x: now.at(x)._replace(u=u), payoff)
    moments, (x, increments, _, arrivals) = scheme.moments(), end.records
    point = moments.at(x)._replace(u=tf.tile(u, [grid.steps, 1]))
    rewards = equation.reward(point) * increments.duration(moments.dt)
    if contract := equation.contract:
        rewards += contract.before(contract.meet(arrivals), tf.zeros_like(rewards))
    total = rewards.numpy().reshape(grid.steps, -1).sum(0) + end.payoff.numpy()[:, 0]
    total = total.reshape(-1, paths).astype(float)
    if isinstance(equation, Entropic):  # Few paths can't give the mean of an exponential.
        total = equation.sense * (total + np.square(total - total.mean(1, keepdims=True)) / 2)
    return total, int(end.fault)


def _climb(scores: Array, rung: int, way: int) -> int:
    best = rung
    for rung in range(best + way, len(scores) if way > 0 else -1, way):
        if scores[rung] > scores[best]:
            best = rung
        elif scores[rung] < scores[best] - NEGLIGIBLE * abs(scores[best]):
            break
    return best
