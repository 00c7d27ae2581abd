import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_mean, assert_solved, equation_of, forward, traced_tensors
from keras import ops
from scipy import special, stats

import fbsde_keras as fk
from experiments.errors import relative_l2
from fbsde_keras.marks.basis import scalar_basis
from fbsde_keras.marks.scalar import tabulate
from fbsde_keras.problems.jumps import proportional
from fbsde_keras.problems.reference import known

KOU = fk.problems.kou_call(up_decay=4).jumps[0].marks
LAWS = {
    "frozen": (stats.gamma(2, scale=0.1), 0.2, 0.02),
    "new-style": (stats.Normal(mu=0.1, sigma=0.3), 0.1, 0.09),
    "mixture": (KOU, -0.02, 0.0976),
    "lattice": (stats.poisson(3, loc=-2), 1, 3),
    "new-style lattice": (stats.Binomial(n=4, p=0.25), 1, 0.75),
    "listed": (stats.rv_discrete(values=([-0.5, 0.25], [0.2, 0.8])), 0.1, 0.09),
    "listed and shifted": (stats.rv_discrete(values=([0, 3], [0.5, 0.5]))(loc=1), 2.5, 2.25),
}


def total(x):
    return ops.sum(x, axis=-1)


@pytest.mark.parametrize("name", LAWS)
def test_tables_keep_the_law_and_the_basis_is_orthonormal(name):
    marks, mean, variance = LAWS[name]
    law = tabulate(marks)
    for atoms, weights in ((law.atoms, law.weights), law.rule):
        np.testing.assert_allclose(weights @ atoms, mean, atol=1e-5)
        np.testing.assert_allclose(weights @ (atoms - mean) ** 2, variance, rtol=1e-4)
    basis = scalar_basis(law, 8)
    np.testing.assert_allclose(
        basis.table.T * law.weights @ basis.table, np.eye(basis.size), atol=1e-8
    )
    np.testing.assert_allclose(basis.table[:, 0], 1)


@pytest.mark.parametrize(
    ("marks", "size"),
    [
        (KOU, proportional),
        (LAWS["listed"][0], proportional),
        (stats.cauchy(), lambda s, w: ops.tanh(w + 1)),
        # No few nodes are exact for a size that switches at a mark which depends on the state.
        (stats.norm(), lambda s, w: ops.cast(w > s.x - 1, w.dtype)),
    ],
)
def test_compensated_x_is_a_martingale_on_a_coarse_grid(marks, size):
    x, _ = forward(fk.FBSDE(1, 1, jumps=fk.Jumps(2, size, marks), terminal=total), 200_000, 4)
    assert x.std() > 0.1
    assert_mean(x, 1)


def test_a_default_happens_once_and_only_the_first_of_two():
    def rate(s):
        return (1 - ops.sum(s.x, -1, keepdims=True)) * np.array([2.0, 1.0])

    x, _ = forward(
        fk.FBSDE([0, 0], 1, jumps=fk.Jumps(rate, 1, compensated=False), terminal=total), 50_000, 2
    )
    assert set(x.sum(1)) == {0, 1}
    assert_mean(x, np.array([2, 1]) / 3 * (1 - np.exp(-3)))


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (lambda s: 1 + s.x, "turned negative"),
        (lambda s: ops.sqrt(1 + s.x), "infinite or NaN"),
        (lambda s: 1e9 * s.t, "more than 10,000 jumps"),
        (1e9, "more than 10,000 jumps"),
    ],
)
def test_a_rate_that_goes_wrong_on_a_path_is_an_error(rate, message):
    problem = fk.FBSDE(0, 1, diffusion=1, jumps=fk.Jumps(rate, 0.1), terminal=total)
    with pytest.raises(ValueError, match=message):
        fk.solve(problem, progress=False)


@pytest.mark.parametrize(
    ("marks", "size", "moment"),
    [
        (stats.cauchy(), lambda s, w: w, "mean"),
        (stats.t(2), lambda s, w: w, "variance"),
        (stats.expon(scale=0.6), proportional, "variance"),
        (stats.expon(scale=1.2), proportional, "mean"),
        (stats.t(3), proportional, "mean"),
    ],
)
def test_sizes_without_moments_are_refused(marks, size, moment):
    with pytest.raises(ValueError, match=f"finite {moment}"):
        fk.DeepFBSDE(fk.FBSDE(1, 1, jumps=fk.Jumps(1, size, marks), terminal=total))


