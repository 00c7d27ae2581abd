"""How wrong the learned Y, Z and R still are, and what that can do to Y0."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.ladder import FINE, MIDDLE, Ladder, Mapper
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.simulate.grid import MOST_FED_STEPS
from fbsde_keras.simulate.noise import AUDIT

SAFETY = 2.0  # The errors' sizes are measured, but their directions are only drawn at random.
GRID_NOISE = 1.4  # A variance that falls this much on twice the steps is mostly the grid's.
# A rare event can move Y by a million of its units. The check then takes this much of that move as
# the unit, since even rounding would fail it otherwise.
AFTER_EVENT = 0.1
GOOD_EXPOSURES = 0.1  # A relative error in Z and R below this is not worth a closer look.


class Audit(NamedTuple):
    """Findings, [n] each. With rare events, errors are scaled by the envelope to the start's size.

    Attributes:
        y_error: The value block's root mean squared error along paths, with a margin for noise.
        clear_y_error: The part of it that noise can't explain.
        residual: That of the integral of Z and R against their noises, over the horizon.
        martingale: The root mean square of that integral itself.
        bias: A bound on the second-order effect on Y0 of the errors in Y, Z and R.
        tilt: The mean of the integral of the squared drift that `Sensitivity.tilt` gives W.
    """

    y_error: Array
    clear_y_error: Array
    residual: Array
    martingale: Array
    bias: Array
    tilt: float


def audit(
    sampler: ValueSampler, ladder: Ladder, mapper: Mapper, harmless: Array, x: Array | None = None
) -> Audit:
    """Measures the errors, then feeds errors of that size to the effective driver.

    A bias below `harmless` [n] is not worth a closer look. The ladder's paths start at `x`,
    or else at x0.
    """
    start = sampler.equation.x0 if x is None else x
    closer = 4 if 16 * ladder.base <= MOST_FED_STEPS else 2  # Than the ladder's finest grid.
    half, finest = (ladder.grids[0].split(parts) for parts in (2, 4 * closer))
    y_error, clear = _value_error(sampler, ladder, mapper, x)
    y_error = np.where(sampler.equation.known, 0, y_error)

    def from_variances(coarse: Array, fine: Array, ratio: int) -> Audit:
        """On two grids. What a finer grid won't remove is Z's and R's."""
        residual = np.sqrt(np.clip((ratio * fine - coarse) / (ratio - 1), fine / 3, fine))
        shaken = sampler(AUDIT, half, x, errors=(y_error, residual))
        martingale = np.sqrt(shaken.variation.mean(0) + residual**2)
        bias = SAFETY * np.abs(shaken.curvature.mean(1)).sum(0)
        return Audit(y_error, clear, residual, martingale, bias, float(shaken.tilt.mean()))

    middle, fine = ladder.variances[[MIDDLE, FINE]]
    found = from_variances(middle, fine, 2)
    doubtful = (found.bias > harmless) | (found.residual > GOOD_EXPOSURES * found.martingale)
    if doubtful.any() and (middle > GRID_NOISE * fine).any():
        # The grid's own noise hides how good Z and R are, and looking closer is cheap.
        firsts = range(AUDIT, AUDIT + ladder.paths, sampler.batch)
        values = mapper(lambda first: sampler(first, finest, start).value, firsts)
        found = from_variances(fine, np.concatenate(list(values)).var(0), closer)
    if sampler.policy.tails:
        # A few paths with large weights make up the variance, and say little about the functions.
        batch = sampler(AUDIT, finest, start)
        errors = np.abs(batch.value - np.median(batch.value, 0))
        sizes = np.sqrt(batch.variation + errors**2)
        found = found._replace(residual=errors.mean(0), martingale=sizes.mean(0))
    if not np.isfinite(found.bias + y_error).all():
        raise DivergenceError("The learned solution gave paths that were not finite.")
    return found


def _value_error(
    sampler: ValueSampler, ladder: Ladder, mapper: Mapper, start: Array | None
) -> tuple[Array, Array]:
    """Two continuations from a state share the value block's error there, and no more."""
    policy, batch, grid = sampler.policy, sampler.batch, ladder.grids[0].split(4)

    def products(index: int) -> Array:
        stop, first = grid.steps * (1 + 2 * (index % 2)) // 4, AUDIT + (1 + 3 * index) * batch
        reached = sampler(first, grid, start, (0, stop))
        x = reached.x
        state = [tf.constant(v, policy.dtype) for v in (np.full((batch, 1), grid.nodes[stop]), x)]
        a, b = (sampler(first + k * batch, grid, x, (stop, grid.steps)) for k in (1, 2))
        learned = a.start if sampler.reads_value else policy.value(*state).numpy()
        unit = lenient = policy.envelope(*state).numpy()
        if policy.tails:
            moved = tf.math.divide_no_nan(learned - policy.y0, policy.scales.y_std).numpy()
            lenient = np.hypot(unit, AFTER_EVENT * moved)
        shared = np.where(reached.running[:, None], (a.value - learned) * (b.value - learned), 0)
        return shared / np.square([unit, lenient], dtype=float)

    found = np.concatenate(list(mapper(products, range(2 * ladder.paths // batch))), 1)
    mean, noise = found.mean(1), found.std(1) / np.sqrt(found.shape[1])
    return np.sqrt(np.abs(mean[0]) + noise[0]), np.sqrt(np.maximum(mean[1] - 2 * noise[1], 0))
