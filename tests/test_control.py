import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_solved, equation_of
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments.errors import along_paths, relative_l2
from fbsde_keras.problems.reference import known


def quadratic(**changes):
    terms = {
        "x0": 1,
        "horizon": 1,
        "controls": 1,
        "drift": lambda s: s.u,
        "diffusion": 0.3,
        "jumps": fk.Jumps(2, lambda s, w: 0.5 * s.u),
        "reward": lambda s: -(s.x**2 + s.u**2) / 2,
        "terminal_reward": lambda x: -(x**2) / 2,
    }
    return fk.Control(**terms | changes)


def assert_optimal(problem, solution):
    assert_solved(problem, solution)
    miss = abs(solution.objective - problem.reference.objective)
    assert miss < min(2 * solution.objective_error, 1e-3 * abs(solution.objective))
    assert relative_l2(*along_paths(problem, solution)["u"]) < 2 * solution.u_error


@pytest.mark.long
@pytest.mark.parametrize("name", ["lq_dense", "consumption"])
def test_policy_and_objective(solved, name):
    assert_optimal(*solved(name))


@pytest.mark.long
def test_a_portfolio_and_its_value(solved):
    problem, solution = solved("portfolio")
    assert_optimal(problem, solution)
    for t in (0, 0.37, 1):
        x = np.array([[0.9], [1], [1.15]])
        exact = -(problem.reference.y(t, x) * x)[:, 0]
        np.testing.assert_allclose(solution.value(t, x), exact, rtol=2e-3)


def test_the_hamiltonian_and_its_gradients_with_marks_and_raw_jumps():
    jumps = fk.Jumps(2, lambda s, w: s.u * s.x * w, stats.uniform(0, 1), compensated=False)
    equation = equation_of(quadratic(diffusion=lambda s: s.u * s.x**2, jumps=jumps), "float64")
    family = equation.families[0]
    t, x, y, z, u = (tf.constant([[v]], tf.float64) for v in (0.2, 1.5, -0.7, 0.4, 0.3))
    r = (family.law.weights * family.law.atoms) @ family.basis.table  # R(w) = w
    point = equation.at_rest(t, x, y, u)._replace(
        z=z[None], r=(tf.constant(r[None, None, :, None]),)
    )
    jumping = 2 * (y / 2 + 1 / 3)
    expected = {
        "hamiltonian": -(x**2 + u**2) / 2 + u * y + u * x**2 * z + u * x * jumping,
        "driver": -x + 2 * u * x * z + u * jumping,
        "ascent": -u + y + x**2 * z + x * jumping,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(equation, name)(point), value, rtol=1e-5)
    np.testing.assert_allclose(equation.terminal(x), -x)


@pytest.mark.long
def test_an_argmax_with_marked_raw_jumps():
    """Marks of mean 0 and variance 1/4 give the same Riccati equation as `lq_jumps`."""
    jumps = fk.Jumps(2, lambda s, w: w * s.u, stats.norm(0, 0.5), compensated=False)
    problem = quadratic(jumps=jumps, argmax=lambda s: s.y + s.integrate(lambda w, r: w * r))
    exact = fk.problems.lq_jumps().reference
    known(problem, y=exact.y, z=exact.z, u=exact.u, objective=exact.objective)
    assert_optimal(problem, fk.solve(problem, progress=False))


@pytest.mark.long
def test_a_nearly_deterministic_problem_in_large_units():
    """Without jumps P = 1, so u = -x. Paths hardly spread, yet the feedback must be learned."""
    problem = quadratic(x0=1000, horizon=2, jumps=None)
    known(problem, y=lambda t, x: -x, u=lambda t, x: -x, objective=-(1e6 + 0.18) / 2)
    assert_optimal(problem, fk.solve(problem, progress=False))


@pytest.mark.long
def test_a_wrong_argmax_does_not_converge():
    problem = quadratic(argmax=lambda s: s.y)
    solution = fk.solve(problem, 1e-2, max_iterations=500, max_paths=4096, progress=False)
    assert not solution.converged and "Check argmax" in str(solution)


@pytest.mark.long
def test_bounds_that_bind(tmp_path):
    low, high = -0.5, -0.3
    solution = fk.solve(quadratic(bounds=(low, high)), progress=False)
    assert solution.converged
    u = solution.simulate(1000).u
    assert low <= u.min() < low + 1e-4 and high - 1e-4 < u.max() <= high
    times = np.linspace(0, 1, 9)
    gains = [fk.problems.lq_jumps().reference.u(t, np.ones(1)).item() for t in times]
    a, b, c, d = np.polyfit(times, gains, 3).tolist()
    clipped = solution.score(
        lambda s: ops.clip((((a * s.t + b) * s.t + c) * s.t + d) * s.x, low, high)
    )
    assert clipped.gap > -clipped.gap_error and clipped.gap_error < 1e-4
    assert solution.objective - clipped.objective == pytest.approx(clipped.gap, abs=1e-6)
    constant = solution.score(-0.3)
    # X is 1 - 0.3 t in the mean, with variance (0.09 + 2 * 0.15^2) t.
    exact = -(0.73 + 0.0675 + 0.09) / 2 - (0.49 + 0.135) / 2
    assert abs(constant.objective - exact) < 2 * constant.objective_error < constant.gap

    solution.export(tmp_path)
    loaded, x = fk.load(tmp_path), np.linspace(-50, 50, 9)[:, None]
    np.testing.assert_allclose(loaded.policy(0.5, x)["u"], solution.u(0.5, x), rtol=1e-5)
    assert ((low <= solution.u(0.5, x)) & (solution.u(0.5, x) <= high)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"events": [fk.Exercise(0.5, 1)]}, "takes no Exercise"),
        ({"events": [fk.Payment(0.5, lambda s: s.u)]}, "there is no s.u here"),
        ({"reward": lambda s: (s.x**2 + s.u**2) / 2}, "Hamiltonian is unbounded"),
        ({"reward": None, "jumps": None}, "Hamiltonian is unbounded"),
        ({"drift": lambda s: s.y}, "there is no s.y here"),
        ({"drift": None, "jumps": None, "reward": None}, "nothing to choose"),
        ({"reward": lambda s: ops.concatenate([s.x, s.u], 1)}, r"reward must give \[B, 1\]"),
        ({"bounds": (1, 0)}, "low <= high"),
        ({"bounds": ([0, 0], 1)}, "one per control"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        fk.solve(quadratic(**changes), progress=False)
