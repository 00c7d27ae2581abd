"""Options under curves of interest and volatility, with Black and Scholes's answers."""

from typing import Any

import numpy as np
from keras import ops
from scipy import stats

import fbsde_keras as fk
from fbsde_keras.problems.reference import known

PILLARS = [0, 1 / 12, 0.25, 0.5, 1, 2, 3]
RATES = [0.03, 0.032, 0.035, 0.037, 0.04, 0.038, 0.036]
VOLS = [0.28, 0.26, 0.24, 0.22, 0.21, 0.2, 0.2]


def with_reference(
    problem: fk.FBSDE, starts: Any, vols: Any, rates: Any = 0.0, sign: int = 1
) -> Any:
    """For an at-the-money call, or a put at `sign` -1, under values that hold from `starts` on."""
    starts, vols, rates = np.broadcast_arrays(starts, vols, rates)
    ends, strike = np.append(starts[1:], problem.horizon), np.asarray(problem.x0)[0]

    def price_and_z(t: float, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, x = np.maximum(ends - np.maximum(starts, t), 0), np.maximum(x[:, :1], 1e-300)
        spread, cash = np.sqrt(left @ vols**2) + 1e-12, strike * np.exp(-left @ rates)
        upper = np.log(x / cash) / spread + spread / 2
        delta = sign * stats.norm.cdf(sign * upper)
        # A node on a date may be a rounding short of it.
        vol = vols[np.searchsorted(starts, t + 1e-6 * problem.horizon) - 1]
        return x * delta - sign * cash * stats.norm.cdf(sign * (upper - spread)), vol * x * delta

    return known(
        problem, y=lambda t, x: price_and_z(t, x)[0], z=lambda t, x: price_and_z(t, x)[1][..., None]
    )


def stepped_call(starts: Any, vols: Any, x0: float = 1.0, horizon: float = 1.0) -> fk.FBSDE:
    vol = fk.interpolate(starts, vols, "previous")
    problem = fk.FBSDE(
        x0, horizon, diffusion=lambda s: vol(s.t) * s.x, terminal=lambda x: ops.relu(x - x0)
    )
    return with_reference(problem, starts, vols)


def pillar_put(flat: bool = False) -> fk.FBSDE:
    """A five-year put under seven-pillar curves, or under constants that give the same price."""
    shares = np.diff([*PILLARS, 5]) / 5
    mean_rate, mean_vol = float(shares @ RATES), float(np.sqrt(shares @ np.square(VOLS)))
    rate = (lambda t: mean_rate) if flat else fk.interpolate(PILLARS, RATES, "previous")
    vol = (lambda t: mean_vol) if flat else fk.interpolate(PILLARS, VOLS, "previous")
    problem = fk.FBSDE(
        x0=100,
        horizon=5,
        drift=lambda s: rate(s.t) * s.x,
        diffusion=lambda s: vol(s.t) * s.x,
        driver=lambda s: -rate(s.t) * s.y,
        terminal=lambda x: ops.relu(100 - x),
    )
    if flat:
        return with_reference(problem, [0.0], mean_vol, mean_rate, sign=-1)
    return with_reference(problem, PILLARS, VOLS, RATES, sign=-1)


def wild_day() -> fk.FBSDE:
    """A three-month call at a volatility of 0.2, but 1.5 on day 30."""
    return stepped_call([0, 30 / 365, 31 / 365], [0.2, 1.5, 0.2], horizon=0.25)


def moved_knot(draw: int, seed: int) -> fk.FBSDE:
    """A call whose volatility steps on a random date between two random levels."""
    random = np.random.default_rng([seed, draw])
    return stepped_call([0, random.uniform()], random.uniform(0.1, 0.5, 2), 100)
