"""Programs that do other things as well: threads, forks, other backends and other settings."""

import threading

import numpy as np
import pytest
import tensorflow as tf

import fbsde_keras as fk
from fbsde_keras import runtime, startup
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.train.losses import _exploration

is_tf32 = tf.config.experimental.tensor_float_32_execution_enabled


def test_tf32_stays_off_until_the_last_thread_is_done():
    entered, left, seen = threading.Event(), threading.Event(), []

    def second():
        with runtime.computing():
            entered.set()
            left.wait()
            seen.append(is_tf32())

    with runtime.computing():
        (thread := threading.Thread(target=second)).start()
        entered.wait()
    left.set()
    thread.join()
    assert seen == [False] and is_tf32()


@pytest.mark.long
def test_no_console_numpys_behaviour_and_a_forked_child(python):
    script = """
import multiprocessing, sys
sys.stderr = None
import fbsde_keras as fk, numpy as np, tensorflow as tf
tf.experimental.numpy.experimental_enable_numpy_behavior()
problem = fk.problems.merton_call()
solution = fk.solve(problem, 1e-2)
sys.stderr = sys.__stderr__
assert solution.converged and abs(solution.y0 - problem.reference.y0) < 2 * solution.y0_error
np.testing.assert_allclose(solution.z(0.5, 1), problem.reference.z(0.5, np.ones((1, 1))), 0.1)
assert solution.hedge(0.5, 1).dtype == "float32" and solution.model.y0.dtype == "float32"
assert (tf.ones(1) * np.ones(1)).dtype == "float64"
child = multiprocessing.get_context("fork").Process(target=fk.solve, args=[problem])
child.start(), child.join(60), child.kill()
assert child.exitcode == 1
"""
    process = python("-c", script)
    assert process.returncode == 0 and "get_context('spawn')" in process.err, process.err


def test_the_import_loses_nothing_that_another_thread_writes(python):
    script = """
import os, threading, time
def chatter():
    while not done:
        lines.append(os.write(2, b"chatter\\n"))
        time.sleep(0.01)
done, lines, thread = False, [], threading.Thread(target=chatter)
thread.start()
import fbsde_keras
done = True
thread.join()
print(len(lines))
"""
    process = python("-c", script)
    assert process.err == "chatter\n" * int(process.out)


@pytest.mark.parametrize(
    ("line", "broken"),
    [
        (b"E0000 00:00:1.9 43 cuda_platform.cc:57] failed call to cuInit: ERROR (803)\n", True),
        (b"W0000 00:00:1.9 43 gpu_device.cc:23] Cannot dlopen some GPU libraries. Please\n", True),
        (b"E0000 00:00:1.9 43 cuda_platform.cc:57] failed call to cuInit: ERROR (303)\n", False),
    ],
)
def test_a_broken_gpu_install_is_told_from_none(line, broken):
    assert bool(startup.BROKEN_GPU.search(line)) == broken
    assert not startup.ANNOUNCEMENT.sub(b"", line)


def test_another_backend_is_bad_input(python):
    command = "from fbsde_keras_cli.main import run; run()"
    process = python("-c", command, "solve", "hjb", env={"KERAS_BACKEND": "jax"})
    assert process.returncode == 2 and "Set KERAS_BACKEND=tensorflow" in process.err
    assert "Traceback" not in process.err


def test_the_push_of_exploring_paths_is_independent_of_their_start():
    problem = fk.FBSDE(fk.Box([0, 0], [1, 1]), 1, diffusion=1, terminal=lambda x: x[:, 0])
    model = fk.DeepFBSDE(problem, 2, width=2)
    scheme = Scheme(model.equation, 0, np.arange(8000), model.grid.fixed())
    x = scheme.start().x
    push = _exploration(scheme, scheme.moment(0).at(x)._replace(z=tf.ones([8000, 1, 2])))
    assert np.abs(np.corrcoef(push[::4, 0], tf.transpose(x[::4]))[0, 1:]).max() < 4 / 2000**0.5
