"""What checkpoints and exports have in common: paths, safe writing, and a header."""

import contextlib
import json
import os
import re
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import keras
import numpy as np
import scipy
import tensorflow as tf

from fbsde_keras.errors import Array, brief

VERSION = "0.2.0"
DRAFT = ".partial-"
URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # A Path keeps one slash. One letter is a drive.


class NewerFormat(ValueError):
    """A file from a later release."""


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path; got {brief(value)}.")
    if not os.fspath(value):
        raise ValueError(f"{name} must be a path; got an empty string.")
    if URL.match(os.fspath(value)):
        raise ValueError(
            f"{name} must be a local path; got the URL {brief(os.fspath(value))}. Use a local "
            "folder, and copy it."
        )
    return Path(value).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    with drafting(path) as draft, draft.open("wb") as file:
        yield file


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """The same as a name to write to, which has the same ending."""
    draft = path.with_name(f"{DRAFT}{secrets.token_hex(4)}-{path.name}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if path.is_dir() and os.name == "nt":  # Windows can't open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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


def write_arrays(file: BinaryIO, fields: dict[str, Any], arrays: Mapping[str, Array]) -> None:
    np.savez(file, header=json.dumps(fields), **arrays)  # type: ignore[arg-type]


def read_arrays(name: Any, file: BinaryIO, newest: int) -> tuple[dict[str, Any], dict[str, Array]]:
    with np.load(file, allow_pickle=False) as stored:
        arrays = dict(stored)
    fields = json.loads(arrays.pop("header").item())
    check_format(name, fields["format"], newest)
    return fields, arrays


@contextlib.contextmanager
def reading(name: Any) -> Iterator[None]:
    """Says of any failure to make sense of a file that it is damaged."""
    try:
        yield
    except NewerFormat:
        raise
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, OSError) as error:
        raise ValueError(
            f"{name} is truncated or damaged ({error}). Restore it, or remove it to restart."
        ) from None


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise NewerFormat(
            f"{path} has format {found}, and this release reads up to format {newest}. "
            "Upgrade fbsde_keras."
        )
