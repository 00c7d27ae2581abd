"""Saved solutions, signatures, and writes that are cut short."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import contents

import fbsde_keras as fk
from fbsde_keras.capture.graph import only_computes
from fbsde_keras.networks import blocks
from fbsde_keras.networks.frozen import FrozenPolicy, freeze
from fbsde_keras.train.records import Record, from_bytes

together = pytest.mark.xdist_group("saving")
FIXTURES = Path(__file__).parent / "fixtures"
USE = """
import fbsde_keras as fk
def use(s):
    found = s.y0, s.z(0.5, 1.1), s.r(0.5, 1.1, 0.2), s.hedge(0.5, 1.1), s.estimate(0.5, 1.1).value
    return [v.item() for v in (*found, s.exposure(500, dates=0.5).positive)]
"""


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    solution = fk.solve(fk.problems.merton_call(), 1e-2, directory=folder / "run", progress=False)
    solution.save(folder / "call")
    solution.export(folder / "export")
    return solution, folder


@together
@pytest.mark.long
def test_a_solution_comes_back_whole_from_a_file_and_from_a_worker(kept, python, tmp_path):
    solution, folder = kept
    main = f"""
import json, multiprocessing
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        returned = pool.apply(fk.Solution.load, [{str(folder / "call")!r}])
    print(json.dumps([use(returned), returned.summary()]))
"""
    process = python("-c", USE + main)
    assert process.returncode == 0, process.err
    (found, summary), names = json.loads(process.out), {}
    exec(USE, names)
    np.testing.assert_allclose(found, names["use"](solution), rtol=1e-5)
    assert summary == solution.summary()
    reopened = fk.Solution.load(folder / "run")
    assert reopened.model and reopened.history == solution.history
    assert reopened.z(0.5, 1.1) == solution.z(0.5, 1.1)


@together
def test_a_saved_solution_outlives_a_change_to_the_blocks(kept, monkeypatch):
    exact = kept[0].z(0.5, 1.1)
    monkeypatch.setattr(blocks, "SQUASH", 1)
    loaded = pickle.loads(pickle.dumps(fk.Solution.load(kept[1] / "call")))
    assert loaded.model is None and loaded.z(0.5, 1.1) == pytest.approx(exact, rel=1e-5)


@together
def test_save_replaces_only_a_saved_solution_and_load_names_what_is_wrong(kept, tmp_path):
    solution, folder = kept
    solution.save(tmp_path / "call"), solution.save(tmp_path / "call")
    (tmp_path / "notes").write_text("mine")
    before = contents(tmp_path), contents(folder)
    for path in (tmp_path / "notes", tmp_path, folder / "run/fbsde_checkpoint.npz"):
        with pytest.raises(ValueError, match="is not a saved solution"):
            solution.save(path)
    assert (contents(tmp_path), contents(folder)) == before
    for path, message in (
        (tmp_path / "notes", "truncated or damaged"),
        (tmp_path / "missing", "There is no saved solution"),
        (FIXTURES / "format-1/run", r"without its problem.*fk\.solve"),
        (FIXTURES / "format-2/unfinished/run", "not finished"),
    ):
        with pytest.raises(ValueError, match=message):
            fk.Solution.load(path)


@together
@pytest.mark.parametrize("change", [('\\"Relu\\"', '\\"ReadFile\\"'), ('"Timeline"', '"eval"')])
def test_a_stored_graph_may_only_compute(kept, tmp_path, change):
    arrays = dict(np.load(kept[1] / "call"))
    header = arrays["header"].item()
    assert change[0] in header
    np.savez(tmp_path / "changed.npz", **arrays | {"header": header.replace(*change)})
    with pytest.raises(ValueError, match=r"damaged.*(ReadFile|eval)"):
        fk.Solution.load(tmp_path / "changed.npz")
    refused = "WriteFile", "ImmutableConst", "DebugIdentity", "Copy", "PyFuncStateless", "Abort"
    assert only_computes("Einsum") and not any(map(only_computes, refused))


@together
def test_a_url_is_refused(kept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solution = kept[0]
    for write in (solution.export, solution.save, solution.plot, solution.model.save):
        for path in ("gs://bucket/model.png", Path("s3://bucket/model.png")):
            with pytest.raises(ValueError, match="must be a local path"):
                write(path)
    with pytest.raises(ValueError, match="must be a local path"):
        fk.solve(fk.problems.hjb(2), directory="gs://bucket/run")
    assert not any(tmp_path.iterdir())


@together
def test_a_finished_run_reopens_where_nothing_may_be_written(kept, monkeypatch):
    """Permissions don't bind root, so the system's answer is replaced."""
    solution, run = kept[0], kept[1] / "run"
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    (run / "fbsde.lock").unlink(missing_ok=True)
    before = sorted(run.iterdir())
    assert fk.solve(fk.problems.merton_call(), 1e-2, directory=run).y0 == solution.y0
    with pytest.raises(ValueError, match="not a folder that can be written to"):
        fk.solve(fk.problems.merton_call(), 1e-3, directory=run)
    assert sorted(run.iterdir()) == before


@together
def test_each_endpoint_is_a_signature(kept):
    solution, loaded = kept[0], fk.load(kept[1] / "export")
    state = {"t": tf.constant([0.5]), "x": tf.constant([[1.1]])}
    calls = {
        "y0": ({}, "y0", solution.y0),
        "policy": (state, "z", solution.z(0.5, 1.1)),
        "serving_default": (state, "r", solution.r(0.5, 1.1)),
        "gradient": (state, "gradient", solution.gradient(0.5, 1.1)),
        "hedge": (state, "hedge", solution.hedge(0.5, 1.1)),
        "hedge_in": (state | {"traded": tf.constant([0])}, "hedge_in", solution.hedge(0.5, 1.1)),
        "r_at": (state | {"w": tf.constant([[0.2]])}, "r_at", solution.r(0.5, 1.1, 0.2)),
        "simulate": ({"paths": np.int64(3), "seed": np.int64(1)}, "y", solution.simulate(3, 1).y),
    }
    assert calls.keys() == loaded.signatures.keys()
    for name, (inputs, output, exact) in calls.items():
        np.testing.assert_allclose(loaded.signatures[name](**inputs)[output], exact, 1e-4, 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["bermudan_put", "merton_call"])
def test_saved_model_cli_runs_each_signature(name, tmp_path):
    model = fk.DeepFBSDE(getattr(fk.problems, name)())
    model.export(tmp_path)
    given = {"t": "[0.5]", "x": "[[1.1]]", "w": "[[0.2]]", "traded": "[0]", "paths": 2, "seed": 0}
    for key, signature in fk.load(tmp_path).signatures.items():
        inputs = ";".join(f"{k}={given[k]}" for k in signature.structured_input_signature[1])
        flags = ["--tag_set=serve", f"--signature_def={key}", f"--input_exprs={inputs or ';'}"]
        command = [Path(sys.executable).with_name("saved_model_cli"), "run", f"--dir={tmp_path}"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
        assert done.returncode == 0 and "Result for output key" in done.stdout, done.stderr


@together
@pytest.mark.long
def test_an_export_that_is_killed_between_its_renames_is_put_back(kept, python, tmp_path):
    script = """
