"""High-dimensional problems without jumps, from E, Han and Jentzen (2017 and 2018)."""

from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, sparse, special, stats

from fbsde_keras.errors import Array, positive, whole
from fbsde_keras.problem.statement import FBSDE
from fbsde_keras.problems.reference import known, total


def hjb(d: int = 100, strength: float = 1.0, horizon: float = 1.0) -> FBSDE:
    """A Hamilton-Jacobi-Bellman equation, quadratic in Z."""
    d, strength = whole("d", d), positive("strength", strength)
    problem = FBSDE(
        x0=np.zeros(d),
        horizon=horizon,
        diffusion=np.sqrt(2),
        driver=lambda s: -strength * total(s.z[:, 0] ** 2) / 2,
        terminal=lambda x: ops.log((1 + total(x**2)) / 2),
    )

    def y0() -> float:
        """By the Cole-Hopf transform, as an integral over the logarithm of a chi-square."""
        logs, step = np.linspace(-60, np.log(20 * d + 200), 200_001, retstep=True)
        g = np.log(0.5 + horizon * np.exp(logs))
        density = stats.chi2.logpdf(np.exp(logs), d) + logs
        return -special.logsumexp(density - strength * g, b=step) / strength

    return known(problem, y0)


def allen_cahn(d: int = 100, horizon: float = 0.3) -> FBSDE:
    """The Allen-Cahn equation, cubic in Y."""
    d = whole("d", d)
    problem = FBSDE(
        x0=np.zeros(d),
        horizon=horizon,
        diffusion=np.sqrt(2),
        driver=lambda s: s.y - s.y**3,
        terminal=lambda x: 1 / (2 + 0.4 * total(x**2)),
    )

    def y0() -> float:
        """In q = |x|^2 the equation is u' = 4 q u_qq + 2 d u_q + u - u^3."""
        q, h = np.linspace(0, horizon * (8 * d + 200), 8001, retstep=True)
        bend, slide = 4 * q / h**2, d / h
        matrix = sparse.diags([bend[1:] - slide, -2 * bend, bend[:-1] + slide], [-1, 0, 1]).tolil()
        matrix[0, :3], matrix[-1] = slide * np.array([-3, 4, -1]), 0
        matrix = matrix.tocsc()
        return integrate.solve_ivp(
            lambda _, u: matrix @ u + u - u**3,
            (0, horizon),
            1 / (2 + 0.4 * q),
            "Radau",
            [horizon],
            jac=lambda _, u: matrix + sparse.diags(1 - 3 * u**2),
            rtol=1e-8,
            atol=1e-11,
        ).y[0, 0]

    return known(problem, y0)


def default_risk(d: int = 100) -> FBSDE:
    """A claim on the worst of d assets, whose issuer's default rate falls with its value."""
    problem = FBSDE(
        x0=np.full(whole("d", d), 100.0),
        horizon=1.0,
        drift=lambda s: 0.02 * s.x,
        diffusion=lambda s: 0.2 * s.x,
        driver=lambda s: -(ops.clip(0.2 - 0.009 * (s.y - 50), 0.02, 0.2) / 3 + 0.02) * s.y,
        terminal=lambda x: ops.min(x, axis=-1),
    )
    return known(problem, lambda: 57.3 if d == 100 else None, accuracy=5e-4)


def different_rates(d: int = 100) -> FBSDE:
    """A call spread on the best of d assets, with borrowing dearer than lending."""

    def driver(s: Any) -> Any:
        invested = total(s.z[:, 0]) / 0.2
        return -0.04 * s.y - 0.02 * invested + 0.02 * ops.relu(invested - s.y)

    def terminal(x: Any) -> Any:
        best = ops.max(x, axis=-1)
        return ops.relu(best - 120) - 2 * ops.relu(best - 150)

    x0 = np.full(whole("d", d), 100.0)
    problem = FBSDE(x0, 0.5, lambda s: 0.06 * s.x, lambda s: 0.2 * s.x, None, driver, terminal)
    # The usual 21.299 lies above the upper bound that experiments/rate_bounds.py computes.
    return known(problem, lambda: 21.18 if d == 100 else None, accuracy=1e-3)


def burgers(d: int = 50, horizon: float = 0.2) -> FBSDE:
    """A Burgers-type equation, with the product of Y and Z in its driver."""
    d = whole("d", d)
    problem = FBSDE(
        x0=np.zeros(d),
        horizon=horizon,
        diffusion=d,
        driver=lambda s: (s.y - (2 + d) / (2 * d)) * total(s.z[:, 0]),
        terminal=lambda x: ops.sigmoid(horizon + total(x) / d),
    )

    def y(t: float, x: Array) -> Array:
        return special.expit(t + x.mean(1, keepdims=True))

    return known(problem, y=y, z=lambda t, x: (y(t, x) * (1 - y(t, x)) * np.ones(d))[:, None])


def quadratic_gradient(d: int = 100, horizon: float = 1.0) -> FBSDE:
    """A driver quadratic in Z, with a source term that makes the solution explicit."""
    d = whole("d", d)

    def driver(s: Any) -> Any:
        square = total(s.x**2) / d
        q = horizon - s.t + square
        inner = 0.4 * q**-0.6
        first = ops.cos(q**0.4) * inner
        second = -ops.sin(q**0.4) * inner**2 - 0.6 * first / q
        # The terms in `first` alone, from u_t and half the Laplacian, cancel.
        return total(s.z[:, 0] ** 2) - (4 * first**2 + 2 * second) * square / d

    def angle(t: float, x: Array) -> Array:
        return (horizon - t + (x**2).mean(1, keepdims=True)) ** 0.4

    def z(t: float, x: Array) -> Array:
        return (0.8 * np.cos(angle(t, x)) * angle(t, x) ** -1.5 * x / d)[:, None]

    problem = FBSDE(
        np.zeros(d), horizon, None, 1.0, None, driver, lambda x: ops.sin((total(x**2) / d) ** 0.4)
    )
    return known(problem, y=lambda t, x: np.sin(angle(t, x)), z=z)


def reaction_diffusion(d: int = 100, horizon: float = 1.0) -> FBSDE:
    """An oscillating solution, with a driver that grows with any error in Y."""
    root = float(np.sqrt(whole("d", d)))

    def driver(s: Any) -> Any:
        exact = 1.6 + ops.sin(total(s.x) / root) * ops.exp((s.t - horizon) / 2)
        return ops.minimum((s.y - exact) ** 2, 1.0)

    def wave(t: float, x: Array) -> Array:
        return np.exp(1j * x.sum(1, keepdims=True) / root + (t - horizon) / 2)

    return known(
        FBSDE(
            np.zeros(d), horizon, None, 1.0, None, driver, lambda x: 1.6 + ops.sin(total(x) / root)
        ),
        y=lambda t, x: 1.6 + wave(t, x).imag,
        z=lambda t, x: (wave(t, x).real * np.ones(d) / root)[:, None],
    )
