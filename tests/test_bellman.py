"""Controls that steer jump rates, meet events, or have rewards that are flat, peaked or stepped."""

import numpy as np
import pytest
from helpers import assert_right, equation_of
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import optimize

import fbsde_keras as fk
from experiments import controls
from experiments.errors import along_paths, relative_l2
from fbsde_keras.formulation.first_control import first_controls
from fbsde_keras.problems.reference import known
from fbsde_keras.simulate.timeline import Timeline


def solve(problem, rtol=1e-3, **options):
    return fk.solve(problem, rtol, progress=False, **options)


def assert_best(problem, solution):
    """With Z = R = 0 the Hamiltonian sees no use in u, which is then wholly wrong."""
    exact = problem.reference
    assert_right(solution, exact.y0, slack=1e-3 * np.abs(exact.y0))
    miss = abs(solution.objective - exact.objective)
    assert miss < min(
        2 * solution.objective_error + 1e-4 * abs(exact.objective), 1e-3 * abs(exact.objective)
    )
    if exact.u:
        error = relative_l2(*along_paths(problem, solution)["u"])
        assert error < min(0.02, 2 * solution.u_error + 1e-4)


@pytest.mark.long
def test_a_market_maker_through_each_interface(tmp_path):
    problem = fk.problems.market_maker(rate=12)
    solution = solve(problem, directory=tmp_path / "run")
    assert_best(problem, solution)
    q = np.array([[-1.0], [0], [2]])
    np.testing.assert_allclose(solution.value(0.3, q), problem.reference.value(0.3, q), atol=0.03)
    # Fixed quotes of 1 are filled at a known rate, and the inventory's variance is their count.
    fills, fixed = 24 * np.exp(-1.5), solution.score([1, 1])
    assert (
        abs(fixed.objective - fills * (1 - 0.5 / 2 - 0.1)) < 2 * fixed.objective_error < fixed.gap
    )

    solution.export(tmp_path / "export")
    loaded, reopened = fk.load(tmp_path / "export"), solve(problem, directory=tmp_path / "run")
    assert reopened.u_error == solution.u_error
    np.testing.assert_allclose(loaded.y0(), solution.y0, rtol=1e-6)
    for name in ("value", "u", "y"):
        for found in (loaded.policy(0.3, q)[name], getattr(reopened, name)(0.3, q)):
            np.testing.assert_allclose(found, getattr(solution, name)(0.3, q), atol=1e-4)


@pytest.mark.long
def test_a_component_with_no_noise_learns_its_feedback():
    """A payment of -x^2 / 2 on the horizon, so that the best u is -x / (2 - t)."""
    events = [fk.Payment(1, lambda s: -(s.x**2) / 2)]
    problem = fk.Control(1, 1, 1, lambda s: s.u, reward=lambda s: -(s.u**2) / 2, events=events)
    known(problem, lambda: -0.5, u=lambda t, x: -x / (2 - t), objective=-0.25)
    assert_best(problem, solve(problem))


def steer(last, **changes):
    terms = {"drift": lambda s: s.u, "diffusion": 0.5, "reward": lambda s: -(s.u**2)}
    return fk.Control(1, 1, 1, **terms | changes, terminal_reward=last)


@pytest.mark.parametrize(
    ("problem", "kind"),
    [
        (steer(lambda x: ops.where(x > 1, x - 1, 0)), "Adjoint"),
        (steer(lambda x: ops.where(x > 900, 1.0, 0.0) - x), "Bellman"),
        (steer(lambda x: -ops.relu(x - 1), diffusion=lambda s: s.u, bounds=(0.1, 0.3)), "Bellman"),
        (steer(lambda x: ops.log(ops.maximum(x, 1e-6)), diffusion=lambda s: s.u * s.x), "Adjoint"),
        (steer(lambda x: x, events=[fk.Payment(0.5, 1)]), "Bellman"),
        (steer(lambda x: -ops.exp(-x), jumps=fk.Jumps(lambda s: s.x**2, 0.1)), "Bellman"),
        (
            steer(lambda x: 1 - ops.exp(-x) / 2, reward=None, jumps=fk.Jumps(lambda s: s.u**2, 1)),
            "Entropic",
        ),
    ],
)
def test_the_equation_suits_the_problem(problem, kind):
    assert type(equation_of(problem)).__name__ == kind


