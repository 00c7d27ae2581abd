import numpy as np
import pytest
from helpers import assert_solved
from keras import ops

import fbsde_keras as fk
from experiments import cases
from fbsde_keras.problems.reference import known


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("exponential_twin", {}),
        pytest.param("lq_jumps", {"d": 10, "form": "fbsde"}, marks=pytest.mark.long),
        pytest.param("coupled_sine", {}, marks=pytest.mark.long),
        pytest.param("controlled_brownian", {"rtol": 5e-3}, marks=pytest.mark.long),
        pytest.param("quadratic_gradient", {}, marks=pytest.mark.long),
    ],
)
def test_y0_z_and_r_with_the_defaults(solved, name, parameters):
    assert_solved(*solved(name, **parameters), parameters.get("rtol", 1e-3))


@pytest.mark.long
def test_a_branch_that_the_learned_paths_would_never_visit(solved):
    """Always pushing the gap one way fits nearly every path exactly, and is 0.07% off."""
    assert_solved(*solved("controlled_brownian", strength=3, horizon=1))


@pytest.mark.long
def test_hjb_at_a_strength_where_z_matters(solved):
    """Z = 0 would give 4.600, which is 2.4% off."""
    assert_solved(*solved("hjb", strength=10))


@pytest.mark.long
def test_a_coupled_problem_with_four_different_sizes():
    """Y = A X + c (T - t), so Z = A sigma and R = A gamma. All four coefficients read them."""
    d, n, m, sources = 3, 2, 4, 5
    random = np.random.default_rng(1)
    a, sigma, gamma = (random.normal(size=s) / 2 for s in [(n, d), (d, m), (d, sources)])
    z, r, rates = a @ sigma, a @ gamma, np.linspace(0.5, 1.5, sources)
    c = 0.3 * z.sum(1) + 0.2 * r.sum(1)

    def off(s):
        """Zero at the solution."""
        parts = (s.y - s.x @ a.T - c * (1 - s.t), ops.sum(s.z - z, -1), ops.sum(s.r - r, -1))
        return 0.1 * ops.tanh(ops.sum(sum(parts), -1, keepdims=True))

    problem = fk.FBSDE(
        x0=[1, -2, 3],
        horizon=1,
        drift=lambda s: off(s) * np.ones(d),
        diffusion=lambda s: sigma * (1 + off(s))[..., None],
        jumps=fk.Jumps(rates, lambda s, w: gamma * (1 + off(s))[..., None]),
        driver=lambda s: 0.3 * ops.sum(s.z, -1) + 0.2 * ops.sum(s.r, -1),
        terminal=lambda x: x @ a.T,
        brownian_dim=m,
    )
    known(
        problem,
        y=lambda t, x: x @ a.T + c * (1 - t),
        z=lambda t, x: np.broadcast_to(z, (len(x), n, m)),
        r=lambda t, x: np.broadcast_to(r, (len(x), n, sources)),
    )
    assert_solved(problem, fk.solve(problem, 5e-3, progress=False), 5e-3)


@pytest.mark.long
def test_units_do_not_matter():
    small, large = (cases.option(spot) for spot in (0.01, 1e4))
    solutions = [fk.solve(problem, progress=False) for problem in (small, large)]
    for problem, solution in zip((small, large), solutions, strict=True):
        assert_solved(problem, solution)
        assert solution.gradient(0, problem.x0).item() == pytest.approx(0.6368, abs=0.02)
    bars = [solution.y0_error / solution.y0 for solution in solutions]
    assert bars[0] == pytest.approx(bars[1], rel=0.3)


@pytest.mark.long
def test_a_looser_tolerance_costs_less():
    loose, tight = (fk.solve(cases.option(0.01), r, progress=False).summary() for r in (1e-2, 5e-4))
    assert loose["converged"] and tight["converged"]
    assert loose["iterations"] < tight["iterations"] and 4 * loose["paths"] < tight["paths"]


@pytest.mark.long
def test_a_digital_payoff():
    problem = cases.option(1, digital=True)
    solution = fk.solve(problem, 2e-3, progress=False)
    assert_solved(problem, solution, 2e-3)
    assert solution.z(0, [1]).item() == pytest.approx(0.3752, rel=0.05)


@pytest.mark.long
def test_a_true_value_of_zero_and_a_seed_fixes_the_result():
    problem = fk.FBSDE(0, 1, diffusion=1, terminal=ops.sin)
    first, again, other = (fk.solve(problem, 1e-2, seed, progress=False) for seed in (1, 1, 2))
    assert first.converged and abs(first.y0) <= 2 * first.y0_error < 0.01
    assert first.z(0, [0]).item() == pytest.approx(np.exp(-0.5), rel=0.05)
    assert first.y0 == again.y0 != other.y0
    assert first.history == again.history


def test_a_run_cut_to_ten_iterations_says_so():
    solution = fk.solve(fk.problems.exponential_twin(1), 0.1, max_iterations=10, progress=False)
    assert not solution.converged
    assert "NO" in str(solution) and "Raise max_iterations" in str(solution)


@pytest.mark.long
def test_training_recovers_from_a_blow_up():
    problem = fk.problems.long_horizon()
    solution = fk.solve(problem, 0.1, progress=False)
    assert solution.model.stabilised and solution.converged
    assert abs(solution.y0 - problem.reference.y0) < solution.y0_error
    assert_solved(problem, solution, 0.1)


@pytest.mark.long
def test_a_value_that_compounds_is_not_taken_for_a_blow_up():
    problem = fk.FBSDE(0, 1, diffusion=1, driver=lambda s: 6 * s.y, terminal=ops.cos)
    known(problem, y=lambda t, x: np.exp(5.5 * (1 - t)) * np.cos(x))
    solution = fk.solve(problem, 1e-2, progress=False)
    assert_solved(problem, solution, 1e-2)
    assert solution.z(0.25, [0.5]).item() == pytest.approx(-np.exp(4.125) * np.sin(0.5), rel=0.25)


@pytest.mark.long
def test_a_solution_that_explodes_raises():
    """-y' = y^2 from y = 2 is infinite after half the horizon."""
    problem = fk.FBSDE(0, 1, driver=lambda s: s.y**2, terminal=2)
    with pytest.raises(fk.DivergenceError):
        fk.solve(problem, progress=False)
