"""What a jump with a vector mark does to a problem's own functions, for fitting R's basis.

The states are fixed by the problem alone, so stored weights keep their meaning under any seed.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.marks.ridges import FITTED_ATOMS, Curves, fitted_basis
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem.captured import Captured, CapturedJumps
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.family import as_loading, for_size, over_marks
from fbsde_keras.problem.schedule import RESET
from fbsde_keras.problem.state import Point
from fbsde_keras.problem.vector_nodes import sizes_over
from fbsde_keras.runtime import Tensor, finite

STATES = 64  # Three for each function of the basis that the size doesn't take.
# How far states stray, in turn, in the spread that X has by the horizon.
REACHES = (0.3, 0.6, 1.0, 1.0, 0.6, 1.0, 2.0, 3.0)
MOST_JUMPS = 4  # That are made one by one. More are scaled up from these.


def with_fitted_bases(equation: Equation) -> Captured:
    """The problem with a basis for each family of vector marks."""
    problem = equation.problem
    with np.errstate(all="ignore"):
        states, every = _scattered(equation), []
        for jumps, own in zip(problem.jumps, problem.sizes.sources, strict=True):
            if own.law.k:
                curves = _curves(equation, jumps, own, states)
                own = own.changed(basis=fitted_basis(own.law, own.basis.size, curves))
            every.append(own)
    return dataclasses.replace(problem, sizes=problem.sizes._replace(sources=tuple(every)))


def _scattered(equation: Equation) -> Point:
    """Probes, with x where one long step from x0 or its box might take it."""
    probes, random = equation.probes(STATES), np.random.RandomState(0)
    place = random.uniform(equation.box.low, equation.box.high, (STATES, equation.d))
    point = equation.complete(probes._replace(x=tf.constant(place, equation.dtype)))
    reach = np.resize(REACHES, STATES)[:, None]
    noise = random.normal(size=(STATES, equation.m)) * reach * equation.horizon**0.5
    move = equation.drift(point) * point.t
    if equation.m:
        move += equation.diffusion(point).move(tf.constant(noise, equation.dtype))
    for jumps, own in zip(equation.problem.jumps, equation.problem.sizes.sources, strict=True):
        rate = finite(equation.evaluate(jumps.rate, point)).numpy() * own.law.mass
        # Rare jumps are made too, since Y after one may be all that matters.
        count = np.maximum(rate * equation.horizon, 0.3 / own.count) * reach**2 / MOST_JUMPS
        for _ in range(MOST_JUMPS):
            atoms = random.choice(len(own.law.atoms), (STATES, own.count), p=own.law.weights)
            size = equation.evaluate(
                jumps.size, point, tf.constant(own.law.atoms[atoms], point.x.dtype)
            )
            made = np.where(count > 1, np.sqrt(count), random.uniform(size=atoms.shape) < count)
            # From a state that is one jump back, the next jump straddles what lies at x0.
            made = made * random.choice([-1, 1], atoms.shape)
            move += as_loading(size, equation.d, own.count).move(tf.constant(made, size.dtype))
    x = point.x + finite(move)
    # So long a step can take a price below zero. In most states, what comes close is bent back.
    ratio = np.where(place != 0, x / place, 1)
    bent = np.where(ratio < 0.5, place / (4 - 4 * ratio), x)
    x = np.where(random.uniform(size=(STATES, 1)) < 0.75, bent, x)
    return equation.complete(point._replace(x=tf.constant(x, equation.dtype)))


def _functions(equation: Equation) -> list[Callable[[Point], Tensor]]:
    """Those through which x reaches Y."""
    schedule = equation.problem.schedule
    terms = [equation.terms[name] for name in ("driver", "reward") if name in equation.terms]
    terms += [jumps.rate for jumps in equation.problem.jumps]
    found: list[Callable[[Point], Tensor]] = [lambda point: equation.final(point.x)]

    def is_inside(distance: Coefficient, point: Point) -> Tensor:
        return tf.cast(equation.evaluate(distance, point) > 0, equation.dtype)

    for event in schedule.events if schedule else ():
        terms += [event.value] * (event.kind != RESET)
        found += [functools.partial(is_inside, event.distance)] if event.distance else []
    moving = (term for term in terms if "x" in term.reads and not term.integrates)
    return found + [functools.partial(equation.evaluate, term) for term in moving]


def _curves(equation: Equation, jumps: CapturedJumps, sources: Sources, states: Point) -> Curves:
    atoms, count, random = sources.law.atoms[:FITTED_ATOMS], sources.count, np.random.RandomState(1)
    functions = _functions(equation)
    payoffs: list[list[Array]] = [[] for _ in functions]
    for row in range(STATES):
        # The terminal payoff gets every other state, and the rest share the others.
        which = (1 + row // 2) % len(functions) if row % 2 else 0
        state, chosen = states.rows([row]), np.eye(count, dtype=equation.dtype)[[row % count]]
        before, changes = functions[which](state), []
        for point, w in over_marks(state, atoms, count, int(np.prod(jumps.size.shape))):
            size = as_loading(equation.evaluate(jumps.size, point, w), equation.d, count)
            changes.append(functions[which](point._replace(x=point.x + size.move(chosen))) - before)
        columns = np.concatenate(changes).astype(float)
        columns = np.broadcast_to(columns, (len(atoms), columns.shape[1]))
        payoffs[which].append(columns @ random.normal(size=columns.shape[1]))

    def entries(row: int) -> Array:
        state = equation.complete(probes.rows([row])._replace(x=states.x[row % STATES][None]))
        parts = sizes_over(jumps.size, count, equation.evaluate, state, atoms)
        return np.concatenate([part.reshape(len(part), -1)[:, shown] for part in parts]).T

    # Enough entries, at enough states, for a size that spans k + 1 functions of the mark.
    wanted, every = 2 * sources.law.k + 4, equation.d * (count if len(jumps.size.shape) > 1 else 1)
    shown = random.permutation(every)[:wanted]
    probes = for_size(equation.probes(wanted), jumps.size)
    sizes = [entries(row) for row in range(-(-wanted // len(shown)))]
    return Curves([np.array(each) for each in payoffs if each], np.vstack(sizes).astype(float))
