"""The SavedModel: what it holds, how it is written safely, and how it is checked on loading."""

import hashlib
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from fbsde_keras import compiled, files, runtime
from fbsde_keras.networks.functions import Functions
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.control import ControlEndpoints, Start, endpoints_of
from fbsde_keras.serving.endpoints import Anchor, Endpoints
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.jumps import FAULTS

FORMAT = 1
MANIFEST = "assets.extra/fbsde_keras.json"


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
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".fbsde-export-", dir=target.parent))
    draft, earlier = staging / "new", staging / "earlier"
    try:
        # A copy has plain variables, if it is made on a thread that no strategy's scope reaches.
        with ThreadPoolExecutor(1) as outside:
            plain = outside.submit(policy.copy).result()
        endpoints = endpoints_of(plain, grid, start)
        endpoints.anchor = anchor
        module, serving = _module(endpoints)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            with runtime.muted():
                tf.saved_model.save(module, str(draft), serving, options)
        except tf.errors.OpError as error:
            raise OSError(f"Could not write {target}: {error.message.splitlines()[0]}") from None
        manifest = {**files.header(FORMAT, settings), "sha256": _digests(draft)}
        (draft / MANIFEST).parent.mkdir()
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), "utf-8")
        for file in _files(draft):
            with (draft / file).open("rb+") as stream:
                os.fsync(stream.fileno())
        if target.exists():
            check_replaceable(target)
            target.rename(earlier)
        draft.rename(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        shutil.rmtree(staging)


def load(path: Any) -> Any:
    """`tf.saved_model.load`, after checking the export's format and that its files are whole."""
    folder = files.as_path("path", path)
    expected, found = _manifest(folder)["sha256"], _digests(folder)
    for name, digest in expected.items():
        if found.get(name) != digest:
            raise ValueError(f"{folder / name} is missing, truncated or damaged. Export it again.")
    compiled.start()
    with runtime.muted():
        return tf.saved_model.load(str(folder))


def check_replaceable(path: Any) -> Path:
    """Refuses a path where an export would destroy anything but an earlier export."""
    target = files.as_path("path", path).resolve()
    files.check_parent(target)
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


def _module(endpoints: Endpoints) -> tuple[Any, Any]:
    """The object to save, and its serving function. None of it needs XLA."""
    equation, dtype = endpoints.equation, endpoints.equation.dtype
    d, horizon, loose = equation.d, equation.horizon, tf.TensorSpec(None, tf.float32)

    if isinstance(endpoints, ControlEndpoints):
        endpoints.prepare()

    def require(value: Tensor, holds: Tensor, message: str, *got: Tensor) -> Tensor:
        with tf.control_dependencies([tf.Assert(holds, [message, *got], 8)]):
            return tf.identity(value)

    def states(t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        shape, t = tf.shape(x), tf.reshape(t, [-1, 1])
        fits = (tf.size(shape) == 2) & (tf.concat([[0], shape], 0)[-1] == d)
        x = tf.reshape(require(x, fits, f"x must have the shape [B, {d}]; got", shape), [-1, d])
        x = require(x, tf.reduce_all(tf.math.is_finite(x)), "x must be finite")
        count = tf.shape(x)[0]
        t = require(
            t, (tf.size(t) == 1) | (tf.size(t) == count), "t must be one time, or one per row of x"
        )
        inside = tf.reduce_all((t >= 0) & (t <= horizon * (1 + 1e-6)))
        t = require(
            t,
            inside,
            f"t must be in [0, {horizon:g}]; got from",
            tf.reduce_min(t),
            "to",
            tf.reduce_max(t),
        )
        return tf.cast(tf.broadcast_to(t, [count, 1]), dtype), tf.cast(x, dtype)

    def all_fields(t: Tensor, x: Tensor) -> dict[str, Tensor]:
        found = endpoints.fields(t, x) | (
            endpoints.value(t, x) if isinstance(endpoints, ControlEndpoints) else {}
        )
        found |= endpoints.inside(t, x)
        return found | (endpoints.exercise(t, x) if endpoints.has_exercise else {})

    def policy(t: Tensor, x: Tensor) -> dict[str, Tensor]:
        return endpoints.any_size(all_fields, *states(t, x))

    def gradient(t: Tensor, x: Tensor) -> Tensor:
        return endpoints.any_size(endpoints.anchored_gradient, *states(t, x))["gradient"]

    def r_at(t: Tensor, x: Tensor, w: Tensor) -> Tensor:
        t, x = states(t, x)
        shape = [equation.l, k] if (k := equation.problem.sizes.k) else [equation.l]
        if k:
            last = tf.concat([[0], tf.shape(w)], 0)[-1]
            w = require(w, last == k, f"w must have {k} components on its last axis; got", last)
        if equation.l == 1:
            w = tf.reshape(w, [-1, *shape])
        marks = tf.reshape(tf.broadcast_to(w, [tf.shape(x)[0], *shape]), [-1, *shape])
        return endpoints.any_size(endpoints.r_at, t, x, tf.cast(marks, dtype))["r"]

    def simulate(paths: Tensor, seed: Tensor) -> dict[str, Tensor]:
        numbers = tf.range(paths, dtype=tf.int64)
        chunk = max(2, endpoints.chunk // 4)
        found = endpoints.any_size(
            lambda part: endpoints.simulate(part, seed), numbers, chunk=chunk
        )
        fault = tf.reduce_max(found.pop("fault"))
        for code, message in FAULTS.items():
            found["x"] = require(found["x"], fault != code, message)
        return {"t": tf.constant(endpoints.grid.nodes, dtype), **found}

    def endpoint(function: Any, *specs: Any) -> Any:
        return tf.function(function, specs, autograph=False)

    module, count = tf.Module(), tf.TensorSpec([], tf.int64)
    module.weights = [weight.value for weight in endpoints.policy.weights]
    module.y0 = endpoint(endpoints.y0)
    module.policy = endpoint(policy, loose, loose)
    module.gradient = endpoint(gradient, loose, loose)
    module.simulate = endpoint(simulate, count, count)
    if endpoints.has_exercise:
        module.exercise = endpoint(lambda t, x: module.policy(t, x)["exercise"], loose, loose)
    if equation.l:
        module.r_at = endpoint(r_at, loose, loose, loose)
    specs = tf.TensorSpec([None], tf.float32, "t"), tf.TensorSpec([None, d], tf.float32, "x")
    return module, endpoint(lambda t, x: module.policy(t, x), *specs)
