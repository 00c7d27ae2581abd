"""What checkpoints and exports have in common: paths, and a header that says what made them."""

import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
import scipy
import tensorflow as tf

from fbsde_keras.errors import brief

VERSION = "0.2.0"


class NewerFormat(ValueError):
    """A file from a later release."""


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path; got {brief(value)}.")
    if not os.fspath(value):
        raise ValueError(f"{name} must be a path; got an empty string.")
    return Path(value).expanduser()


def check_parent(path: Path) -> None:
    """Refuses a path whose folder can't be made or written to."""
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"Can't write {path}: {nearest} is not a folder that can be written to.")


def versions() -> dict[str, str]:
    packages = {module.__name__: module.__version__ for module in (tf, keras, np, scipy)}
    return {"fbsde_keras": VERSION, **packages}


def header(version: int, settings: dict[str, Any]) -> dict[str, Any]:
    return {"format": version, "settings": settings, "versions": versions()}


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise NewerFormat(
            f"{path} has format {found}, and this release reads up to format {newest}. "
            "Upgrade fbsde_keras."
        )
