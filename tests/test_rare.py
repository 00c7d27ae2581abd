"""Rare jumps, tail marks and payoffs in a far tail."""

import numpy as np
import pytest
from helpers import assert_mean, assert_right
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments.families import black
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.rollout import trace_paths
from fbsde_keras.train import scout
from fbsde_keras.train.survey import formulate, survey_of


def default(rate):
    """A bond whose rare loss is worth a tenth of it."""
    jumps = fk.Jumps(rate, 1, compensated=False)
    return fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: 1 - 0.1 / rate * ops.minimum(x, 1))


def call(strike):
    return fk.FBSDE(100, 1, None, lambda s: 0.2 * s.x, terminal=lambda x: ops.relu(x - strike))


@pytest.mark.xdist_group("default")
@pytest.mark.long
def test_a_rarer_default_costs_no_more():
    costs = []
    for rate in (1e-2, 1e-4, 1e-8):
        solution = fk.solve(default(rate), progress=False)
        assert_right(solution, 1 + 0.1 / rate * np.expm1(-rate))
        assert solution.r(0.5, 0).item() == pytest.approx(-0.1 / rate, rel=0.05)
        costs.append([solution.summary()[name] for name in ("iterations", "paths")])
    assert (np.array(costs) <= costs[0]).all()


@pytest.mark.xdist_group("default")
@pytest.mark.long
def test_a_rare_default_reopens_exports_and_shows_in_the_exposure(tmp_path):
    first, again = (fk.solve(default(1e-4), directory=tmp_path, progress=False) for _ in range(2))
    assert again.y0 == first.y0 and set(again.seconds) == {"set-up"}
    again.export(tmp_path / "export")
    loaded = fk.load(tmp_path / "export")
    assert loaded.policy([0.5], [[0.0]])["r"].numpy() == pytest.approx(-1000, rel=0.05)
    # About half of the 20,000 paths may default, which leaves a standard error of 1.5%.
    assert again.exposure().negative[-1] == pytest.approx(-0.0999, rel=0.06)
    assert loaded.simulate(100, 0)["x"].numpy().max() == 0  # These follow the problem's own law.


@pytest.mark.long
def test_a_catastrophe_beyond_a_threshold():
    jumps = fk.Jumps(1e-4, 1e4, compensated=False)
    problem = fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: 10 - ops.relu(x - 5000))
    solution = fk.solve(problem, progress=False)
    assert_right(solution, 9.499975)
    assert solution.r(0.5, 0).item() == pytest.approx(-5000, rel=0.05)


@pytest.mark.long
def test_a_rare_jump_that_raises_the_rate_of_the_next():
    def rate(s):
        return 1e-6 * ops.relu(1 - s.x) + 0.5 * s.x * (2 - s.x)

    jumps = fk.Jumps(rate, 1, compensated=False)
    problem = fk.FBSDE(0, 2, jumps=jumps, terminal=lambda x: ops.relu(x - 1))
    solution = fk.solve(problem, 1e-2, progress=False)
    assert_right(solution, 2e-6 * np.exp(-1), slack=1e-11)
    assert solution.r(1, 0).item() == pytest.approx(1 - np.exp(-0.5), rel=0.1)


@pytest.mark.long
def test_a_layer_that_one_mark_in_a_million_reaches():
    law = stats.lognorm(1.0)
    level = law.isf(1e-6)
    jumps = fk.Jumps(5, lambda s, w: ops.relu(w - level), law, compensated=False)
    solution = fk.solve(fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: x), 1e-2, progress=False)
    assert_right(solution, 5 * black(law.mean(), level, 1.0))
    assert solution.r(0.5, 0, level + 50).item() == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize("strike", [250, 200])
@pytest.mark.xdist_group("far call")
@pytest.mark.long
def test_a_call_far_out_of_the_money(strike):
    solution = fk.solve(call(strike), 1e-2, progress=False)
    exact = black(100, strike, 0.04)
    assert_right(solution, exact)
    assert solution.y0 == pytest.approx(exact, rel=0.01)
    spot = 0.75 * strike
    delta = stats.norm.cdf((np.log(0.75) + 0.01) / 0.02**0.5)
    assert solution.z(0.5, spot).item() == pytest.approx(0.2 * spot * delta, rel=0.3)


def test_a_payoff_that_no_path_reaches_has_a_bar():
    solution = fk.solve(call(1000), progress=False)
    assert solution.y0 == 0 and black(100, 1000, 0.04) < solution.y0_error < 1e-6


@pytest.mark.parametrize("name", ["merton_call", "kou_call", "hjb", "heston_call"])
def test_ordinary_problems_keep_their_own_law(name):
    assert survey_of(formulate(getattr(fk.problems, name)()), 0, None).tails is None


@given(st.floats(-8, 0.5), st.booleans(), st.integers(0, 99))
def test_weights_undo_any_proposal(log_rate, reads_x, seed):
    """X's second component counts jumps, and its first is W plus their marks."""
    level = 10.0**log_rate
    jumps = fk.Jumps(
        (lambda s: level + 0 * s.x[:, :1]) if reads_x else level,
        lambda s, w: ops.concatenate([w, 1 + 0 * w], 1),
        stats.norm(0.3, 0.5),
        compensated=False,
    )
    problem = fk.FBSDE([0, 0], 1, None, [[1], [0]], jumps, terminal=lambda x: x[:, 0])
    survey = survey_of(formulate(problem), seed, None, tails=False)
    equation = survey.formulation.equation
    proposal = scout.wide_proposal(equation, survey.scales, may_tilt=True, reverts=seed % 2)
    scheme = Scheme(equation, seed, np.arange(40_000), survey.timeline.grid(4).fixed(), proposal)
    end = trace_paths(scheme, Moment.at)
    weight, (total, count) = end.weight.numpy()[:, 0].astype(float), end.x.numpy().T
    assert (count > 0).mean() > 0.3
    samples = np.column_stack([weight, weight * total, weight * count / level])
    assert_mean(samples, [1, 0.3 * level, 1])


@pytest.mark.long
def test_a_bermudan_far_out_of_the_money_is_not_taken_for_a_blow_up():
    problem = fk.problems.bermudan_put(319, 161, 1.39, 12, 0.043, 0.155)
    solution = fk.solve(problem, 3e-3, 5, atol=1e-4, progress=False)
    assert_right(solution, problem.reference.y0)
