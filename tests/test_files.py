"""Checkpoints and exports: resumed, refused or kept whole, and never lost."""

import json
import random
import shutil
import signal
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import tensorflow as tf
from helpers import contents
from keras import ops
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fbsde_keras as fk
from fbsde_keras.serving.export import MANIFEST
from fbsde_keras.storage.directory import CHECKPOINT, LOCK, SETTINGS

pytestmark = pytest.mark.xdist_group("files")

# Saves at every chance, and slowly, so that many kills land inside a write.
RESUMABLE = """
import json, os, stat, sys, time
import fbsde_keras as fk
from keras import ops
from fbsde_keras.storage import directory
directory.SECONDS_BETWEEN_SAVES = 0
def slow(descriptor, sync=os.fsync):
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        print("writing", flush=True)
        time.sleep(0.04)
    sync(descriptor)
os.fsync = slow
problem = fk.FBSDE(0.5, 1, diffusion=1, driver=lambda s: s.z**2, terminal=ops.sin)
budget = {"max_paths": 1e5, "max_iterations": 1600}
solution = fk.solve(problem, 1e-4, steps=4, directory=sys.argv[1], progress=False, **budget)
print(json.dumps([solution.y0.tolist(), solution.y0_error.tolist(), solution.history]))
"""


def sine(scale=1.0, horizon=1):
    return fk.FBSDE(0.5, horizon, diffusion=1, terminal=lambda x: scale * ops.sin(x))


def iterations(folder):
    with np.load(folder / CHECKPOINT) as stored:
        return json.loads(stored["header"].item())["stage"]["iterations"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a *run* <b>") / "run"
    solution = fk.solve(sine(), 1e-2, directory=folder, progress=False, reference=0.29)
    solution.export(folder.parent / "export")
    return folder, solution


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


@pytest.fixture
def export(finished, tmp_path):
    return Path(shutil.copytree(finished[0].parent / "export", tmp_path / "models" / "export"))


@pytest.mark.long
def test_a_run_killed_ten_times_ends_on_the_same_result(python, tmp_path):
    expected = python("-c", RESUMABLE, "whole").out.splitlines()[-1]
    chance, torn, reached = random.Random(0), 0, []
    for number in [signal.SIGKILL] * 10 + [signal.SIGINT, signal.SIGTERM]:
        process = python("-c", RESUMABLE, "killed", wait=False)
        for _ in range(chance.randint(3, 5)):
            assert process.stdout.readline() == "writing\n"
        time.sleep(chance.uniform(0, 0.08))
        process.send_signal(number)
        process.communicate()
        assert process.returncode == -number
        torn += any((tmp_path / "killed").glob(".partial-*"))
        reached.append(iterations(tmp_path / "killed"))
    assert reached[-1] > 525  # Past the first round, so that its assessment was resumed too.
    assert torn >= 2 and reached == sorted(set(reached))
    assert python("-c", RESUMABLE, "killed").out.splitlines()[-1] == expected


def test_a_signal_saves_work_that_no_timer_has(tmp_path, monkeypatch):
    def write(self, step, *_):
        if step == 50:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(fk.TensorBoard, "write", write)
    with pytest.raises(KeyboardInterrupt):
        fk.solve(sine(), 1e-2, directory=tmp_path, progress=False)
    assert iterations(tmp_path) == 50
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_finished_run_reopens_without_training(finished, run):
    before = contents(run)
    again = fk.solve(sine(), 1e-2, directory=str(run), progress=False)
    assert set(again.seconds) == {"set-up"} and contents(run) == before
    assert again.summary() | {"seconds": 0} == finished[1].summary() | {"seconds": 0}
    np.testing.assert_array_equal(again.z(0.3, [0.1]), finished[1].z(0.3, [0.1]))


def test_tensorboard_and_the_settings(run, export):
    training, reference = (
        EventAccumulator(str(run / name)).Reload() for name in ("training", "reference")
    )
    tags = {"settings", "Training/loss", "Training/learning rate", "Y0/0"}
    assert tags <= set(training.Tags()["tensors"])
    assert tf.make_ndarray(reference.Tensors("Y0/0")[-1].tensor_proto) == pytest.approx(0.29)
    for path, version in ((run / SETTINGS, 2), (export / MANIFEST, 1)):
        header = json.loads(path.read_text())
        assert header["format"] == version
        assert (header["settings"]["seed"], header["settings"]["rtol"]) == (0, 1e-2)
        assert {"fbsde_keras", "tensorflow", "keras"} <= set(header["versions"])


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (sine(1 + 2e-7), {}, "different problem, which differs in its coefficients"),
        (sine(horizon=2), {}, "differs in its horizon"),
        (sine(), {"seed": 1}, "seed=0, and this one has seed=1"),
        (sine(), {"dtype": "float64"}, "dtype='float32'"),
    ],
)
def test_another_runs_directory_is_refused_and_left_alone(run, problem, options, message):
    before = contents(run)
    with pytest.raises(ValueError, match=message):
        fk.solve(problem, 1e-2, directory=run, **options)
    assert contents(run) == before


def test_a_directory_in_use_is_refused(run):
    with filelock.FileLock(run / LOCK), pytest.raises(ValueError, match="in use by another run"):
        fk.solve(sine(), 1e-2, directory=run)


def test_a_truncated_or_newer_checkpoint_is_refused(run):
    path = run / CHECKPOINT
    whole, arrays = path.read_bytes(), dict(np.load(path))
    for length in (0, 10, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated or damaged"):
            fk.solve(sine(), 1e-2, directory=run)
        assert path.stat().st_size == length
    np.savez(path, **arrays | {"header": json.dumps({"format": 3})})
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        fk.solve(sine(), 1e-2, directory=run)


def test_a_truncated_or_newer_export_is_refused(finished, export):
    (export / "saved_model.pb").write_bytes((export / "saved_model.pb").read_bytes()[:100])
    with pytest.raises(ValueError, match=r"saved_model\.pb is missing, truncated or damaged"):
        fk.load(export)
    (export / MANIFEST).write_text('{"format": 2}')
    for action in (fk.load, finished[1].export):
        with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
            action(export)


def test_export_replaces_only_our_own_exports(finished, export):
    finished[1].export(export)
    assert [path.name for path in export.parent.iterdir()] == ["export"]
    (export / "notes.txt").write_text("mine")
    before = contents(export.parent)
    for path, message in (
        (export, r"holds notes\.txt"),
        (export.parent, "is not an fbsde_keras export"),
        (export / "notes.txt", "is not an fbsde_keras export"),
    ):
        with pytest.raises(ValueError, match=message):
            finished[1].export(path)
    assert contents(export.parent) == before


@pytest.mark.long
def test_a_full_disk_leaves_the_earlier_files_whole(python, run, export):
    """A cap on file size makes writes fail part of the way through, as a full disk does."""
    script = """
import resource, signal, sys
import fbsde_keras as fk
from keras import ops
solution = fk.solve(fk.FBSDE(0.5, 1, diffusion=1, terminal=ops.sin), 1e-2, directory="run")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    solution.export("models/export")
except OSError as error:
    print(error)
try:
    with fk.files.replacing(fk.files.Path("run/fbsde_checkpoint.npz")) as file:
        file.write(bytes(30_000))
except OSError as error:
    print(error)
"""
    before = contents(run), contents(export.parent)
    process = python("-c", script)
    assert ["too large" in line for line in process.out.splitlines()] == [True] * 2, process.err
    assert (contents(run), contents(export.parent)) == before
