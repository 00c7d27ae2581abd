"""What Keras's own files need in order to hold a problem, and to be written safely."""

import base64
from typing import Any

import keras
import numpy as np

from fbsde_keras import files, runtime
from fbsde_keras.train.identity import DifferentProblem, Identity
from fbsde_keras.train.records import Record, from_bytes
from fbsde_keras.train.survey import Survey

PROBLEM = "problem"  # Its key in a configuration, and among the weights.


class Saveable(keras.Model):
    """A model that is made from a `Survey` and its `settings`."""

    survey: Survey

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that rebuild this model, given the problem."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """The settings, and the captured problem as text."""
        stored = Record.of(self.survey).to_bytes()
        return {**self.settings, PROBLEM: base64.b64encode(stored).decode()}

    @classmethod
    @runtime.computing()
    def from_config(cls, config: dict[str, Any]) -> Any:
        if PROBLEM not in config:
            raise ValueError(
                "This file holds weights but no problem. Make DeepFBSDE(problem, ...) as before, "
                "and call its load_weights with this file."
            )
        survey, _ = from_bytes("The model's problem", base64.b64decode(config[PROBLEM]))
        return cls(**config | {PROBLEM: survey})

    def get_build_config(self) -> None:
        """The constructor builds everything."""

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_weights)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """As in Keras, but a file is replaced only by a whole one."""
        path = files.as_path("filepath", filepath)
        if zipped is False or (path.exists() and not overwrite):
            super().save(path, overwrite, zipped, **kwargs)
            return
        with files.drafting(path) as draft:
            super().save(draft, **kwargs)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """Likewise."""
        path = files.as_path("filepath", filepath)
        if kwargs.get("max_shard_size") or (path.exists() and not overwrite):
            super().save_weights(path, overwrite, **kwargs)
            return
        with files.drafting(path) as draft:
            super().save_weights(draft, **kwargs)

    @runtime.computing()
    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As in Keras, but another problem's file is refused, and a failure changes nothing."""
        optimizer = getattr(self, "optimizer", None)
        variables = [*self.weights, *(optimizer.variables if optimizer else ())]
        before = [variable.numpy() for variable in variables]
        try:
            super().load_weights(filepath, skip_mismatch, **kwargs)
        except BaseException:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
            raise

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        identity = Identity.of(self.survey.formulation.equation.problem)
        store[PROBLEM] = np.frombuffer(Record.of(identity).to_bytes(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        """Weights of format 1 don't say which problem they are for."""
        own = {key: store[key] for key in list(store.keys())}
        if (stored := own.pop(PROBLEM, None)) is not None:
            identity, upgraded = from_bytes("The weights' problem", np.asarray(stored).tobytes())
            try:
                identity.recognise(self.survey, upgraded)
            except DifferentProblem as error:
                raise ValueError(
                    f"These weights are for a different problem, which differs in its {error}. To "
                    "start from them all the same, give load_weights skip_mismatch=True."
                ) from None
        super().load_own_variables(own)
