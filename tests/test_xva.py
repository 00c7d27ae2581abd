"""Netting sets, and a guess at Y."""

import numpy as np
import pytest
from helpers import assert_mean, assert_right, equation_of
from keras import ops
from scipy import stats

import fbsde_keras as fk
from fbsde_keras.problems.formulas import Merton

SWAPS = [("swap", 0.5, 0.033, 100, 3), ("swap", 0.5, 0.036, -60, 2), ("swap", 1, 0.03, 40, 2.25)]
SPEED, VOL, CURVE, HAZARD = 0.1, 0.012, {0: 0.03, 1.2: 0.036}, {0: 0.02, 2: 0.04}


def swap_book(paths=40_000, steps=240):
    """Samples of the value, the CVA and the exposure by time, in Hull and White's own form."""
    dt, random = 3 / steps, np.random.default_rng(0)

    def forward(t):
        return 0.03 + 0.006 * (t >= 1.2 - 1e-9)

    def bond(t, end, r):
        today = np.exp(-0.03 * (end - t) - 0.006 * (max(end, 1.2) - max(t, 1.2)))
        b = -np.expm1(-SPEED * (end - t)) / SPEED
        return today * np.exp(
            b * (forward(t) - r) + VOL**2 / (4 * SPEED) * np.expm1(-2 * SPEED * t) * b**2
        )

    periods = [
        (max(end - period, 0), end, fixed, notional)
        for _, period, fixed, notional, last in SWAPS
        for end in np.arange(last, 1e-9, -period)
    ]
    state, discount, coupons, paid, cva, exposure = np.zeros(paths), np.ones(paths), {}, 0, 0, {}
    for t in np.arange(steps + 1) / steps * 3:
        r = state + forward(t) + (VOL * np.expm1(-SPEED * t) / SPEED) ** 2 / 2
        value = due = 0
        for start, end, fixed, notional in (each for each in periods if each[1] > t - 1e-9):
            if abs(start - t) < 1e-9:
                coupons[start, end] = 1 / bond(t, end, r) - 1
            floating = (
                bond(t, start, r) / bond(t, end, r) - 1 if start > t + 1e-9 else coupons[start, end]
            )
            worth = notional * (floating - fixed * (end - start)) * bond(t, end, r)
            value, due = value + worth, due + worth * (end < t + 1e-9)
        exposure[round(t, 6)], paid = np.maximum(value, 0), paid + discount * due
        # The trapezoid rule, with the value before the date's payments and after them.
        for middle, side in ((t - dt / 2, value), (t + dt / 2, value - due)):
            rate, alive = 0.02 + 0.02 * (middle > 2), np.exp(-0.02 * t - 0.02 * max(t - 2, 0))
            cva = (
                cva
                + (0 < middle < 3) * 0.6 * rate * alive * discount * np.maximum(side, 0) * dt / 2
            )
        moved = state * np.exp(-SPEED * dt) + VOL * dt**0.5 * random.normal(size=paths)
        discount, state = discount * np.exp(-(r + (moved - state) / 2) * dt), moved
    return paid, cva, exposure


@pytest.mark.long
def test_a_swap_book_against_an_independent_simulation():
    options = {"interest": CURVE, "default_rate": HAZARD, "rate_vol": VOL, "rate_speed": SPEED}
    solution = fk.solve(problem := fk.problems.xva(SWAPS, None, **options), 5e-3, progress=False)
    paid, cva, exposure = swap_book()
    assert solution.converged, solution
    assert_mean(np.column_stack([paid, cva]), solution.y0[:2], slack=2 * solution.y0_error[:2])
    profile = solution.exposure(dates=[0.5, 1.3, 2.25, 2.9])
    samples = np.column_stack([exposure[t] for t in profile.t])
    assert_mean(samples, profile.positive[:, 0], slack=2 * profile.positive_error[:, 0])
    # A default wipes out the adjustment.
    assert solution.r(0, problem.x0)[0, 1, 0] == pytest.approx(-cva.mean(), rel=0.2)


