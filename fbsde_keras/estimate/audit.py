"""How wrong the learned Y, Z and R still are, and what that can do to Y0."""

from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.ladder import FINE, MIDDLE, Ladder, Mapper
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.simulate.noise import AUDIT

SAFETY = 2.0  # The errors' sizes are measured, but their directions are only drawn at random.
GRID_NOISE = 1.4  # A variance that falls this much on twice the steps is mostly the grid's.


class Audit(NamedTuple):
    """Findings, [n] each.

    Attributes:
        y_error: The value block's root mean squared error along paths.
        bias: A bound on the second-order effect on Y0 of the errors in Y, Z and R.
        tilt: The mean of the integral of the squared drift that `Sensitivity.tilt` gives W.
    """

    y_error: Array
    bias: Array
    tilt: float


def audit(sampler: ValueSampler, ladder: Ladder, mapper: Mapper, harmless: Array) -> Audit:
    """Measures the errors, then feeds errors of that size to the effective driver.

    A bias below `harmless` [n] is not worth a closer look.
    """
    equation = sampler.equation
    zero = np.zeros(equation.n)
    if not sampler.audited:
        return Audit(zero, zero, 0.0)
    half, grid, finest = (ladder.grids[0].split(parts) for parts in (2, 4, 16))
    steps, batch = grid.steps, sampler.batch

    def products(index: int) -> Array:
        """Two continuations from a state share the value block's error there, and no more."""
        stop, first = steps * (1 + 2 * (index % 2)) // 4, AUDIT + (1 + 3 * index) * batch
        x = sampler(first, grid, span=(0, stop)).x
        a, b = (sampler(first + k * batch, grid, x, (stop, steps)).correction for k in (1, 2))
        return a * b

    y_error = zero
    if "y" in equation.reads:
        found = np.concatenate(list(mapper(products, range(2 * ladder.paths // batch))))
        y_error = np.sqrt(np.abs(found.mean(0)) + found.std(0) / np.sqrt(len(found)))

    def effect(coarse: Array, fine: Array, ratio: int) -> tuple[Array, float]:
        """From the variance on two grids. What a finer grid won't remove is Z's and R's."""
        residual = np.sqrt(np.clip((ratio * fine - coarse) / (ratio - 1), fine / 3, fine))
        shaken = sampler(AUDIT, half, errors=(y_error, residual))
        return SAFETY * np.abs(shaken.curvature.mean(1)).sum(0), float(shaken.tilt.mean())

    middle, fine = ladder.variances[[MIDDLE, FINE]]
    bias, tilt = effect(middle, fine, 2)
    if (bias > harmless).any() and (middle > GRID_NOISE * fine).any():
        # The grid's own noise hides how good Z and R are, and looking closer is cheap.
        firsts = range(AUDIT, AUDIT + ladder.paths, batch)
        values = mapper(lambda first: sampler(first, finest, equation.x0).value, firsts)
        bias, tilt = effect(fine, np.concatenate(list(values)).var(0), 4)
    if not np.isfinite(bias + y_error).all():
        raise DivergenceError("The learned solution gave paths that were not finite.")
    return Audit(y_error, bias, tilt)
