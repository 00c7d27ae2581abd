"""Where the search for a control starts: at the best constant one.

Training only climbs, so it would stay on level ground or on the nearest of several peaks.
"""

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
FINALISTS, MOST_NUMBERS = 8, 2**20
# A control is tried only if its jumps are at most this many times those at the ladder's anchor, or
# of a few; each one takes a turn of a loop.
MOST_CROWDING, FEW_JUMPS = 3, 16


def first_control(equation: Controlled, timeline: Timeline, seed: int) -> tuple[Array, Array]:
    """The best constant control that was found, and the range over which u matters."""
    check_bounded(equation)
    low, high, steps = equation.low, equation.high, min(4 * STEPS, timeline.steps_for(STEPS))
    anchor, grid = np.clip(0.0, low, high), timeline.grid(steps)
    ladder = _ladder(equation, SIZES)
    gains = _gains(equation, grid, seed, ladder, 64)
    scores = _scores(gains)
    # Walk uphill from the anchor: far rungs can score well only because the grid is too coarse.
    best = max((_climb(scores, len(SIZES), way) for way in (-1, 1)), key=lambda i: scores[i])
    distance = np.abs(ladder - ladder[best]).max(1)
    level = max(gains[best].std() / 4, NEGLIGIBLE * abs(scores[best]))
    drop = np.abs(scores[best] - scores) > level
    reach = max(np.abs(ladder[best] - anchor).max(), distance[drop].min(initial=np.inf))
    reach = reach if np.isfinite(reach) and level > 0 else max(1.0, np.abs(ladder[best]).max())
    control = _best_peak(equation, grid, seed, ladder[best], reach)
    reach = max(reach, np.abs(control - ladder[best]).max())
    # A start on a bound would leave half the network without a gradient.
    width = np.minimum((high - low) / 2, reach)
    return np.clip(control, low + width / 4, high - width / 4), width


def _best_peak(equation: Controlled, grid: Grid, seed: int, near: Array, reach: float) -> Array:
    """A control that is clearly better than the `near` one, on two grids; or else that one."""
    rivals, random = _ladder(equation, FINE_SIZES), np.random.default_rng(seed)
    if (k := equation.controls) > 1:
        ways = random.normal(size=(SCATTERED, k))
        ways[::2] = np.sign(ways[::2]) * np.eye(k)[random.integers(k, size=SCATTERED // 2)]
        lengths = random.choice([reach, 1], (SCATTERED, 1)) * 10 ** random.uniform(
            -1, 1.5, (SCATTERED, 1)
        )
        rivals = np.vstack([rivals, np.clip(near + ways * lengths, equation.low, equation.high)])
    rivals = np.vstack([near, np.unique(rivals, axis=0)])
    gains = _gains(equation, grid, seed, rivals, 16)
    scores = _scores(gains)
    better = np.flatnonzero(_lead(gains, 1) > NEGLIGIBLE * abs(scores[0]))
    if not len(better):
        return near
    # The very best may all be artefacts of the grid, so the finalists come from every rank.
    ranked = better[np.argsort(-scores[better])]
    chosen = np.append(
        0, ranked[np.unique(np.geomspace(1, len(ranked), FINALISTS).astype(int)) - 1]
    )
    coarse, fine = (
        _gains(equation, each, seed, rivals[chosen], 256)
        for each in (grid.split(1, 2), grid.split(2))
    )
    changes = np.abs((_scores(fine) - _scores(fine)[0]) - (_scores(coarse) - _scores(coarse)[0]))
    leads = np.nan_to_num(_lead(fine, 3) - 3 * changes, nan=0)
    # Within its own range training will find the peak, and the ladder's start is the steadier.
    winner = rivals[chosen[leads.argmax()]]
    return winner if leads.max() > 0 and np.abs(winner - near).max() > reach / 2 else near


def _ladder(equation: Controlled, sizes: Array) -> Array:
    rungs = np.concatenate([-sizes[::-1], [0], sizes])[:, None]
    return np.clip(np.clip(0.0, equation.low, equation.high) + rungs, equation.low, equation.high)


def _scores(gains: Array) -> Array:
    return np.nan_to_num(gains.mean(1), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)


def _lead(gains: Array, errors: float) -> Array:
    """Of each control over the first, less so many standard errors."""
    leads = gains - np.nan_to_num(gains[0], nan=-1e30, neginf=-1e30)
    return leads.mean(1) - errors * leads.std(1) / np.sqrt(leads.shape[1])


def _gains(equation: Controlled, grid: Grid, seed: int, controls: Array, most: int) -> Array:
    """Total rewards under constant controls, on up to `most` common paths: [controls, paths]."""
    paths = int(np.clip(MOST_NUMBERS // (len(controls) * equation.breadth), 4, most))
    counts = _jump_counts(equation, np.vstack([_ladder(equation, SIZES[:0]), controls]))
    most_jumps = MOST_CROWDING * max(counts[0], FEW_JUMPS)
    tried = counts[1:] <= most_jumps
    gains = np.full((len(controls), paths), np.nan)
    while tried.any():
        found, fault = _rewards(equation, grid, seed, controls[tried], paths, most_jumps)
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
    """To the horizon, at x0's rates."""
    start = equation.probes(1).rows(np.zeros(len(controls), int))
    point = start._replace(u=equation.bounded(tf.constant(controls, equation.dtype)))
    rates = (family.rate(point).numpy().astype(float) for family in equation.families)
    counts = sum(
        (np.where(each < 0, np.inf, each).sum(1) for each in rates), np.zeros(len(controls))
    )
    return counts * equation.horizon


def _rewards(
    equation: Controlled, grid: Grid, seed: int, controls: Array, paths: int, most_jumps: float
) -> tuple[Array, int]:
    numbers = PILOT + np.tile(np.arange(paths), len(controls))
    scheme = Scheme(
        equation, seed, numbers, grid.fixed(), None, FEW_JUMPS + int(2 * most_jumps / grid.steps)
    )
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
