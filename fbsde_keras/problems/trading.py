"""Market making and execution."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, linalg

from fbsde_keras.errors import Array, positive, whole
from fbsde_keras.problem.statement import Control, Jumps
from fbsde_keras.problems.reference import known, total

MOST_CORRELATED = 2  # Assets for which the reference can hold every inventory.


def market_maker(
    d: int = 1,
    rate: float = 50.0,
    decay: float = 1.5,
    risk: float = 0.5,
    final_risk: float = 0.1,
    correlation: float = 0.0,
    horizon: float = 1.0,
) -> Control:
    """Quotes for d assets, whose inventories are X (after Cartea, Jaimungal and Penalva).

    u holds the bids' distances from the mid, and then the asks'. A quote is filled at the rate
    `rate` exp(-`decay` u), and earns its distance.
    """
    d, decay = whole("d", d), positive("decay", decay)
    covariance = correlation + (1 - correlation) * np.eye(d)

    def fills(s: Any) -> Any:
        return rate * ops.exp(-decay * s.u)

    problem = Control(
        x0=np.zeros(d),
        horizon=horizon,
        controls=2 * d,
        jumps=Jumps(fills, np.hstack([np.eye(d), -np.eye(d)]), compensated=False),
        reward=lambda s: total(fills(s) * s.u) - risk * total(s.x @ covariance * s.x),
        terminal_reward=lambda x: -final_risk * total(x**2),
    )
    if correlation and d > MOST_CORRELATED:
        return known(problem, lambda: None)
    together = d if correlation else 1
    logarithm = _inventory_system(
        rate / np.e,
        lambda q: decay * risk * (q @ covariance[:together, :together] * q).sum(1),
        lambda q: decay * final_risk * np.square(q).sum(1),
        together,
    )

    def value(t: float, x: Array) -> Array:
        return logarithm(horizon - t, x.reshape(-1, together)).reshape(len(x), -1).sum(1) / decay

    def u(t: float, x: Array) -> Array:
        moves = np.vstack([np.eye(d), -np.eye(d)])
        return 1 / decay + np.column_stack([value(t, x) - value(t, x + move) for move in moves])

    objective = value(0, np.zeros((1, d))).item()
    return known(problem, lambda: np.zeros(d), u=u, value=value, objective=objective)


def avellaneda_stoikov(
    spot: float = 100.0,
    vol: float = 2.0,
    rate: float = 140.0,
    decay: float = 1.5,
    aversion: float = 0.1,
    horizon: float = 1.0,
) -> Control:
    """Quotes under exponential utility. X is the price, the inventory and the cash.

    The reference is that of Gueant, Lehalle and Fernandez-Tapia.
    """

    def size(s: Any, w: Any) -> Any:
        sides = np.array([1, -1]) + 0 * s.u
        return ops.stack([0 * sides, sides, s.u - sides * s.x[:, :1]], 1)

    problem = Control(
        x0=[spot, 0, 0],
        horizon=horizon,
        controls=2,
        diffusion=[[vol], [0], [0]],
        jumps=Jumps(lambda s: rate * ops.exp(-decay * s.u), size, compensated=False),
        terminal_reward=lambda x: -ops.exp(-aversion * (x[:, 2] + x[:, 1] * x[:, 0])),
    )
    logarithm = _inventory_system(
        rate * (1 + aversion / decay) ** -(1 + decay / aversion),
        lambda q: decay * aversion * vol**2 / 2 * q[:, 0] ** 2,
        lambda q: 0 * q[:, 0],
        1,
    )

    def worth(t: float, q: Array) -> Array:
        return logarithm(horizon - t, q) / decay

    def value(t: float, x: Array) -> Array:
        return -np.exp(-aversion * (x[:, 2] + x[:, 1] * x[:, 0] + worth(t, x[:, 1:2])))

    def u(t: float, x: Array) -> Array:
        changes = [worth(t, x[:, 1:2]) - worth(t, x[:, 1:2] + move) for move in (1, -1)]
        return np.log1p(aversion / decay) / aversion + np.column_stack(changes)

    objective = value(0, np.array([[spot, 0, 0]])).item()
    y0 = -aversion * objective * np.array([0, spot, 1])
    return known(problem, lambda: y0, u=u, value=value, objective=objective)


def _inventory_system(
    flow: float, running: Callable[[Array], Array], final: Callable[[Array], Array], d: int
) -> Callable[[float, Array], Array]:
    """log v as a function of the time left and the inventories [B, d].

    v starts at exp(-final), and grows by `flow` times its neighbours' sum less `running` times v.
    """
    most = 40 if d == 1 else 16
    states = np.array([*itertools.product(range(-most, most + 1), repeat=d)])
    neighbours = np.abs(states[:, None] - states).sum(2) == 1
    shifted = flow * (neighbours - 2 * d * np.eye(len(states))) - np.diag(running(states))
    rates, modes = linalg.eigh(shifted)
    start = np.exp(-final(states)) @ modes

    @functools.lru_cache(8)
    def table(left: float) -> Array:
        v = modes @ (start * np.exp(rates * left))
        return np.log(np.maximum(v, 1e-300)).reshape([2 * most + 1] * d) + 2 * d * flow * left

    return lambda left, q: table(left)[*np.clip(np.round(q).astype(int) + most, 0, 2 * most).T]


def execution(
    shares: float = 1.0,
    spot: float = 100.0,
    vol: float = 0.3,
    impact: float = 0.01,
    risk: float = 0.02,
    final_impact: float = 100.0,
    horizon: float = 1.0,
) -> Control:
    """The rate at which to sell (Almgren and Chriss). X is the shares left, and the price."""
    problem = Control(
        x0=[shares, spot],
        horizon=horizon,
        controls=1,
        drift=lambda s: s.u * np.array([-1, 0]),
        diffusion=[[0], [vol]],
        reward=lambda s: s.u * (s.x[:, 1:] - impact * s.u) - risk * s.x[:, :1] ** 2,
        terminal_reward=lambda x: x[:, 0] * (x[:, 1] - final_impact * x[:, 0]),
    )
    # The value is q S - q^2 / h, with h a function of the time that is left.
    inverse = integrate.solve_ivp(
        lambda _, h: 1 / impact - risk * h**2,
        (0, horizon),
        [1 / final_impact],
        dense_output=True,
        rtol=1e-11,
        atol=1e-12,
    ).sol

    def value(t: float, x: Array) -> Array:
        return x[:, 0] * (x[:, 1] - x[:, 0] / inverse(horizon - t))

    return known(
        problem,
        y=lambda t, x: np.column_stack([x[:, 1] - 2 * x[:, 0] / inverse(horizon - t), x[:, 0]]),
        u=lambda t, x: x[:, :1] / (impact * inverse(horizon - t)),
        value=value,
        objective=value(0, np.array([[shares, spot]])).item(),
    )
