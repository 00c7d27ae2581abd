"""The article's two experiments: `make exp1` and `make exp2`."""

import fbsde_keras as fk  # First, so that TensorFlow starts quietly.

# isort: split
from pathlib import Path

import keras
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from experiments import outputs
from fbsde_keras.serving.export import check_replaceable

TABLE = {
    1: {"dimension": 2, "steps": 4, "paths": 2**12},
    2: {"dimension": 20, "steps": 16, "paths": 2**14},
}
FLAGS = flags.FLAGS
flags.DEFINE_integer("experiment", 1, "The column of the article's table.", 1, 2)
flags.DEFINE_integer("dimension", None, "d = n = m = l; by default, the table's.", 1)
flags.DEFINE_integer("steps", None, "Time steps; by default, the table's.", 1)
flags.DEFINE_integer("paths", None, "The fixed set of paths; by default, the table's.", 1)
flags.DEFINE_float("intensity", 5.0, "The rate of each jump source.", 0)
flags.DEFINE_integer("epochs", 20, "Passes over the paths.", 1)
flags.DEFINE_integer("batch_size", 32, "Paths in a batch.", 1)
flags.DEFINE_integer("width", 8, "Hidden units in each block.", 1)
flags.DEFINE_float("learning_rate", 0.002, "Adam's first rate, which then decays to zero.", 0)
flags.DEFINE_enum("dtype", "float32", ["float32", "float64"], "Precision.")
flags.DEFINE_string("saved_models", "saved_models", "Folder for the export.")
flags.adopt_module_key_flags(outputs)


def draw(losses: list[float], y0: np.ndarray, exact: float) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(np.arange(1, len(y0)), losses)
    left.set(title="Training loss", ylabel="mean squared terminal mismatch")
    right.axhline(exact, color="grey", linewidth=4, alpha=0.6, label="reference, e")
    right.plot(y0, linewidth=1)
    right.set(title=f"Y0, {y0.shape[1]} components")
    right.legend(loc="lower right")
    for axes in (left, right):
        axes.set_xlabel("epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
    return figure


def main(_: list[str]) -> None:
    name = f"exp{FLAGS.experiment}"
    sizes = {key: FLAGS[key].value or value for key, value in TABLE[FLAGS.experiment].items()}
    export = Path(FLAGS.saved_models, name)
    check_replaceable(export)
    problem = fk.problems.exponential(sizes["dimension"], FLAGS.intensity)
    model = fk.DeepFBSDE(
        problem, sizes["steps"], "article", FLAGS.width, seed=FLAGS.seed, dtype=FLAGS.dtype
    )
    batches = -(-sizes["paths"] // FLAGS.batch_size)
    rate = keras.optimizers.schedules.CosineDecay(FLAGS.learning_rate, batches * FLAGS.epochs)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=min(batches, 64))
    exact, first, run = problem.reference.y0, model.y0.numpy(), outputs.new_run(name)
    settings = {
        key: FLAGS[key].value for key in ("intensity", "epochs", "batch_size", "learning_rate")
    }
    with tqdm(total=FLAGS.epochs, desc=name, unit="epoch", leave=False) as bar:
        callbacks = [
            fk.TensorBoard(run, exact, sizes | settings),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: bar.update()),
        ]
        history = model.fit(
            sizes["paths"],
            batch_size=FLAGS.batch_size,
            epochs=FLAGS.epochs,
            callbacks=callbacks,
            verbose=0,
        ).history
    for index, value in enumerate(model.y0.numpy()):
        error = abs(value / exact[index] - 1)
        print(f"Y0[{index:2}] = {value:.7f}   e = {exact[index]:.7f}   relative error {error:.1e}")
    figure = draw(history["loss"], np.array([first, *history["y0"]]), exact[0])
    model.export(export)
    print(f"Figure:      {outputs.save(figure, name)}")
    print(f"TensorBoard: {run} (make tensorboard)\nSavedModel:  {export}")


if __name__ == "__main__":
    app.run(main)
