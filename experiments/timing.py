"""Starts a piece of work in a process of its own, and reads what it reports."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import fbsde_keras as fk
from experiments import errors

ROOT = Path(__file__).parent.parent


def timed(command: list[str], env: dict[str, str] | None = None) -> dict[str, Any]:
    """The JSON on the command's last line, with its time as "total" and its peak memory."""
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=env
        ) as process,
    ):
        assert process.stdout is not None
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{log.read()}{shlex.join(command)} failed.")
    found = json.loads(lines[-1]) if lines and lines[-1].startswith("{") else {}
    gigabytes = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return {"seconds": {}, **found, "total": time.perf_counter() - start, "GB": gigabytes}


def work(
    kind: str, name: str, parameters: dict[str, Any], tree: Any = None, **options: Any
) -> dict[str, Any]:
    """One of `workloads`, on the package in this `tree` or else in the working one."""
    arguments = [kind, name, json.dumps(parameters), json.dumps(options)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([tree or str(ROOT), str(ROOT)])}
    return timed([sys.executable, "-P", "-m", "experiments.workloads", *arguments], env)


def error(result: dict[str, Any], name: str, parameters: dict[str, Any]) -> float:
    if "y0" not in result or name not in fk.problems.__all__:
        return np.nan
    exact = getattr(fk.problems, name)(**parameters).reference.y0
    return errors.worst_relative(np.array(result["y0"]), exact)
