"""Runs the compiled training step under JAX, for machines that have a GPU but no TensorFlow.

    python -m experiments.stablehlo write FOLDER     # needs TensorFlow
    python experiments/stablehlo.py run FOLDER       # needs only JAX and NumPy

`write` saves each step as StableHLO, with its inputs and TensorFlow's outputs. `run` executes
it on JAX's first device, compares the outputs and times it.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

ITERATIONS = 10
TOLERANCE = 1e-2


def steps() -> dict[str, tuple[Any, tuple]]:
    """For exp2 and the 100-asset basket: ITERATIONS compiled steps, and their inputs."""
    import fbsde_keras as fk

    # isort: split
    import keras
    import tensorflow as tf

    from fbsde_keras.compiled import Compiled
    from fbsde_keras.solver.optimiser import Optimiser
    from fbsde_keras.solver.training import Trainer

    article = fk.DeepFBSDE(fk.problems.exponential(20), 16, "article", width=8)
    article.compile(keras.optimizers.Adam(2e-3))
    article.optimizer.build(article.trainable_weights)

    def exp2(paths: Any) -> Any:
        def body(index: Any, _: Any) -> Any:
            return index + 1, article.train_step(paths[index])["loss"]

        return tf.while_loop(lambda index, _: index < ITERATIONS, body, (0, 0.0))[1]

    basket = fk.DeepFBSDE(fk.problems.merton_basket(100))
    trainer = Trainer(basket, Optimiser(basket.trainable_weights), 128)
    return {
        "exp2": (
            Compiled(exp2).function,
            (np.arange(ITERATIONS * 32).reshape(-1, 32),),
        ),
        "basket": (trainer.chunk.function, trainer.arguments([1e-3] * ITERATIONS)),
    }


def write(folder: Path) -> None:
    from fbsde_keras import compiled, runtime

    # isort: split
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    for name, (function, arguments) in steps().items():
        with runtime.computing():
            text = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
            traced = function.get_concrete_function(*arguments)
            # The program's trailing arguments are the captured variables; constants are folded in.
            held = [v.numpy() for v in compiled.captured(traced) if isinstance(v, tf.Variable)]
            inputs = [*arguments, *held]
            (folder / f"{name}.mlir").write_text(text)
            np.savez(folder / f"{name}.npz", *inputs, losses=function(*arguments).numpy())
        print(f"{folder / name}.mlir")


def run(folder: Path) -> None:
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)
    backend, device = jax.extend.backend.get_backend(), jax.devices()[0]
    for path in sorted(folder.glob("*.mlir")):
        stored = dict(np.load(path.with_suffix(".npz")))
        expected = stored.pop("losses")
        program = backend.compile_and_load(path.read_text(), [device])
        seconds = []
        for _ in range(4):
            inputs = jax.block_until_ready([jax.device_put(v, device) for v in stored.values()])
            start = time.perf_counter()
            losses = np.asarray(program.execute(inputs)[0])
            seconds.append(time.perf_counter() - start)
        difference = np.abs(losses - expected).max() / np.abs(expected).max()
        print(
            f"{path.stem} on {device.device_kind}: {min(seconds) / ITERATIONS * 1e3:.2f} ms an "
            f"iteration; the losses differ from TensorFlow's by {difference:.1e}"
        )
        if not difference < TOLERANCE:
            raise SystemExit(f"{path.stem} doesn't agree with TensorFlow.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["write", "run"])
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    (write if given.action == "write" else run)(given.folder)
