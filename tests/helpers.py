import numpy as np

from experiments.errors import along_paths, relative_l2
from fbsde_keras.compiled import Compiled
from fbsde_keras.equation.adjoint import equation_of
from fbsde_keras.equation.state import Point
from fbsde_keras.scheme import jumps
from fbsde_keras.scheme.euler import Scheme


def forward(problem, paths, steps, dtype="float32", refine=1):
    """A decoupled problem's X_T [paths, d], and its increments, each [steps * paths, ...]."""
    equation = equation_of(problem, dtype)

    def run(numbers):
        return Scheme(equation, 0, numbers, steps, refine).paths(Point)

    end, _, increments, _ = Compiled(run)(np.arange(paths))
    jumps.check(end.fault)
    return end.x.astype(float), increments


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
