"""Noise that dies out at a boundary: Heston, Bates, CIR and CEV."""

import numpy as np
import pytest
from helpers import assert_mean, assert_right, assert_solved, equation_of, forward
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import fbsde_keras as fk


@pytest.mark.long
def test_heston_with_a_bare_root_and_fellers_condition_broken(solved):
    problem, solution = solved("heston_call")
    assert_solved(problem, solution)
    exposure = solution.exposure(quantiles=[0])
    assert exposure.positive[-1] == pytest.approx(6.935, rel=0.01)
    assert exposure.quantiles.min() >= 0
    assert solution.y(0.5, problem.x0) == pytest.approx(4.7819, rel=0.01)
    # With next to no variance the call is a forward, and a block's errors must not swamp Z.
    assert solution.hedge(0.5, [120, 1e-6])[0, 0, 0] == pytest.approx(1, abs=0.1)
    assert np.isfinite(solution.gradient(0.5, [100, 0])).all()


@pytest.mark.parametrize("name", ["cir_bond", "cev_call"])
@pytest.mark.long
def test_models_of_one_factor(solved, name):
    assert_solved(*solved(name))


@pytest.mark.long
def test_a_guarded_root_gives_the_same_bond():
    bond = fk.problems.cir_bond()
    guarded = fk.FBSDE(
        0.05, 10, bond.drift, lambda s: 0.5 * ops.sqrt(ops.relu(s.x)), None, bond.driver, 1
    )
    solution = fk.solve(guarded, progress=False)
    assert_right(solution, 0.7236876)
    exact = bond.reference.z(5, np.array([[0.1]]))
    assert solution.z(5, 0.1) == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    ("diffusion", "low", "high"),
    [
        (lambda s: ops.sqrt(s.x), 0, np.inf),
        (lambda s: ops.sqrt(ops.maximum(s.x, 1e-8)), 0, np.inf),
        (lambda s: (s.x + 0.25) ** 0.7, -0.25, np.inf),
        (lambda s: ops.sqrt(s.x * (1 - s.x)), 0, 1),
        (lambda s: ops.sqrt(2 - s.x), -np.inf, 2),
    ],
)
def test_boundaries_are_found_and_kept(diffusion, low, high):
    problem = fk.FBSDE(0.5, 2, lambda s: 0.5 - s.x, diffusion, terminal=lambda x: x)
    _, *ends = equation_of(problem).boundaries
    assert [end.array.item() for end in ends] == pytest.approx([low, high], abs=1e-6)
    x, _ = forward(problem, 20_000, 8)
    assert low <= x.min() and x.max() <= high
    assert_mean(x, 0.5)


@pytest.mark.parametrize("diffusion", [lambda s: 0.2 * s.x, lambda s: ops.sqrt(1 + s.x**2)])
def test_noise_that_never_dies_out_has_no_boundary(diffusion):
    assert equation_of(fk.FBSDE(1, 1, None, diffusion, terminal=lambda x: x)).boundaries is None


@given(st.floats(0, 0.2), st.floats(0.2, 2), st.floats(-1, 0.3))
def test_any_heston_step_keeps_the_means_and_leaves_w_standard(v0, xi, rho):
    problem = fk.problems.heston_call(1, 1, 1, 0, v0, 0.05, 1, xi, rho)
    x, increments = forward(problem, 50_000, 8)
    assert x.min() >= 0
    assert_mean(x, [1, 0.05 + (v0 - 0.05) * (7 / 8) ** 8])
    assert_mean(np.hstack([increments.brownian, 8 * increments.brownian**2]), [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("drift", "diffusion"),
    [(-1, lambda s: ops.sqrt(s.x)), (lambda s: ops.sqrt(s.x), 1), (lambda s: ops.log(s.x), 0.3)],
)
def test_a_coefficient_that_is_undefined_where_x_goes_is_an_error(drift, diffusion):
    with pytest.raises(fk.DivergenceError, match="log, root or division"):
        fk.solve(fk.FBSDE(1, 1, drift, diffusion, terminal=lambda x: x), progress=False)


@pytest.mark.parametrize(
    ("terminal", "driver", "proved"),
    [
        (lambda x: ops.relu(x - 1), lambda s: -s.x * s.y + ops.abs(s.z[:, 0]), True),
        (lambda x: 2 * ops.cast(x > 1, x.dtype), None, True),
        (lambda x: ops.maximum(x - 1, 0) + ops.exp(x), 0.1, True),
        (lambda x: ops.relu(x - 1), -1e-9, False),
        (lambda x: ops.relu(x - 1) - ops.relu(x - 2), None, False),
        (lambda x: -ops.relu(x - 1), None, False),
        (lambda x: ops.minimum(x, 1), None, False),
    ],
)
def test_y_is_held_above_zero_only_where_that_is_proved(terminal, driver, proved):
    problem = fk.FBSDE(1, 1, None, 1, None, driver, terminal)
    assert equation_of(problem).structure.non_negative == proved