@given(st.floats(1.2, 3), st.sampled_from([-1, 1]), st.floats(-3, 3))
def test_the_search_starts_on_the_highest_peak_in_any_units(place, side, power):
    unit = 10.0**power

    def reward(x):
        x = side * x / unit
        return 0.3 * ops.exp(-2 * (x + 0.5) ** 2) + (2 + place**2) * ops.exp(-4 * (x - place) ** 2)

    problem = fk.Control(
        0, 1, 1, lambda s: s.u, 0.1 * unit, None, lambda s: -((s.u / unit) ** 2), reward
    )
    with np.errstate(all="ignore"):
        (control, _), *_ = first_controls(equation_of(problem), Timeline.uniform(1, "float32"), 0)
    assert side * control.item() / unit == pytest.approx(place, abs=0.4)


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        controls.flat_start,
        controls.two_peaks,
        controls.narrow_peak,
        controls.slope_and_step,
        controls.lone_step,
        fk.problems.controlled_rate,
        fk.problems.avellaneda_stoikov,
        lambda: controls.rebalanced(np.random.default_rng(0), 1e4),
    ],
)
def test_the_best_policy(make):
    assert_best(problem := make(), solve(problem))


@pytest.mark.long
def test_dividends_start_at_the_right_threshold(solved):
    problem, solution = solved("dividends")
    assert_best(problem, solution)
    for t in (0.2, 1, 1.5):
        exact = optimize.brentq(lambda x, t=t: problem.reference.y(t, x) - np.exp(-t / 10), 0.01, 3)
        below, above = solution.u(t, [0.85 * exact, 1.15 * exact])[:, 0]
        assert below < 0.75 < above


@pytest.mark.long
def test_a_butterfly_under_uncertain_volatility():
    """Against explicit finite differences in the log-price."""

    def payoff(x):
        return np.exp(-0.025) * (ops.relu(x - 90) - 2 * ops.relu(x - 100) + ops.relu(x - 110))

    (logs, cell), steps = np.linspace(-0.6, 0.6, 601, retstep=True), 5000
    v = np.array(payoff(100 * np.exp(logs)), float)
    for _ in range(steps):
        slope, bend = (v[2:] - v[:-2]) / (2 * cell), np.diff(v, 2) / cell**2
        gamma = np.maximum(0.15**2 * (bend - slope), 0.25**2 * (bend - slope))
        v[1:-1] += (0.1 * slope + gamma / 2) * 0.25 / steps
    dynamics = lambda s: 0.1 * s.x, lambda s: s.u * s.x
    solution = solve(fk.Control(100, 0.25, 1, *dynamics, None, None, payoff, (0.15, 0.25)))
    assert_right(solution, (v[301] - v[299]) / (200 * cell))
    assert abs(solution.objective - v[300]) < 2 * solution.objective_error
    np.testing.assert_allclose(solution.u(0.1, [85, 99, 115])[:, 0], [0.25, 0.15, 0.25], rtol=0.02)


@pytest.mark.long
def test_a_stiff_penalty_through_each_interface(tmp_path):
    problem = fk.problems.execution()
    solution = solve(problem, 1e-2, directory=tmp_path / "run")
    assert_best(problem, solution)
    solution.export(tmp_path / "export")
    x, reopened = np.array([[0.4, 100.1]]), solve(problem, 1e-2, directory=tmp_path / "run")
    loaded = fk.load(tmp_path / "export")
    for u in (loaded.policy(0.5, x)["u"], reopened.u(0.5, x)):
        np.testing.assert_allclose(u, problem.reference.u(0.5, x), rtol=0.01)


def test_the_first_feedback_gives_up_a_far_peak_where_the_best_policy_does():
    problem = controls.narrow_peak()
    policy, x = fk.DeepFBSDE(problem, rare_events=True).policy, np.linspace(-0.5, 2, 11)[:, None]
    u = policy.point(ops.full(x.shape, 0.5), ops.cast(x, "float32"), {"u"}).u
    np.testing.assert_allclose(u, problem.reference.u(0.5, x), atol=0.15)


@pytest.mark.long
def test_a_large_constant_hides_no_wrong_policy():
    problem = steer(lambda x: 1e3 - ops.abs(x) ** 3)
    solution = solve(problem, max_iterations=5, max_paths=4096)
    assert solution.objective == pytest.approx(1e3, rel=1e-3)
    assert not solution.converged and "from the best policy" in str(solution.limits)
