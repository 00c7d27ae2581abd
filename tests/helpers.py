import numpy as np
import tensorflow as tf

from experiments.errors import along_paths, relative_l2
from fbsde_keras.compiled import Compiled
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.rollout import trace_paths
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.storage.directory import LOCK
from fbsde_keras.train.survey import formulate


def equation_of(problem, dtype="float32", rtol=1e-3):
    return formulate(problem, dtype, rtol).equation


def forward(problem, paths, steps, dtype="float32", draws=1):
    """A decoupled problem's X_T [paths, d], and its increments, each [steps * paths, ...]."""
    equation = equation_of(problem, dtype)
    grid = Timeline.uniform(equation.horizon, dtype).grid(steps).split(1, draws)

    def run(numbers):
        end = trace_paths(Scheme(equation, 0, numbers, grid.fixed()), Moment.at)
        return end.x, end.records.increments, end.fault

    x, increments, fault = Compiled(run, [*equation.data, grid.data])(np.arange(paths))
    jumps.check(fault)
    return x.astype(float), increments


def traced_tensors(function, *arguments):
    """Every tensor in a traced function, loops included."""
    traced = tf.function(function, autograph=False).get_concrete_function(*arguments)
    graphs = [traced.graph, *(each.graph for each in traced.graph._functions.values())]
    return [output for graph in graphs for op in graph.get_operations() for output in op.outputs]


def assert_mean(samples, expected, slack=0.0):
    """Within four standard errors, which a right answer misses once in 16,000."""
    samples = np.asarray(samples, float)
    error = 4 * samples.std(0) / np.sqrt(len(samples)) + slack
    assert (np.abs(samples.mean(0) - expected) <= error + 1e-12).all(), samples.mean(0)


def assert_solved(problem, solution, rtol=1e-3):
    """Y0 within the tolerance and two bars (four standard errors); Z, R and u along paths.

    Z = R = 0 would have a relative error of 1 in the fields.
    """
    exact = problem.reference
    assert solution.converged, solution
    miss = np.abs(solution.y0 - exact.y0) - exact.accuracy * np.abs(exact.y0)
    assert (miss <= np.minimum(2 * solution.y0_error, rtol * np.abs(exact.y0))).all(), solution
    for name, pair in along_paths(problem, solution).items():
        assert relative_l2(*pair) < (0.02 if name == "u" else 0.05), name


def contents(folder):
    """The bytes of each file in a run or an export, but for the lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK)
    return {path: path.read_bytes() for path in files}


def assert_right(solution, exact, slack=0.0):
    """Converged, and within two bars, which is four standard errors. `slack` is the truth's own."""
    assert solution.converged, solution
    assert (np.abs(solution.y0 - exact) <= 2 * solution.y0_error + slack).all(), solution
