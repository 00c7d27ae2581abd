"""The article's example, and a twin of it whose Z and R are unique."""

import numpy as np
from keras import ops

from fbsde_keras.errors import Array, whole
from fbsde_keras.problem.statement import FBSDE, Jumps
from fbsde_keras.problems.reference import diagonal, known, total


def exponential(d: int = 2, rate: float = 5.0, horizon: float = 1.0, x0: float = 1.0) -> FBSDE:
    """The article's fully coupled example. Y = exp(X) for any Z and R, so it tests Y0 alone."""
    d = whole("d", d)
    problem = FBSDE(
        x0=np.full(d, x0),
        horizon=horizon,
        diffusion=lambda s: s.z * ops.exp(-s.x)[..., None],
        jumps=Jumps(
            np.full(d, rate),
            lambda s, w: ops.log1p(s.r * ops.exp(-s.x)[..., None]),
            compensated=False,
        ),
        driver=lambda s: -(total(s.z**2)[..., 0] * ops.exp(-s.x) / 2 + rate * total(s.r)[..., 0]),
        terminal=ops.exp,
    )
    return known(problem, y=lambda t, x: np.exp(x))


def exponential_twin(
    d: int = 2, rate: float = 5.0, horizon: float = 1.0, vol: float = 0.3, jump: float = -0.1
) -> FBSDE:
    """E exp(X_T) by component, for a Brownian motion with raw jumps of one size."""
    d = whole("d", d)

    def y(t: float, x: Array) -> Array:
        return np.exp(x + (vol**2 / 2 + rate * np.expm1(jump)) * (horizon - t))

    jumps = Jumps(np.full(d, rate), jump, compensated=False)
    return known(
        FBSDE(np.ones(d), horizon, diffusion=vol, jumps=jumps, terminal=ops.exp),
        y=y,
        z=lambda t, x: diagonal(vol * y(t, x)),
        r=lambda t, x, w=None: diagonal(np.expm1(jump) * y(t, x)),
    )
