"""Stored runs: known exactly, continued, and opened whole by every later release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_right, assert_solved, contents
from keras import ops
from test_capture import FUNCTIONS

import fbsde_keras as fk
from experiments import cases, curves
from fbsde_keras import files
from fbsde_keras.capture.graph import Graph
from fbsde_keras.networks import blocks, policy
from fbsde_keras.networks.frozen import FrozenPolicy, freeze
from fbsde_keras.storage.directory import CHECKPOINT

FIXTURES = Path(__file__).parent / "fixtures"


def solve(problem, directory, rtol=1e-2, **options):
    return fk.solve(problem, rtol, directory=directory, progress=False, **options)


def copied(name, tmp_path):
    return shutil.copytree(FIXTURES / name / "run", tmp_path / "run")


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def wide_call(strike, relu=ops.relu):
    return fk.FBSDE(0, 1, diffusion=20, terminal=lambda x: relu(x - strike))


def floorlet(floor):
    return fk.FBSDE(
        0.01, 5, lambda s: 0.1 * (0.01 - s.x), 0.01, terminal=lambda x: ops.relu(0.02 - floor(x))
    )


def two_pieces():
    def diffusion(s):
        return ops.where(s.t < 0.22, 0.4, 0.2) * s.x

    problem = fk.FBSDE(100, 1, diffusion=diffusion, terminal=lambda x: ops.relu(x - 100))
    return curves.with_reference(problem, [0, 0.22], [0.4, 0.2])


def interacting():
    def terminal(x):
        return ops.stack([x[:, 0] + ops.relu(-x[:, 1]), x[:, 1]], 1)

    return fk.FBSDE([1, 0.1], 1, None, 1, None, lambda s: 0.05 * ops.sum(abs(s.z), -1), terminal)


@pytest.mark.parametrize(
    ("first", "exact", "second"),
    [
        (wide_call(10), 3.955931, wide_call(30)),
        (floorlet(lambda x: ops.maximum(x, 0)), 0.0099932, floorlet(lambda x: x)),
    ],
)
@pytest.mark.long
def test_a_problem_that_differs_only_far_from_x0_is_refused(tmp_path, first, exact, second):
    assert_right(solve(first, tmp_path), exact, slack=1e-3 * exact)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"different problem.*coefficients \(terminal\)"):
        solve(second, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.long
def test_after_an_upgrade_the_same_problem_is_known_by_its_values(tmp_path, monkeypatch):
    first = solve(wide_call(10), tmp_path)
    before, versions = contents(tmp_path), files.versions()
    monkeypatch.setattr(files, "versions", lambda: versions | {"tensorflow": "99.0"})

    def traced_otherwise(x):
        return (x + ops.abs(x)) / 2

    for relu in (ops.relu, traced_otherwise):
        again = solve(wide_call(10, relu), tmp_path)
        assert (again.y0, again.history) == (first.y0, first.history)
        np.testing.assert_allclose(again.z(0.5, [5]), first.z(0.5, [5]), rtol=1e-5)
    with pytest.raises(ValueError, match="different problem"):
        solve(wide_call(30, traced_otherwise), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.long
def test_a_run_goes_on_to_a_larger_budget_and_a_tighter_tolerance(tmp_path):
    problem = fk.problems.cgmy_call()
    cut = solve(problem, tmp_path, max_iterations=10)
    assert "Raise max_iterations" in str(cut)
    trained = solve(problem, tmp_path)
    few = solve(problem, tmp_path, 1e-3, max_paths=1000)
    assert trained.converged and "Raise max_paths" in str(few)
    tight = solve(problem, tmp_path, 1e-3)
    assert_solved(problem, tight)
    with pytest.raises(ValueError, match="differs in its marks"):
        solve(fk.problems.cgmy_call(m=14.01), tmp_path)
    for earlier, later in ((cut, trained), (trained, few), (few, tight)):
        losses = earlier.history["loss"]
        assert later.history["loss"][: len(losses)] == losses
    # A looser request is already answered, and must not replace the better result.
    before, again = contents(tmp_path), solve(problem, tmp_path, 5e-2, max_paths=10)
    assert again.y0_error == tight.y0_error and contents(tmp_path) == before
    np.testing.assert_array_equal(again.r(0.5, [1], 0.1), tight.r(0.5, [1], 0.1))


@pytest.mark.parametrize(
    "change", [(blocks, "SQUASH", 1), (policy, "WIDEST_SKIP", 0)], ids=["meaning", "shapes"]
)
@pytest.mark.long
def test_a_finished_run_outlives_a_change_to_the_blocks(tmp_path, monkeypatch, change):
    folder = copied("format-2/control", tmp_path)
    monkeypatch.setattr(*change)
    stored, solution = expected("format-2/control"), solve(fk.problems.lq_jumps(), folder)
    assert solution.model is None and solution.objective == stored["objective"]
    solution.export(tmp_path / "export")
    exported = fk.load(tmp_path / "export").policy(0.5, stored["x"])
    for name in "yzru":
        found = getattr(solution, name)(0.5, stored["x"]), exported[name]
        np.testing.assert_allclose(found, [stored[name]] * 2, rtol=1e-4)
    assert solution.simulate(3).u.shape == (3, 32, 1) and solution.score(0).gap > 0.1


STORED = {
    "format-1": fk.problems.merton_call,
    "format-1/box": cases.merton_box,
    "format-1/control": lambda: fk.problems.lq_jumps(2),
    "format-2/control": fk.problems.lq_jumps,
    "format-2/curve": lambda: fk.FBSDE(
        100, 1, None, two_pieces().diffusion, cases.merton_box().jumps, None, two_pieces().terminal
    ),
}


@pytest.mark.parametrize("name", STORED)
def test_a_released_run_and_its_export_open_whole(tmp_path, name):
    folder, stored = copied(name, tmp_path), expected(name)
    before, x = contents(folder), stored.get("x", [[1.1]])
    solution = solve(STORED[name](), folder)
    assert set(solution.seconds) == {"set-up"} and contents(folder) == before
    assert solution.converged and solution.y0.tolist() == stored["y0"]
    assert solution.objective == stored.get("objective")
    assert solution.history["loss"] == stored.get("losses", solution.history["loss"])
    np.testing.assert_allclose(solution.model.y0, stored["y0"], rtol=1e-6)
    if "y_at_start" in stored:
        np.testing.assert_allclose(solution.y(0, x), stored["y_at_start"], rtol=1e-5)
    for field in set("yzru") & set(stored):
        np.testing.assert_allclose(getattr(solution, field)(0.5, x), stored[field], 1e-4, 1e-7)
    if (FIXTURES / name / "export").exists():
        loaded = fk.load(FIXTURES / name / "export")
        np.testing.assert_allclose(loaded.y0(), stored["y0"], rtol=1e-6)
        for field, value in loaded.policy(0.5, x).items():
            np.testing.assert_allclose(value, stored[field], 1e-4, 1e-7)


@pytest.mark.parametrize("version", ["format-1", "format-2"])
@pytest.mark.long
def test_an_unfinished_run_goes_on_from_its_weights(tmp_path, version):
    problem, folder = fk.problems.merton_call(), copied(f"{version}/unfinished", tmp_path)
    stored = dict(np.load(folder / CHECKPOINT))
    cut = solve(problem, folder, max_iterations=150)  # Where it was stopped.
    for name in ("y/1", "z/2", "r/0"):
        np.testing.assert_array_equal(cut.model.named_weights[name], stored[f"model/{name}"])
    solution = solve(problem, folder)
    assert_solved(problem, solution, 1e-2)
    assert solution.history["iteration"][:8] == [1, *range(25, 176, 25)]
    assert not list(tmp_path.glob("run/*superseded*"))


@pytest.mark.long
def test_a_finished_run_of_format_1_goes_on_and_knows_other_problems(tmp_path):
    folder = copied("format-1", tmp_path)
    with pytest.raises(ValueError, match="different problem"):
        solve(fk.problems.merton_call(vol=0.26), folder)
    problem = fk.problems.merton_call()
    assert_solved(problem, solve(problem, folder, 2e-3), 2e-3)


@pytest.mark.parametrize(
    ("name", "problem", "rtol", "exact"),
    [
        ("two-piece", two_pieces(), 2e-3, 10.251653),
        ("interacting", interacting(), 1e-2, [1.42444, 0.15]),
    ],
)
@pytest.mark.long
def test_a_wrong_old_result_is_solved_again_and_its_file_is_kept(
    tmp_path, name, problem, rtol, exact
):
    folder = copied(f"format-1/{name}", tmp_path)
    old = (folder / CHECKPOINT).read_bytes()
    with pytest.warns(UserWarning, match="doesn't confirm"):
        solution = solve(problem, folder, rtol)
    assert_right(solution, exact, slack=5e-6)
    assert (folder / "fbsde_superseded_1.npz").read_bytes() == old
    assert (solve(problem, folder, rtol).y0 == solution.y0).all()


@pytest.mark.parametrize(
    ("name", "layout"), [("tied", "tied"), ("article", "article"), ("curve", "tied")]
)
def test_keras_weights_of_format_1_load(name, layout):
    problem = two_pieces() if name == "curve" else fk.problems.jump_driver()
    model, stored = fk.DeepFBSDE(problem, 8, layout, width=8), expected("format-1/keras")[name]
    model.load_weights(FIXTURES / "format-1" / "keras" / f"{name}.weights.h5")
    np.testing.assert_allclose(model.y0, stored["y0"], rtol=1e-6)
    point = model.policy.point(ops.array([[0.5]]), ops.array([stored["x"]]))
    np.testing.assert_allclose([point.y[0], point.z[0, 0]], stored["y_and_z"], rtol=1e-4)


KINDS = ["exponential", "cgmy_call", "different_rates", "lq_dense", "portfolio", "xva"]


@pytest.mark.parametrize("name", [*KINDS, *FUNCTIONS])
@pytest.mark.long
def test_every_kind_of_policy_can_be_frozen(name):
    if name in FUNCTIONS:
        problem = fk.FBSDE([1, 2, 3], 1, None, 0.3, terminal=lambda x: FUNCTIONS[name](x)[:, 0])
    else:
        problem = getattr(fk.problems, name)()
    trained = fk.DeepFBSDE(problem, width=4).policy
    untrained = trained.copy()
    for weight in trained.trainable_weights:
        weight.assign_add(np.random.default_rng(0).normal(size=weight.shape) / 10)
    frozen = freeze(trained)
    stored = frozen._replace(graph=Graph.restored(*frozen.graph.stored()))
    assert FrozenPolicy(trained.equation, stored).agrees_with(trained)
    # In the article's example Y is g on every path, so the blocks' units are zero.
    assert FrozenPolicy(trained.equation, stored).agrees_with(untrained) == (name == "exponential")


def test_a_frozen_policy_keeps_the_axes_that_a_squeeze_leaves():
    """A blurred payoff takes a norm over one of several axes of length 1."""
    model = fk.DeepFBSDE(cases.option(1, digital=True))
    assert FrozenPolicy(model.equation, freeze(model.policy)).agrees_with(model.policy)
