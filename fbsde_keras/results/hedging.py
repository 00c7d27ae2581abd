"""A backtest of the minimum-variance hedge."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array, brief, vector
from fbsde_keras.problem.equation import Equation
from fbsde_keras.results.paths import gather
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.endpoints import Endpoints
from fbsde_keras.serving.hedge import least_variance
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import Grid, Steps
from fbsde_keras.simulate.life import Life
from fbsde_keras.simulate.noise import SIMULATION
from fbsde_keras.simulate.rollout import Choice, Step, rollout


class Backtest(NamedTuple):
    """Wealth less the payoff at the end, [paths, n], under three ways to trade the same paths."""

    hedge: Array
    delta: Array
    unhedged: Array


def components(equation: Equation, traded: Any) -> Array:
    """1 for each traded component and 0 for the others, [d]; by default all are traded."""
    indices = np.arange(equation.d) if traded is None else vector("traded", traded)
    if not np.isin(indices, np.arange(equation.d)).all():
        raise ValueError(
            f"traded must list components of X, from 0 to {equation.d - 1}; got {brief(traded)}."
        )
    return np.isin(np.arange(equation.d), indices).astype(equation.dtype)


def backtest(endpoints: Endpoints, mask: Array, paths: int, seed: int, grid: Grid) -> Backtest:
    """Wealth starts at Y0, is financed as the driver says, and gains holdings . (dX - drift dt).

    It pays what the events do, with `Exercise` by the learned rule.
    """
    equation, policy = endpoints.equation, endpoints.policy

    def run(numbers: Tensor, seed: Tensor, *fed: Tensor) -> dict[str, Tensor]:
        scheme = Scheme(equation, seed, SIMULATION + numbers, Steps(*fed))

        def choose(moment: Moment, x: Tensor, _: Any) -> Choice:
            return policy.choice(moment, x)

        def observe(step: Step, state: tuple[list[Tensor], Any]) -> tuple[list[Tensor], Any]:
            (accounts, life), point = state, step.choice.point
            dt = step.increments.duration(step.moment.dt)
            delta = endpoints.slope(step.moment.t, point.x) * mask
            move = (step.x_after - point.x - equation.mean_drift(point) * dt)[:, None]
            holdings = least_variance(equation, point, mask), delta, tf.zeros_like(delta)
            gains, accruing = [tf.reduce_sum(held * move, 2) for held in holdings], dt
            if step.passage:
                before, life = life, life.through(equation, step.passage, point.y)
                paid = before.worth(life.y) - life.worth(point.y)
                accounts, gains = (
                    [wealth - paid for wealth in accounts],
                    list(map(life.worth, gains)),
                )
                accruing = dt * tf.cast(tf.reduce_any(life.held != 0, 2), dt.dtype)
            return [
                wealth - equation.driver(point._replace(y=wealth)) * accruing + gain
                for wealth, gain in zip(accounts, gains, strict=True)
            ], life

        price = tf.tile(policy.y0[None], [scheme.batch, 1])
        life = Life.at_start(equation, scheme.batch) if equation.contract else ()
        end = rollout(scheme, choose, observe, ([price] * 3, life), x0=equation.start.tensor)
        accounts, life = end.state
        left = [wealth - (life.worth(end.payoff) if life else end.payoff) for wealth in accounts]
        return {**dict(zip(Backtest._fields, left, strict=True)), "fault": end.fault}

    program, floats = Compiled(run, equation.data, policy.weights), 3 * equation.n
    return Backtest(
        **gather(
            lambda *both: program(*both, *grid.fed),
            paths,
            seed,
            endpoints.chunk,
            floats,
            equation.dtype,
        )
    )
