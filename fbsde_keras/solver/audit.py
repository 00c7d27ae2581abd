"""How wrong the learned Y, Z and R still are, and what that can do to Y0."""

from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.scheme.noise import AUDIT
from fbsde_keras.solver.ladder import Ladder, Mapper
from fbsde_keras.solver.sampling import Sampler

SAFETY = 2.0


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


def audit(sampler: Sampler, ladder: Ladder, mapper: Mapper, harmless: Array) -> Audit:
    """Measures the errors, then feeds errors of that size to the effective driver.

    A bias below `harmless` [n] is not worth a closer look.
    """
    equation = sampler.equation
    zero = np.zeros(equation.n)
    if not sampler.reads or equation.learns_control:  # The equation that was sampled is linear.
        return Audit(zero, zero, 0.0)
    steps, batch = 4 * ladder.base, sampler.batch

    def products(index: int) -> Array:
        """Two continuations from a state share the value block's error there, and no more."""
        stop, first = steps * (1 + 2 * (index % 2)) // 4, AUDIT + (1 + 3 * index) * batch
        x = sampler(first, steps, span=(0, stop)).x
        a, b = (sampler(first + k * batch, steps, 1, x, (stop, steps)).correction for k in (1, 2))
        return a * b

    y_error = zero
    if "y" in sampler.reads:
        found = np.concatenate(list(mapper(products, range(2 * ladder.paths // batch))))
        y_error = np.sqrt(np.abs(found.mean(0)) + found.std(0) / np.sqrt(len(found)))

    def effect(coarse: Array, fine: Array, ratio: int) -> tuple[Array, float]:
        """From the variance on two grids. What a finer grid won't remove is Z's and R's."""
        residual = np.sqrt(np.clip((ratio * fine - coarse) / (ratio - 1), fine / 3, fine))
        shaken = sampler(AUDIT, steps // 2, errors=(y_error, residual))
        return SAFETY * np.abs(shaken.curvature.mean(1)).sum(0), float(shaken.tilt.mean())

    middle, fine = ladder.variances[3:]
    bias, tilt = effect(middle, fine, 2)
    if (bias > harmless).any() and (middle > 1.4 * fine).any():
        # The grid's own noise hides how good Z and R are, and looking closer is cheap.
        firsts = range(AUDIT, AUDIT + ladder.paths, batch)
        finest = mapper(lambda first: sampler(first, 4 * steps, 1, equation.x0).value, firsts)
        bias, tilt = effect(fine, np.concatenate(list(finest)).var(0), 4)
    if not np.isfinite(bias + y_error).all():
        raise DivergenceError("The learned solution gave paths that were not finite.")
    return Audit(y_error, bias, tilt)
