"""Contracts solved whole, and used through each interface."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_mean, assert_right, assert_solved
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments.errors import relative_l2
from fbsde_keras.problems.lattice import Lattice, LogGrid, Market, evenly
from fbsde_keras.problems.reference import known

MONTHS = evenly(12, 1)
PRICES = np.linspace(80, 115, 8)[:, None]
together = pytest.mark.xdist_group("note")


def put(x):
    return ops.relu(100 - x)


def note():
    """All four events with jumps: a put that its issuer may cancel, with a fee and a dividend."""
    market, fees, looks = Market(rate=0.5), [0, 0.37, 1], [0.25, 0.6]
    events = [
        fk.Exit(looks, lambda s: 120 - s.x, 1),
        fk.Exercise(MONTHS, lambda s: put(s.x)),
        fk.Exercise(MONTHS[:-1], lambda s: put(s.x) + 8, by="issuer"),
        fk.Payment(fees, lambda s: 0.3 - 0.01 * s.y),
        fk.Reset(0.37, lambda s: s.x - 2),
    ]
    grid = LogGrid(market, 100, 1)
    payoff = np.maximum(100 - grid.x, 0)

    def at_date(t, x, y):
        y = grid.read(y, x - 2) if t == 0.37 else y
        y = y + 0.3 - 0.01 * y if t in fees else y
        y = np.minimum(y, payoff + 8) if t in MONTHS[:-1] else y
        y = np.maximum(y, payoff) if t in MONTHS else y
        return y + grid.above(120) * (1 - y) if t in looks else y

    lattice = Lattice(market, grid, 1, payoff, np.r_[fees, looks, MONTHS], at_date)
    problem = fk.FBSDE(100, 1, **market.dynamics(), terminal=put, events=events)
    return known(problem, **lattice.fields)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    problem, folder = note(), tmp_path_factory.mktemp("note")
    return problem, fk.solve(problem, 3e-3, directory=folder, progress=False), folder


@together
def test_all_events_together(run):
    problem, solution, _ = run
    exact = problem.reference
    assert_right(solution, exact.y0)
    np.testing.assert_allclose(solution.y(0, 100)[0], solution.y0, rtol=1e-4)
    for t in (0.1, 0.37, 0.44, 0.5, 0.8):  # Y's spread is about 8, and Z's size about 10.
        np.testing.assert_allclose(solution.y(t, PRICES), exact.y(t, PRICES), atol=0.15)
    for t in (0.1, 0.44, 0.8):
        np.testing.assert_allclose(solution.z(t, PRICES), exact.z(t, PRICES), atol=0.7)
        np.testing.assert_allclose(solution.r(t, PRICES), exact.r(t, PRICES), atol=0.4)
    slopes = (exact.y(0.37, PRICES + 0.01) - exact.y(0.37, PRICES - 0.01)) / 0.02
    np.testing.assert_allclose(solution.gradient(0.37, PRICES)[..., 0], slopes, atol=0.04)
    assert (solution.y(0.6, 130), solution.z(0.6, 130), solution.hedge(0.6, 130)) == (1, 0, 0)
    np.testing.assert_allclose(solution.y(1, [90, 110])[:, 0], [10.2, 0.3], rtol=1e-5)


@together
def test_bounds_are_printed(run):
    problem, solution, _ = run
    lower, upper, error = solution.bounds
    assert lower - 2 * error <= problem.reference.y0 <= upper + 2 * error
    np.testing.assert_allclose(upper + error, solution.y0 + solution.y0_error)
    assert "bounds" in repr(solution)
    assert json.loads(json.dumps(solution.summary()))["bounds"]["lower"] == lower.tolist()


@together
def test_whether_to_exercise(run):
    _, solution, _ = run
    x = [70, 100, 115]
    assert solution.exercise(0.5, x, "holder")[:, 0].tolist() == [True, False, False]
    assert solution.exercise(1 / 12, x, "issuer")[:, 0].tolist() == [False, True, False]
    assert not solution.exercise(0.1, x).any()
    with pytest.raises(ValueError, match="by must be"):
        solution.exercise(0, x, "bank")


@together
@pytest.mark.long
def test_paths_say_when_and_why_they_ended(run):
    _, solution, _ = run
    paths = solution.simulate(4000)
    assert set(paths.reason) == {-1, 0, 1, 2}
    last = paths.x[:, -1]
    for reason, dates in enumerate([[0.25, 0.6], MONTHS, MONTHS[:-1]]):
        assert np.isin(paths.ended[paths.reason == reason], np.float32(dates)).all()
    assert (paths.ended[paths.reason == -1] == 1).all()
    assert (last[paths.reason == 0] >= 120).all()
    taken = paths.reason == 1
    np.testing.assert_allclose(paths.payoff[taken], 100 - last[taken], atol=1e-4)
    assert solution.exercise(paths.ended[taken], last[taken], "holder").all()
    assert not paths.z[np.float32(paths.t[:-1]) >= paths.ended[:, None]].any()
    assert (paths.y[:, -1] - paths.payoff).std() < paths.payoff.std() / 5


@together
@pytest.mark.long
def test_exposure_and_backtest_stop_with_the_contract(run):
    _, solution, _ = run
    paths, profile = solution.simulate(20_000, seed=1), solution.exposure(20_000, seed=1)
    np.testing.assert_allclose(profile.positive[0], solution.y0, rtol=1e-4)
    reached = paths.ended == 1
    paid = np.maximum(paths.payoff, 0) * reached[:, None]  # On other paths than the exposure's.
    assert_mean(paid, profile.positive[-1], slack=profile.positive_error[-1])
    left = solution.backtest(paths=4000)
    for each in left:
        assert_mean(each, 0, slack=solution.y0_error)
    assert left.hedge.std() < left.delta.std() < 0.7 * left.unhedged.std()


@together
@pytest.mark.long
def test_the_export_and_a_reopened_run_agree(run, tmp_path):
    problem, solution, folder = run
    again = fk.solve(problem, 3e-3, directory=folder, progress=False)
    np.testing.assert_array_equal(again.bounds, solution.bounds)
    assert again.model is not None
    again.export(tmp_path / "model")
    model, x = tf.saved_model.load(str(tmp_path / "model")), np.float32(PRICES)
    for t in (0, 0.37, 0.5, 1):
        np.testing.assert_allclose(model.policy(t, x)["y"], solution.y(t, x), atol=1e-4)
        np.testing.assert_array_equal(model.exercise(t, x), solution.exercise(t, x))
    served = model.signatures["serving_default"](t=tf.fill([8], 0.5), x=tf.constant(x))
    np.testing.assert_array_equal(served["exercise"], solution.exercise(0.5, x))
    np.testing.assert_array_equal(model.simulate(20, 0)["reason"], solution.simulate(20).reason)


@pytest.mark.long
def test_the_bounds_hold_for_a_rule_that_is_barely_trained():
    problem = fk.problems.swing(dates=6, rights=2)
    solution = fk.solve(problem, max_iterations=1, max_paths=50_000, progress=False)
    lower, upper, error = solution.bounds
    assert not solution.converged
    assert (lower + error < problem.reference.y0).all()
    assert (problem.reference.y0 < upper + error).all()


@pytest.mark.long
def test_a_barrier_at_every_moment_over_a_box():
    problem = fk.problems.barrier_call(fk.Box(85, 115))
    solution = fk.solve(problem, 3e-3, progress=False)
    assert_solved(problem, solution, 3e-3)
    np.testing.assert_allclose(solution.y(0, PRICES), problem.reference.y(0, PRICES), atol=0.03)
    assert solution.bounds is None
    with pytest.raises(TypeError, match=r"needs a problem with an fk\.Exercise"):
        solution.exercise(0, 100)


@pytest.mark.long
def test_fit_learns_y0_before_the_events_of_time_zero():
    events = [fk.Payment(0, 5), fk.Exercise(MONTHS, lambda s: put(s.x))]
    model = fk.DeepFBSDE(fk.FBSDE(100, 1, **Market().dynamics(), terminal=put, events=events), 4)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, 600)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=100)
    model.fit(epochs=6, verbose=0)
    # The European put is worth 0.47 less.
    assert model.y0.numpy() == pytest.approx(5 + 6.0428, abs=0.1)
    z = model.policy.point(tf.fill([8, 1], 0.25), tf.constant(PRICES, tf.float32)).z
    exact = fk.problems.bermudan_put(100, 100, 1, 12, 0.05).reference.z(0.25, PRICES)
    assert relative_l2(z, exact) < 0.05


@pytest.mark.long
@pytest.mark.parametrize("name", ["swing", "asian_call", "autocall", "american_call"])
def test_the_library(solved, name):
    assert_solved(*solved(name))


@pytest.mark.long
def test_an_autocallable_is_right_just_before_maturity(solved):
    """To 5% of the step at its protection, which the plain payoff as a guess misses by 20%."""
    problem, solution = solved("autocall")
    prices = np.linspace(60, 130, 141)[:, None]
    np.testing.assert_allclose(
        solution.y(1.975, prices), problem.reference.y(1.975, prices), atol=1.5
    )


@pytest.mark.long
def test_a_swing_is_right_between_its_dates(solved):
    problem, solution = solved("swing")
    for t in np.array([2.5, 6.9, 9.5, 10.5, 10.9, 11.5]) / 12:
        np.testing.assert_allclose(solution.y(t, PRICES), problem.reference.y(t, PRICES), atol=0.4)


@pytest.mark.long
def test_exercise_under_a_nonlinear_driver():
    """A put's hedge never borrows, so the higher rate for that must change nothing."""

    def driver(s):
        return -0.05 * s.y + 0.03 * ops.relu(s.z[:, :, 0] / 0.2 - s.y)

    plain = fk.problems.bermudan_put(100, 100, 1, 12, 0.05)
    problem = fk.FBSDE(100, 1, plain.drift, plain.diffusion, None, driver, put, events=plain.events)
    solution = fk.solve(problem, progress=False)
    assert_right(solution, plain.reference.y0)
    assert solution.bounds is None


@pytest.mark.long
def test_a_coupon_bond_with_a_rare_default():
    dates, decay = evenly(20, 5), 0.034
    events = [fk.Payment(dates, 1e6), fk.Exit(None, lambda s: 0.5 - s.x, 4e7)]
    default = fk.Jumps(0.004, 1, compensated=False)
    bond = fk.FBSDE(0, 5, None, None, default, lambda s: -0.03 * s.y, 1e8, events=events)
    survives = np.exp(-5 * decay)
    exact = np.exp(-decay * dates).sum() + 100 * survives + 40 * 0.004 / decay * (1 - survives)
    assert_right(fk.solve(bond, progress=False), 1e6 * exact)


@pytest.mark.long
def test_ruin_by_jumps_alone():
    """Cramer and Lundberg's. Ruin after the horizon has a chance under 1e-5."""
    claims = fk.Jumps(1, lambda s, w: -w, stats.expon(), compensated=False)
    ruin = fk.FBSDE(1, 15, 3, None, claims, events=[fk.Exit(None, lambda s: s.x, 1)])
    assert_right(fk.solve(ruin, 1e-2, progress=False), np.exp(-2 / 3) / 3, 1e-5)
