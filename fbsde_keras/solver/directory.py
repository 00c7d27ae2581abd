"""The folder of a run: its lock, its settings, and one checkpoint that is replaced atomically."""

import contextlib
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
from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import Array
from fbsde_keras.solver.stage import Stage

FORMAT = 1
CHECKPOINT, SETTINGS, LOCK = "fbsde_checkpoint.npz", "fbsde_settings.json", "fbsde.lock"
SECONDS_BETWEEN_SAVES = 2.0


def fingerprint(equation: Equation) -> dict[str, Array]:
    """What tells one problem from another: its data, and its coefficients at fixed states."""
    laws = [family.law for family in equation.families]
    moments = [[law.mass, *(law.weights @ law.atoms**k for k in (1, 2, 3))] for law in laws]
    mixing = np.random.RandomState(0)

    def digest(value: Any) -> Array:
        rows = np.nan_to_num(np.asarray(value, float), posinf=0, neginf=0).reshape(len(value), -1)
        return np.column_stack(
            [f(rows) @ mixing.uniform(1, 2, rows.shape[1]) for f in (np.abs, np.asarray)]
        )

    batch = int(np.clip(2**22 // equation.breadth, 16, 256))
    return {
        "sizes": np.array([equation.d, equation.n, equation.m, equation.l, equation.controls]),
        "x0": np.array([equation.box.low, equation.box.high]),
        "horizon": np.array([equation.horizon]),
        "jumps": np.array(
            [
                [family.compensated, *row]
                for family, row in zip(equation.families, moments, strict=True)
            ]
        ),
        "bounds": np.array(equation.bounds),
        "coefficients": np.concatenate(
            [digest(v) for v in equation.signature(equation.probes(batch))]
        ),
    }


class Directory:
    """Reads a run's checkpoint, and if this process is the chief, writes it."""

    def __init__(
        self, path: Any, equation: Equation, settings: dict[str, Any], chief: bool
    ) -> None:
        self.path = files.as_path("directory", path)
        self._settings, self._chief = settings, chief
        self._fingerprint = fingerprint(equation)
        self._saved_at = -np.inf

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the lock, which the system frees however the process ends."""
        if not self._chief:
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

    def read(self) -> tuple[Stage, dict[str, Array]] | None:
        """The saved stage and variables, if this problem and these settings made them."""
        path = self.path / CHECKPOINT
        if not path.exists():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                arrays = dict(stored)
            header = json.loads(arrays.pop("header").item())
            files.check_format(path, header["format"], FORMAT)
            stage = Stage.from_json(header["stage"])
        except files.NewerFormat:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, OSError) as error:
            raise ValueError(
                f"{path} is truncated or damaged ({error}). Restore it, or remove it to restart."
            ) from None
        for name, value in self._settings.items():
            if header["settings"][name] != value:
                raise ValueError(
                    f"{self.path} holds a run with {name}={header['settings'][name]!r}, and this "
                    f"one has {name}={value!r}. Use the same settings, or another directory."
                )
        for name, value in self._fingerprint.items():
            if not _same(name, arrays[f"problem/{name}"], value):
                raise ValueError(
                    f"{self.path} holds a run of a different problem, which differs in its {name}. "
                    "Give another directory."
                )
        return stage, arrays

    def save(self, stage: Stage, variables: dict[str, Any], due: bool) -> None:
        """Writes the checkpoint if it is `due`, or if the last one is a few seconds old."""
        if not self._chief or not (
            due or time.monotonic() > self._saved_at + SECONDS_BETWEEN_SAVES
        ):
            return
        header = files.header(FORMAT, self._settings)
        arrays = {name: variable.numpy() for name, variable in variables.items()}
        arrays |= {f"problem/{name}": value for name, value in self._fingerprint.items()}
        with _replacing(self.path / CHECKPOINT) as file:
            np.savez(file, header=json.dumps({**header, "stage": stage.to_json()}), **arrays)
        if self._saved_at == -np.inf:
            with _replacing(self.path / SETTINGS) as file:
                file.write(json.dumps(header, indent=2).encode())
        self._saved_at = time.monotonic()


def _same(name: str, stored: Array, value: Array) -> bool:
    if stored.shape != value.shape:
        return False
    if name == "coefficients":  # Rounding differs between machines, so compare with the sizes.
        typical = np.maximum(stored[:, :1], 0.01 * np.median(stored[:, 0]))
        return bool((np.abs(stored - value) <= 2e-5 * typical).all())
    return bool(np.allclose(stored, value, rtol=1e-9, atol=1e-14))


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
