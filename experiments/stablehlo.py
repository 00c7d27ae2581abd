"""Runs compiled programs under JAX, for machines that have a GPU but no TensorFlow.

    python -m experiments.stablehlo write FOLDER     # needs TensorFlow
    python experiments/stablehlo.py run FOLDER       # needs only JAX and NumPy

`write` saves each program as StableHLO, with its inputs and TensorFlow's outputs. `run` executes
it on JAX's first device, compares the outputs and times it.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

ITERATIONS = 10
TOLERANCE = 1e-2


def programs() -> dict[str, tuple[Any, tuple]]:
    """ITERATIONS training steps, or one batch of an estimate; each with its inputs."""
    import fbsde_keras as fk

    # isort: split
    import keras

    from experiments import curves
    from fbsde_keras.estimate.sampling import ValueSampler
    from fbsde_keras.train.batches import FRESH
    from fbsde_keras.train.loop import Loop
    from fbsde_keras.train.optimiser import Soap

    def training(model: Any, optimizer: Any, batch: int) -> tuple[Any, tuple]:
        loop = Loop(model, optimizer, ITERATIONS)
        return loop.program, loop.arguments(np.full((ITERATIONS, batch), FRESH))

    def estimate(problem: Any) -> tuple[Any, tuple]:
        model = fk.solve(problem, 1e-2, progress=False).model
        assert model is not None
        sampler = ValueSampler(model.policy, 0, model.formulation.audited)
        return sampler.program, sampler.arguments(0, model.timeline.grid(32))

    article = fk.DeepFBSDE(fk.problems.exponential(20), 16, "article", width=8)
    return {
        "exp2": training(article, keras.optimizers.Adam(2e-3), 32),
        "basket": training(fk.DeepFBSDE(fk.problems.merton_basket(100)), Soap(1e-3), 128),
        "pillars": training(fk.DeepFBSDE(curves.pillar_put()), Soap(1e-3), 256),
        "control": training(fk.DeepFBSDE(fk.problems.lq_jumps(10), 32), Soap(1e-3), 128),
        "basket_estimate": estimate(fk.problems.merton_basket(100)),
        "pillars_estimate": estimate(curves.pillar_put()),
    }


def write(folder: Path) -> None:
    from fbsde_keras import compiled, runtime

    # isort: split
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    for name, (program, inputs) in programs().items():
        groups = [inputs, program.numbers, [weight.numpy() for weight in program.weights]]
        arguments = [[tf.constant(value) for value in group] for group in groups]
        with runtime.computing():
            text = program.function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
            traced = program.function.get_concrete_function(*arguments)
            # The program's trailing arguments are the captured variables; constants are folded in.
            held = [v.numpy() for v in compiled.captured(traced) if isinstance(v, tf.Variable)]
            # The losses of training, or the start and the correction of each sample.
            outputs = tf.nest.flatten(program.function(*arguments))[:2]
        (folder / f"{name}.mlir").write_text(text)
        np.savez(folder / f"{name}.npz", *tf.nest.flatten(groups), *held, outputs=outputs)
        print(f"{folder / name}.mlir")


def run(folder: Path) -> None:
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)
    backend, device = jax.extend.backend.get_backend(), jax.devices()[0]
    for path in sorted(folder.glob("*.mlir")):
        stored = dict(np.load(path.with_suffix(".npz")))
        expected = stored.pop("outputs")
        program = backend.compile_and_load(path.read_text(), [device])
        seconds = []
        for _ in range(4):
            inputs = jax.block_until_ready([jax.device_put(v, device) for v in stored.values()])
            start = time.perf_counter()
            found = np.array(program.execute(inputs)[: len(expected)])
            seconds.append(time.perf_counter() - start)
        difference = np.abs(found - expected).max() / np.abs(expected).max()
        print(
            f"{path.stem} on {device.device_kind}: {min(seconds) * 1e3:.1f} ms a call; "
            f"its outputs differ from TensorFlow's by {difference:.1e}"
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
