"""The problems that `make validate` solves. A case sets the tolerance and nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments import controls, curves
from fbsde_keras import problems
from fbsde_keras.problems.jumps import proportional
from fbsde_keras.problems.reference import known


class Case(NamedTuple):
    make: Callable[[], Any]
    rtol: float = 1e-3


def case(name: str, rtol: float = 1e-3, **parameters: Any) -> tuple[str, Case]:
    label = " ".join([name, *(f"{key}={value}" for key, value in parameters.items())])
    return label, Case(lambda: getattr(problems, name)(**parameters), rtol)


def option(spot: float, digital: bool = False) -> fk.FBSDE:
    """An at-the-money Black-Scholes call, or one that pays 1."""

    def terminal(x: Any) -> Any:
        return ops.cast(x > spot, x.dtype) if digital else ops.relu(x - spot)

    cash = np.exp(-0.05) * stats.norm.cdf(0.15)
    problem = fk.FBSDE(
        spot, 1, lambda s: 0.05 * s.x, lambda s: 0.2 * s.x, None, lambda s: -0.05 * s.y, terminal
    )
    return known(problem, lambda: cash if digital else spot * (stats.norm.cdf(0.35) - cash))


def merton_box() -> fk.FBSDE:
    return problems.merton_call(
        fk.Box(80, 120), 100, vol=0.2, rate=1, jump_mean=-0.1, jump_std=0.15
    )


def long_heston() -> fk.FBSDE:
    return problems.heston_call(100, 200, 10, 0, v0=0.16, theta=0.16, kappa=1, xi=2, rho=-0.8)


def common_crash(d: int = 100) -> fk.FBSDE:
    """`crash_basket` with one scalar mark for all assets, which moves their mean as far."""
    problem = problems.crash_basket(d)
    problem.jumps = [fk.Jumps(1, proportional, stats.norm(-0.1, 0.2 * (0.5 + 0.5 / d) ** 0.5))]
    return known(problem, lambda: None)


def netting_set(count: int = 20, dates: int = 1) -> fk.FBSDE:
    """Trades on five correlated assets, with both defaults and funding costs; on so many dates."""
    random, kinds = np.random.default_rng(0), ("call", "put", "forward")
    trades = [
        (kinds[i % 3], i % 5, random.uniform(85, 115), (-1) ** i * random.uniform(0.5, 2))
        for i in range(count)
    ]
    return problems.xva(
        [(*trade, 1 - i % dates / dates) for i, trade in enumerate(trades)],
        spots=[100] * 5,
        vols=[0.2, 0.25, 0.3, 0.2, 0.35],
        correlation=0.4,
        default_rate=0.03,
        own_default_rate=0.01,
        borrowing_spread=0.01,
        lending_spread=0.002,
    )


LIBRARY = dict(
    [
        case("exponential"),
        case("exponential_twin"),
        case("exponential_twin", d=20),
        case("merton_call"),
        case("merton_basket"),
        case("merton_basket", d=100),
        case("merton_basket", 5e-3, d=100, strike=1.05),
        case("kou_call"),
        case("coupled_merton"),
        case("variance_gamma_call"),
        case("cgmy_call"),
        case("heston_call"),
        ("heston_call over ten years", Case(long_heston, 5e-3)),
        case("bates_call"),
        case("cir_bond"),
        case("cev_call"),
        case("self_exciting"),
        case("jump_driver"),
        case("hjb", 1e-4),
        case("hjb", strength=10),
        case("allen_cahn"),
        case("default_risk"),
        case("different_rates", 5e-3),
        case("burgers"),
        case("quadratic_gradient"),
        case("reaction_diffusion"),
        case("coupled_sine"),
        case("coupled_volatility"),
        case("controlled_brownian", 5e-3),
        case("controlled_brownian", strength=3, horizon=1),
        case("long_horizon", 1e-2),
        case("lq_jumps", d=10, form="fbsde"),
        case("lq_jumps"),
        case("lq_jumps", d=10),
        case("lq_jumps", d=50),
        case("lq_dense"),
        case("portfolio"),
        case("consumption"),
        case("cva"),
        case("cva", kind="forward"),
        ("merton_call over a box", Case(merton_box)),
        ("call at 0.01", Case(lambda: option(0.01))),
        ("call at 1", Case(lambda: option(1))),
        ("call at 10,000", Case(lambda: option(1e4))),
        ("digital call", Case(lambda: option(1, digital=True))),
        ("put under seven pillars", Case(curves.pillar_put)),
        ("call with one wild day", Case(curves.wild_day)),
    ]
)

JUMPY = {"x0": 100, "strike": 100, "interest": 0.05, "rate": 1}
CALM = {"x0": 80, "horizon": 0.5, "rate": 0, "dividend": 0.02}
CONTRACTS = dict(
    [
        case("asian_call"),
        case("autocall"),
        case("barrier_call"),
        case("barrier_call", dates=52, rate=1),
        case("barrier_call", x0=85),
        case("kou_barrier"),
        case("swap"),
        case("bermudan_put"),
        case("bermudan_put", dates=12, **JUMPY),
        case("bermudan_put", d=10, dates=12, **JUMPY),
        case("american_put", horizon=1, vol=0.2, rate=1, jump_mean=-0.1, jump_std=0.15),
        case("american_put"),
        case("heston_american_put"),
        case("american_call"),
        case("american_call", x0=100, strike=80, horizon=3, interest=-0.05, vol=0.03, drop=0),
        case("american_put", x0=36, strike=40, horizon=1, interest=-0.012, vol=0.2, rate=0),
        case("american_put", vol=0.001, **CALM),
        case("american_put", vol=0, **CALM),
        case("swing"),
        case("max_call", d=2),
        case("max_call"),
        case("reverse_convertible"),
    ]
)

VECTOR_MARKS = dict(
    [
        case("crash_basket"),
        case("crash_basket", d=100),
        case("crash_basket", correlation=1),
        case("svcj_call"),
    ]
)

CONTROLS = dict(
    [
        case("market_maker"),
        case("market_maker", d=2, rate=20, correlation=0.8),
        case("market_maker", d=20),
        case("avellaneda_stoikov"),
        case("controlled_rate"),
        case("controlled_rate", d=10),
        case("controlled_rate", d=100),
        case("dividends"),
        case("execution"),
        ("flat start", Case(controls.flat_start)),
        ("two peaks", Case(controls.two_peaks)),
        ("narrow peak", Case(controls.narrow_peak)),
        ("slope and step", Case(controls.slope_and_step)),
        ("lone step", Case(controls.lone_step)),
    ]
)

# Fixed before their first run, and never used to tune the solver.
VARIANTS = dict(
    [
        case("merton_call", strike=1.2, horizon=2, rate=1.5, jump_mean=-0.2, jump_std=0.3),
        case("merton_basket", d=20, strike=1.0, horizon=0.5),
        case("kou_call", strike=110, horizon=1.5, rate=3, up_decay=6),
        case("cgmy_call", strike=1.05, horizon=0.5, c=0.05, y=1.3),
        case("hjb", d=10, strength=3, horizon=2),
        case("allen_cahn", d=5, horizon=1),
        case("burgers", d=20, horizon=0.4),
        case("coupled_volatility", d=25, coupling=0.6),
        case("controlled_brownian", strength=1.5, vol=0.15, horizon=1.5),
        case("lq_dense", d=6, controls=3, horizon=1.5, draw=7),
    ]
)
