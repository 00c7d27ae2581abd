"""What users start: the experiments, the command, and programs of their own."""

import json
import re

import numpy as np
import pytest

import fbsde_keras as fk
from fbsde_keras.simulate.euler import Moment
from fbsde_keras_cli.main import main

NOISE = re.compile(r"^[IWE]0000|absl::|WARNING|oneDNN|cuInit", re.MULTILINE)
OWN_FILE = """
import fbsde_keras as fk
from keras import ops
print("chatter")
def problem(scale=1.0):
    return fk.FBSDE(0.5, 1, diffusion=1, terminal=lambda x: scale * ops.sin(x))
"""


def test_exp1_converges_quietly_and_its_export_needs_only_tensorflow(python, tmp_path):
    process = python("-m", "experiments.article", "--seed=3")
    assert process.returncode == 0 and not NOISE.search(process.err), process.err
    printed = [float(value) for value in re.findall(r"Y0\[ \d\] = (\S+)", process.out)]
    assert printed == pytest.approx([np.e] * 2, rel=1e-4)
    assert (tmp_path / "runs/exp1.png").exists()
    assert len(list(tmp_path.glob("runs/exp1/*/*/events.*"))) == 2
    script = """
import json, sys, tensorflow as tf
model = tf.saved_model.load("saved_models/exp1")
serve = model.signatures["serving_default"]
found = [serve(t=tf.zeros(b), x=tf.ones([b, 2])) for b in (1, 7, 3000)]
assert "fbsde_keras" not in sys.modules
assert [(f["z"].shape, f["r"].shape) for f in found] == [((b, 2, 2),) * 2 for b in (1, 7, 3000)]
print(json.dumps([model.y0().numpy().tolist(), *(f["y"][-1].numpy().tolist() for f in found)]))
"""
    np.testing.assert_allclose(json.loads(python("-c", script).out), [printed] * 4, rtol=1e-6)


def test_the_article_layouts_export_gives_the_z_and_r_of_its_steps(tmp_path):
    model = fk.DeepFBSDE(fk.problems.exponential(), 4, "article", width=8)
    model.export(tmp_path)
    loaded = fk.load(tmp_path)
    for step, t in enumerate([0, 0.25, 0.5, 0.75]):
        x = np.float32([[1, 1.2], [0.9, 1]])
        found = loaded.policy(t, x)
        point = model.policy.stepper()(Moment(step, None, None), x, found["y"]).point
        np.testing.assert_allclose(found["z"], point.z, atol=1e-6)
        np.testing.assert_allclose(found["r"], point.r[0][:, :, 0], atol=1e-6)


def test_importing_changes_no_global_setting(python):
    script = """
import logging, os, warnings, keras, tensorflow as tf
def settings():
    return (
        dict(os.environ), keras.config.floatx(), keras.config.dtype_policy().name,
        tf.config.experimental.tensor_float_32_execution_enabled(), tf.config.optimizer.get_jit(),
        tf.config.functions_run_eagerly(), tf.get_logger().level, logging.root.level,
    )
before = settings()
import fbsde_keras as fk
assert settings() == before
tf.config.threading.set_inter_op_parallelism_threads(1)  # Refused once the devices have started.
fk.DeepFBSDE(fk.problems.jump_driver(), dtype="float64")
assert settings() == before
"""
    process = python("-c", script)
    assert process.returncode == 0, process.err


def test_help_needs_no_tensorflow(python):
    process = python(
        "-X", "importtime", "-c", "from fbsde_keras_cli.main import run; run()", "solve", "--help"
    )
    assert process.returncode == 0 and "--rtol" in process.out
    assert "absl" in process.err and "tensorflow" not in process.err


@pytest.mark.long
def test_the_command_solves_a_users_file_and_writes_everything(python, tmp_path):
    (tmp_path / "my $problem.py").write_text(OWN_FILE, "utf-8-sig", newline="\r\n")
    flags = ["--json", "--rtol=1e-2", "--directory=run", "--plot=a b.png", "--export=model"]
    process = python(
        "-c",
        "from fbsde_keras_cli.main import run; run()",
        "solve",
        "my $problem.py",
        *flags,
        "scale=2",
    )
    assert process.returncode == 0 and not NOISE.search(process.err), process.err
    result = json.loads(process.out)
    assert result["converged"] and "training" in process.err
    assert result["y0"] == pytest.approx([2 * np.sin(0.5) * np.exp(-0.5)], rel=1e-2)
    assert all(
        (tmp_path / name).exists() for name in ("a b.png", "model/saved_model.pb", "run/training")
    )


def test_the_command_lists_and_fails_when_not_converged(capsys):
    assert main(["list"]) == 0
    assert "strike=0.9" in capsys.readouterr().out
    assert (
        main(["solve", "hjb", "d=2", "--max_iterations=10", "--max_paths=100", "--noprogress"]) == 1
    )
    assert "Raise max_iterations" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["merton"], "Did you mean merton_call?"),
        (["hjb", "dim=3"], "It takes: d, strength, horizon"),
        (["hjb", "3"], "name=value"),
        (["hjb", "strength=high"], "strength must be a number"),
        (["merton_call", "x0=Box(2,1)"], "low <= high"),
        (["missing.py"], "There is no file"),
        (["empty.py"], "must define `problem`"),
        (["broken.py"], "broken.py:1: ZeroDivisionError"),
        (["hjb", "--export=."], "is not an fbsde_keras export"),
        (["hjb", "--plot=empty.py/plot.png"], "Can't write"),
    ],
)
def test_the_command_names_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.py").touch()
    (tmp_path / "broken.py").write_text("1 / 0")
    assert main(["solve", *arguments]) == 2
    assert message in capsys.readouterr().err
