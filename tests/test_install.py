"""Installs into new environments outside the checkout. Slow: `make test-install` runs these."""

import configparser
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.install

USE = """
import sys, numpy as np, fbsde_keras as fk
assert fk.__file__.startswith(sys.prefix)
problem = fk.problems.kou_call()
solution = fk.solve(problem, 5e-3, directory="run", progress=False)
assert solution.converged and abs(solution.y0 / problem.reference.y0 - 1) < 5e-3
solution.export("model")
solution.plot("plot.png")
loaded = fk.load("model")
np.testing.assert_allclose(loaded.policy(0.2, [[99]])["z"], solution.z(0.2, [99]), rtol=1e-4)
"""


def install_and_use(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    for command in (
        ["python", "-m", "pip", "install", "--quiet", *requirements],
        ["python", "-c", USE],
        ["fbsde-keras", "solve", "lq_jumps", "--rtol=1e-2", "--noprogress"],
    ):
        subprocess.run([folder / "env/bin" / command[0], *command[1:]], check=True, cwd=folder)


def test_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    install_and_use(tmp_path, *tmp_path.glob("*.whl"))


def test_a_git_url_with_the_oldest_dependencies(tmp_path):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    oldest = config["options"]["install_requires"].replace(">=", "==").split()
    install_and_use(tmp_path, f"git+{ROOT.as_uri()}", *oldest)


def test_the_sdist_can_run_its_tests(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT], check=True
    )
    shutil.unpack_archive(*tmp_path.glob("*.tar.gz"), tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    for choice in (["--collect-only"], ["-k", "links or released_solution or imports_run"]):
        subprocess.run([sys.executable, "-m", "pytest", "-q", *choice], check=True, cwd=source)
