"""The model and `solve` among Keras's own tools."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_solved

import fbsde_keras as fk
from experiments.errors import relative_l2


def small(optimizer=None, problem=None, **options):
    model = fk.DeepFBSDE(problem or fk.problems.jump_driver(), 4, width=4, **options)
    model.compile(optimizer or keras.optimizers.SGD(0.01), steps_per_execution=4)
    return model


def flat(model):
    return np.concatenate([np.ravel(weight) for weight in model.trainable_weights])


def test_validation_and_evaluate_use_paths_that_training_never_sees():
    model = fk.DeepFBSDE(fk.problems.merton_call(), 4)
    model.compile(keras.optimizers.Adam(1e-2), steps_per_execution=50)
    model.fit(np.tile(np.arange(16), 600), batch_size=16, verbose=0)
    history = model.fit(16, validation_data=16, verbose=0).history
    seen, unseen = model.evaluate(range(16), verbose=0), model.evaluate(16, verbose=0)
    assert history["val_loss"][0] == pytest.approx(unseen) and unseen > 10 * seen


@pytest.mark.long
def test_a_loss_scale_factor_changes_no_step():
    plain, scaled = small(), small(keras.optimizers.SGD(0.01, loss_scale_factor=1024))
    before = flat(plain)
    for model in (plain, scaled):
        model.fit(batch_size=8, steps_per_epoch=4, verbose=0)
    assert np.abs(flat(plain) - before).max() > 1e-3
    np.testing.assert_allclose(flat(scaled), flat(plain), atol=1e-6)


@pytest.mark.long
def test_kerass_usual_arguments_and_both_tensorboards(tmp_path):
    model = small()
    boards = [fk.TensorBoard(tmp_path / "ours"), keras.callbacks.TensorBoard(tmp_path / "theirs")]
    history = model.fit(40, batch_size=None, validation_split=0.25, callbacks=boards, verbose=0)
    np.testing.assert_array_equal(history.history["y0"], [model.y0])
    assert history.history["val_loss"] == [pytest.approx(model.evaluate(range(30, 40), verbose=0))]
    assert all(any((tmp_path / name).rglob("events.*")) for name in ("ours", "theirs"))
    model.export(tmp_path / "export", format="tf_saved_model")
    with pytest.raises(ValueError, match="format must be 'tf_saved_model'"):
        model.export(tmp_path / "export", format="onnx")
    with pytest.raises(ValueError, match="validation_split needs x"):
        model.fit(validation_split=0.1)


def test_a_dataset_with_a_short_last_batch_is_the_same_as_its_paths():
    listed, streamed, data = small(), small(), tf.data.Dataset.range(21).batch(8)
    listed.fit(21, batch_size=8, shuffle=False, verbose=0)
    streamed.fit(data, verbose=0)
    np.testing.assert_array_equal(flat(streamed), flat(listed))
    mismatch = listed.predict(data, verbose=0)
    assert mismatch.shape == (21, 1)
    assert listed.evaluate(data, verbose=0) == pytest.approx(np.mean(mismatch**2), rel=1e-5)


@pytest.mark.long
def test_a_saved_model_trains_on_in_a_new_process(python, tmp_path):
    model = small(keras.optimizers.Adam(1e-2), fk.problems.merton_call())
    model.fit(batch_size=8, steps_per_epoch=4, verbose=0)
    model.save(tmp_path / "m.keras")
    model.fit(batch_size=8, steps_per_epoch=4, verbose=0)
    script = """
import fbsde_keras, keras, numpy as np
model = keras.saving.load_model("m.keras")
model.fit(batch_size=8, steps_per_epoch=4, verbose=0)
np.save("after.npy", np.concatenate([np.ravel(weight) for weight in model.trainable_weights]))
"""
    process = python("-W", "error::UserWarning", "-c", script)
    assert process.returncode == 0, process.err
    np.testing.assert_allclose(np.load(tmp_path / "after.npy"), flat(model), atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["after.npy", "m.keras"]


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_another_problems_weights_are_refused_and_change_nothing(tmp_path, name):
    first, second = (small(None, fk.problems.merton_call(strike=k)) for k in (0.9, 1.3))
    (first.save if name == "m.keras" else first.save_weights)(tmp_path / name)
    before = second.y0.numpy()
    with pytest.raises(ValueError, match="different problem"):
        second.load_weights(tmp_path / name)
    assert second.y0 == before
    with pytest.warns(UserWarning):
        second.load_weights(tmp_path / name, skip_mismatch=True)
    assert second.y0 == first.y0


@pytest.mark.long
def test_solve_takes_callbacks(tmp_path):
    problem, log = fk.problems.merton_call(), tmp_path / "log.csv"
    callbacks = [
        keras.callbacks.CSVLogger(log),
        keras.callbacks.EarlyStopping("loss", patience=50, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", "loss", save_best_only=True),
        keras.callbacks.TensorBoard(tmp_path / "theirs"),
        keras.callbacks.TerminateOnNaN(),
        fk.TensorBoard(tmp_path / "ours"),
    ]
    solution = fk.solve(problem, 2e-3, callbacks=callbacks, progress=False)
    assert_solved(problem, solution, 2e-3)
    losses = [float(row["loss"]) for row in csv.DictReader(log.read_text().splitlines())]
    assert losses == pytest.approx(solution.history["loss"])
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "m.keras").y0, solution.y0, 0.02)


@pytest.mark.long
def test_a_run_that_a_callback_stops_says_so_and_can_go_on(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = epoch == 2

    problem, options = fk.problems.merton_call(), {"directory": tmp_path, "progress": False}
    stopped = fk.solve(problem, 1e-2, callbacks=[Stop()], **options)
    assert not stopped.converged and "callback stopped training after 50" in stopped.limits[0]
    assert fk.solve(problem, 1e-2, **options).converged
    for wrong in (print, keras.callbacks.ReduceLROnPlateau()):
        with pytest.raises((TypeError, ValueError), match=r"Keras callbacks|own learning rate"):
            fk.solve(problem, callbacks=[wrong])


def test_the_article_layout_learns_z_and_r():
    """Z = R = 0 is off by 1. The bias of eight steps is a few percent, and X's tails add to it."""
    problem = fk.problems.exponential_twin(1)
    model = fk.DeepFBSDE(problem, 8, "article", width=8)
    rate = keras.optimizers.schedules.CosineDecay(2e-2, 2000)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=100)
    model.fit(steps_per_epoch=2000, batch_size=64, verbose=0)
    x = np.linspace(0.8, 1.2, 5, dtype="float32")[:, None]
    found, exact = model.policy.point(tf.fill([5, 1], 0.5), tf.constant(x)), problem.reference
    assert model.y0.numpy() == pytest.approx(exact.y0, rel=0.02)
    assert relative_l2(found.z.numpy(), exact.z(0.5, x)) < 0.1
    assert relative_l2(found.r[0].numpy()[:, :, 0], exact.r(0.5, x)) < 0.1
