import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import forward, traced_tensors
from keras import ops

import fbsde_keras as fk
from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled


@pytest.mark.long
def test_fit_on_fresh_paths_with_keras_callbacks(tmp_path):
    problem = fk.problems.jump_driver()
    model = fk.DeepFBSDE(problem, steps=8)
    model.compile(keras.optimizers.Adam(1e-2), steps_per_execution=30)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.EarlyStopping("val_loss", patience=8),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    before = model.evaluate(300, verbose=0)
    history = model.fit(
        epochs=8, batch_size=64, callbacks=callbacks, validation_data=300, verbose=0
    )
    assert int(model.optimizer.iterations) == 800 and int(model.drawn) == 800 * 64
    assert history.history["val_loss"][-1] < before / 1000
    assert float(model.y0[0]) == pytest.approx(0.5, rel=0.01)

    mismatch = model.predict(300, verbose=0)
    assert mismatch.shape == (300, 1)
    assert model.evaluate(300, verbose=0) == pytest.approx(np.mean(mismatch**2), rel=1e-4)

    other = fk.DeepFBSDE(problem, steps=8, seed=9)
    other.load_weights(tmp_path / "model.keras")
    np.testing.assert_array_equal(other.y0, model.y0)


def test_the_article_layout_starts_at_random_with_independent_steps():
    first, second = (fk.DeepFBSDE(fk.problems.exponential(), 4, "article", seed=s) for s in (0, 1))
    assert ((first.y0 > 0) & (first.y0 < 1) & (first.y0 != second.y0)).numpy().all()
    for name in "zr":
        kernel = first.policy.blocks[name].kernels[-1].numpy()
        assert len(kernel) == 4 and (kernel != 0).all() and (kernel[0] != kernel[1]).all()


@pytest.mark.parametrize("name", ["reaction_diffusion", "self_exciting"])
def test_the_article_layout_without_jumps_or_without_diffusion(name):
    model = fk.DeepFBSDE(getattr(fk.problems, name)(), 8, "article", width=4)
    model.compile(keras.optimizers.Adam(1e-2), steps_per_execution=50)
    losses = model.fit(epochs=2, batch_size=32, verbose=0).history["loss"]
    assert losses[1] < losses[0]


@pytest.mark.long
def test_float64_is_float64_throughout():
    """A drift of 1e-12 would vanish in any float32 step."""
    problem = fk.FBSDE(1 / 3, 0.1, 1e-12, driver=lambda s: 0.1 + 0 * s.y, terminal=lambda x: x)
    assert forward(problem, 1, 7, "float64")[0].item() == pytest.approx(1 / 3 + 1e-13, abs=1e-15)
    model = fk.DeepFBSDE(fk.problems.merton_call(), dtype="float64")
    tensors = traced_tensors(model.gradients, tf.range(5))
    assert not [each for each in tensors if each.dtype == tf.float32 and each.shape != [0]]
    solution = fk.solve(problem, rtol=1e-9, dtype="float64", max_iterations=300, progress=False)
    assert solution.y0[0] == pytest.approx(1 / 3 + 0.01 + 1e-13, abs=1e-14)
    assert solution.y(0.05, [0.3]).dtype == np.float64


@pytest.mark.parametrize("layout", ["tied", "article"])
def test_the_program_is_all_xla_at_full_precision_and_does_not_grow_with_the_steps(layout):
    lines = []
    for steps in (4, 64):
        model = fk.DeepFBSDE(fk.problems.exponential_twin(), steps, layout)
        function = Compiled(model.gradients).function
        with runtime.computing():
            text = function.experimental_get_compiler_ir([tf.range(8)], [], [])(stage="stablehlo")
        products = [line for line in text.splitlines() if "stablehlo.dot" in line]
        assert products and all("HIGHEST" in line for line in products)
        assert "custom_call" not in text and "stablehlo.send" not in text
        lines.append(text.count("\n"))
    assert lines[1] < 1.05 * lines[0]


def test_a_wider_policy_can_inherit_the_same_function():
    narrow, wide = (fk.DeepFBSDE(fk.problems.lq_dense(), width=w).policy for w in (4, 9))
    for weight in narrow.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(size=weight.shape) / 3)
    wide.inherit(narrow)
    t, x = tf.fill([3, 1], 0.4), tf.random.stateless_normal([3, 4], [1, 2])
    for a, b in zip(*(tf.nest.flatten(p.point(t, x)[:6]) for p in (narrow, wide)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_fit_reports_a_blow_up_and_keeps_finite_weights():
    problem = fk.FBSDE(0, 1, diffusion=1, driver=lambda s: ops.exp(s.y) / 10, terminal=ops.sin)
    model = fk.DeepFBSDE(problem, steps=2, width=4)
    model.compile(keras.optimizers.SGD(1e4))
    with pytest.raises(fk.DivergenceError, match="lower learning rate"):
        model.fit(steps_per_epoch=10, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
