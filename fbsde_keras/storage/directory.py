"""The folder of a run: its lock, its settings, and one checkpoint that is replaced atomically."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from fbsde_keras import files
from fbsde_keras.solver.run import Run
from fbsde_keras.storage import checkpoint, format1
from fbsde_keras.storage.checkpoint import FORMAT, Checkpoint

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
        files.check_parent(self.path / CHECKPOINT)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(
                f"{self.path} is in use by another run. Wait for it, or give another directory."
            ) from None
        with lock:
            for name in (CHECKPOINT, SETTINGS):  # What a killed run was writing.
                for draft in self.path.glob(f"{files.DRAFT}*-{name}"):
                    draft.unlink()
            yield

    @property
    def is_read_only(self) -> bool:
        return self.path.is_dir() and not os.access(self.path, os.W_OK)

    def read(self) -> Checkpoint | None:
        path = self.path / CHECKPOINT
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return read_checkpoint(path, file)

    def save(self, run: Run, due: bool) -> None:
        """Writes the checkpoint if it is `due`, or if the last one is a few seconds old."""
        if not self.chief or not (due or time.monotonic() > self._saved_at + SECONDS_BETWEEN_SAVES):
            return
        answer = run.answer if run.stage.verdict else None
        variables = {name: variable.numpy() for name, variable in run.variables.items()}
        state = answer, run.stage, variables, run.monitor.seconds
        header, arrays = checkpoint.encode(checkpoint.of(run.survey, run.settings, *state))
        with files.replacing(self.path / CHECKPOINT) as file:
            files.write_arrays(file, header, arrays)
        if self._saved_at == -np.inf:
            with files.replacing(self.path / SETTINGS) as file:
                file.write(json.dumps(files.header(FORMAT, header["settings"]), indent=2).encode())
        self._saved_at = time.monotonic()

    def set_aside(self) -> Path:
        """Gives the checkpoint another name, so that a new run in its place loses nothing."""
        names = (self.path / f"fbsde_superseded_{i}.npz" for i in itertools.count(1))
        free = next(name for name in names if not name.exists())
        if self.chief:
            files.check_parent(free)
            (self.path / CHECKPOINT).rename(free)
        return free


def read_checkpoint(name: Any, file: BinaryIO) -> Checkpoint:
    with files.reading(name):
        header, arrays = files.read_arrays(name, file, FORMAT)
        return (format1 if header["format"] == 1 else checkpoint).decode(header, arrays)
