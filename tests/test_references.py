"""The library's formulas against values computed independently of them."""

import numpy as np
import pytest
from helpers import assert_mean

from experiments import cases, controls
from experiments.families import black
from fbsde_keras import problems

VALUES = [
    ("exponential", {}, 2.718282),
    ("exponential_twin", {}, 1.766830),
    ("merton_call", {}, 0.2272662),
    ("merton_basket", {}, 0.167388),
    ("merton_basket", {"d": 100}, 0.143900),
    ("merton_basket", {"d": 100, "strike": 1.05}, 0.022276),
    ("crash_basket", {}, 8.673049),
    ("kou_call", {}, 9.147317),
    ("coupled_merton", {}, 0.2714569),
    ("variance_gamma_call", {}, 0.1331402),
    ("cgmy_call", {}, 0.1374474),
    ("heston_call", {}, 6.730395),
    ("cir_bond", {}, 0.7236876),
    ("self_exciting", {}, 0.476063),
    ("jump_driver", {}, 0.5),
    ("hjb", {}, 4.590162),
    ("hjb", {"strength": 10}, 4.492929),
    ("allen_cahn", {}, 0.0527814),
    ("burgers", {}, 0.5),
    ("quadratic_gradient", {}, 0.841471),
    ("reaction_diffusion", {}, 1.6),
    ("coupled_sine", {}, 0.841471),
    ("coupled_volatility", {}, 9.048374),
    ("controlled_brownian", {}, -0.454121),
    ("long_horizon", {}, 1.468694),
    ("lq_jumps", {"form": "fbsde"}, 1.197686),
    ("portfolio", {}, 0.962156),
    ("consumption", {}, 2),
]


@pytest.mark.parametrize(("name", "parameters", "value"), VALUES)
def test_y0(name, parameters, value):
    assert getattr(problems, name)(**parameters).reference.y0 == pytest.approx(value, abs=1e-6)


JUMPY = cases.JUMPY | {"dates": 12}
CONTRACTS = [
    ("asian_call", {}, 7.175017),
    ("autocall", {}, 96.840),
    ("barrier_call", {}, 8.665472),
    ("barrier_call", {"dates": 52, "rate": 1}, 11.036),
    ("barrier_call", {"x0": 85}, 0),
    ("swap", {}, [0.848102, 0.064152]),
    ("bermudan_put", {}, 4.477811),
    ("bermudan_put", JUMPY, 8.432830),
    ("bermudan_put", JUMPY | {"d": 10}, 5.930378),
    ("american_put", {}, 3.24125),
    ("american_call", {}, 124.30),
    ("american_put", cases.CALM | {"vol": 0}, 20),
]


@pytest.mark.parametrize(("name", "parameters", "value"), CONTRACTS)
def test_contracts(name, parameters, value):
    assert getattr(problems, name)(**parameters).reference.y0 == pytest.approx(value, rel=3e-5)


def test_the_lattice_where_exercise_is_trivial():
    """A negative rate makes a put European, and a right for each date makes a swing a strip."""
    put = problems.american_put(36, 40, 1, -0.012, 0.2, rate=0)
    assert put.reference.y0 == pytest.approx(black(36, 40 * np.exp(0.012), 0.04, -1), rel=3e-5)
    times = np.array([0.25, 0.5, 0.75, 1])
    strip = black(100, 100 * np.exp(-0.05 * times), 0.09 * times, -1).sum()
    assert problems.swing(dates=4, rights=4).reference.y0[3] == pytest.approx(strip, rel=1e-5)


def test_other_quantities():
    def at_start(problem, field):
        return getattr(problem.reference, field)(0, problem.x0[None]).item()

    lq = problems.lq_jumps()
    found = [*(at_start(lq, field) for field in "zru"), lq.reference.objective]
    assert found == pytest.approx([-0.359306, 0.448590, -0.749095, -0.649142], abs=1e-6)
    assert at_start(problems.self_exciting(), "r") == pytest.approx(-0.028429, abs=1e-6)
    assert at_start(problems.portfolio(), "u") == pytest.approx(0.282577, abs=1e-6)
    adjustments = [problems.cva(kind).reference.y0[1] for kind in ("call", "forward")]
    assert adjustments == pytest.approx([0.124161, 0.095652], abs=1e-6)
    assert cases.merton_box().reference.y0 == pytest.approx(12.7613, abs=1e-4)


@pytest.mark.parametrize(
    ("problem", "objective", "u"),
    [
        (problems.market_maker, 22.014707, 0.736664),
        (lambda: problems.market_maker(2, 20, correlation=0.8), 16.796139, 0.767695),
        (problems.avellaneda_stoikov, -np.exp(-6.4133489), 0.671628),
        (problems.controlled_rate, -0.444417, -0.149607),
        (lambda: problems.controlled_rate(100), -49.816584, -0.004901),
        (problems.execution, 100 - 0.0159184, 1.591838),
        (problems.dividends, 1.3983, None),
        (controls.flat_start, 1.5, 3),
        (controls.two_peaks, 1.992177, None),
        (controls.slope_and_step, 0.708399, None),
        (controls.lone_step, 0.620115, None),
    ],
)
def test_controls(problem, objective, u):
    exact = (problem := problem()).reference
    assert exact.objective == pytest.approx(objective, rel=1e-5)
    assert not u or exact.u(0, problem.x0[None])[0, 0] == pytest.approx(u, abs=1e-6)


def test_square_root_models_where_they_meet_others():
    assert cases.long_heston().reference.y0 == pytest.approx(4.95212, abs=1e-5)
    still = problems.bates_call(1, 0.9, 1, 0.05, 0.0625, 0.0625, 1, 1e-3, 0, 0.3, 0.5, 0.25)
    assert still.reference.y0 == pytest.approx(0.2272662, abs=1e-6)
    assert problems.cev_call(1, 1, 1, 0.2, 0.99).reference.y0 == pytest.approx(0.079656, abs=1e-6)


def test_svcj_against_a_simulation_where_the_variance_moves_by_jumps_alone():
    """Given the jumps, the price is then log-normal."""
    random, paths, (v0, theta, kappa, rate) = np.random.default_rng(0), 400_000, (0.04, 0.03, 3, 2)
    happen = np.arange(14) < random.poisson(rate, (paths, 1))
    rises = random.exponential(0.2, happen.shape) * happen
    moves = random.normal(-0.08, 0.08, happen.shape) * happen - 0.5 * rises
    variance = theta - (v0 - theta) * np.expm1(-kappa) / kappa
    variance -= (rises * np.expm1(-kappa * random.uniform(size=happen.shape))).sum(1) / kappa
    forward = 100 * np.exp(moves.sum(1) - rate * (np.exp(-0.08 + 0.0032) / 1.1 - 1))
    exact = problems.svcj_call(xi=1e-3, rho=0, rate=rate, variance_jump=0.2).reference.y0
    assert_mean(black(forward, 100 * np.exp(-0.03), variance) - forward + 100, exact)


def test_validation_covers_the_whole_library():
    assert set(problems.__all__) - {
        name.split()[0]
        for name in cases.LIBRARY | cases.CONTRACTS | cases.VECTOR_MARKS | cases.CONTROLS
    } == {"xva"}
