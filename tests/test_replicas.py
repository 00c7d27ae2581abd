import json
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf

import fbsde_keras as fk

SOLVE = """
problem = fk.problems.exponential_twin(1)
solution = fk.solve(problem, strategy=strategy, directory=folder, progress=False)
with strategy.scope():
    solution.export(folder + "-export")
    assert solution.simulate(2).x.shape[0] == 2
weights = [strategy.experimental_local_results(w.value) for w in solution.model.trainable_weights]
copies = [np.concatenate([np.ravel(part) for part in parts]) for parts in zip(*weights)]
print(json.dumps({
    "y0": solution.y0.item(), "bar": solution.y0_error.item(), "converged": solution.converged,
    "z": solution.z(0, [1]).item(), "r": solution.r(0, [1]).item(),
    "loss": solution.history["loss"][0],
    "weights": [hashlib.sha256(copy.tobytes()).hexdigest() for copy in copies],
}))
"""
IMPORTS = "import hashlib, json, os, sys, numpy as np, fbsde_keras as fk, tensorflow as tf\n"
MIRRORED = """
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy, folder = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), "run"
"""
WORKER = """
cluster = {"worker": ["127.0.0.1:23451", "127.0.0.1:23452"]}
task = {"type": "worker", "index": int(sys.argv[1])}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
strategy, folder = tf.distribute.MultiWorkerMirroredStrategy(), "run" + sys.argv[1]
"""
# Workers listen on every interface, so they get a network that has only loopback.
LAUNCHER = """
import fcntl, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x9))  # Brings loopback up.
workers = [subprocess.Popen([sys.executable, "-c", sys.argv[1], str(i)]) for i in range(2)]
try:
    sys.exit(max(abs(worker.wait(300)) for worker in workers))
finally:
    for worker in workers:
        worker.kill()
"""
ISOLATED = ["unshare", "-rn"]


def assert_as_good_as_one(result, solved):
    assert result["converged"] and abs(result["y0"] - 1.766830) < 2 * result["bar"]
    np.testing.assert_allclose([result["z"], result["r"]], [0.530049, -0.168136], rtol=0.05)
    # Two replicas see between them the paths that one would, so each must draw its own.
    assert result["loss"] == pytest.approx(
        solved("exponential_twin", d=1)[1].history["loss"][0], rel=1e-4
    )


@pytest.mark.long
def test_two_logical_devices(python, solved):
    process = python("-c", IMPORTS + MIRRORED + SOLVE)
    assert process.returncode == 0, process.err
    result = json.loads(process.out)
    assert_as_good_as_one(result, solved)
    assert len(result["weights"]) == 2 and len(set(result["weights"])) == 1


@pytest.mark.long
def test_two_workers_on_loopback(python, solved, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("needs a network namespace of its own")
    process = python("-c", LAUNCHER, IMPORTS + WORKER + SOLVE, prefix=ISOLATED)
    assert process.returncode == 0, process.err
    first, second = map(json.loads, process.out.splitlines())
    assert first == second
    assert_as_good_as_one(first, solved)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run0", "run0-export"]


def test_solve_inside_a_scope_says_where_the_strategy_goes():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with strategy.scope(), pytest.raises(ValueError, match="outside the scope"):
        fk.solve(fk.problems.jump_driver())


@pytest.mark.long
def test_fit_on_two_replicas_takes_the_step_that_one_device_would(python):
    script = """
import keras
def fitted():
    model = fk.DeepFBSDE(fk.problems.jump_driver(), 4, width=4)
    model.compile(keras.optimizers.SGD(0.01), jit_compile=False)
    model.fit(batch_size=32, steps_per_epoch=3, verbose=0)
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])
alone = fitted()
with strategy.scope():
    np.testing.assert_allclose(fitted(), alone, rtol=1e-4, atol=1e-6)
"""
    process = python("-c", IMPORTS + MIRRORED + script)
    assert process.returncode == 0, process.err
