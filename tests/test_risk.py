"""Greeks, scenarios and exposure. Bars are 95%, so two of them are four standard errors."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import fbsde_keras as fk
from fbsde_keras.estimate.stencil import Stencil
from fbsde_keras.problems.formulas import Merton
from fbsde_keras_cli.main import main

pytestmark = pytest.mark.xdist_group("risk")


def call(**changes):
    market = {"vol": 0.2, "rate": 1, "jump_mean": -0.1, "jump_std": 0.15}
    return fk.problems.merton_call(**{"x0": 100, "strike": 100} | market | changes)


def solve(problem, rtol=1e-3):
    return fk.solve(problem, rtol, progress=False)


def assert_within(found, exact, rtol, slack=0.0):
    value, error, converged = found[:3]
    assert converged, found
    miss = np.abs(np.ravel(value) - exact) - slack
    assert (miss <= np.minimum(2 * np.ravel(error), rtol * np.abs(exact))).all(), found


@pytest.fixture(scope="module")
def jumping():
    return solve(call())


@pytest.mark.long
def test_delta_gamma_and_two_scenarios_in_the_jump_market(jumping):
    assert_within(jumping.estimate(0, 100, 1), 0.64966, 2e-3)
    assert_within(jumping.estimate(0, 100, 2), 0.014531, 1e-2)
    vega, rate = (jumping.scenario(call(**each)) for each in ({"vol": 0.21}, {"rate": 1.1}))
    assert_within(vega[2:], 0.293730, 1e-2)
    assert_within(rate[2:], 0.207950, 1e-2)
    assert abs(vega.y0 - 13.055019) < 2 * vega.y0_error
    # Without the hedge by Z and R, a bar this small would take thirty times the paths.
    assert jumping.summary()["paths"] < 2e5


@pytest.mark.parametrize("changes", [{"horizon": 0.9}, {"x0": 102}, {"jump_mean": -0.13}, {}])
def test_any_number_can_change(jumping, changes):
    exact = call(**changes).reference.y0 - call().reference.y0
    assert_within(jumping.scenario(call(**changes), 0.05)[2:], exact, 0.05, slack=1e-9)


@pytest.mark.long
def test_a_large_change_says_so_and_another_form_is_refused():
    solution = fk.solve(call(), 1e-2, max_paths=8192, progress=False)
    found = solution.scenario(far := call(vol=0.6, strike=180), 1e-3)
    assert not found.converged and "too large" in found.limits[-1]
    assert abs(found.y0 - far.reference.y0) < 2 * found.y0_error
    with pytest.raises(ValueError, match="may change only numbers"):
        solution.scenario(fk.problems.merton_basket(2))


@pytest.mark.long
def test_far_states_are_refused_flagged_and_estimated(jumping, tmp_path):
    for function in (jumping.y, jumping.z, jumping.r, jumping.gradient, jumping.hedge):
        with pytest.raises(ValueError, match=r"x\[1, 0\] = 2000 .*estimate.*Box.*extrapolate=True"):
            function(0.5, [100, 2000])
        assert len(function(0.5, [100, 2000], extrapolate=True)) == 2
    paths = jumping.simulate(20_000)
    jumping.y(np.tile(paths.t, 20_000), paths.x.reshape(-1, 1))
    jumping.export(tmp_path)
    loaded = fk.load(tmp_path)
    assert loaded.policy(0.5, [[100], [2000]])["inside"].numpy().tolist() == [True, False]
    np.testing.assert_allclose(loaded.gradient(0, [[100]]), jumping.gradient(0, 100), rtol=1e-5)
    x = np.array([[90.0], [2000]])
    assert_within(jumping.estimate(0.5, x, rtol=0.02), call().reference.y(0.5, x)[:, 0], 0.02)
    assert_within(jumping.estimate(1, [110, 130], 1), 1, 1e-3)


def test_exposure_on_given_dates_in_any_order(jumping):
    profile = jumping.exposure(dates=[0.37, 0.05, 1, 0.37, 0], quantiles=0.9)
    assert profile.t.tolist() == [0.37, 0.05, 1, 0.37, 0]
    misses = np.abs(profile.positive[:, 0] - 12.761289 * np.exp(0.05 * profile.t))
    assert (misses < 2 * profile.positive_error[:, 0]).all() and profile.positive_error.max() < 0.4
    random, t = np.random.default_rng(0), 0.37
    counts, drift = random.poisson(t, 10**6), 0.03 - np.expm1(-0.1 + 0.15**2 / 2)
    logs = random.normal(drift * t - 0.1 * counts, np.sqrt(0.04 * t + 0.15**2 * counts))
    exact = call().reference.y(t, 100 * np.exp([[np.quantile(logs, 0.9)]]))
    assert abs(profile.quantiles[0, 0] - exact) < 2 * profile.quantiles_error[0, 0] < 2


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: s.estimate(0, 100, 3), "order must be from 0 to 2"),
        (lambda s: s.estimate(0, 100, rtol=5), "rtol is a fraction"),
        (lambda s: s.estimate(2, 100), r"t must be in \[0, 1\]"),
        (lambda s: s.scenario(call), "Call it to get the problem"),
        (lambda s: s.exposure(dates=[0.5, 3]), r"dates must be .* in \[0, 1\]"),
    ],
)
def test_mistakes(jumping, use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(jumping)


@pytest.mark.long
def test_the_gradient_along_a_constant_volatility():
    def diffusion(s):
        return (s.x[:, :1] * s.x[:, 1:] * np.array([1, 0]))[:, :, None]

    solution = solve(
        fk.FBSDE([1, 0.2], 1, None, diffusion, terminal=lambda x: ops.relu(x[:, 0] - 1))
    )
    exact = np.array([stats.norm.cdf(0.1), stats.norm.pdf(0.1)])
    np.testing.assert_allclose(solution.gradient(0, [1, 0.2])[0, 0], exact, rtol=0.015)
    assert solution.gradient(0.5, [1, 0.2])[0, 0, 1] == pytest.approx(0.28139, rel=0.05)
    assert_within(solution.estimate(0, [1, 0.2], 1), exact, 0.01)
    with pytest.raises(ValueError, match=r"x\[0, 1\] = 0.4 is far outside"):
        solution.y(0, [1, 0.4])


@pytest.mark.long
def test_a_restart_keeps_the_curve_and_the_dates_that_are_left():
    """Y is the discounted sum of the payments of X that are still due, and X has no drift."""
    rate, dates = fk.interpolate([0, 0.5], [0.02, 0.1], "previous"), np.array([0.3, 0.6, 0.9])
    amounts = fk.interpolate(dates, [1, 2, 3], "previous")
    events = [fk.Payment(dates, lambda s: amounts(s.t) * s.x)]
    solution = solve(
        fk.FBSDE(1, 1, None, 0.1, None, lambda s: -rate(s.t) * s.y, events=events), 5e-3
    )
    worth = {0.6: 2 + 3 * np.exp(-0.03), 0.4: (2 + 3 * np.exp(-0.03)) * np.exp(-0.012)}
    for t, exact in worth.items():
        assert_within(solution.estimate(t, [1.05, 50]), exact * np.array([1.05, 50]), 5e-3)
    assert_within(solution.estimate(0.6, 1, 1), worth[0.6], 5e-3)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=3), st.integers(0, 99))
def test_a_stencil_is_exact_for_a_product_of_six_linear_functions(axes, seed):
    slopes = np.random.default_rng(seed).normal(size=(6, 3))
    stencil = Stencil.along(list(0.3 * np.eye(3)[axes]), 3)
    found = stencil.weights[0] @ np.prod(1 + stencil.moves @ slopes.T, 1) / 0.3 ** len(axes)
    factors = np.indices([6] * len(axes)).reshape(len(axes), -1).T
    exact = sum(np.prod(slopes[each, axes]) for each in factors if len(set(each)) == len(axes))
    assert found == pytest.approx(exact, abs=1e-9)


@pytest.mark.long
def test_the_command_prints_greeks(capsys):
    assert (
        main(["solve", "merton_call", "--rtol=0.01", "--greeks=1", "--json", "--noprogress"]) == 0
    )
    found, price = (
        json.loads(capsys.readouterr().out)["gradient"],
        Merton(0.9, 1, 0.05, 0.25, 0.3, 0.5, 0.25).price,
    )
    exact = np.diff(price(0, np.array([0.999, 1.001]))) / 0.002
    assert_within((found["value"], found["error"], found["converged"]), exact, 0.05)


@pytest.mark.long
def test_the_delta_of_a_digital():
    problem = fk.FBSDE(
        100, 1, None, lambda s: 0.2 * s.x, terminal=lambda x: ops.where(x > 100, 1.0, 0.0)
    )
    assert_within(solve(problem).estimate(0, 100, 1), stats.norm.pdf(0.1) / 20, 0.01)


@pytest.mark.long
def test_a_bermudan_against_a_lattice():
    below, here, above = (fk.problems.bermudan_put(x).reference.y0 for x in (35.8, 36, 36.2))
    solution = solve(fk.problems.bermudan_put())
    assert_within(solution.estimate(0, 36, 1), (above - below) / 0.4, 0.01)
    assert_within(solution.estimate(0, 36, 2), (above - 2 * here + below) / 0.04, 0.03)


@pytest.mark.long
def test_hestons_greeks():
    solution = solve(fk.problems.heston_call(), 2e-3)
    assert_within(solution.estimate(0, [100, 0.04], 1), [0.8593, 56.54], 0.02)
    below, here, above = solution.gradient(0, [[99, 0.04], [100, 0.04], [101, 0.04]])[:, 0]
    np.testing.assert_allclose(here, [0.8593, 56.54], rtol=0.02)
    assert (above - below)[0] / 2 == pytest.approx(0.0149, rel=0.15)
    profile = solution.exposure(dates=1)
    assert abs(profile.positive.item() - 6.935) < 2 * profile.positive_error.item()


@pytest.mark.long
def test_a_hundred_deltas():
    """The assets are alike, so each delta is a hundredth of the slope in all of them together."""
    solution = solve(fk.problems.merton_basket(100))
    below, above = (
        k * fk.problems.merton_basket(100, 0.9 / k).reference.y0 for k in (0.998, 1.002)
    )
    found, exact = solution.estimate(0, np.ones(100), 1, 0.01), (above - below) / 0.004 / 100
    assert found.converged and np.linalg.norm(found.value - exact) < 0.01 * 10 * exact
    assert np.mean(np.abs(found.value - exact) <= found.error) > 0.9


@pytest.mark.long
def test_the_marginal_value_of_a_control():
    problem = fk.problems.execution()
    x = np.array([[0.4, 100], [3.4, 100]])
    assert_within(solve(problem).estimate(0.5, x), problem.reference.y(0.5, x).ravel(), 1e-3)