import os, pathlib, shutil, sys, fbsde_keras as fk
shutil.copytree(sys.argv[1], "models/call")
def rename(self, target, real=pathlib.Path.rename):
    real(self, target)
    os._exit(9)
pathlib.Path.rename = rename
fk.DeepFBSDE(fk.problems.hjb(2), 2, width=2).export("models/call")
"""
    assert python("-c", script, kept[1] / "export").returncode == 9
    assert not (tmp_path / "models/call").exists()
    loaded = fk.load(tmp_path / "models/call")
    assert loaded.y0().numpy() == pytest.approx(kept[0].y0)
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["call"]


KINDS = ["cgmy_call", "crash_basket", "heston_american_put", "autocall", "dividends"]
MORE_KINDS = ["jump_driver", "avellaneda_stoikov", "cva", "lq_dense", "svcj_call", "execution"]


@pytest.mark.parametrize(
    "name", [*KINDS, *(pytest.param(name, marks=pytest.mark.long) for name in MORE_KINDS)]
)
def test_every_kind_of_problem_can_be_recorded(name):
    model = fk.DeepFBSDE(getattr(fk.problems, name)(), 4, width=4, rare_events=True)
    for weight in model.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(size=weight.shape) / 30)
    twin = fk.DeepFBSDE(from_bytes("It", Record.of(model.survey).to_bytes())[0], 4, width=4)
    twin.set_weights(model.get_weights())
    assert FrozenPolicy(model.equation, freeze(model.policy)).agrees_with(twin.policy)
    for ours, theirs in zip(model.data, twin.data, strict=True):
        np.testing.assert_allclose(ours.array, theirs.array, 1e-6)


def test_a_released_solution_and_keras_file_open_whole():
    folder = FIXTURES / "format-2/saved"
    stored = json.loads((folder / "expected.json").read_text())
    solution = fk.Solution.load(folder / "solution.fbsde")
    assert solution.model and solution.y0.tolist() == stored["y0"]
    for name in ("y", "z", "r", "hedge"):
        np.testing.assert_allclose(getattr(solution, name)(0.25, 95), stored[name], rtol=1e-4)
    model = keras.saving.load_model(folder / "model.keras")
    np.testing.assert_allclose(model.y0, stored["model_y0"], rtol=1e-6)
    assert int(model.optimizer.iterations) == 4
