"""Problems whose forward dynamics read the solution, or that defeat the plain method."""

from typing import Any

import numpy as np
from keras import ops
from scipy import special

from fbsde_keras.errors import Array, positive, whole
from fbsde_keras.problem.statement import FBSDE
from fbsde_keras.problems.reference import known, total


def coupled_sine(x0: float = 1.0, horizon: float = 0.1) -> FBSDE:
    """Drift and diffusion that both read Y and Z (after Ji, Peng, Peng and Zhang)."""

    def drift(s: Any) -> Any:
        return -ops.sin(2 * (s.t + s.x)) * (s.y**2 + s.z[:, 0]) / 4

    def diffusion(s: Any) -> Any:
        return ops.cos(s.t + s.x) * (s.y * ops.sin(s.t + s.x) + s.z[:, 0] + 1) / 2

    def driver(s: Any) -> Any:
        return s.y * s.z[:, 0] - ops.cos(s.t + s.x)

    return known(
        FBSDE(x0, horizon, drift, diffusion, None, driver, lambda x: ops.sin(horizon + x)),
        y=lambda t, x: np.sin(t + x),
        z=lambda t, x: np.cos(t + x)[..., None] ** 2,
    )


def coupled_volatility(d: int = 100, coupling: float = 0.3, horizon: float = 1.0) -> FBSDE:
    """A volatility proportional to Y (after Bender and Zhang)."""

    def terminal(x: Any) -> Any:
        return 0.1 * total(ops.sin(x))

    def driver(s: Any) -> Any:
        return coupling**2 / 2 * ops.exp(0.3 * (s.t - horizon)) * terminal(s.x) ** 3 - 0.1 * s.y

    def y(t: float, x: Array) -> Array:
        return 0.1 * np.exp(0.1 * (t - horizon)) * np.sin(x).sum(1, keepdims=True)

    def z(t: float, x: Array) -> Array:
        return (0.1 * coupling * np.exp(0.1 * (t - horizon)) * y(t, x) * np.cos(x))[:, None]

    x0 = np.full(whole("d", d), np.pi / 2)
    problem = FBSDE(x0, horizon, None, lambda s: coupling * s.y, None, driver, terminal)
    return known(problem, y=y, z=z)


def controlled_brownian(strength: float = 2.0, vol: float = 0.25, horizon: float = 0.5) -> FBSDE:
    """Two particles steered apart by Z (after arXiv 2503.13193). A small loss can be far off."""
    power = positive("strength", strength) / positive("vol", vol)
    problem = FBSDE(
        x0=[-0.1, 0.1],
        horizon=horizon,
        drift=lambda s: -strength * s.z[:, 0],
        diffusion=vol,
        driver=lambda s: power * total(s.z[:, 0] ** 2) / 2,
        terminal=lambda x: -ops.abs(x[:, 0] - x[:, 1]),
    )

    def sides(t: float, x: Array) -> Array:
        """By the Cole-Hopf transform: log E[exp(power |gap|)] over each sign of the last gap."""
        gap = (x[:, :1] - x[:, 1:]) * np.array([1, -1])
        variance = 2 * vol**2 * max(horizon - t, 1e-12)
        tail = special.log_ndtr((gap + power * variance) / np.sqrt(variance))
        return power * gap + power**2 * variance / 2 + tail

    def z(t: float, x: Array) -> Array:
        return (vol * np.tanh(np.diff(sides(t, x)) / 2) * np.array([1, -1]))[:, None]

    return known(
        problem, y=lambda t, x: -special.logsumexp(sides(t, x), 1, None, True) / power, z=z
    )


def long_horizon(horizon: float = 2.0) -> FBSDE:
    """A driver so steep that a simulated Y runs away (Hure, Pham and Warin)."""

    def driver(s: Any) -> Any:
        level, cos, sin = ops.exp((horizon - s.t) / 2), ops.cos(s.x), ops.sin(s.x)
        return (
            level * (cos + 0.2 * sin) + ((s.y * s.z[:, 0]) ** 2 - (level**2 * sin * cos) ** 2) / 2
        )

    return known(
        FBSDE(1.0, horizon, 0.2, 1.0, None, driver, ops.cos),
        y=lambda t, x: np.exp((horizon - t) / 2) * np.cos(x),
        z=lambda t, x: -np.exp((horizon - t) / 2) * np.sin(x)[..., None],
    )
