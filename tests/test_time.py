"""Coefficients that step, spike and cycle in time, with nothing declared."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_mean, assert_right, assert_solved, forward
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from scipy import integrate, interpolate

import fbsde_keras as fk
from experiments import curves
from fbsde_keras.problems.reference import known
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train import survey

DAY = 1 / 365


def during(t, start, end):
    return ops.cast((t >= start) & (t < end), t.dtype)


def call(vol, x0=1, horizon=1):
    return fk.FBSDE(
        x0, horizon, diffusion=lambda s: vol(s.t) * s.x, terminal=lambda x: ops.relu(x - x0)
    )


def solve(problem, rtol=2e-3, **options):
    return fk.solve(problem, rtol, progress=False, **options)


def timeline_of(problem, dtype="float32"):
    return survey.survey_of(survey.formulate(problem, dtype), 0, None).timeline


@pytest.mark.parametrize(
    ("problem", "starts", "vols", "exact"),
    [
        (call(lambda t: ops.where(t < 0.22, 0.4, 0.2), 100), [0, 0.22], [0.4, 0.2], 10.251653),
        (
            call(lambda t: ops.where(t < 355 * DAY, 0.15, 0.3)),
            [0, 355 * DAY],
            [0.15, 0.3],
            0.062189,
        ),
        (
            call(lambda t: 0.2 + 1.3 * during(t * 365, 30, 31), horizon=0.25),
            [0, 30 * DAY, 31 * DAY],
            [0.2, 1.5, 0.2],
            0.0505152,
        ),
    ],
    ids=["two pieces", "a late step", "one wild day"],
)
@pytest.mark.long
def test_a_call_under_a_stepped_volatility(problem, starts, vols, exact):
    curves.with_reference(problem, starts, vols)
    assert problem.reference.y0 == pytest.approx(exact, rel=1e-5)
    assert_solved(problem, solve(problem), 2e-3)


def test_a_payment_over_five_days():
    def driver(s):
        return -0.03 * s.y + 365 * during(s.t, 105 * DAY, 110 * DAY)

    solution = solve(fk.FBSDE(0, 1, driver=driver, terminal=100))
    assert_right(solution, 102.00057, slack=5e-6)
    days = np.array([100, 107.5, 115])
    exact = 100 * np.exp(-0.03 * (1 - days * DAY)) + [5, 2.5, 0]
    np.testing.assert_allclose(solution.y(days * DAY, np.zeros(3))[:, 0], exact, atol=0.15)


@pytest.mark.long
def test_a_yearly_cycle_over_32_years():
    def driver(s):
        return s.x * (1 - ops.cos(2 * np.pi * s.t) / 2)

    solution = solve(fk.FBSDE(1, 32, diffusion=0.01, driver=driver))
    assert_right(solution, 32)
    assert solution.z(16, [1]).item() == pytest.approx(0.16, rel=0.15)


@pytest.mark.long
def test_a_put_under_seven_pillars_takes_about_the_work_of_a_flat_one(tmp_path):
    stepped, flat = (curves.pillar_put(flat) for flat in (False, True))
    solution, plain = solve(stepped), solve(flat)
    assert_solved(stepped, solution, 2e-3)
    assert solution.summary()["iterations"] == plain.summary()["iterations"]
    assert solution.model.steps <= 1.5 * plain.model.steps
    # Every interface steps on the dates, and reads the curves between them.
    solution.export(tmp_path)
    loaded, paths = fk.load(tmp_path), solution.simulate(5)
    for times in (paths.t, solution.exposure(100).t, loaded.simulate(5, 0)["t"].numpy()):
        assert np.abs(times[:, None] - curves.PILLARS).min(0).max() < 1e-6
    np.testing.assert_allclose(loaded.simulate(5, 0)["x"], paths.x, rtol=1e-4)
    np.testing.assert_allclose(paths.z[:, 5], solution.z(paths.t[5], paths.x[:, 5]), rtol=1e-3)
    np.testing.assert_allclose(loaded.policy(0.3, [[90]])["z"], solution.z(0.3, [90]), rtol=1e-4)
    left = solution.backtest(paths=4000, steps=128)
    assert left.delta.std() < 0.15 * left.unhedged.std()
    assert_mean(left.delta, 0, slack=0.05)  # Euler's bias is under 0.5% of the price.


@pytest.mark.long
def test_a_market_that_closes_at_weekends():
    problem = call(lambda t: 0.25 * ops.cast(t * 365 % 7 < 5, t.dtype))
    days = np.arange(365)
    assert_solved(
        curves.with_reference(problem, days * DAY, 0.25 * (days % 7 < 5)), solve(problem), 2e-3
    )


@pytest.mark.long
def test_a_smooth_spike_of_one_hour():
    """It adds 0.02 to the variance, so the price is that at a volatility of root 0.06."""

    def vol(t):
        spike = ops.exp(-(((t - 0.613) / 1e-4) ** 2) / 2) / (1e-4 * np.sqrt(2 * np.pi))
        return ops.sqrt(0.04 + 0.02 * spike)

    solution, exact = solve(call(vol)), curves.stepped_call([0], [0.06**0.5]).reference
    assert_right(solution, exact.y0)
    assert solution.z(0, [1]).item() == pytest.approx(
        exact.z(0, np.ones((1, 1))).item() * 0.2 / 0.06**0.5, rel=0.05
    )


@pytest.mark.long
def test_a_window_in_a_jump_rate_and_a_step_in_a_jump_size():
    """For g = x, R is the size, and Y0 the integral of the rate times the size."""
    jumps = fk.Jumps(
        lambda s: 0.5 + 200 * during(s.t, 0.5, 0.505),
        lambda s, w: ops.where(s.t < 0.31, 2.0, 1.0),
        compensated=False,
    )
    problem = known(
        fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: x),
        lambda: 0.5 * 1.31 + 1,
        r=lambda t, x: np.full((len(x), 1, 1), 2.0 if t < 0.31 - 1e-6 else 1.0),
    )
    assert_solved(problem, solve(problem), 2e-3)


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.long
def test_a_step_in_a_clock_that_is_part_of_the_state(noise):
    def diffusion(s):
        return ops.where(s.x[:, 1:] < 0.22, 0.4, 0.2) * s.x * np.array([1, 0]) + [0, noise]

    solution = solve(
        fk.FBSDE([100, 0], 1, [0, 1], diffusion, terminal=lambda x: ops.relu(x[:, 0] - 100))
    )
    assert_right(solution, 10.251653)
    assert solution.z(0, [100, 0])[0, 0, 0] == pytest.approx(22.05, rel=0.05)


@pytest.mark.long
def test_a_control_whose_cost_steps_on_a_date():
    def cost(t):
        return 1 + 3 * (t >= 0.37 - 1e-6)

    def reward(s):
        return -(s.x**2 + ops.where(s.t < 0.37, 1.0, 4.0) * s.u**2) / 2

    riccati = integrate.solve_ivp(
        lambda t, v: [v[0] ** 2 / cost(t) - 1, -0.045 * v[0]],
        (1, 0),
        [1, 0],
        dense_output=True,
        rtol=1e-10,
        max_step=1e-3,
    ).sol
    problem = fk.Control(1, 1, 1, lambda s: s.u, 0.3, None, reward, lambda x: -(x**2) / 2)
    known(problem, y=lambda t, x: -riccati(t)[0] * x, u=lambda t, x: -riccati(t)[0] * x / cost(t))
    solution = solve(problem, 1e-3)
    assert_solved(problem, solution)
    assert abs(solution.objective + riccati(0) @ [0.5, 1]) < 2 * solution.objective_error


@pytest.mark.long
def test_an_argmax_may_read_a_clock_in_the_state():
    """With P = 1 the best u is -x, at a cost of (1 + 0.09) / 2."""
    problem = fk.Control(
        x0=[1, 0],
        horizon=1,
        controls=1,
        drift=lambda s: ops.concatenate([s.u, ops.ones_like(s.t)], 1),
        diffusion=[0.3, 0],
        reward=lambda s: -(s.x[:, :1] ** 2 + s.u**2) / 2,
        terminal_reward=lambda x: -(x[:, 0] ** 2) / 2,
        argmax=lambda s: s.y[:, :1] + 0 * s.x[:, 1:],
    )
    solution = solve(problem, 5e-3)
    assert_right(solution, [-1, 0])
    assert abs(solution.objective + 0.545) < 2 * solution.objective_error
    assert solution.z(0.5, [0.6, 0.5])[0, 0, 0] == pytest.approx(-0.3, rel=0.05)


@pytest.mark.long
def test_what_the_scan_misses_shows_in_the_bar(monkeypatch):
    monkeypatch.setattr(Timeline, "from_scan", lambda scan, dtype: Timeline.uniform(0.25, dtype))
    problem = curves.stepped_call([0, 30 * DAY, 31 * DAY], [0.2, 1.5, 0.2], horizon=0.25)
    solution = solve(problem, 1e-2)
    assert np.ptp(np.diff(solution.simulate(1).t)) < 1e-9
    assert abs(solution.y0 - 0.0505152) < 2 * solution.y0_error < 0.002


@pytest.mark.long
def test_a_knot_moved_over_40_dates():
    """The truth is in a 95% interval in at least 36 of 40, but for one set of dates in twenty."""
    off = []
    for draw in range(40):
        problem = curves.moved_knot(draw, seed=0)
        solution = solve(problem, 5e-3, seed=draw)
        assert solution.converged and solution.z(0, [100]).item() == pytest.approx(
            problem.reference.z(0, np.array([[100]])).item(), rel=0.1
        )
        off.append(abs(solution.y0 - problem.reference.y0).item() / solution.y0_error.item())
    assert sum(bars <= 1 for bars in off) >= 36 and max(off) < 3


WINDOWS = {
    "comparisons": lambda t, a, b: during(t, a, b),
    "distance": lambda t, a, b: ops.cast(ops.abs(t - (a + b) / 2) < (b - a) / 2, t.dtype),
    "signs": lambda t, a, b: ops.sign(t - a) - ops.sign(t - b),
    "table": lambda t, a, b: fk.interpolate([0, a, b], [0, 1, 0], "previous")(t),
    "search": lambda t, a, b: ops.searchsorted(np.array([a, b]), t[:, 0]) % 2,
}


@settings(max_examples=12)
@given(st.sampled_from(list(WINDOWS)), st.floats(0.01, 0.95), st.integers(2, 9), st.integers(-3, 3))
def test_a_window_of_any_width_and_spelling_is_on_the_grid(form, place, digits, decade):
    horizon = 10.0**decade
    ends = horizon * np.array([place, place + 10.0**-digits])
    problem = fk.FBSDE(0, horizon, driver=lambda s: WINDOWS[form](s.t, *ends.tolist()))
    timeline = timeline_of(problem, "float64")
    for steps in (3, 16, 100):
        nodes = timeline.grid(steps).split(2).nodes
        assert len(nodes) == 2 * steps + 1 and (np.diff(nodes) > 0).all()
        assert np.abs(nodes[:, None] - ends).min(0).max() < 1e-14 * horizon


def test_gentle_coefficients_keep_equal_steps_and_few_steps_keep_the_largest_breaks():
    nodes = timeline_of(call(lambda t: 0.2 + 0.1 * t)).grid(10).nodes
    np.testing.assert_allclose(nodes, np.linspace(0, 1, 11))
    timeline = timeline_of(curves.stepped_call([0, 0.1, 0.3, 0.7], [0.2, 0.21, 0.22, 0.5]))
    np.testing.assert_allclose(timeline.grid(2).nodes, [0, 0.7, 1], rtol=1e-6)
    assert timeline.grid(1).nodes.tolist() == [0, 1]


def test_one_step_gives_a_coefficient_its_mean_over_the_step():
    x, _ = forward(fk.FBSDE(0, 1, lambda s: ops.cos(8 * np.pi * s.t) + s.t, terminal=0), 50_000, 1)
    assert_mean(x, 0.5)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 99))
def test_interpolate_agrees_with_scipy_and_is_flat_beyond_its_ends(sizes, seed):
    random = np.random.default_rng(seed)
    axes = [np.sort(random.normal(size=size + 1)) for size in sizes]
    values, x = random.normal(size=[len(a) for a in axes]), 2 * random.normal(size=(50, len(axes)))
    inside = np.clip(x, [a[0] for a in axes], [a[-1] for a in axes])
    reverse = tuple(axis[::-1].tolist() for axis in axes), np.flip(values)
    linear, steps = fk.interpolate(*reverse), fk.interpolate(*reverse, "previous")
    exact = interpolate.interpn(axes, values, inside)
    np.testing.assert_allclose(linear(*x.T), exact, atol=1e-12)
    np.testing.assert_allclose(linear(*tf.constant(x.T, tf.float32)), exact, atol=1e-3)
    cells = (np.searchsorted(a, v, "right") - 1 for a, v in zip(axes, inside.T, strict=True))
    np.testing.assert_array_equal(steps(*x.T), values[tuple(cells)])


def test_interpolate_gives_a_curve_for_each_component_and_takes_integers():
    curve = fk.interpolate([0, 2], [[1, 10], [3, 30]])
    np.testing.assert_allclose(curve(tf.constant([[1.0], [5.0]])), [[2, 20], [3, 30]])
    np.testing.assert_allclose(curve([[0, 1]]), [[1, 20]])
    assert fk.interpolate(1, 7)(3) == 7 and fk.interpolate((0, 1), (4, 6), "previous")(1) == 6
