"""For each cause of "not converged": the budget that it names is spent, and its remedy helps."""

import re

import numpy as np
import pytest
from helpers import assert_right, equation_of
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments import cases
from fbsde_keras.marks import scalar


def solve(problem, rtol, **options):
    return fk.solve(problem, rtol, progress=False, **options)


def advised(solution, words):
    """The number that follows these words in the advice."""
    assert not solution.converged
    return float(re.search(rf"{words}([\d,.e-]*\d)", str(solution))[1].replace(",", ""))


@pytest.mark.long
def test_sampling_noise():
    problem = cases.option(1)
    short = solve(problem, 1e-3, max_paths=4096)
    assert short.summary()["paths"] >= 4096
    assert abs(short.y0 - problem.reference.y0) < 2 * short.y0_error
    assert short.gradient(0, 1).item() == pytest.approx(0.6368, abs=0.02)
    assert_right(solve(problem, 1e-3, max_paths=advised(short, "max_paths to ")), 0.1045058)
    assert_right(solve(problem, advised(short, "loosen rtol to "), max_paths=4096), 0.1045058)


@pytest.mark.long
def test_errors_in_the_learned_functions():
    problem = fk.FBSDE(0, 1, None, 1, None, lambda s: 2 * s.z[:, 0] ** 2, lambda x: ops.abs(x))
    short = solve(problem, 1e-3, max_iterations=40)
    assert "learned Y, Z and R. Raise max_iterations" in str(short)
    assert short.summary()["iterations"] == 40
    assert_right(solve(problem, 1e-3), 2 + np.log(2 * stats.norm.cdf(4)) / 4)


@pytest.mark.long
def test_a_grid_too_coarse_for_z_where_no_coefficient_reads_it():
    problem = fk.FBSDE(0, 1, None, 1, terminal=lambda x: 2 + ops.sin(3 * x))
    coarse = solve(problem, 1e-2, steps=1, max_iterations=500)
    assert "Z and R are about" in str(coarse) and "give more steps" in str(coarse)
    assert coarse.summary()["iterations"] == 500
    fine = solve(problem, 1e-2, steps=16)
    assert_right(fine, 2)
    assert fine.z(0.75, 0).item() == pytest.approx(3 * np.exp(-9 / 8), rel=0.1)


@pytest.mark.long
def test_rounding():
    problem = fk.FBSDE(1e6, 1, None, 1, terminal=lambda x: x - 999_999)
    assert "rounding. Use dtype='float64'" in str(solve(problem, 1e-2))
    solution = solve(problem, 1e-2, dtype="float64")
    assert_right(solution, 1)
    assert solution.z(0.5, 1e6).item() == pytest.approx(1, rel=0.05)


def density(w):
    return 0.5 * np.exp(-4 * np.abs(w)) / np.abs(w)


@pytest.mark.long
def test_the_cut_off_of_small_jumps():
    """X is variance gamma, so E cos(3 X) is known."""

    def problem(cutoff):
        jumps = fk.Jumps.from_levy(density, lambda s, w: w, cutoff=cutoff)
        return fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: ops.cos(3 * x))

    coarse = solve(problem(1.0), 1e-2)
    assert "smaller cutoff" in str(coarse) and abs(coarse.y0 - 0.8) < coarse.y0_error
    assert_right(solve(problem(0.05), 1e-2), 0.8)


def test_a_rate_that_is_a_function_is_cut_off_as_the_same_constant_is():
    def law(rate):
        jumps = fk.Jumps.from_levy(density, lambda s, w: w, rate)
        return equation_of(fk.FBSDE(0, 1, jumps=jumps, terminal=ops.cos)).families[0].law

    np.testing.assert_allclose(law(lambda s: 0.01 + 0 * s.x).mass, law(0.01).mass, rtol=1e-3)
    assert law(0.01).mass > 1.2 * law(1).mass


def test_a_step_in_the_mark_is_integrated_exactly():
    for level in (-0.123, 0.007, 0.4):

        def driver(s, level=level):
            return s.integrate(lambda w, r: ops.cast(w > level, w.dtype) * r)

        jumps = fk.Jumps(2, lambda s, w: w, stats.norm(0, 0.3))
        problem = fk.FBSDE(0, 1, None, None, jumps, driver, lambda x: x)
        nodes, weights = equation_of(problem).families[0].law.rule
        assert weights @ (nodes > level) == pytest.approx(stats.norm.sf(level / 0.3), abs=1e-6)


@pytest.mark.long
def test_the_quadrature_of_a_step_that_moves():
    def problem(step):
        jumps = fk.Jumps(2, lambda s, w: w, stats.norm(0, 0.3))

        def driver(s):
            return s.integrate(lambda w, r: step(w - 0.007 * (1 + 0 * s.x[None, ..., None])))

        return fk.FBSDE(0, 1, None, None, jumps, driver, lambda x: x)

    exact = 2 * stats.norm.sf(0.007 / 0.3)
    rough = solve(problem(lambda v: ops.cast(v > 0, v.dtype)), 2e-3)
    assert "quadrature of s.integrate" in str(rough) and abs(rough.y0 - exact) < rough.y0_error
    smooth = solve(problem(lambda v: (1 + ops.erf(v / 0.02)) / 2), 2e-3)
    assert_right(smooth, 2 * stats.norm.sf(0.007 / np.hypot(0.3, 0.02 / 2**0.5)))
    assert smooth.r(0.5, 0, 0.2).item() == pytest.approx(0.2, rel=0.05)


@pytest.mark.long
def test_marks_too_rare_to_tabulate(monkeypatch):
    """As for a law whose farthest quantiles SciPy can't give. This one's table ends near 21."""
    monkeypatch.setattr(scalar, "FARTHEST_SCORE", scalar.WIDEST_SCORE)

    def beyond(level):
        jumps = fk.Jumps(1e-5 * np.exp(-level), lambda s, w: w, stats.expon(level), False)
        return fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: ops.relu(x - 17) * 1e5 * np.exp(17))

    whole = solve(beyond(0), 2e-2)
    assert "too rare to tabulate" in str(whole) and abs(whole.y0 - 1) < whole.y0_error
    assert_right(solve(beyond(15), 2e-2), 1, slack=1e-4)
