"""Runs compiled programs under JAX, for machines that have a GPU but no TensorFlow.

    python -m experiments.stablehlo write FOLDER     # needs TensorFlow
    python -m experiments.stablehlo sweep FOLDER     # the same for a range of batch sizes
    python experiments/stablehlo.py run FOLDER       # needs only JAX and NumPy

`write` saves each program as StableHLO in the form that a GPU gets, with its inputs and
TensorFlow's outputs on a CPU. `sweep` leaves out the outputs. `run` executes each on JAX's first
device, compares the outputs and times it.
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

ITERATIONS = 10
# Of the largest output. Rounding can move a path across a barrier, so a few may differ by more.
TOLERANCE, MOST_APART = 1e-3, 0.002
Program = tuple[Any, tuple]  # A `Compiled`, and its inputs.


def training(model: Any, batch: int) -> Program:
    """ITERATIONS steps."""
    from fbsde_keras.train.batches import FRESH
    from fbsde_keras.train.loop import Loop
    from fbsde_keras.train.optimiser import Soap

    loop = Loop(model, Soap(1e-3), ITERATIONS)
    return loop.program, loop.arguments(np.full((ITERATIONS, batch), FRESH))


def estimate(model: Any, batch: int) -> Program:
    """One batch on a ladder's middle grid, of 32 steps. Random weights stand for trained ones."""
    from fbsde_keras.estimate import sampling

    for weight in model.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(size=weight.shape) / 50)
    with mock.patch.object(sampling, "batch_size", return_value=batch):
        sampler = sampling.ValueSampler(model.policy, 0, model.formulation.audited)
    return sampler.program, sampler.arguments(0, model.timeline.grid(16).split(2, 2))


def checked() -> Iterator[tuple[str, Program]]:
    import fbsde_keras as fk
    from experiments import curves

    library = fk.problems
    problems = {
        "basket": library.merton_basket(100),
        "pillars": curves.pillar_put(),
        "control": library.lq_jumps(10),
        "autocall": library.autocall(),
        "bermudan": library.max_call(),
    }
    for name, problem in problems.items():
        yield f"{name}_training", training(fk.DeepFBSDE(problem), 64)
        yield f"{name}_estimate", estimate(fk.DeepFBSDE(problem), 2048)


def swept() -> Iterator[tuple[str, Program]]:
    import fbsde_keras as fk

    for d, sizes in ((1, (2**13, 2**15, 2**17, 2**19)), (100, (2**12, 2**14, 2**16))):
        model = fk.DeepFBSDE(fk.problems.merton_basket(d))
        for batch in (2**8, 2**10, 2**12, 2**14):
            yield f"d{d}_training_{batch:06}", training(model, batch)
        for batch in sizes:
            yield f"d{d}_estimate_{batch:06}", estimate(model, batch)


def write(folder: Path, compared: bool) -> None:
    from fbsde_keras import compiled, runtime

    # isort: split
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    for name, (program, inputs) in checked() if compared else swept():
        groups = [inputs, program.numbers, [weight.numpy() for weight in program.weights]]
        arguments = [[tf.constant(value) for value in group] for group in groups]
        with runtime.computing(), mock.patch.object(runtime, "on_gpu", return_value=True):
            text = program.function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
            traced = program.function.get_concrete_function(*arguments)
            # The program's trailing arguments are the captured variables; constants are folded in.
            held = [v.numpy() for v in compiled.captured(traced) if isinstance(v, tf.Variable)]
            # The losses of training, or the start and the correction of each sample.
            outputs = tf.nest.flatten(program.function(*arguments))[:2] if compared else []
        arrays = *tf.nest.flatten(groups), *held
        np.savez_compressed(folder / name, *arrays, outputs=outputs, text=text.encode())
        print(f"{folder / name}.npz")


def run(folder: Path) -> None:
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)
    backend, device = jax.extend.backend.get_backend(), jax.devices()[0]

    def loaded(path: Path) -> tuple[Any, dict[str, Any]]:
        stored = dict(np.load(path))
        return backend.compile_and_load(stored.pop("text").item().decode(), [device]), stored

    paths, failed = sorted(folder.glob("*.npz")), []
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(loaded, paths))
    for path, (program, stored) in zip(paths, programs, strict=True):
        expected, seconds = stored.pop("outputs"), []
        for _ in range(5):
            inputs = jax.block_until_ready([jax.device_put(v, device) for v in stored.values()])
            start = time.perf_counter()
            found = jax.block_until_ready(program.execute(inputs))
            seconds.append(time.perf_counter() - start)
        print(f"{path.stem} on {device.device_kind}: {min(seconds) * 1e3:.1f} ms a call", end="")
        if len(expected):
            apart = np.abs(np.array(found[: len(expected)]) - expected) / np.abs(expected).max()
            print(f"; at most {apart.max():.1e} from TensorFlow's outputs", end="")
            failed += [path.stem] * bool(np.mean(~(apart < TOLERANCE)) > MOST_APART)
        print()
    if failed:
        raise SystemExit(f"These don't agree with TensorFlow: {', '.join(failed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["write", "sweep", "run"])
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    if given.action == "run":
        run(given.folder)
    else:
        write(given.folder, given.action == "write")