def test_a_levy_table_keeps_the_variance_and_follows_the_tolerance():
    problem = fk.problems.cgmy_call(y=1.5)
    loose, tight = (equation_of(problem, rtol=rtol).families[0].law for rtol in (1e-2, 1e-4))
    exact = 0.15 * special.gamma(0.5) * (13**-0.5 + 14**-0.5)
    for law in (loose, tight):
        assert law.mass * law.weights @ law.atoms**2 == pytest.approx(exact, rel=1e-5)
    assert tight.mass > 3 * loose.mass


def test_diagonal_families_build_no_matrix():
    d = 37
    own = fk.Jumps(np.full(d, 0.3), proportional, stats.norm(0, 0.1))
    crash = fk.Jumps(0.1, lambda s, w: -0.2 * s.x)
    model = fk.DeepFBSDE(fk.FBSDE(np.ones(d), 1, None, 0.2, [own, crash], None, total))
    shapes = [tensor.shape for tensor in traced_tensors(model.gradients, tf.range(5))]
    assert any(shape.rank and d in shape for shape in shapes)
    assert not any(shape.rank and list(shape).count(d) > 1 for shape in shapes)


def test_merton_z_and_r_at_each_mark(solved):
    problem, solution = solved("merton_call")
    assert_solved(problem, solution)
    paths = solution.simulate(500)
    marks = stats.norm(0.5, 0.25).rvs((len(paths.t), 500, 1), np.random.default_rng(0))
    states = list(zip(paths.t[:-1], paths.x.swapaxes(0, 1), marks, strict=False))
    learned, exact = (
        np.array([r(*state) for state in states]) for r in (solution.r, problem.reference.r)
    )
    assert relative_l2(learned, exact) < 0.05


@pytest.mark.parametrize("name", ["self_exciting", "variance_gamma_call"])
@pytest.mark.long
def test_state_dependent_rates_and_infinite_activity(solved, name):
    problem, solution = solved(name)
    assert_solved(problem, solution)
    paths = solution.simulate(2000)
    payoff = solution.model.equation.terminal(paths.x[:, -1]).numpy()
    assert np.var(payoff - paths.y[:, -1]) < 0.02 * np.var(payoff)


@pytest.mark.long
def test_a_driver_reads_r_at_a_mark_and_integrates_over_two_families():
    """For g = x, R(w) is the jump's size, so the driver is a known constant."""
    families = [fk.Jumps(2, lambda s, w: w, stats.norm(0.1, 0.3)), fk.Jumps(0.5, -0.4)]

    def driver(s):
        return s.integrate(lambda w, r: w * r + r**2 / 2) + s.r_at(0.5)[..., 0] / 10

    exact = 2 * 1.5 * (0.1**2 + 0.3**2) + 0.5 * (-0.4 + 0.08) + 0.05
    problem = known(fk.FBSDE(0, 1, jumps=families, driver=driver, terminal=total), lambda: exact)
    solution = fk.solve(problem, 1e-2, progress=False)
    assert_solved(problem, solution, 1e-2)
    np.testing.assert_allclose(solution.r(0.5, [0.2], [0.3, 1])[0, 0], [0.3, -0.4], rtol=0.05)


@pytest.mark.long
def test_each_source_of_a_marked_family_has_its_own_r():
    """For g = a . x, R_j(w) = a_j w and the hedge is a. The driver is then 0.1 (1 - 2)."""
    a, jumps = np.array([1.0, -2.0]), fk.Jumps([2, 0.5], lambda s, w: w, stats.norm(0.1, 0.3))
    problem = fk.FBSDE(
        [0, 0], 1, jumps=jumps, driver=lambda s: total(s.r), terminal=lambda x: total(x * a)
    )
    solution = fk.solve(known(problem, lambda: -0.1), 1e-2, progress=False)
    assert_solved(problem, solution, 1e-2)
    np.testing.assert_allclose(solution.r(0.5, [0.2, 0], [0.3, -0.2])[0, 0], [0.3, 0.4], rtol=0.05)
    np.testing.assert_allclose(solution.hedge(0.5, [0.2, 0])[0, 0], a, rtol=0.05)
