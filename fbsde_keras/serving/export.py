"""The SavedModel: how it is written safely, and how it is checked on loading."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf

from fbsde_keras import compiled, files, runtime
from fbsde_keras.networks.functions import Functions
from fbsde_keras.serving.control import Start, endpoints_of
from fbsde_keras.serving.endpoints import Anchor
from fbsde_keras.serving.signatures import module_of
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.startup import muted

FORMAT = 1
MANIFEST = "assets.extra/fbsde_keras.json"
DRAFT, EARLIER, LOCK = "new", "earlier", "lock"


@runtime.computing()
def export(
    policy: Functions,
    grid: Grid,
    path: Any,
    settings: dict[str, Any],
    start: Start | None = None,
    anchor: Anchor | None = None,
) -> None:
    """Writes beside `path`, then moves into place, so that a failure leaves `path` as it was."""
    target = check_replaceable(path)
    with _staging(target) as staging:
        draft = staging / DRAFT
        # A copy has plain variables, if it is made on a thread that no strategy's scope reaches.
        with ThreadPoolExecutor(1) as outside:
            plain = outside.submit(policy.copy).result()
        endpoints = endpoints_of(plain, grid, start)
        endpoints.anchor = anchor
        module, signatures = module_of(endpoints)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            with muted():
                tf.saved_model.save(module, str(draft), signatures, options)
        except tf.errors.OpError as error:
            raise OSError(f"Could not write {target}: {error.message.splitlines()[0]}") from None
        manifest = {**files.header(FORMAT, settings), "sha256": _digests(draft)}
        (draft / MANIFEST).parent.mkdir()
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), "utf-8")
        for each in (*draft.rglob("*"), draft):
            files.sync(each)
        if target.exists():
            check_replaceable(target)
            target.rename(staging / EARLIER)
        draft.rename(target)
        files.sync(target.parent)


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A folder beside the target, locked so that others can tell whether its writer is alive."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_staging_prefix(target), dir=target.parent))
    try:
        with filelock.FileLock(staging / LOCK):
            (staging / DRAFT).mkdir()
            yield staging
    finally:
        _clear(staging, target)


def _staging_prefix(target: Path) -> str:
    return f".fbsde-export-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"


def _clear(staging: Path, target: Path) -> None:
    if (staging / EARLIER).exists() and not target.exists():
        (staging / EARLIER).rename(target)
    shutil.rmtree(staging, ignore_errors=True)


def _recover(target: Path) -> None:
    """Tidies up after writers that were killed, and puts back an export that one had moved."""
    for staging in target.parent.glob(_staging_prefix(target) + "*"):
        if (staging / DRAFT).exists() or (staging / EARLIER).exists():
            # It is refused while the writer lives, and where we may only read.
            with contextlib.suppress(OSError), filelock.FileLock(staging / LOCK, timeout=0):
                _clear(staging, target)


@runtime.computing()
def load(path: Any) -> Any:
    """`tf.saved_model.load`, after checking the export's format and that its files are whole."""
    folder = files.as_path("path", path)
    _recover(folder.resolve())
    expected, found = _manifest(folder)["sha256"], _digests(folder)
    for name, digest in expected.items():
        if found.get(name) != digest:
            raise ValueError(f"{folder / name} is missing, truncated or damaged. Export it again.")
    compiled.start()
    with muted():
        return tf.saved_model.load(str(folder))


def check_replaceable(path: Any) -> Path:
    """Refuses a path where an export would destroy anything but an earlier export."""
    target = files.as_path("path", path).resolve()
    files.check_parent(target)
    _recover(target)
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return target
    if not (target / MANIFEST).is_file():
        raise ValueError(f"{target} exists and is not an fbsde_keras export. Give another path.")
    extra = set(_files(target)) - {MANIFEST, *_manifest(target)["sha256"]}
    if extra:
        raise ValueError(
            f"{target} holds {min(extra)}, which is not part of the export and would be lost. "
            "Move it, or give another path."
        )
    return target


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} is not an fbsde_keras export: it has no {MANIFEST}.")
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{path} is truncated or damaged. Remove the export and write it again."
        ) from None
    files.check_format(folder, version, FORMAT)
    return manifest


def _files(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()
    )


def _digests(folder: Path) -> dict[str, str]:
    return {
        name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in _files(folder)
    }
