"""Jumps whose marks are vectors."""

import numpy as np
import pytest
from helpers import assert_mean, assert_right, assert_solved, equation_of, forward
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import optimize, stats

import fbsde_keras as fk
from experiments.errors import at_marks, relative_l2
from fbsde_keras.problems.reference import total

DAYS = np.random.default_rng(0).standard_t(5, (300, 3)) * 0.1 - 0.05


def normal(k, correlation, mean, spread):
    covariance = spread**2 * (correlation + (1 - correlation) * np.eye(k))
    return stats.multivariate_normal(np.full(k, mean), covariance, allow_singular=True)


def each_by_its_own(s, w):
    return s.x * ops.expm1(w[:, 0])


def solve(problem, rtol=1e-3, **options):
    return fk.solve(problem, rtol, progress=False, **options)


@pytest.mark.parametrize(
    ("rate", "size"),
    [
        (2, each_by_its_own),
        # No few nodes are exact for a size that switches at a mark which depends on the state.
        ([1, 2, 0.5], lambda s, w: ops.cast(5 * w[..., 0] + w[..., 2] > s.x - 1, w.dtype)),
    ],
)
def test_x_and_each_function_of_the_basis_are_martingales(rate, size):
    """So Y's jump term is one, whatever the weights."""
    problem = fk.FBSDE([1, 1, 1], 1, jumps=fk.Jumps(rate, size, DAYS), terminal=total)
    x, increments = forward(problem, 100_000, 2)
    assert x.std() > 0.1
    assert_mean(x, 1)
    assert_mean(increments.jumps[0].basis, 0)


@given(st.integers(1, 40), st.integers(1, 6), st.floats(-6, 6), st.integers(0, 99))
def test_the_basis_is_orthonormal_and_the_nodes_give_the_mean_size(count, k, power, seed):
    days, unit = np.random.default_rng(seed).normal(size=(count, k)).round(1), 10.0**power

    def size(s, w):
        return total(s.x * ops.sin(w[:, 0] / unit)) * np.ones(k)

    problem = fk.FBSDE(np.ones(k), 1, jumps=fk.Jumps(1, size, days * unit), terminal=total)
    equation = equation_of(problem)
    family, states = equation.families[0], equation.probes(5, seed=99)
    gram = (family.basis.table.T * family.law.weights) @ family.basis.table
    np.testing.assert_allclose(gram, np.diag(np.diag(gram) > 0.5), atol=1e-7)
    scale = np.abs(states.x).sum(1)
    found = family.mean_size(states).matrix()[:, 0, 0]
    np.testing.assert_allclose(found / scale, states.x @ np.sin(days).mean(0) / scale, atol=2e-5)


