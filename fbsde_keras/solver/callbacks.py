"""Keras callbacks during a solve. Each row of its history is one epoch, of one batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.errors import brief
from fbsde_keras.train.deep_fbsde import DeepFBSDE

STOPPED = "A callback stopped training"
_SET_THE_RATE = keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau


class Callbacks:
    """To Keras, each model that a solve makes is one training.

    Attributes:
        stopped: Whether one of them has asked for no more training.
    """

    def __init__(self, callbacks: Any = None) -> None:
        given = tf.nest.flatten(callbacks or [])
        for each in given:
            if not isinstance(each, keras.callbacks.Callback):
                raise TypeError(f"callbacks must be Keras callbacks; got {brief(each)}.")
            if isinstance(each, (*_SET_THE_RATE, keras.callbacks.BackupAndRestore)):
                raise ValueError(
                    f"solve can't take a {type(each).__name__}: it sets its own learning rate, "
                    "and resumes from its directory. Use DeepFBSDE.fit for that callback."
                )
        self._given, self.stopped = given, False
        self._training: Any = None

    @contextlib.contextmanager
    def epoch(self, number: int, model: DeepFBSDE, optimizer: Any) -> Iterator[dict[str, float]]:
        """The block trains, and fills in the logs."""
        logs: dict[str, float] = {}
        if not self._given:
            yield logs
            return
        if self._training is None or self._training.model is not model:
            self.end()
            model.optimizer, model.stop_training = optimizer, False
            options = {"verbose": 0, "epochs": None, "steps": 1}
            self._training = keras.callbacks.CallbackList(
                self._given, True, False, model, **options
            )
            self._training.on_train_begin()
        self._training.on_epoch_begin(number)
        self._training.on_train_batch_begin(0)
        yield logs
        self._training.on_train_batch_end(0, dict(logs))
        self._training.on_epoch_end(number, logs)
        self.stopped |= bool(model.stop_training)

    def end(self) -> bool:
        """Ends the training, and says whether that changed the weights, as `EarlyStopping` may."""
        training, self._training = self._training, None
        if training is None:
            return False
        before = training.model.get_weights()
        training.on_train_end({})
        training.model.optimizer = None
        return not all(map(np.array_equal, before, training.model.get_weights()))
