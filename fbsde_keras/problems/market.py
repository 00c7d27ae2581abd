"""The market of a netting set: assets with jumps, and a Hull-White short rate on a step curve."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from fbsde_keras.errors import Array, brief, finite_array, vector
from fbsde_keras.problem.interpolate import interpolate


class Curve:
    """Numbers that are constant, or that step as a mapping {time: value from then on} says.

    Attributes:
        times: [P], from 0.
        values: [P, k].
    """

    def __init__(self, name: str, given: Any, most: int = 1) -> None:
        """It may hold `most` numbers at a time, or one."""
        pillars = dict(given) if isinstance(given, Mapping) else {0: given}
        times = vector(f"{name}'s times", list(pillars))
        if times.min() != 0:
            raise ValueError(f"{name} must have its first time at 0; got {brief(given)}.")
        values = finite_array(name, [vector(name, each) for each in pillars.values()])
        if (count := values.shape[1]) not in (1, most):
            raise ValueError(f"{name} must be one number{f' or {most}' * (most > 1)}; got {count}.")
        self.times, self.values = np.sort(times), values[np.argsort(times)]

    @property
    def is_flat(self) -> bool:
        return len(self.times) == 1

    def __call__(self, t: Any) -> Any:
        """[B, k] or [k], at times [B, 1]."""
        return (
            self.values[0] if self.is_flat else interpolate(self.times, self.values, "previous")(t)
        )

    def integral(self, t: Any, power: int = 1) -> Any:
        """Of a power of the values, from 0 to the times [B, 1]: [B, k]."""
        values = self.values**power
        past = t - self.times
        return (past + abs(past)) / 2 @ np.diff(values, axis=0, prepend=0)


class Market(NamedTuple):
    """The short rate is the forward curve's, plus a convexity term and a state that reverts to 0.

    Attributes:
        correlation: Of the assets' W, and then of the short rate's if that is random.
        jumps: The rate of each asset's own jumps, and the mean and deviation of their logarithm.
    """

    spots: Array
    vols: Curve
    correlation: Array
    forwards: Curve
    rate_vol: float
    rate_speed: float
    jumps: tuple[float, float, float]

    def short_rate(self, t: Any, state: Any) -> Any:
        if not self.rate_vol:
            return self.forwards(t)
        return self.forwards(t) + state + (self.rate_vol * self._duration(t)) ** 2 / 2

    def bond(self, t: Any, state: Any, maturities: Any, integrals: Any) -> Any:
        """The price of 1 at each maturity. `integrals` are the forward curve's up to those."""
        exponent = self.forwards.integral(t) - integrals
        if self.rate_vol:
            duration, past = self._duration(ops.relu(maturities - t)), self._duration(t)
            variance = past * (1 - self.rate_speed * past / 2)  # Of the state, over rate_vol^2.
            exponent -= duration * (state + self.rate_vol**2 / 2 * (duration * variance + past**2))
        return ops.exp(exponent)

    def log_variance(self, t: Any) -> Any:
        """Of each asset, from time 0 and without the short rate's part: [B, assets]."""
        rate, mean, deviation = self.jumps
        steady = rate * (mean**2 + deviation**2) * np.ones(len(self.spots))
        return self.vols.integral(t, 2) + t * steady

    def _duration(self, left: Any) -> Any:
        return -ops.expm1(-self.rate_speed * left) / self.rate_speed


def correlations(given: Any, assets: int, with_rate: bool) -> Array:
    """The whole matrix. Unless it is given, the short rate is independent of the assets."""
    matrix, size = finite_array("correlation", given), assets + with_rate
    if matrix.ndim == 0:
        matrix = np.where(np.eye(assets), 1, matrix)
    if with_rate and matrix.shape == (assets, assets):
        matrix = np.pad(matrix, (0, 1)) + np.diag(np.arange(size) == assets)
    square = matrix.shape == (size, size)
    valid = square and np.allclose(matrix, matrix.T) and np.allclose(np.diag(matrix), 1)
    if not (valid and (np.linalg.eigvalsh(matrix) > 1e-10).all()):
        raise ValueError(
            f"correlation must be a number, or a symmetric [{size}, {size}] matrix with a unit "
            f"diagonal, and positive definite; got {brief(given)}."
        )
    return matrix
