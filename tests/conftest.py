import functools
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import fbsde_keras as fk

ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=5, database=None, phases=["generate"]
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def solved():
    """Solves a library problem with the defaults, once for all the tests that want it."""

    @functools.cache
    def solve(name, rtol=1e-3, **parameters):
        problem = getattr(fk.problems, name)(**parameters)
        return problem, fk.solve(problem, rtol, progress=False)

    return solve


@pytest.fixture
def python(tmp_path):
    """Runs Python with these arguments in a process of its own, in the test's folder."""

    def run(*arguments, wait=True, prefix=(), env=None):
        process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        if wait:
            process.out, process.err = process.communicate(timeout=600)
        return process

    started = []
    yield run
    for process in started:
        process.kill()
