"""Imports TensorFlow without its announcements, and says what is wrong with an install."""

import contextlib
import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator

# Each line that TensorFlow writes while it starts, with those that continue it.
ANNOUNCEMENT = re.compile(
    rb"(?:[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\] |\d{4}-\d\d-\d\d [\d:.]+: [IWE] \S+:\d+\] "
    rb"|WARNING: All log messages before|To enable the following instructions"
    rb"|Skipping registering GPU devices|(?:INFO|WARNING):(?:absl|tensorflow):).*\n"
    rb"(?:=== Source Location Trace.*\n(?:\S+:\d+\n)*\n?)?"
)
# Error 303 is a machine with no driver, and error 100 one whose GPUs are absent or hidden.
BROKEN_GPU = re.compile(
    rb"Cannot dlopen some GPU libraries.*"
    rb"|failed call to cuInit(?!.*(?:\(303\)|\(100\)|NO_DEVICE)).*"
)
_STDERR = threading.RLock()


@contextlib.contextmanager
def muted() -> Iterator[bytearray]:
    """Drops TensorFlow's announcements from stderr, unless the block fails.

    Whatever else was written comes out when the block ends, and all of it is then in the array.
    TF_CPP_MIN_LOG_LEVEL would be simpler, but would hold for the rest of the user's process.
    """
    written = bytearray()
    if sys.stderr is None:  # A program with no console.
        yield written
        return
    sys.stderr.flush()
    with _STDERR, tempfile.TemporaryFile("a+b") as held:
        terminal, failed = os.dup(2), True
        os.dup2(held.fileno(), 2)
        try:
            yield written
            failed = False
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            held.seek(0)
            written += held.read()
            os.write(2, written if failed else ANNOUNCEMENT.sub(b"", written))


def _wrong_backend(name: str) -> ImportError:
    return ImportError(
        f"fbsde_keras needs Keras's tensorflow backend; got {name!r}. Set KERAS_BACKEND=tensorflow."
    )


with muted() as _log:
    try:
        import keras
        import tensorflow as tf
    except ModuleNotFoundError as error:
        if error.name in ("jax", "torch", "openvino"):
            raise _wrong_backend(error.name) from None
        raise
    _gpus = tf.config.list_physical_devices("GPU")

if keras.backend.backend() != "tensorflow":
    raise _wrong_backend(keras.backend.backend())
if not _gpus and (_reason := BROKEN_GPU.search(_log)):
    warnings.warn(
        f"TensorFlow can't use a GPU, so fbsde_keras runs on the CPU: {_reason[0].decode()}",
        stacklevel=2,
    )
