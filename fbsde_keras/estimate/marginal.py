"""The marginal value of a control problem whose Y is the value itself."""

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.estimate.ladder import Estimate, Ladder, on_each_grid
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.jumps import RateError

# Of X's spread. A shorter step would leave more noise, and a longer one more of Y's curvature.
STEP = 0.125
PATHS = 2048


def marginal_value(sampler: ValueSampler, like: Ladder, guess: Array) -> Estimate:
    """The gradient at x0 of the policy's Y, [d], from common paths that start either side of it.

    Each path takes a random direction, and corrects the `guess` along it. If the problem isn't
    defined around x0, the guess stands, with an infinite bar.
    """
    equation, guess = sampler.equation, guess.astype(float)
    scales = sampler.policy.scales
    # Components such as cash and stock may each range widely, and still offset each other in Y.
    by_y = float(scales.spread[0]) / (np.abs(guess) + 1e-300)
    step = STEP * np.minimum(scales.x_std.numpy(), np.where(by_y > 0, by_y, np.inf))

    def sample(first: int, grid: Grid) -> Array:
        """The gradient from one step, and from two."""
        signs = np.random.default_rng([sampler.seed, first]).choice(
            [-1, 1], (sampler.batch, equation.d)
        )
        found = []
        for move in (step * signs, 2 * step * signs):
            ahead, behind = (sampler(first, grid, equation.x0 + v).value for v in (move, -move))
            found.append(guess + ((ahead - behind) / 2 - (move @ guess)[:, None]) / move)
        return np.hstack([found[0], found[1] - found[0]])

    ladder, zero = like.of(on_each_grid(sample), sampler.batch), np.zeros(equation.d)
    try:
        ladder.add(PATHS)
    except (DivergenceError, RateError):
        return Estimate(guess, zero, zero, zero + np.inf, 0, 4 * like.base)
    found = ladder.estimate(np.zeros(2 * equation.d))
    value, sampling, bias = (np.split(each, 2) for each in found[:3])
    # The guess is far steadier than these samples, and moves only as far as they force it to.
    kept = np.clip(guess, value[0] - sampling[0], value[0] + sampling[0])
    # Twice the step has four times its bias, or at a kink twice.
    other = np.abs(value[1]) + np.abs(kept - value[0])
    return found._replace(value=kept, sampling=sampling[0], step=bias[0], other=other)


def in_rewards(equation: Bellman, gradient: Estimate, y0: Estimate) -> tuple[Estimate, Estimate]:
    """The marginal value and the value, from Y's gradient and Y."""
    at = tf.constant(y0.value)
    unit, beyond = (equation.value_slope(each).numpy() for each in (at, at + y0.error))

    def scaled(found: Estimate, value: Array, other: Array) -> Estimate:
        sampling, step, own = (part * np.abs(unit) for part in found[1:4])
        return Estimate(value, sampling, step, own + other, *found[4:])

    marginal = scaled(gradient, gradient.value * unit, np.abs(gradient.value * (beyond - unit)))
    return marginal, scaled(y0, equation.value(at).numpy(), 0 * unit)
