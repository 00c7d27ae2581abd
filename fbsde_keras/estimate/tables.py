"""What the tables that stand for the laws of marks do to Y0."""

import numpy as np
import tensorflow as tf
from scipy import stats

from fbsde_keras.errors import Array
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.family import Family, for_size, over_marks
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import finite
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import AUDIT

# States at which a table is tried. Their errors partly cancel, so with few the bound is wider.
TRIED_STATES = 16


def distortion(equation: Equation, rates: Array) -> float:
    """Of the Gaussians that stand for small jumps, in standard deviations of the payoff.

    `rates` are all sources' mean rates. With fewer jumps than a table was cut for, the Gaussian is
    a poorer stand-in, at worst in proportion.
    """
    total = 0.0
    for family, own in zip(equation.families, equation.by_family(rates), strict=True):
        law = family.law
        if law.diffused and (own > 0).any():
            duration = own[own > 0].min() / law.mass * equation.horizon
            total += law.distortion * max(1, law.duration / duration)
    return total


def quadrature_error(sampler: ValueSampler, grid: Grid, coarse: Grid) -> Array:
    """Twice the change in Y0, [n], if `s.integrate` took its laws' whole tables for its rule.

    The rule's size is fixed, so the tables go through it in parts, on the same paths. A table of
    vector marks has many parts, and takes the `coarse` grid.
    """
    equation, total = sampler.equation, np.zeros(sampler.equation.n)
    for sources in equation.problem.sizes.sources if equation.integrates else ():
        if parts := sources.rule_checks():
            own = coarse if sources.law.k else grid
            usual, *others = (sampler(AUDIT, own, instead=v).value.mean(0) for v in [{}, *parts])
            total += 2 * np.abs(np.mean(others, 0) - usual)
    return total


def sampling_error(sampler: ValueSampler, grid: Grid) -> Array:
    """A 95% bound on what the samples that stand for laws of vector marks do to Y0, [n].

    To first order, Y0 changes by the mean over paths of the change in the jumps' generator, applied
    to Y. A table's independent copies each give that generator, and differ by their errors.
    """
    equation, policy = sampler.equation, sampler.policy
    sampled = [family for family in equation.families if family.law.copies > 1]
    generators = [np.zeros((family.law.copies, equation.n)) for family in sampled]
    for index in range(TRIED_STATES if sampled else 0):
        stop = index * grid.steps // TRIED_STATES
        batch = sampler(AUDIT, grid, span=(0, stop))
        weights = batch.likelihood[:, 0] * batch.running
        if not weights.any():
            continue
        path = np.random.default_rng(index).choice(len(weights), p=weights / weights.sum())
        t, x = (tf.constant([v], policy.dtype) for v in ([grid.nodes[stop]], batch.x[path]))
        share = weights.mean() * equation.horizon / TRIED_STATES
        for family, total in zip(sampled, generators, strict=True):
            total += share * _generators(policy, family, policy.point(t, x), index % family.sources)
    errors = (stats.t.isf(0.025, len(each) - 1) * stats.sem(each) for each in generators)
    return sum(errors, np.zeros(equation.n))


def _generators(policy: Policy, family: Family, state: Point, source: int) -> Array:
    """For each copy of the table, [copies, n], as if all sources were like this one."""
    equation, law, changes = policy.equation, family.law, []
    chosen, times = np.eye(family.sources, dtype=policy.dtype)[[source]], state.t
    slope = equation.jacobian(lambda x: policy.value(equation.rows.copies(times), x), state.x)[0]
    light = for_size(state, family.size_term)
    for point, w in over_marks(light, law.atoms, family.sources, equation.breadth):
        move = family.size(point, w).move(chosen)
        change = policy.value(point.t, point.x + move) - state.y
        changes.append(finite(change - family.compensated * move @ tf.transpose(slope)))
    weighted = np.concatenate(changes) * law.weights[:, None] * law.copies
    rate = family.rate(state).numpy()[0, source] * family.sources
    return rate * weighted.reshape(law.copies, -1, equation.n).sum(1)
