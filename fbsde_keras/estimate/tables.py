"""What the tables that stand for the laws of marks do to Y0."""

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.problem.equation import Equation
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import AUDIT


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


def quadrature_error(sampler: ValueSampler, grid: Grid) -> Array:
    """Twice the change in Y0, [n], if `s.integrate` took its laws' whole tables for its rule.

    The rule's size is fixed, so the tables go through it in parts, on the same paths.
    """
    equation = sampler.equation
    integrates = any(term.integrates for term in equation.problem.coefficients)
    parts = [each.rule_checks() for each in equation.problem.sizes.sources if integrates]
    changes = [np.zeros(equation.n)]
    if any(parts):
        usual = sampler(AUDIT, grid).value.mean(0)
        for family in filter(None, parts):
            values = [sampler(AUDIT, grid, instead=part).value.mean(0) for part in family]
            changes.append(np.abs(np.mean(values, 0) - usual))
    return 2 * np.sum(changes, 0)