@pytest.mark.long
def test_options_with_their_own_maturities_curves_and_jumps():
    trades = [("call", 0, 100, 2, 0.4), ("put", 0, 95, 1, 1.1)]
    problem = fk.problems.xva(trades, vols={0: 0.3, 0.25: 0.2}, default_rate=0.1, jump_rate=0.8)
    values, cva = [], 0
    for kind, _, strike, quantity, end in trades:
        vol = np.sqrt(0.04 + 0.05 * 0.25 / end)
        price = Merton(strike, end, 0.05, vol, 0.8, -0.1, 0.15).price(0, np.array([100.0])).item()
        values.append(quantity * (price + (kind == "put") * (strike * np.exp(-0.05 * end) - 100)))
        cva += 0.6 * -np.expm1(-0.1 * end) * values[-1]  # Neither is ever worth less than nothing.
    assert_right(fk.solve(problem, 5e-3, progress=False), [sum(values), cva, 0, 0], slack=1e-4)


@pytest.mark.long
def test_opposite_trades_net_to_zero_and_no_default_risk_gives_no_cva():
    trades = [("call", 0, 90, 1), ("put", 0, 90, -1), ("forward", 0, 90, -1)]
    netted = equation_of(fk.problems.xva(trades, own_default_rate=0.1, borrowing_spread=0.1))
    assert not ops.any(netted.terminal(netted.probes(50).x) != 0)
    solution = fk.solve(fk.problems.cva(default_rate=0), 1e-2, max_paths=1e4, progress=False)
    assert solution.converged and (solution.y0[1:] == 0).all()
    assert solution.y0[0] == pytest.approx(10.4506, rel=1e-2)
    z = solution.z(0, [100, 0, 0])[0, :, 0]
    assert z[0] == pytest.approx(0.2 * 100 * stats.norm.cdf(0.35), rel=0.05) and not z[1:].any()


@pytest.mark.long
def test_wrong_way_cva_against_plain_monte_carlo():
    problem = fk.problems.xva(default_rate=lambda x: 0.05 * (x / 100) ** 3)
    solution = fk.solve(problem, 5e-3, progress=False)
    assert solution.converged and (solution.y0[2:] == 0).all()

    steps, t = 50, (np.arange(50) + 0.5) / 50
    normals = stats.norm.ppf(stats.qmc.Sobol(steps, rng=0).random(2**15))
    x = 100 * np.exp(0.03 * t + 0.2 * np.cumsum(normals * np.sqrt(np.diff(t, prepend=0)), 1))
    rate, call = 0.05 * (x / 100) ** 3, Merton(100, 1, 0.05, 0.2, 0, 0, 0)
    clean = np.column_stack([call.price(*pair) for pair in zip(t, x.T, strict=True)])
    alive = np.exp(-(np.cumsum(rate, 1) - rate / 2) / steps)
    cva = np.mean(0.6 * rate * alive * np.exp(-0.05 * t) * clean)
    assert cva > 1.4 * 0.6 * (1 - np.exp(-0.05)) * 10.4506  # Well above the independent case.
    np.testing.assert_allclose(solution.y0[:2], [10.4506, cva], rtol=5e-3)
    # A default wipes out the adjustment.
    assert solution.r(0, problem.x0)[0, 1, 0] == pytest.approx(-cva, rel=0.1)


@pytest.mark.parametrize(("vol", "exact"), [(0.2, True), (0.3, False), (0.3, True)])
def test_a_guess_only_helps_and_a_false_claim_to_be_exact_is_caught(vol, exact):
    def guess(s):
        deviation = vol * ops.sqrt(1 - s.t + 1e-9)
        score = ops.log(s.x) / deviation + deviation / 2
        above, exercised = ((1 + ops.erf(v / 2**0.5)) / 2 for v in (score, score - deviation))
        return s.x * above - exercised

    terms = {"terminal": lambda x: ops.relu(x - 1), "guess": guess, "exact": exact}
    solution = fk.solve(fk.FBSDE(1, 1, None, lambda s: 0.2 * s.x, **terms), 3e-3, progress=False)
    if exact and vol != 0.2:
        assert "The guess is not the exact Y0" in str(solution.limits)
        return
    assert_right(solution, 2 * stats.norm.cdf(0.1) - 1)
    assert solution.z(0.5, 1).item() == pytest.approx(0.2 * stats.norm.cdf(0.005**0.5), rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trades": [("cap", 0, 100, 1)]}, "Each trade must be"),
        ({"trades": [("call", 0, 100, 1, -2)]}, "maturity must be one positive"),
        ({"trades": [("swap", 0, 0.03, 1)]}, "period must be one positive"),
        ({"spots": None}, "spots must hold the asset"),
        ({"interest": {0.5: 0.03}}, "first time at 0"),
        ({"interest": [0.03, 0.04]}, "interest must be one number"),
        ({"spots": [1, 1], "correlation": 1.5}, "positive definite"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        fk.problems.xva(**options)
