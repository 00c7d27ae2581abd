"""The folder of a run: its lock, its settings, and one checkpoint that is replaced atomically."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from fbsde_keras import files
from fbsde_keras.networks.frozen import freeze
from fbsde_keras.solver.run import Run
from fbsde_keras.storage import checkpoint, format1
from fbsde_keras.storage.checkpoint import FORMAT, Checkpoint, Network, Result
from fbsde_keras.storage.identity import Identity

CHECKPOINT, SETTINGS, LOCK = "fbsde_checkpoint.npz", "fbsde_settings.json", "fbsde.lock"
SECONDS_BETWEEN_SAVES = 2.0


class Directory:
    """Reads a run's checkpoint, and if this process is the chief, writes it."""

    def __init__(self, path: Any, chief: bool) -> None:
        self.path, self.chief = files.as_path("directory", path), chief
        self._saved_at = -np.inf

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the lock, which the system frees however the process ends."""
        if not self.chief:
            yield
            return
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"directory must be a folder; {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(
                f"{self.path} is in use by another run. Wait for it, or give another directory."
            ) from None
        with lock:
            yield

    def read(self) -> Checkpoint | None:
        path = self.path / CHECKPOINT
        if not path.is_file():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                arrays = dict(stored)
            header = json.loads(arrays.pop("header").item())
            files.check_format(path, header["format"], FORMAT)
            return (format1 if header["format"] == 1 else checkpoint).decode(header, arrays)
        except files.NewerFormat:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, OSError) as error:
            raise ValueError(
                f"{path} is truncated or damaged ({error}). Restore it, or remove it to restart."
            ) from None

    def save(self, run: Run, due: bool) -> None:
        """Writes the checkpoint if it is `due`, or if the last one is a few seconds old."""
        if not self.chief or not (due or time.monotonic() > self._saved_at + SECONDS_BETWEEN_SAVES):
            return
        header, arrays = checkpoint.encode(_checkpoint_of(run))
        with _replacing(self.path / CHECKPOINT) as file:
            np.savez(file, header=json.dumps(header), **arrays)  # type: ignore[arg-type]
        if self._saved_at == -np.inf:
            with _replacing(self.path / SETTINGS) as file:
                file.write(json.dumps(files.header(FORMAT, header["settings"]), indent=2).encode())
        self._saved_at = time.monotonic()

    def set_aside(self) -> Path:
        """Gives the checkpoint another name, so that a new run in its place loses nothing."""
        names = (self.path / f"fbsde_superseded_{i}.npz" for i in itertools.count(1))
        free = next(name for name in names if not name.exists())
        if self.chief:
            (self.path / CHECKPOINT).rename(free)
        return free


def _checkpoint_of(run: Run) -> Checkpoint:
    model, stage, result = run.model, run.stage, None
    if stage.verdict is not None:
        functions = freeze(model.policy.copy())  # A copy has plain variables under any strategy.
        result = Result(stage.verdict, stage.history, stage.iterations, functions, model.grid.nodes)
    return Checkpoint(
        dataclasses.asdict(run.settings),
        files.versions(),
        Identity.of(model.equation.problem),
        result,
        stage,
        Network(
            model.equation.rows.separable,
            run.survey.extremes,
            run.survey.clocked,
            run.survey.faded,
            bool(run.survey.tails),
            run.survey.blurred,
            bool(run.survey.regulators),
            bool(model.equation.problem.guess),
        ),
        {name: variable.numpy() for name, variable in run.variables.items()},
    )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Any]:
    draft = path.with_name(path.name + ".partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
