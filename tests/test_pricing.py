import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_mean, equation_of

import fbsde_keras as fk
from experiments import cases
from fbsde_keras.serving.hedge import least_variance

pytestmark = [pytest.mark.xdist_group("pricing"), pytest.mark.long]


@pytest.fixture(scope="module")
def surface():
    return fk.solve(cases.merton_box(), progress=False)


def test_prices_delta_and_hedge_from_one_training(surface):
    assert surface.converged
    np.testing.assert_allclose(surface.y(0, [80, 100, 120])[:, 0], [3.1463, 12.7613, 28.0863], 5e-3)
    x, exact = np.array([[80.0], [100], [120]]), cases.merton_box().reference.y
    for t in (0.25, 0.5):  # The fit at t = 0 must leave later times alone: to 1% of Y0.
        np.testing.assert_allclose(surface.y(t, x), exact(t, x), atol=0.13)
    assert surface.y(0, [100]).item() == pytest.approx(surface.y0.item(), rel=1e-6)
    assert surface.gradient(0, [100]).item() == pytest.approx(0.6497, abs=0.01)
    assert surface.hedge(0, [100]).item() == pytest.approx(0.5903, abs=0.01)


def test_the_hedge_leaves_less_variance_than_the_delta(surface):
    left = surface.backtest(paths=20_000)
    assert left.hedge.var() < 0.9 * left.delta.var() < 0.1 * left.unhedged.var()
    # Euler's bias at 64 steps is below 0.2% of the price.
    assert_mean(left.hedge, 0, slack=0.025)


def test_exposure_grows_with_interest(surface):
    profile = surface.exposure(paths=50_000, quantiles=[0.05, 0.95])
    # Four standard errors of a payoff whose spread is 19, and Euler's bias.
    np.testing.assert_allclose(profile.positive[:, 0], 12.7613 * np.exp(0.05 * profile.t), atol=0.4)
    assert profile.negative.min() > -0.01
    assert (profile.quantiles[0, 1:] < profile.positive[1:]).all()
    assert (profile.quantiles[1, 1:] > profile.positive[1:]).all()


def test_the_export_carries_the_surface_and_checks_its_input(surface, tmp_path):
    surface.export(tmp_path)
    loaded, x = fk.load(tmp_path), np.linspace(80, 120, 2000)[:, None]
    np.testing.assert_allclose(loaded.policy(np.zeros(2000), x)["y"], surface.y(0, x), rtol=1e-5)
    np.testing.assert_allclose(loaded.gradient(0.5, x), surface.gradient(0.5, x), rtol=1e-4)
    np.testing.assert_allclose(loaded.simulate(7, 3)["x"], surface.simulate(7, 3).x, rtol=1e-4)
    assert loaded.policy([], np.zeros((0, 1)))["z"].shape == (0, 1, 1)
    mistakes = {r"t must be in \[0, 1\]": (1.5, [[100]]), r"shape \[B, 1\]": (0.5, [[100, 90]])}
    for message, arguments in mistakes.items():
        with pytest.raises(ValueError, match=message):
            surface.y(*arguments)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            loaded.policy(*arguments)


def test_the_plot_has_every_panel(surface, tmp_path):
    figure = surface.plot(tmp_path / "new" / "plot.png")
    assert [axes.get_title() for axes in figure.axes] == ["Y", "Exposure", "Training"]
    x, y = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, surface.y(0, x)[:, 0], atol=1e-4)
    assert (tmp_path / "new" / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.y(-0.1, [100]), r"t must be in \[0, 1\]"),
        (lambda s: s.z([0, 0.5], [[1], [2], [3]]), "one time or 3"),
        (lambda s: s.y(0, [np.nan]), "x must be finite"),
        (lambda s: s.r(0, [100], [1, 2]), "w must be a number"),
        (lambda s: s.u(0, [100]), "needs an fk.Control"),
        (lambda s: s.hedge(0, [100], traded=[1]), "from 0 to 0"),
        (lambda s: s.simulate(10**9), "GB, and the limit"),
        (lambda s: s.exposure(quantiles=95), "fractions"),
        (lambda s: s.plot("figure.doc"), "such as .png"),
    ],
)
def test_mistakes_with_a_solution(surface, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(surface)


def test_the_hedge_uses_only_traded_components():
    sigma, gamma = np.array([[0.2, 0], [0.1, 0.3], [0, 0]]), np.array([[-0.1], [-0.2], [1]])
    problem = fk.FBSDE([1, 1, 0], 1, None, sigma, fk.Jumps(2, gamma), None, lambda x: x[:, 0])
    equation = equation_of(problem, "float64")
    z, r = np.array([0.5, -0.2]), 0.3
    point = equation.probes(1)._replace(z=z[None, None], r=(np.full((1, 1, 1, 1), r),))
    moves = np.hstack([sigma, np.sqrt(2) * gamma])
    for traded in ([0], [0, 1], [0, 1, 2]):
        exact = np.zeros(3)
        exact[traded] = np.linalg.lstsq(moves[traded].T, [*z, np.sqrt(2) * r])[0]
        mask = np.isin(range(3), traded).astype(float)
        np.testing.assert_allclose(least_variance(equation, point, mask)[0, 0], exact, atol=1e-6)
