"""A problem is read once, and what is assumed about it is proved."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_right, equation_of
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import fbsde_keras as fk
from experiments import curves
from fbsde_keras import compiled, runtime
from fbsde_keras.capture import tracing
from fbsde_keras.capture.graph import Graph

MATRIX = np.array([[0.1, 0.2, 0], [0, 0.3, 0.1], [0.2, 0, 0.1]])


def solve(problem, rtol=5e-3, **options):
    return fk.solve(problem, rtol, progress=False, **options)


@pytest.mark.long
def test_a_loop_over_strikes_leaves_earlier_solutions_and_their_exports_alone(tmp_path):
    solutions, calls, vol = [], [], np.array([0.2])

    def terminal(x):
        calls.append(strike)
        return ops.relu(x - strike)

    for strike in (0.9, 1.1):  # noqa: B007
        problem = fk.FBSDE(1, 1, diffusion=lambda s: vol * s.x, terminal=terminal)
        solutions.append(solve(problem))
    vol[0], problem.x0[0], first = 5, 7, solutions[0]
    calls.clear()
    first.export(tmp_path)
    loaded = fk.load(tmp_path)
    for y, gradient in (
        (first.y(0.5, 1), first.gradient(0, 1)),
        (loaded.policy(0.5, [[1]])["y"], loaded.gradient(0, [[1]])),
    ):
        np.testing.assert_allclose([np.ravel(y), np.ravel(gradient)], [[0.1177], [0.735]], 0.02)
    paths = solutions[1].simulate(500)
    assert paths.x[0, 0, 0] == 1 and 0.15 < paths.x[:, -1].std() < 0.25
    assert first.backtest(paths=500).delta.std() < 0.02
    assert not calls


@pytest.mark.long
def test_networks_of_two_sizes_as_terminal_functions_solve_and_export(tmp_path):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    for units in (8, 16):
        keras.utils.set_random_seed(units)
        layers = [keras.layers.Dense(units, "tanh"), keras.layers.Dense(1, bias_initializer="ones")]
        network = keras.Sequential(layers)  # Not built yet.
        solution = solve(fk.FBSDE(0.3, 1, diffusion=1, terminal=network))
        values = network(0.3 + nodes[:, None]).numpy()[:, 0] * weights / weights.sum()
        assert_right(solution, values.sum())
        assert solution.z(0, [0.3]).item() == pytest.approx(values @ nodes, rel=0.05)
        before = solution.y(0.9, [1.0])
        network.set_weights([0 * weight for weight in network.get_weights()])
        solution.export(tmp_path / str(units))
        loaded = fk.load(tmp_path / str(units))
        exported = loaded.policy(0.9, [[1.0]])["y"]
        np.testing.assert_allclose([exported, solution.y(0.9, [1.0])], [before] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda a: fk.problems.merton_call(
            a, 0.9 * a, a, 0.05 * a, 0.2 * a, 0.3 * a, -0.1 * a, a / 5
        ),
        lambda a: curves.stepped_call([0, 0.3 * a], [0.2, 0.2 + a / 20], a, a),
        lambda a: fk.problems.portfolio(a, vol=0.25 * a, crash=0.2 * a),
    ],
    ids=["jumps", "curve", "control"],
)
@pytest.mark.long
def test_problems_that_differ_in_their_numbers_share_their_programs(make):
    budget = {"steps": 8, "max_iterations": 50, "max_paths": 100}
    solve(make(1.0), **budget)
    before, problem = compiled._shared.cache_info().misses, make(1.17)
    solution = solve(problem, seed=1, **budget)
    assert compiled._shared.cache_info().misses == before
    assert abs(solution.y0 - problem.reference.y0) < 2 * solution.y0_error < 0.1 * solution.y0


def looped(x):
    return ops.while_loop(lambda v: True, lambda v: ops.sin(v) + x, x, maximum_iterations=3)


EMBEDDING = keras.layers.Embedding(4, 3)
FUNCTIONS = {
    "the batch size": lambda x: (
        ops.reshape(x, (x.shape[0], 3, 1))[..., 0] * np.ones((x.shape[0], 1))
    ),
    "a flat batch": lambda x: ops.reshape(ops.reshape(x, (3 * x.shape[0],)) ** 2, (-1, 3)),
    "a dynamic size": lambda x: x + tf.ones(tf.shape(x)) + ops.zeros((ops.shape(x)[0], 3)),
    "a loop": looped,
    "a branch": lambda x: ops.cond(ops.sum(ops.ones(2)) > 1, lambda: ops.exp(x), lambda: x),
    "a map": lambda x: tf.map_fn(lambda row: row[::-1] * row[0], x),
    "a compiled function": tf.function(lambda x: ops.silu(x @ MATRIX.astype("float32"))),
    "an embedding": lambda x: EMBEDDING(ops.cast(x[:, 0] > 0, "int32")) * x,
    "sorting": lambda x: ops.cumsum(ops.sort(x, -1), -1) + ops.einsum("bi,bj->bj", x, x),
    "powers": lambda x: x**2 + ops.abs(x) ** 0.7 + ops.softmax(x),
    "an assertion": lambda x: tf.debugging.check_numerics(x, "finite") * 2,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stored_graph_gives_the_functions_values_and_gradients_at_any_batch_size(name):
    function = FUNCTIONS[name]
    graph = tracing.capture(lambda inputs: [function(inputs["x"])], {"x": (None, 3)}, "float32")
    graph = Graph.restored(*graph.stored())

    def both(function, x):
        return function(x), runtime.gradient(lambda v: function(v) ** 2, x)

    for batch in (2, 3, 1500):
        x = tf.random.stateless_normal([batch, 3], [batch, 0])
        found = both(lambda v: graph({"x": v}.get, v.shape[0])[0], x)
        np.testing.assert_allclose(found, both(function, x), rtol=1e-4, atol=1e-5)
    program = compiled.Compiled(lambda v: graph({"x": v}.get, v.shape[0])[0], graph.data)
    np.testing.assert_allclose(program(x.numpy()), function(x), rtol=1e-4, atol=1e-5)


def test_a_stored_graph_may_only_compute():
    text, arrays = tracing.capture(lambda v: [ops.exp(v["x"])], {"x": (None,)}, "float32").stored()
    for operation in ("ReadFile", "WriteFile", "EagerPyFunc", "ImmutableConst", "__class__"):
        with pytest.raises(ValueError, match=operation):
            Graph.restored(text.replace("Exp", operation), arrays)


@pytest.mark.long
def test_components_that_interact_only_where_no_probe_looks():
    def terminal(x):
        return ops.stack([x[:, 0] + ops.relu(-x[:, 1]), x[:, 1]], 1)

    problem = fk.FBSDE([1, 0.1], 1, None, 1, None, lambda s: 0.05 * ops.sum(abs(s.z), -1), terminal)
    solution = solve(problem)
    assert_right(solution, [1.42444, 0.15], slack=5e-6)
    # The drift that the driver stands for moves the second component down by 0.05.
    assert solution.z(0, [1, 0.1])[0, 0, 1] == pytest.approx(-stats.norm.cdf(-0.05), rel=0.05)


ENTRYWISE = {
    "sine": lambda s: ops.sin(s.x) * s.y + s.t,
    "choice": lambda s: ops.where(s.x > s.t, s.y, ops.maximum(s.x, 0.3)),
    "own row of z": lambda s: ops.sum(ops.relu(s.z) * s.x[:, None], -1),
    "own source": lambda s: (
        ops.einsum("bij,ij->bi", s.r, np.eye(3)) + ops.sum(s.r_at(0.1) ** 2, -1)
    ),
    "integral": lambda s: s.integrate(lambda w, r: w * ops.expm1(r)),
    "diagonal matrix": lambda s: s.x @ np.diag([1.0, 2, 3]),
    "columns": lambda s: ops.stack([ops.exp(s.x[:, i]) * i for i in range(3)], 1),
    "table": lambda s: fk.interpolate([0, 1, 2], [1, 5, 2])(s.x),
}
MIXING = {
    "far away": lambda s: ops.relu(ops.roll(s.x, 1, 1) - 1e6),
    "for an instant": lambda s: ops.where(abs(s.t - 0.3) < 1e-6, s.y[:, ::-1], s.y),
    "faint": lambda s: s.x @ (np.eye(3) + 1e-20 * MATRIX),
    "mean": lambda s: s.y - ops.mean(s.y, -1, keepdims=True),
    "largest": lambda s: s.x - ops.max(s.x, -1, keepdims=True),
    "another's z": lambda s: ops.sum(s.z, -1)[:, ::-1],
    "by index": lambda s: ops.take_along_axis(s.x, ops.cast(s.y > 9, "int32"), 1),
}


def separable(driver, size=lambda s, w: s.x * w):
    jumps = fk.Jumps([1, 1, 1], size, stats.uniform())
    return equation_of(fk.FBSDE([1, 2, 3], 1, None, 1, jumps, driver, ops.sin)).rows.separable


@pytest.mark.parametrize("name", ENTRYWISE | MIXING)
def test_separability_is_proved_where_it_holds_and_nowhere_else(name):
    assert separable((ENTRYWISE | MIXING)[name]) == (name in ENTRYWISE)


@settings(max_examples=10)
@given(st.lists(st.sampled_from([*ENTRYWISE, *MIXING]), min_size=2, max_size=2))
def test_a_product_is_separable_only_if_both_factors_are(names):
    first, second = ((ENTRYWISE | MIXING)[name] for name in names)
    assert separable(lambda s: ops.tanh(first(s)) * second(s)) == (set(names) <= set(ENTRYWISE))


def test_marks_and_rewards_can_tie_components_together():
    assert not separable(None, lambda s, w: s.x * w[:, ::-1])
    for outer, apart in ((lambda v: v / 2, True), (ops.sqrt, False)):

        def reward(s, outer=outer):
            return -outer(ops.sum(s.x**2 + s.u**2, -1))

        problem = fk.Control([1, 2], 1, 2, lambda s: s.u, 1, reward=reward)
        assert equation_of(problem).rows.separable == apart


def test_a_field_counts_as_read_only_if_the_value_depends_on_it():
    def drift(s):
        return ops.ones((s.z.shape[0], 1)) * ops.where(s.x > 1e9, s.y, 0)

    assert equation_of(fk.FBSDE(1, 1, drift, 1, terminal=ops.sin)).forward_reads == {"y"}


def test_a_size_whose_form_changes_where_no_probe_looks_gets_more_nodes():
    def size(s, w):
        return ops.where(s.x < -1, w**2, w)

    jumps = fk.Jumps(1, size, stats.norm(0, 0.5), compensated=False)
    equation = fk.DeepFBSDE(fk.FBSDE(1, 1, None, 3, jumps, terminal=ops.sin)).equation
    point = equation.probes(2)._replace(x=tf.constant([[-5.0], [5.0]]))
    np.testing.assert_allclose(equation.mean_drift(point), [[0.25], [0]], atol=1e-4)


@pytest.mark.parametrize(
    "rate",
    [
        lambda s: 50 * ops.exp(s.r[:, 0]),
        lambda s: 50 * ops.stack([ops.exp(s.r[:, 0, 0]), ops.exp(s.r[:, 0, 1])], 1),
    ],
)
@pytest.mark.long
def test_a_rate_that_reads_r_takes_its_sources_from_the_size(rate):
    """For g = x, R is the size, and raw jumps move X by the sum of rate times size."""
    size = np.array([0.1, -0.05])
    jumps = fk.Jumps(rate, lambda s, w: size * ops.ones_like(s.x)[..., None], compensated=False)
    solution = solve(fk.FBSDE(0, 1, jumps=jumps, terminal=lambda x: x))
    assert_right(solution, 50 * np.exp(size) @ size)
    np.testing.assert_allclose(solution.r(0.5, [1])[0, 0], size, rtol=0.05)


@pytest.mark.long
def test_a_loop_in_the_terminal_function_is_differentiated_stored_and_exported(tmp_path):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    values = looped(tf.constant(1 + 0.5 * nodes)).numpy() * weights / weights.sum()
    problem = fk.FBSDE(1, 1, diffusion=0.5, terminal=looped)
    assert_right(solve(problem, directory=tmp_path / "run"), values.sum())
    solve(problem, directory=tmp_path / "run").export(tmp_path / "export")
    loaded = fk.load(tmp_path / "export")
    assert loaded.policy(0, [[1]])["z"].numpy().item() == pytest.approx(values @ nodes, rel=0.05)


def test_a_loop_that_xla_cannot_differentiate_is_named():
    problem = fk.FBSDE(1, 1, None, 1, terminal=lambda x: ops.fori_loop(0, 3, lambda _, v: v * x, x))
    with pytest.raises(ValueError, match="loop of unknown length"):
        solve(problem)


def test_timers_are_the_components_that_follow_time_alone():
    def drift(s):
        noisy, clock, _, decaying, total = (s.x[:, i : i + 1] for i in range(5))
        return ops.concatenate([clock, 1 + s.t, 0 * noisy, clock - decaying, noisy - total], 1)

    problem = fk.FBSDE(np.ones(5), 1, drift, [1, 0, 0, 0, 0], terminal=0)
    assert equation_of(problem).structure.timers == (1, 3)