@pytest.mark.long
def test_the_crash_basket_through_each_interface(tmp_path):
    problem = fk.problems.crash_basket()
    solution = solve(problem, directory=tmp_path / "run")
    assert_solved(problem, solution)
    assert relative_l2(*at_marks(problem, solution)) < 0.1

    # By symmetry the hedge is the regression of Y's move on that of the assets' sum.
    x, marks = np.full((1, 5), 100.0), problem.jumps[0].marks.rvs(20_000, 0)
    moves, exact = 100 * np.expm1(marks).sum(1), problem.reference
    jumps = exact.r(0.5, np.repeat(x, len(marks), 0), marks[:, None]).ravel()
    held = (20 * exact.z(0.5, x).sum() + np.mean(jumps * moves)) / (5 * 400 + np.mean(moves**2))
    np.testing.assert_allclose(solution.hedge(0.5, x), held, rtol=0.1)
    left = solution.backtest(paths=1000, steps=16)
    assert left.hedge.std() < left.delta.std() < left.unhedged.std() / 2
    assert_mean(left.hedge, 0, slack=0.05)

    states, w = np.repeat(x, 3, 0), marks[:3]
    solution.export(tmp_path / "export")
    loaded, reopened = fk.load(tmp_path / "export"), solve(problem, directory=tmp_path / "run")
    for found in (loaded.r_at(0.5, states, w), reopened.r(0.5, states, w[:, None].tolist())):
        np.testing.assert_allclose(found, solution.r(0.5, states, w), atol=1e-3)
    with pytest.raises(ValueError, match=r"w must be \[k\], .* got shape \[4\]"):
        solution.r(0.5, x, w[0, :4])
    with pytest.raises(ValueError, match="differs in its marks"):
        solve(fk.problems.crash_basket(correlation=0.51), directory=tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize(("name", "parameters"), [("crash_basket", {"d": 100}), ("svcj_call", {})])
def test_many_assets_and_a_variance_that_jumps(solved, name, parameters):
    problem, solution = solved(name, **parameters)
    assert solution.converged and solution.y0 == pytest.approx(problem.reference.y0, rel=1e-3)
    assert relative_l2(*at_marks(problem, solution)) < 0.1


@pytest.mark.long
def test_a_driver_reads_r_beside_a_family_of_scalar_marks():
    """For g = a . x, R(w) is a . w, so the driver is a known constant."""
    marks, a, w0 = normal(3, 0.3, 0.05, 0.3), np.array([1, -2, 0.5]), [0.1, 0.2, 0.3]
    families = [
        fk.Jumps(2, lambda s, w: w[:, 0], marks),
        fk.Jumps(0.5, lambda s, w: w * np.ones(3), stats.norm(0, 0.2)),
    ]

    def premium(w, r):
        return ops.expm1(r / 2) - r / 2 + ops.cast(w[..., 1] > 0.1, r.dtype) * r

    def driver(s):
        return s.integrate(premium) + s.r_at(w0)[..., 0] + s.r[..., 0]

    problem = fk.FBSDE(np.zeros(3), 1, None, None, families, driver, lambda x: 3 + total(x * a))
    mean, score = a @ marks.mean, 0.05 / 0.3
    above = mean * stats.norm.sf(score) + (marks.cov @ a)[1] / 0.3 * stats.norm.pdf(score)
    first = np.expm1(mean / 2 + a @ marks.cov @ a / 8) - mean / 2 + above
    solution = solve(problem, 3e-3)
    assert_right(solution, 3 + 2 * first + 0.5 * np.expm1(0.01 / 8) + a @ w0 + mean)
    np.testing.assert_allclose(solution.r(0.5, [0, 0, 0], w0)[0, 0], [-0.15, -0.05], rtol=0.05)


@pytest.mark.long
def test_exercise_under_a_singular_covariance():
    """Three assets that move as one."""
    exact = fk.problems.bermudan_put(x0=100, strike=100, interest=0.05, rate=1, dates=12).reference
    problem = fk.FBSDE(
        x0=[100] * 3,
        horizon=1,
        drift=lambda s: 0.05 * s.x,
        diffusion=lambda s: 0.2 * s.x[..., None],
        jumps=fk.Jumps(1, each_by_its_own, normal(3, 1, -0.1, 0.15)),
        driver=lambda s: -0.05 * s.y,
        events=[fk.Exercise(np.arange(1, 13) / 12, lambda s: ops.relu(100 - total(s.x) / 3))],
    )
    solution = solve(problem, 2e-3)
    assert_right(solution, exact.y0)
    x, w = np.array([[100.0]]), -0.2
    jump = exact.y(0.45, x * np.exp(w)) - exact.y(0.45, x)
    assert solution.r(0.45, [100] * 3, [w] * 3).item() == pytest.approx(jump.item(), rel=0.1)


@pytest.mark.long
def test_a_rate_that_reads_the_state():
    exact = fk.problems.self_exciting().reference
    jumps = fk.Jumps(lambda s: s.x[:, :1], lambda s, w: w[:, 0], [[1, 0], [1, 1], [1, 3]], False)
    problem = fk.FBSDE(
        [2, 0], 1, lambda s: (1 - s.x) * [3, 0], None, jumps, None, lambda x: ops.exp(-x[:, 0] / 2)
    )
    solution = solve(problem)
    assert_right(solution, exact.y0)
    found = solution.r(0.5, [2, 1], [1, 3]).item()
    assert found == pytest.approx(exact.r(0.5, np.array([[2.0]])).item(), rel=0.05)


@pytest.mark.long
def test_a_claim_far_in_the_tail_of_a_sum():
    level, unit = 4.5, 3**0.5
    jumps = fk.Jumps(
        2, lambda s, w: ops.relu(total(w[:, 0]) - level * unit), normal(2, 0.5, 0, 1), False
    )
    solution = solve(fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: x), 2e-2)
    assert_right(solution, 2 * unit * (stats.norm.pdf(level) - level * stats.norm.sf(level)))
    assert solution.r(0.5, 0, [5, 5]).item() == pytest.approx(10 - level * unit, rel=0.1)


@pytest.mark.long
def test_a_portfolio_whose_crash_is_a_sum_over_assets():
    premia, crashes = np.array([0.03, 0.04, 0.05]), np.expm1(DAYS)
    problem = fk.Control(
        x0=1,
        horizon=1,
        controls=3,
        drift=lambda s: s.x * total(premia * s.u),
        diffusion=lambda s: (0.2 * s.x * s.u)[:, None],
        jumps=fk.Jumps(1, lambda s, w: s.x * total(s.u * w[:, 0]), crashes),
        terminal_reward=lambda x: -1 / x,
        bounds=(0, 0.5),
    )

    def growth(u):
        return 0.04 * u @ u - premia @ u + np.mean((crashes @ u) ** 2 / (1 + crashes @ u))

    best, solution = optimize.minimize(growth, np.full(3, 0.1), tol=1e-12), solve(problem)
    assert_right(solution, np.exp(best.fun))
    assert relative_l2(solution.u(0.3, 1)[0], best.x) < 0.02
