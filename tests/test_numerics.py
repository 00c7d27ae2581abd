"""The scheme's order, the ladder, the estimator and the audit, each by itself."""

import re

import numpy as np
import pytest
import tensorflow as tf
from helpers import forward
from keras import ops
from scipy import special, stats

import fbsde_keras as fk
from fbsde_keras.estimate.audit import audit
from fbsde_keras.estimate.estimator import FINEST_BASE, Estimator, Goal
from fbsde_keras.estimate.ladder import Ladder, on_each_grid
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.formulation.hamiltonian import OfAdjoint
from fbsde_keras.formulation.optimality import shortfall
from fbsde_keras.problems.jumps import proportional
from fbsde_keras.simulate.timeline import Timeline

UNIFORM = Timeline.uniform(1.0, "float64")
STEPS = np.array([4, 8, 16, 32])


def order(errors):
    return -np.polyfit(np.log(STEPS), np.log(errors), 1)[0]


@pytest.mark.parametrize("jumps", [None, fk.Jumps(2, proportional, stats.norm(-0.1, 0.1))])
@pytest.mark.parametrize(("shift", "strong"), [(0, 1), (0.01, 0.55)])
@pytest.mark.long
def test_the_steps_strong_order_is_one_for_a_price_and_else_a_half(jumps, shift, strong):
    """Against 1,024 steps on the same paths, which leaves 3% of the finest grid's bias."""
    problem = fk.FBSDE(1, 1, lambda s: 0.5 * s.x, lambda s: 0.6 * s.x + shift, jumps, terminal=0)
    exact, *coarse = (forward(problem, 20_000, n, draws=1024 // n)[0] for n in (1024, *STEPS))
    assert order([np.abs(x - exact).mean() for x in coarse]) == pytest.approx(strong, abs=0.1)
    assert order([np.abs((x - exact).mean()) for x in coarse]) == pytest.approx(1, abs=0.15)


def test_on_an_uneven_grid_extrapolation_raises_the_order_to_two():
    rate = fk.interpolate([0, 0.13, 0.71], [0.3, 2.0, 0.6], "previous")
    problem = fk.FBSDE(1, 1, lambda s: rate(s.t) * s.x, 1e-9, terminal=lambda x: x)
    model = fk.DeepFBSDE(problem, dtype="float64")
    sampler, base = ValueSampler(model.policy, 0, False), model.timeline.grid(4)
    values = np.array([sampler(0, base.split(n // 4)).value.mean() for n in (*STEPS, 64)])
    errors = values - np.exp(0.13 * 0.3 + 0.58 * 2 + 0.29 * 0.6)
    assert order(np.abs(errors[1:])) == pytest.approx(1, abs=0.15)
    assert order(np.abs(2 * errors[1:] - errors[:-1])) == pytest.approx(2, abs=0.35)


def ladder_of(value, noise=1e-4):
    """Samples with the mean `value(steps)`, and the same noise on every grid."""

    def sample(first, grid):
        return value(grid.steps) + noise * np.random.default_rng(first).normal(size=(1000, 1))

    return Ladder(on_each_grid(sample), 1000, 0, UNIFORM, 8, map)


def test_the_ladder_removes_first_order_bias_and_covers_the_rest():
    ladder = ladder_of(lambda steps: 1 + 1 / steps + 3 / steps**2)
    ladder.add(4000)
    estimate = ladder.estimate(np.zeros(1))
    assert estimate.value == pytest.approx(1 - 3 / 512, abs=1e-5)
    assert estimate.error == pytest.approx(6 / 512, rel=1e-3)


@pytest.mark.parametrize("power", [0.25, 0.5, 0.8, 1.5])
def test_the_bar_covers_a_bias_of_any_order(power):
    ladder = ladder_of(lambda steps: 1 + steps**-power)
    ladder.add(4000)
    estimate = ladder.estimate(np.zeros(1))
    assert abs(estimate.value - 1) < 1.02 * estimate.error < 3 * abs(estimate.value - 1)


def sharpened(value, noise, max_paths=None, bias=0.0, rtol=1e-3):
    goal = Goal(rtol, 0.0, max_paths)
    estimator = Estimator(ladder_of(value, noise), goal, np.ones(1), 100, lambda _: None)
    estimator.bias = np.array([bias])
    estimator.sharpen()
    return estimator.estimate, " ".join(estimator.limits("Y0"))


def test_noise_gets_more_paths_and_step_bias_a_finer_grid():
    noisy, limits = sharpened(lambda steps: 1.0, 0.1)
    needed = (1.96 * 0.1 / 7e-4) ** 2
    assert not limits and noisy.steps == 32 and needed < 1.05 * noisy.paths < 1.5 * needed
    biased, limits = sharpened(lambda steps: 1 + 3 / steps**2, 1e-4)
    assert not limits and biased.paths == 5000 and biased.steps > 32
    assert abs(biased.value - 1) < biased.error < 1e-3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((lambda steps: 1.0, 0.1, 10_000), "sampling noise, after 10,000 paths. Raise max_paths"),
        ((lambda steps: 1 + 1e4 / steps**2, 1e-4), f"time-step bias, at {4 * FINEST_BASE} steps"),
        ((lambda steps: 1.0, 1e-4, None, 0.01), "learned Y, Z and R. Raise max_iterations"),
    ],
)
def test_the_main_cause_of_a_wide_bar_is_named(arguments, cause):
    assert cause in sharpened(*arguments)[1]


def test_the_tolerance_that_is_advised_for_step_bias_can_be_met():
    arguments = lambda steps: 1 + 1e4 / steps**2, 1e-4
    advised = re.search(r"loosen rtol to (.*)\.", sharpened(*arguments)[1])
    assert not sharpened(*arguments, rtol=float(advised[1]))[1]


def test_a_value_of_zero_is_measured_by_its_spread():
    estimate, limits = sharpened(lambda steps: 0.0, 0.01)
    assert not limits and estimate.paths == 5000


def audited(model):
    """The first estimate, and the audit of it."""
    sampler = ValueSampler(model.policy, 0, True)

    def sample(first, grid):
        return sampler(first, grid).value

    ladder = Ladder(on_each_grid(sample), sampler.batch, 0, model.timeline, 8, map)
    ladder.add(8192)
    return ladder.estimate(np.zeros(1)), audit(sampler, ladder, map, np.zeros(1))


def shift_output(model, block, amount):
    """Adds to the bias of a block's first output."""
    kernel = model.policy.blocks[block].kernels[-1]
    values = kernel.numpy()
    values[:, -1, 0] += amount
    kernel.assign(values)


def test_the_audit_bounds_what_a_wrong_z_does_to_the_estimate():
    """Y0 is 0.5. If Z is off by e, one Newton step leaves e^2 / 2, and the bound is twice that."""
    problem = fk.FBSDE(0, 1, None, 1, None, lambda s: s.z[:, 0] ** 2 / 2, lambda x: x)
    model = fk.solve(problem, 1e-2, progress=False).model
    assert audited(model)[1].bias < 1e-3
    shift_output(model, "z", 0.3)
    estimate, found = audited(model)
    bias = 0.5 - estimate.value
    assert bias == pytest.approx(0.045, abs=0.015)
    assert bias < found.bias < 4 * bias and found.tilt == pytest.approx(1.3**2, rel=0.1)


@pytest.mark.long
def test_the_audit_measures_a_wrong_y_and_bounds_its_effect():
    problem = fk.FBSDE(0, 1, None, 1, None, lambda s: -(s.y**2) / 2, lambda x: 1 + ops.sin(x) / 2)
    solution = fk.solve(problem, progress=False)
    model = solution.model
    assert audited(model)[1].y_error < 0.01
    shift_output(model, "y", 0.2 / float(model.policy.scales.y_std[0]))
    estimate, found = audited(model)
    # The shift fades as the root of the time left, and is measured at a quarter and three.
    assert found.y_error == pytest.approx(0.2 * 0.5**0.5, rel=0.2)
    assert 2 * estimate.error < abs(estimate.value - solution.y0) < found.bias


def test_a_hamiltonian_check_that_is_not_a_number_fails():
    model = fk.DeepFBSDE(fk.problems.lq_jumps())
    shift_output(model, "z", np.nan)
    point = model.policy.point(*model.equation.probes(8)[:2], groups=None)
    hamiltonian, weights = OfAdjoint(model.equation, point), np.full(8, 1 / 8)
    assert np.isnan(shortfall(hamiltonian, model.policy.scales.u_std, weights, 0))


@pytest.mark.parametrize("leftover", [0, 2e-4, 3e-4, 4e-4])
def test_the_bar_covers_a_step_bias_that_noise_can_hide(leftover):
    """Each coarser grid adds its own noise, as on real paths. Sampling stops when the three grids
    happen to agree, so their agreement alone would make the bar too narrow."""

    def inside(trial):
        def sample(first, grid):
            parts = np.random.default_rng([trial, first]).normal(size=(3, 1024, 1))
            added = np.array([0.03, 0.035 * (grid.steps < 32), 0.065 * (grid.steps < 16)])
            return 1 + 512 * leftover / grid.steps**2 + np.tensordot(added, parts, 1)

        ladder = Ladder(on_each_grid(sample), 1024, 0, UNIFORM, 8, map)
        estimator = Estimator(ladder, Goal(1e-3, 0.0, None), np.ones(1), 100, lambda _: None)
        estimator.sharpen()
        assert not estimator.limits("Y0")
        return abs(estimator.estimate.value - 1) <= estimator.estimate.error

    share = np.mean([inside(trial) for trial in range(300)])
    assert share >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 300)


@pytest.mark.parametrize(
    "payoff",
    [
        lambda x: ops.where(ops.logical_and(x[:, 0] > 1, ops.logical_not(x[:, 1] >= 2)), 1.0, 0.0),
        lambda x: ops.cast(ops.all(x * [1, -1] > [1, -2], -1), x.dtype),
        lambda x: (1 + ops.sign(x[:, 0] - 1)) * ops.cast(x < 2, x.dtype)[:, 1] / 2,
    ],
)
def test_the_first_guess_at_a_digital_is_nearly_its_price(payoff):
    """Each of the two chances is within 0.02 of the normal one."""
    policy = fk.DeepFBSDE(fk.FBSDE([1, 2], 1, diffusion=0.5, terminal=payoff)).policy
    x = tf.constant(np.random.default_rng(0).normal([1, 2], 0.3, (64, 2)), tf.float32)
    for left in (0.25, 0):
        t, spread = 1 - left + 0 * x[:, :1], 0.5 * left**0.5 + 1e-30
        exact = special.ndtr((x[:, 0] - 1) / spread) * special.ndtr((2 - x[:, 1]) / spread)
        found = policy.blur.over(1 - t, t, x).final(x)[:, 0]
        np.testing.assert_allclose(found, exact, atol=0.04 if left else 1e-12)
