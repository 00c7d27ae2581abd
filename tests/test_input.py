"""Mistakes that a new user might make. Each works, or gets one short message with the cause."""

import math
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import equation_of, forward
from keras import ops
from scipy import special, stats

import fbsde_keras as fk
from fbsde_keras.results import report

MATRIX = np.array([[0.1, 0.2, 0], [0, 0.3, 0.1], [0.2, 0, 0.1]])


def problem(**changes):
    terms = {"x0": [1, 2, 3], "horizon": 1, "diffusion": 0.2, "terminal": lambda x: ops.sum(x, -1)}
    return fk.FBSDE(**terms | changes)


def built(**changes):
    return lambda: fk.DeepFBSDE(problem(**changes))


def happening(*events):
    return built(events=events)


def jumping(*arguments, **options):
    return lambda: fk.DeepFBSDE(problem(jumps=fk.Jumps(*arguments, **options)))


def solving(**options):
    return lambda: fk.solve(problem(), progress=False, **options)


def levy(density):
    return lambda: fk.DeepFBSDE(problem(jumps=fk.Jumps.from_levy(density, lambda s, w: w)))


MISTAKES = [
    (built(horizon=0), "horizon must be one positive number; got 0"),
    (lambda: fk.Payment([], 1), "Payment's dates must be a number or a flat, non-empty list"),
    (lambda: fk.Exercise([0.5, np.nan], 1), "Exercise's dates must be finite"),
    (lambda: fk.Exit("2027-01-04", 1), "Exit's dates must be real numbers"),
    (lambda: fk.Reset(None, 1), "Reset needs dates"),
    (lambda: fk.Payment(1, None), "Payment's amount must be a function or a constant"),
    (lambda: fk.Exercise(1, 1, by="bank"), "'holder' or 'issuer'"),
    (happening(fk.Payment(1, 1), fk.Reset([0.5, 1.001], 0)), r"events\[1\], Reset, .* got 1.001"),
    (happening(fk.Exit(-0.1, 1)), r"events\[0\], Exit, must be in \[0, 1\]"),
    (happening(fk.Payment(np.linspace(0, 1, 10**6 // 4), 1)), "at most 4,000 dates in all"),
    (happening(*[fk.Payment(1, 1)] * 65), "at most 64 events"),
    (happening(0.5), "events must be a list of fk.Payment"),
    (happening(fk.Payment(1, lambda s: s.x)), r"events\[0\].amount must give .* got \[B, 3\]"),
    (happening(fk.Reset(1, lambda s: s.x[:, 0])), r"events\[0\].state must give \[B, d\]"),
    (happening(fk.Reset(1, lambda s: s.x * s.y)), r"events\[0\].state .* no s.y here"),
    (happening(fk.Exit(None, lambda s: s.x[:, None])), r"events\[0\].distance must give"),
    (happening(fk.Exit(1, 1, [1, 2])), r"events\[0\].payoff must give \[B, n\]"),
    (happening(fk.Exercise(None, lambda s: s.z[:, 0, 0])), r"events\[0\].payoff .* no s.z"),
    (happening(fk.Exercise(1, lambda s: ops.max(s.x))), r"events\[0\].payoff must treat each"),
    (happening(fk.Payment(1, lambda s: 1 / (1 - s.t))), r"events\[0\].amount must be finite"),
    (lambda: fk.DeepFBSDE(problem(events=fk.Payment(1, 1)), layout="article"), "has no events"),
    (built(horizon=np.inf), "horizon must be finite"),
    (built(horizon="1"), "horizon must be real numbers"),
    (built(x0=[]), "x0 must be a number or a flat, non-empty list"),
    (built(x0=[[1, 2], [3, 4]]), r"x0 must be .* got shape \[2, 2\]"),
    (built(x0=[[1, 2], [3]]), "x0 must have rows of equal length"),
    (built(x0=[1, np.nan]), "x0 must be finite"),
    (built(x0=np.ones(10_001)), "at most 10,000 components; got 10,001, .* GB"),
    (built(x0=np.ones(600), terminal=lambda x: x[:, ::-1]), "Z and R may have at most .* GB"),
    (lambda: fk.Box([1, 2], [0, 3]), "low <= high"),
    (lambda: fk.Box([1, 2], [3, 4, 5]), "equal sizes; got 2 and 3"),
    (built(terminal=None), "needs a terminal function"),
    (built(difusion=0.2), "difusion"),
    (built(drift=np.nan), "drift must be finite"),
    (built(drift=lambda s: np.nan * s.x), "drift must be finite at x0"),
    (built(drift=lambda s: ops.log(s.x - 1)), "drift must be finite at x0"),
    (built(drift=[1, 2]), r"drift must give \[B, d\] = \[B, 3\]; got \[2\]"),
    (built(drift=lambda s: s.x[:, 0]), r"drift must give \[B, d\] = \[B, 3\]; got \[B\]"),
    (built(drift=lambda s: s.x[:, :1]), r"drift must give .* got \[B, 1\]"),
    (built(drift=lambda s: s.x * s.x[:, 0]), "drift failed at .*test_input.py"),
    (built(drift=lambda s: [s.x[:, 0], s.x[:, 1], s.x[:, 2]]), r"first axis only; got \[3, B\]"),
    (built(drift=lambda t, x: x), r"Coefficients take \(s\)"),
    (built(drift=lambda x: 0.05 * x), "the state s, not an array"),
    (built(drift=lambda s: s.X), "there is no s.X here"),
    (built(drift=lambda s: s.u), "there is no s.u here"),
    (built(drift=lambda s: None), "returned None"),
    (built(drift=lambda s: np.exp(s.x)), "NumPy, SciPy and math calls can't be compiled"),
    (built(drift=lambda s: special.erf(s.x)), "NumPy, SciPy and math calls"),
    (built(drift=lambda s: math.exp(s.t) * s.x), "NumPy, SciPy and math calls"),
    (built(drift=lambda s: np.interp(s.t, [0, 1], [1, 2])), "fk.interpolate for np.interp"),
    (built(drift=lambda s: s.x / s.x.shape[0]), "drift must treat each path by itself"),
    (built(drift=lambda s: s.x * np.random.default_rng().normal()), "draw no random numbers"),
    (built(drift=lambda s: keras.layers.Dense(3)(s.x)), "makes new weights on each call"),
    (built(drift=lambda s: fk.interpolate([0, 1], [1, 2])(s.t, s.x)), "has 1 variables.*got 2"),
    (lambda: fk.interpolate([0, 1], [1, 2, 3]), r"values must have the shape \[2\].*got \[3\]"),
    (lambda: fk.interpolate([0, 1, 1], [1, 2, 3]), "points must all differ"),
    (lambda: fk.interpolate([], []), "points must be a number or a flat, non-empty list"),
    (lambda: fk.interpolate([0, 1], [1, np.nan]), "values must be finite"),
    (lambda: fk.interpolate([0, 1], [1, 2], "cubic"), "method must be 'linear' or 'previous'"),
    (jumping(lambda s: s.integrate(lambda w, r: r), 0.1), "rate can't call s.integrate"),
    (built(drift=lambda s: s.x.numpy()), "NumPy, SciPy and math calls"),
    (built(drift=lambda s: tf.numpy_function(np.sin, [s.x], s.x.dtype)), "NumPy, SciPy and math"),
    (built(drift=lambda s: s.x if s.t < 0.5 else -s.x), "Use ops.where"),
    (built(drift=lambda s: s.x - ops.mean(s.x, axis=0)), "drift must treat each path by itself"),
    (built(drift=lambda s: tf.random.normal(s.x.shape)), "draw no random numbers"),
    (built(diffusion=np.ones((2, 3))), r"diffusion must give .* got \[2, 3\]"),
    (built(diffusion=lambda s: s.x, brownian_dim=2), r"\[B, 3, 2\]; got \[B, 3\]"),
    (built(diffusion=lambda s: s.z * np.ones((3, 2))), "give brownian_dim"),
    (built(driver=lambda s: s.y * s.x[:, 0]), r"driver must have the batch .* got \[B, B\]"),
    (built(driver=lambda s: s.z), r"driver must give \[B, n\] = \[B, 1\]"),
    (built(driver=lambda s: ops.sum(s.y - s.x[:, 0], -1)), "driver must treat each path by itself"),
    (built(driver=lambda s: ops.sum(s.z**2)), "driver must treat each path by itself"),
    (
        built(terminal=lambda x: ops.relu(ops.mean(x) - 9)),
        "terminal must treat each path by itself",
    ),
    (built(terminal=lambda x: ops.max(x)), "terminal must treat each path by itself"),
    (built(terminal=lambda x: x[0]), "terminal must treat each path by itself"),
    (built(terminal=lambda x: max(x - 1, 0)), "Use ops.where or ops.maximum"),
    (built(terminal=lambda x: np.maximum(x - 1, 0)), "NumPy, SciPy and math calls"),
    (built(terminal=lambda s: s.x), "terminal functions get x itself"),
    (built(terminal=lambda x: x[:, :, None] * x[:, None]), r"terminal must give \[B, n\] or \[B\]"),
    (built(jumps=0.3), "jumps must be fk.Jumps"),
    (jumping(-1, 0.1), "rate must be zero or more; got -1"),
    (jumping(lambda s: -s.x, 0.1), "rate must be zero or more; .* at x0"),
    (jumping(1, None), "size must be a function or a constant"),
    (jumping(1, lambda s: s.x), r"jump sizes \(s, w\)"),
    (jumping([1, 2], lambda s, w: s.x), r"size must give \[B, d, l\] = \[B, 3, 2\]; got \[B, 3\]"),
    (jumping(1, 0.1, "normal"), "SciPy distribution"),
    (jumping(1, 0.1, stats.gamma), "needs its shape parameters"),
    (jumping(1, 0.1, stats.norm(0, -1)), "invalid parameters"),
    (jumping(1, 0.1, stats.norm([0, 1], 1)), "must be one distribution"),
    (jumping(1, 0.1, stats.multivariate_normal), "needs its parameters"),
    (jumping(1, 0.1, stats.multivariate_normal([0, np.nan])), "finite centre"),
    (jumping(1, 0.1, stats.wishart(3, np.eye(2))), r"law of vectors; got draws of shape \[2, 2\]"),
    (jumping(1, 0.1, [[0, 1], [np.nan, 2]]), r"marks must be finite; got nan at \[1, 0\]"),
    (jumping(1, 0.1, np.ma.masked_equal([[0, 1], [2, 3]], 3)), "marks must be finite"),
    (jumping(1, 0.1, [[0, 1], [2]]), "marks must have rows of equal length"),
    (jumping(1, 0.1, [["monday", 1]]), "marks must be real numbers"),
    (jumping(1, 0.1, np.zeros((0, 3))), r"scenarios of the shape .* got shape \[0, 3\]"),
    (jumping(1, 0.1, np.eye(513)), "at most 512 components"),
    (jumping(1, lambda s, w: w[:, 0], np.eye(2)), r"size must give .* got \[B, 2\].* k = 2"),
    (jumping(1, lambda s, w: s.x * w[:, 0], np.eye(4)), r"size failed.* w is \[B, l, k\]"),
    (jumping(1, lambda s, w: s.x * w, np.eye(3)), r"size must have the batch.*w\[:, 0\]"),
    (jumping(1, lambda s, w: ops.log(w[:, 0]), -np.eye(3)), "not finite|must be finite"),
    (jumping(1, lambda s, w: w[:, 0], stats.multivariate_t([0] * 3, df=2)), "no finite variance"),
    (jumping(1, lambda s, w: ops.log(w + 1), stats.norm()), "not finite for marks such as"),
    (jumping(1, 0.1, compensated="no"), "True or False"),
    (levy(lambda w: np.exp(-abs(w)) / w), "not negative"),
    (levy(lambda w: np.exp(-abs(w)) / abs(w) ** 3), "integrable near 0"),
    (levy(lambda w: math.exp(-abs(w))), "must map a NumPy array"),
    (lambda: fk.solve(fk.problems.hjb), "Call it to get the problem"),
    (solving(tol=1e-3), "tol"),
    (solving(rtol=0), "rtol must be one positive number"),
    (solving(rtol=1), "rtol is a fraction"),
    (solving(seed=-1), "seed must be from 0"),
    (solving(steps=2.5), "steps must be a whole number"),
    (solving(steps=10**6), "steps must be from 1 to 4,096"),
    (solving(dtype="float16"), "dtype must be 'float32' or 'float64'"),
    (solving(directory=3), "directory must be a path"),
    (solving(directory=__file__), "is a file"),
    (solving(strategy="mirrored"), "strategy must be"),
    (lambda: fk.DeepFBSDE(problem(), layout="paper"), "layout must be"),
    (lambda: fk.DeepFBSDE(problem()).compile(loss="mse"), "takes no loss"),
    (lambda: fk.DeepFBSDE(problem()).fit(np.ones((9, 3))), "x must be a count of paths"),
    (lambda: fk.DeepFBSDE(problem()).fit(batch_size=10**7), "GB, and the limit is 8 GB"),
    (lambda: fk.FBSDE(1, 1, terminal=1, exact=True), "there is no guess"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_one_clear_message(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        mistake()
    error = caught.value
    assert len(str(error)) < 450 and "\n" not in str(error)
    assert error.__context__ is None or error.__suppress_context__


@pytest.mark.parametrize(
    "changes",
    [
        {"x0": np.array([1, 2, 3]), "horizon": np.int64(1)},
        {"x0": (1.0, 2.0, 3.0), "diffusion": MATRIX.tolist()},
        {"x0": tf.constant([1, 2, 3]), "diffusion": tf.constant(MATRIX)},
        {"diffusion": lambda s: MATRIX},
        {"diffusion": lambda s: MATRIX * ops.ones((s.x.shape[0], 1, 1))},
        {"drift": lambda s: ops.matmul(s.x, MATRIX) + s.x - s.x},
        {"drift": lambda s: tf.matmul(s.x, tf.constant(MATRIX))},
        {"drift": lambda s: s.x @ MATRIX.tolist()},
        {"drift": lambda s: (s.x @ MATRIX) * np.float64(1) + [0, 0, 0]},
        {"terminal": lambda x: x[:, 0] > 1},
        {"driver": lambda s: s.z[:, :, :1]},
    ],
)
def test_input_as_users_give_it_gives_the_same_paths(changes):
    """The batch is d, where a careless broadcast would pass unseen."""
    clean = {"drift": lambda s: s.x @ MATRIX, "diffusion": MATRIX}
    expected, found = (forward(problem(**clean | extra), 3, 2)[0] for extra in ({}, changes))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_one_number_a_path_may_come_without_its_axis():
    flat = fk.FBSDE(
        1, 1, lambda s: s.x[:, 0], driver=lambda s: s.y[:, 0], terminal=lambda x: x[:, 0]
    )
    equation = equation_of(flat)
    point = equation.probes(4)
    np.testing.assert_array_equal(equation.drift(point), point.x)
    np.testing.assert_array_equal(equation.driver(point), point.y)


def test_an_operation_that_xla_lacks_is_named():
    with pytest.raises(ValueError, match="operation BesselY0, which XLA can't compile"):
        fk.solve(problem(drift=lambda s: tf.math.special.bessel_y0(1 + s.x**2)), progress=False)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA counts mappings only on Linux")
@pytest.mark.long
def test_sizes_past_the_limits_are_refused_under_a_memory_cap(python):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
import numpy as np, fbsde_keras as fk
for make, options in (
    (lambda: fk.FBSDE(np.ones(10**6), 1, diffusion=1, terminal=lambda x: x), {}),
    (lambda: fk.FBSDE(np.ones(9000), 1, diffusion=1, terminal=lambda x: x[:, ::-1]), {}),
    (lambda: fk.problems.merton_basket(5000), {"steps": 4096}),
):
    try:
        fk.solve(make(), progress=False, **options)
    except ValueError as error:
        print(error)
"""
    process = python("-c", script)
    assert process.returncode == 0, process.err
    assert ["GB" in line for line in process.out.splitlines()] == [True] * 3, process.out


def test_a_strip_of_nine_strikes_is_printed_whole():
    rows = report.entries("Y0", np.arange(1.0, 10), np.full(9, 0.01))
    assert [label for label, _ in rows] == [f"Y0[{k}]" for k in range(9)]
