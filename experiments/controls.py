"""Control problems with exact answers, and families of them that `make validate` draws from.

As in `families`, each family takes a generator and the unit of money.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, special

import fbsde_keras as fk
from experiments.families import Random, log_uniform
from fbsde_keras import problems
from fbsde_keras.errors import Array
from fbsde_keras.problems.reference import known

CELLS = 1000  # On each side.


def steering(
    reward: Callable[[Any], Any], vol: float, unit: float = 1.0, step: float = 0.0
) -> fk.Control:
    """dX = u dt + vol dW from 0, at the cost u^2 / 2. The value is vol^2 log E exp(G / vol^2)."""
    problem = fk.Control(
        x0=0,
        horizon=1,
        controls=1,
        drift=lambda s: s.u,
        diffusion=vol,
        reward=lambda s: -unit * s.u**2 / 2,
        terminal_reward=lambda x: unit * reward(x),
    )

    def value_and_push(t: float, x: Array) -> tuple[Array, Array]:
        """The midpoint rule, as far as noise and a push of 5 can take X, with a cut at `step`."""
        left = max(1 - t, 1e-12)
        cell = (8 * vol * left**0.5 + 5 * left) / CELLS
        moves = (np.arange(-CELLS, CELLS) + 0.5) * cell + (step - x) % cell
        scores = (np.asarray(reward(x + moves), float) - moves**2 / (2 * left)) / vol**2
        value = vol**2 * special.logsumexp(scores, 1, cell / (vol * np.sqrt(2 * np.pi * left)))
        return unit * value, (special.softmax(scores, 1) * moves).sum(1, keepdims=True) / left

    return known(
        problem,
        y=lambda t, x: unit * value_and_push(t, x)[1],
        u=lambda t, x: value_and_push(t, x)[1],
        value=lambda t, x: value_and_push(t, x)[0],
        objective=value_and_push(0, np.zeros((1, 1)))[0].item(),
    )


def flat_start() -> fk.Control:
    return steering(lambda x: 3 * ops.relu(x - 1), 0.15)


def two_peaks() -> fk.Control:
    return steering(
        lambda x: 0.3 * ops.exp(-2 * (x + 0.5) ** 2) + 4 * ops.exp(-4 * (x - 2) ** 2), 0.2
    )


def narrow_peak() -> fk.Control:
    """A constant control earns less than nothing on the far peak. The best gives it up at times."""
    return steering(lambda x: 0.2 * ops.exp(-(x**2)) + 3 * ops.exp(-8 * (x - 2) ** 2), 0.35)


def slope_and_step() -> fk.Control:
    return steering(lambda x: 0.2 * x + ops.where(x > 0.5, 1.0, 0.0), 0.5, step=0.5)


def lone_step() -> fk.Control:
    return steering(lambda x: ops.where(x > 0, 1.0, 0.0), 1)


def far_peak(random: Random, unit: float) -> fk.Control:
    """A low peak beside the start, and a higher one on the other side."""
    side, place, width = (
        random.choice([-1.0, 1.0]),
        random.uniform(1, 2.5),
        random.uniform(0.2, 0.7),
    )
    near, far = random.uniform(0.1, 0.4), place**2 / 2 + random.uniform(0.8, 2)

    def reward(x: Any) -> Any:
        x = float(side) * x
        return near * ops.exp(-2 * (x + 0.5) ** 2) + far * ops.exp(-(((x - place) / width) ** 2))

    return steering(reward, random.uniform(0.15, 0.4), unit)


def quotes(random: Random, unit: float) -> fk.Control:
    """A market maker, whose quotes are in the unit of money."""
    rate, decay = log_uniform(random, 5, 80), random.uniform(0.8, 3) / unit
    risks = unit * log_uniform(random, 0.05, 1), unit * random.uniform(0, 0.3)
    return problems.market_maker(1, rate, decay, *risks, horizon=random.uniform(0.3, 1.5))


def ruin(random: Random, unit: float) -> fk.Control:
    income, vol, most = (unit * random.uniform(*ends) for ends in ((0.2, 0.8), (0.4, 1), (0.9, 2)))
    start, horizon = unit * random.uniform(0.4, 1.5), random.uniform(0.5, 3)
    return problems.dividends(start, horizon, income, vol, most, random.uniform(0.02, 0.2))


def liquidation(random: Random, unit: float) -> fk.Control:
    """A terminal penalty of ten to a hundred thousand times the running cost."""
    impact, horizon = unit * log_uniform(random, 0.003, 0.1), random.uniform(0.3, 2)
    risk, last = impact * log_uniform(random, 0.3, 10), impact * log_uniform(random, 10, 1e5)
    market = random.uniform(0.5, 2), unit * random.uniform(20, 100), unit * random.uniform(0.1, 0.6)
    return problems.execution(*market, impact, risk, last, horizon)


def rebalanced(random: Random, unit: float) -> fk.Control:
    """A quadratic cost with a fee and a haircut on a date, and a jump rate that reads X.

    X has jumps of mean zero at the rate `rate` + `crowding` x^2.
    """
    date, fee, kept = random.uniform(0.2, 0.8), random.uniform(0.2, 1), random.uniform(0.4, 1.3)
    vol, rate, crowding = random.uniform(0.2, 0.6), random.uniform(0.5, 2), random.uniform(0, 1)
    marks, x0 = random.uniform(0.1, 0.4) * np.array([-1, 1]), random.uniform(0.5, 1.5)
    problem = fk.Control(
        x0=x0,
        horizon=1,
        controls=1,
        drift=lambda s: s.u,
        diffusion=vol,
        jumps=fk.Jumps(lambda s: rate + crowding * s.x**2, lambda s, w: w, marks),
        reward=lambda s: -unit * s.u**2 / 2,
        terminal_reward=lambda x: -unit * x**2 / 2,
        events=[
            fk.Payment(date, lambda s: -unit * fee * s.x**2 / 2),
            fk.Reset(date, lambda s: kept * s.x),
        ],
    )

    def back(span: tuple[float, float], last: Any) -> Any:
        """The cost is P x^2 / 2 + c."""

        def change(_: float, v: Array) -> list[float]:
            jumping = v[0] * marks[1] ** 2
            return [v[0] ** 2 - crowding * jumping, -(v[0] * vol**2 + rate * jumping) / 2]

        return integrate.solve_ivp(change, span, last, dense_output=True, rtol=1e-10).sol

    late = back((1, date), [1, 0])
    early = back((date, 0), late(date) * [kept**2, 1] + [fee, 0])

    def u(t: float, x: Array) -> Array:
        """On the date, X is that before the haircut, and u that after it."""
        return -x * (early(t)[0] if t < date else late(t)[0] * (kept if t == date else 1))

    objective = -unit * early(0) @ [x0**2 / 2, 1]
    return known(problem, lambda: -unit * early(0)[0] * x0, u=u, objective=objective)


FAMILIES: list[Callable[[Random, float], fk.Control]] = [
    far_peak,
    quotes,
    ruin,
    rebalanced,
    liquidation,
]
