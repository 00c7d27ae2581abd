"""Identities that hold for any weights, over random sizes, rates and marks."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_mean
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import fbsde_keras as fk
from fbsde_keras.compiled import Compiled
from fbsde_keras.simulate.rollout import trace_paths

MARKS = {
    "none": None,
    "continuous": stats.norm(0.2, 0.3),
    "discrete": stats.poisson(1.5),
    "mixture": fk.problems.kou_call().jumps[0].marks,
    "levy": fk.problems.cgmy_call().jumps[0].marks,
}
RATES = {
    "constant": lambda levels: levels,
    "time": lambda levels: lambda s: levels * (0.2 + s.t),
    "state": lambda levels: lambda s: levels * ops.sigmoid(s.x[:, :1] + s.y[:, :1]),
}
sizes = st.tuples(*[st.integers(1, 3)] * 4)
rates = st.floats(0.1, 8)


def random_model(shape, level, marks, rate, driver=True, diffusion=True, dtype="float32"):
    d, n, m, sources = shape
    random = np.random.default_rng(sum(shape))
    gamma, readout = random.normal(size=(d, sources)) / 4, random.normal(size=(d, n))
    problem = fk.FBSDE(
        x0=random.normal(size=d),
        horizon=0.7,
        drift=lambda s: ops.sin(s.x + s.y[:, :1]),
        diffusion=random.normal(size=(d, m)) / 3 if diffusion else None,
        jumps=fk.Jumps(
            RATES[rate](level * np.linspace(0.5, 1, sources)),
            lambda s, w: ops.cos(s.x)[..., None] * gamma * w[:, None],
            MARKS[marks],
        ),
        driver=(lambda s: ops.sum(s.r, -1) / 5 - s.y) if driver else None,
        terminal=lambda x: ops.tanh(x @ readout),
    )
    model = fk.DeepFBSDE(problem, steps=3, width=6, dtype=dtype)
    model.policy.set_scales(spread=np.ones(n))
    for weight in model.trainable_weights:
        weight.assign_add(random.normal(size=weight.shape).astype(dtype) / 5)
    return model


models = st.tuples(sizes, rates, st.sampled_from(list(MARKS)), st.sampled_from(list(RATES)))


def assert_martingale(model):
    """Without a driver, Y_T - Y0 is all martingale."""

    def gain(paths):
        end = trace_paths(model._scheme(paths), model.policy.for_dynamics)
        return end.payoff - model.call(paths) - model.y0

    gains = Compiled(gain)(np.arange(40_000))
    assert (gains.std(0) > 1e-3).all()
    assert_mean(gains, 0, slack=1e-6)


@pytest.mark.parametrize(
    ("marks", "rate"), list(zip(MARKS, [*RATES, "state", "state"], strict=True))
)
def test_the_jump_term_has_mean_zero_for_each_kind_of_mark_and_rate(marks, rate):
    assert_martingale(random_model((2, 1, 1, 2), 3, marks, rate, driver=False, diffusion=False))


def test_y_is_a_martingale_where_z_is_exactly_zero():
    """The variance spends most of its time at zero, and the jumps keep Y's curvature alive."""
    model = fk.DeepFBSDE(fk.problems.bates_call(interest=0, theta=0.002, xi=1), steps=4, width=6)
    for block, output in (("r", 0), ("z", -3)):  # R's mean, and the weight of `along_z`.
        kernel = model.policy.blocks[block].kernels[-1]
        values = kernel.numpy()
        values[:, -1, output] = 1
        kernel.assign(values)
    assert_martingale(model)


@settings(max_examples=4)
@given(models)
@pytest.mark.long
def test_y_is_a_martingale_for_any_weights(drawn):
    assert_martingale(random_model(*drawn, driver=False))


@given(models)
@pytest.mark.long
def test_batched_equals_looped_and_compiled_equals_eager(drawn):
    model = random_model(*drawn, dtype="float64")
    paths = np.array([5, 2**40, 17])
    eager = model.call(paths).numpy()
    np.testing.assert_allclose(Compiled(model.call)(paths), eager, atol=1e-10)
    looped = np.concatenate([model.call(paths[i : i + 1]) for i in range(3)])
    np.testing.assert_allclose(looped, eager, atol=1e-10)


@settings(max_examples=3)
@given(drawn=models, batch=st.integers(1, 1500))
@pytest.mark.long
def test_the_export_equals_the_model(tmp_path_factory, drawn, batch):
    model, folder = random_model(*drawn), tmp_path_factory.mktemp("export")
    model.export(folder)
    loaded, equation = fk.load(folder), model.equation
    x, t = tf.random.stateless_normal([batch, equation.d], [0, 1]), tf.fill([batch, 1], 0.3)
    state, exported = equation.state(model.policy.point(t, x)), loaded.policy(t[:, 0], x)
    for name in "yzr":
        np.testing.assert_allclose(exported[name], getattr(state, name), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(loaded.r_at(0.3, x, 0.2), state.r_at(0.2), rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(loaded.y0(), model.y0)
