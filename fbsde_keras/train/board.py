"""Logging to TensorBoard."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras import files
from fbsde_keras.errors import vector


class TensorBoard(keras.callbacks.Callback):
    """Logs the loss, each component of Y0, the learning rate and the settings, by iteration.

    As a callback of `DeepFBSDE.fit` it logs once an epoch, and adds `y0` to the history.

    Args:
        directory: Gets the run "training", and the run "reference" if there is one.
        reference: A known Y0, drawn on the same charts. It is only drawn.
        settings: Shown as text.
    """

    def __init__(
        self, directory: Any, reference: Any = None, settings: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self._path = files.as_path("directory", directory)
        self._reference = None if reference is None else vector("reference", reference)
        self._settings = settings or {}
        self._writers: dict[str, Any] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._settings = {**self.model.settings, **self._settings}
        self.write(int(self.model.optimizer.iterations), self.model.y0.numpy())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        optimizer, y0 = self.model.optimizer, self.model.y0.numpy()
        # Not through the logs, in which other callbacks expect only scalars.
        self.model.history.history.setdefault("y0", []).append(y0)
        self.write(int(optimizer.iterations), y0, logs["loss"], float(optimizer.learning_rate))

    def on_train_end(self, logs: Any = None) -> None:
        self.close()

    def write(
        self, step: int, y0: Sequence[float], loss: float | None = None, rate: float | None = None
    ) -> None:
        first = not self._writers
        with self._writer("training").as_default(step):
            if first:
                # Indented, so that Markdown shows it as it is.
                text = json.dumps(self._settings, indent=2, default=str, ensure_ascii=False)
                tf.summary.text("settings", textwrap.indent(text, "    "))
            if loss is not None:
                tf.summary.scalar("Training/loss", loss)
                tf.summary.scalar("Training/log10 loss", np.log10(max(loss, 1e-300)))
                tf.summary.scalar("Training/learning rate", rate)
            _write_components(y0)
        if self._reference is not None:
            with self._writer("reference").as_default(step):
                _write_components(self._reference.tolist())

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _writer(self, run: str) -> Any:
        if run not in self._writers:
            self._writers[run] = tf.summary.create_file_writer(
                str(self._path / run), flush_millis=2000
            )
        return self._writers[run]


def _write_components(y0: Sequence[float]) -> None:
    for index, value in enumerate(y0):
        tf.summary.scalar(f"Y0/{index}", value)
