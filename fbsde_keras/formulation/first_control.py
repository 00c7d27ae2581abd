"""Where the search for a control starts, and a check that there is a best control at all."""

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.state import Point
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.noise import PILOT
from fbsde_keras.simulate.rollout import trace_paths
from fbsde_keras.simulate.timeline import Timeline

SIZES = 10.0 ** np.arange(-6, 9.1, 0.5)  # The controls tried: two to a decade, in any units.
STEPS = 8  # Only the order of magnitude is wanted.
NEGLIGIBLE = 1e-3  # A relative change in the objective that counts as level ground.


def first_control(equation: Adjoint, timeline: Timeline, seed: int) -> tuple[Array, Array]:
    """The best of a ladder of constant controls, and the range over which u matters."""
    _check_bounded(equation)
    low, high, k = equation.low, equation.high, equation.controls
    boxed = np.isfinite(high - low)
    anchor = np.clip(0.0, low, high)
    rungs = np.concatenate([-SIZES[::-1], [0], SIZES])[:, None]
    ladder = np.clip(anchor + rungs, low, high)
    paths = int(np.clip(2**20 // (len(ladder) * equation.breadth), 4, 64))
    grid = timeline.grid(min(4 * STEPS, timeline.steps_for(STEPS)))
    scheme = Scheme(equation, seed, PILOT + np.tile(np.arange(paths), len(ladder)), grid.fixed())
    u = equation.bounded(tf.constant(np.repeat(ladder, paths, 0), equation.dtype))
    end = trace_paths(
        scheme, lambda moment, x: moment.at(x)._replace(u=u), payoff=equation.terminal_reward
    )
    moments = scheme.moments()
    rewards = equation.reward(moments.at(end.records.x)._replace(u=tf.tile(u, [grid.steps, 1])))
    gains = (rewards * moments.dt).numpy().reshape(grid.steps, -1).sum(0)
    gains = (gains + end.payoff.numpy()[:, 0]).reshape(-1, paths)
    # Walk uphill from the anchor: far rungs can score well only because the grid is too coarse.
    scores = np.nan_to_num(gains.mean(1, dtype=float), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    best = max((_climb(scores, len(SIZES), way) for way in (-1, 1)), key=lambda i: scores[i])
    distance = np.abs(ladder - ladder[best]).max(1)
    drop = np.abs(scores[best] - scores) > max(
        gains[best].std() / 4, NEGLIGIBLE * abs(scores[best])
    )
    reach = max(np.abs(ladder[best] - anchor).max(), distance[drop].min(initial=np.inf))
    reach = reach if np.isfinite(reach) else 1.0
    # A start on a bound would leave half the network without a gradient.
    width = np.where(boxed, np.minimum((high - low) / 2, reach), np.full(k, reach))
    return np.clip(ladder[best], low + width / 4, high - width / 4), width


def _climb(scores: Array, rung: int, way: int) -> int:
    best = rung
    for rung in range(best + way, len(scores) if way > 0 else -1, way):
        if scores[rung] > scores[best]:
            best = rung
        elif scores[rung] < scores[best] - NEGLIGIBLE * abs(scores[best]):
            break
    return best


def _check_bounded(equation: Adjoint) -> None:
    """Refuses a Hamiltonian that keeps rising along a control which no bound stops."""
    probes = equation.probes(1)
    rest = equation.at_rest(probes.t, probes.x, probes.y, probes.u)
    far = np.array([1e3, 1e6, 1e9, 1e12])
    point = rest.map(lambda v: tf.repeat(v, len(far), 0))
    for index in range(equation.controls):
        for way, bound in ((1, equation.high), (-1, equation.low)):
            if np.isfinite(bound[index]):
                continue
            ray = point._replace(
                u=point.u + way * np.outer(far, np.arange(equation.controls) == index)
            )
            heights = equation.hamiltonian(ray).numpy()[:, 0].astype(float)
            rises = np.nan_to_num(np.diff(heights), nan=np.inf if heights[0] == np.inf else 0)
            if not (rises > 0).all():
                continue
            # A linear rise is no proof where u adds risk, whose price Z and R have yet to show.
            # Each distance is 1,000 times the last, and so is each rise of a linear H.
            convex = rises[-1] > 1e4 * rises[-2] or np.isinf(rises[-1])
            if convex or (rises[-1] > 500 * rises[-2] and not _adds_risk(equation, ray)):
                raise ValueError(
                    f"The Hamiltonian is unbounded: it keeps rising as u[{index}] goes to "
                    f"{'+' if way > 0 else '-'}infinity, so no control is best. Control "
                    "maximises, so give a cost as a negative reward, or give bounds."
                )


def _adds_risk(equation: Adjoint, ray: Point) -> bool:
    loadings = [equation.diffusion(ray)]
    loadings += [size for family in equation.families for size in family.node_sizes(ray)]
    return any((loading.values[0] != loading.values[-1]).numpy().any() for loading in loadings)
