"""Whether a control problem is smooth enough for Pontryagin's adjoint."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

# The search for a step: lines from x0, of lengths up to these times its size, each cut into cells.
LINES, LENGTHS, CELLS, ZOOMS = 64, (0.1, 1, 10, 1e2, 1e3, 1e4, 1e6, 3), 48, 3
STANDS_OUT = 20  # A cell's change over the next largest. At a kink or a root it is under 3.
KINKS = ("Relu", "Abs", "Maximum", "Minimum", "Max", "Min", "SelectV2")
MOST_FALL = 0.8  # Of x0. A kink nearer to zero only guards a logarithm or a power.


def moves_rates(problem: Captured) -> bool:
    return any(jumps.rate.reads - {"t"} for jumps in problem.jumps)


def is_smooth(equation: Adjoint) -> bool:
    with np.errstate(all="ignore"):
        return not (_has_step(equation) or _steers_noise_at_a_kink(equation))


def _has_step(equation: Adjoint) -> bool:
    """Whether a coefficient jumps along components that move continuously. Flags don't count."""
    terms = [term for name, term in equation.terms.items() if name != "argmax"]
    if not (switching := [term for term in terms if term.graph.switches_on("x")]):
        return False
    probes = equation.probes(LINES)
    noisy = np.asarray(equation.diffusion(probes).variance() != 0).any(0)
    moving = np.ravel(noisy | np.asarray(equation.drift(probes) != 0).any(0))
    moving |= any("u" in jumps.size.reads for jumps in equation.problem.jumps)
    moving[list(equation.structure.timers)] = False
    ways = np.random.RandomState(0).normal(size=(LINES, equation.d)) * moving
    ways *= np.resize(LENGTHS, LINES)[:, None] * np.where(equation.x0 == 0, 1, equation.x0)
    functions = (functools.partial(equation.evaluate, term) for term in switching)
    return any(_jumps_along(equation, function, ways) for function in functions)


def _steers_noise_at_a_kink(equation: Adjoint) -> bool:
    """The adjoint then has a step, whose slope sets the best u, as with uncertain volatility."""
    kinked = equation.terms["terminal_reward"].graph.applies_to("x", KINKS)
    if not (kinked and "u" in equation.terms["diffusion"].reads):
        return False
    probes, x0 = equation.probes(LINES), equation.x0
    at_start = probes._replace(x=0 * probes.x + x0)
    spread = np.sqrt(equation.diffusion(at_start).variance() * equation.horizon)
    ways = 2 * spread * np.random.RandomState(0).normal(size=(LINES, equation.d))
    ways = np.where(ways * x0 < -MOST_FALL * x0**2, -MOST_FALL * x0, ways)
    return _jumps_along(equation, lambda point: equation.terminal(point.x), ways)


def _jumps_along(equation: Adjoint, function: Callable[[Point], Tensor], ways: Array) -> bool:
    """Zooms in on the cell of each line that bends most."""
    point = equation.probes(LINES).rows(np.repeat(np.arange(LINES), CELLS + 1))
    low, length = np.zeros(LINES), 1.0
    for _ in range(ZOOMS):
        places = low[:, None] + length * np.linspace(0, 1, CELLS + 1)
        x = (equation.x0 + places[..., None] * ways[:, None]).reshape(-1, equation.d)
        values = function(point._replace(x=tf.constant(x, equation.dtype)))
        values = values.numpy().reshape(LINES, CELLS + 1, -1).astype(float)
        changes = np.diff(values, axis=1)
        unusual = np.nan_to_num(np.abs(changes - np.median(changes, 1, keepdims=True)).max(2))
        length /= CELLS
        low = low + unusual.argmax(1) * length
    second, largest = np.sort(unusual)[:, -2:].T
    rounding = 100 * np.finfo(equation.dtype).eps * np.abs(values).max((1, 2))
    return bool((largest > STANDS_OUT * second + rounding).any())
