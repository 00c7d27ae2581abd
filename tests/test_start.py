"""Solves that begin from an earlier solution, and the two-level estimate."""

import numpy as np
import pytest
from helpers import assert_right, assert_solved
from keras import ops

import fbsde_keras as fk
from fbsde_keras import compiled
from fbsde_keras.estimate.estimator import Goal
from fbsde_keras.estimate.multilevel import use_levels
from fbsde_keras.estimate.origin import Origin
from fbsde_keras.estimate.sampling import ValueSampler

pytestmark = pytest.mark.xdist_group("start")


def solve(problem, rtol=2e-3, **options):
    return fk.solve(problem, rtol, progress=False, **options)


@pytest.fixture(scope="module")
def first():
    return solve(fk.problems.merton_call())


@pytest.mark.parametrize(
    "change", [{"vol": 0.26}, {"x0": 1.05}, {"horizon": 1.05}, {"rate": 0.32, "jump_std": 0.26}]
)
def test_a_small_change_needs_no_training_and_no_compilation(first, change, monkeypatch):
    solve(fk.problems.merton_call(), start=first)  # Other tests may have pushed its program out.
    monkeypatch.setattr(compiled, "_HostProgram", None)
    before, problem = first.z(0.5, 1), fk.problems.merton_call(**change)
    solution = solve(problem, start=first)
    monkeypatch.undo()
    assert_solved(problem, solution, 2e-3)
    assert solution.summary()["iterations"] == 0 and first.z(0.5, 1) == before


@pytest.mark.parametrize("change", [{"strike": 1.0}, {"x0": 100, "strike": 110}])
@pytest.mark.long
def test_a_larger_change_trains_until_z_and_r_are_right(first, change):
    solution = solve(problem := fk.problems.merton_call(**change), start=first)
    assert_solved(problem, solution, 2e-3)
    assert solution.summary()["iterations"] > 0


@pytest.mark.long
def test_an_untrained_solution_can_be_stored_and_started_from(first, tmp_path):
    problem = fk.problems.merton_call(vol=0.26)
    solution = solve(problem, start=first, directory=tmp_path)
    assert solve(problem, directory=tmp_path).y0 == solution.y0
    assert solve(problem, start=fk.Solution.load(tmp_path)).summary()["iterations"] == 0


def test_another_form_is_refused(first):
    with pytest.raises(ValueError, match="With start a problem may change only numbers"):
        solve(fk.problems.merton_basket(2), start=first)
    with pytest.raises(TypeError, match=r"start must be an fk\.Solution"):
        solve(fk.problems.merton_call(), start=first.model)


def test_two_levels_agree_with_the_formula_and_take_less_work(first):
    model = first.model
    origin = Origin(ValueSampler(model.policy, 1, False), model.timeline, np.ones(1), 8, map)
    y = origin.estimator(origin.y, Goal(7e-4, 0, None), np.ones(1))
    use_levels(origin, y, origin.y)
    y.sharpen()
    assert abs(y.estimate.value - 0.227266) < 2 * y.estimate.error < 4e-4
    assert y.ladder.steps_per_path < 0.7 * 7 * y.ladder.base


def test_a_stiff_linear_driver_is_integrated_exactly():
    model = fk.DeepFBSDE(fk.FBSDE(1, 1, driver=lambda s: 5 * (2 - s.y), terminal=ops.abs), 2)
    samples = ValueSampler(model.policy, 0, True)(0, model.grid).value
    np.testing.assert_allclose(samples, 2 - np.exp(-5), rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("lq_jumps", {"horizon": 1.05}),
        ("hjb", {"strength": 1.05}),
        ("bermudan_put", {"x0": 37}),
        ("heston_call", {"v0": 0.042}),
        ("market_maker", {"rate": 52}),
    ],
)
def test_other_kinds_of_problem(name, change):
    make = getattr(fk.problems, name)
    earlier = solve(make())
    solution, problem = solve(make(**change), start=earlier), make(**change)
    assert solution.summary()["iterations"] < earlier.summary()["iterations"]
    if solution.objective is None:
        assert_right(solution, problem.reference.y0, slack=1e-4 * abs(problem.reference.y0))
    else:
        assert solution.converged and solution.u_error < 0.03
        assert abs(solution.objective - problem.reference.objective) < 2 * solution.objective_error
