"""The Keras model."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.data import Data
from fbsde_keras.errors import Array, DivergenceError, brief, whole
from fbsde_keras.networks.article import ArticlePolicy
from fbsde_keras.networks.policy import Design, Policy
from fbsde_keras.networks.tied import TiedPolicy
from fbsde_keras.problem.statement import Problem
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.export import export
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import MOST_STEPS
from fbsde_keras.simulate.noise import BRIDGE, TRAINING, Noise
from fbsde_keras.train import batches, losses
from fbsde_keras.train.flows import latest_times
from fbsde_keras.train.loop import Loop
from fbsde_keras.train.memory import check_memory
from fbsde_keras.train.saving import Saveable
from fbsde_keras.train.survey import Survey, formulate, survey_of, without_guess

WIDEST = 4096


@keras.saving.register_keras_serializable("fbsde_keras")
class DeepFBSDE(Saveable):
    """Y0 as a weight, and Dense blocks for Z and for R at each time step.

    Its input is a batch of path numbers [B], from which it makes the noise. Its output is the
    terminal mismatch g(X_T) - Y_T [B, n], and its loss the mean of that vector's squared length.

    Args:
        problem: An `FBSDE` or a `Control`.
        steps: The number of time steps. Where coefficients break or spike, they are uneven.
            Events get more if their dates need them.
        layout: "tied" interpolates the steps' weights between `knots`, and starts from a pilot
            simulation. "article" has independent steps that read X and Y, a random start, and
            gradients through the whole scheme.
        width: The units in a hidden layer.
        knots: How many sets of weights span the horizon.
        seed: Fixes the first weights and all noise.
        dtype: "float32" or "float64".
        rare_events: Whether the tied layout looks for rare events, as `solve` does. If it finds
            any, paths are drawn to meet them, and the mismatch is weighted to make up for that.
            It also starts from a problem's `guess`, and gives a stiff control its first feedback.
    """

    @runtime.computing()
    def __init__(
        self,
        problem: Problem | Survey,
        steps: int = 16,
        layout: str = "tied",
        width: int = 32,
        knots: int = 2,
        seed: int = 0,
        dtype: str = "float32",
        rare_events: bool = False,
    ) -> None:
        steps, seed = whole("steps", steps, 1, MOST_STEPS), whole("seed", seed, 0, 2**62)
        width, knots = whole("width", width, 1, WIDEST), whole("knots", knots, 1, MOST_STEPS)
        if layout not in ("tied", "article"):
            raise ValueError(f"layout must be 'tied' or 'article'; got {brief(layout)}.")
        formulation = (
            problem.formulation if isinstance(problem, Survey) else formulate(problem, dtype)
        )
        equation = formulation.equation
        if layout == "article" and (equation.learned_controls or equation.over_region):
            raise ValueError("layout='article' needs one x0, and an argmax for a Control.")
        if layout == "article" and equation.contract:
            raise ValueError("layout='article' has no events. Use layout='tied'.")
        check_memory(equation, steps, 1, width)
        tails = bool(rare_events) and layout == "tied"
        formulation = formulation if tails else without_guess(formulation)
        survey = (
            problem if isinstance(problem, Survey) else survey_of(formulation, seed, steps, tails)
        )
        super().__init__(dtype=equation.dtype, name="deep_fbsde")
        self.survey = survey
        self.formulation, self.equation = survey.formulation, survey.formulation.equation
        self.timeline, self.layout, self.seed = survey.timeline, layout, seed
        self.stabilised = False  # See `losses.stepwise`.
        self._seed = Data(seed, np.int64)
        self._batch_sizes: dict[str, int] = {}
        faded, blurred = (wanted and layout == "tied" for wanted in (survey.faded, survey.blurred))
        guesses = survey.tails, blurred, survey.regulators
        design = Design(width, knots, survey.extremes, survey.clocked, faded, *guesses)
        parts = (self.equation, survey.scales, survey.timeline, design, seed)
        self.policy: Policy = (
            TiedPolicy(*parts) if layout == "tied" else ArticlePolicy(*parts, steps=steps)
        )
        self.policy.fit_envelope()
        # Kept as weights, so that a reloaded model goes on to paths that it has not seen.
        self.drawn = self.add_weight((), "zeros", "int64", trainable=False, name="paths_drawn")
        self._fault = self.add_weight((), "zeros", "int64", trainable=False, name="fault")
        self._loss = keras.metrics.Mean("loss", self.dtype)
        self.built = True
        self.regrid(steps)

    def regrid(self, steps: int) -> None:
        """Sets the number of steps. Tied blocks work on any grid."""
        self.grid = self.timeline.grid(steps)
        self.steps = steps = self.grid.steps
        self._room = Data(self.grid.room(self.timeline.fixed), self.dtype)
        if self.equation.contract:
            self.policy.set_scales(latest=latest_times(self.equation, self.grid, self._room.array))
        first_step = self.timeline.elapsed(self.grid.nodes[1]) if self.policy.clock else 1 / steps
        self.policy.set_scales(first_step=np.array(1 if self.equation.over_region else first_step))

    @property
    def data(self) -> list[Data]:
        """The numbers that a compiled training step takes as arguments."""
        return [*self.policy.data, self.grid.data, self._room, self._seed]

    @property
    def y0(self) -> Tensor:
        """The current Y0, [n], in the problem's units."""
        return self.policy.y0

    @property
    def metrics(self) -> list[Any]:
        """The loss alone, in the model's precision."""
        return [self._loss]

    @property
    def named_weights(self) -> dict[str, Any]:
        """The weights under the names that checkpoints use."""
        return {**self.policy.named_weights, "paths_drawn": self.drawn}

    def export(self, filepath: Any, format: str = "tf_saved_model", verbose: Any = None) -> None:
        """Writes the policy as a SavedModel, as `Solution.export` does."""
        if format != "tf_saved_model":
            raise ValueError(f"format must be 'tf_saved_model'; got {brief(format)}.")
        export(self.policy, self.grid, filepath, self.settings)
        if verbose:
            print(f"Saved the policy at {filepath}.")

    @runtime.computing()
    def call(self, paths: Tensor) -> Tensor:
        _, mismatch, fault = self._outcome(self._scheme(paths))()
        self._note(fault)
        return mismatch

    def gradients(self, paths: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """The weights' gradients on a batch, the terminal mismatch, and a fault code.

        A batch that isn't finite gives zero gradients, so that it can't spoil the weights.
        """
        outcome = self._outcome(self._scheme(paths, training=True))
        with tf.GradientTape() as tape:
            objective, mismatch, fault = outcome()
        weights = [weight.value for weight in self.trainable_weights]
        slopes = tape.gradient(objective, weights, unconnected_gradients="zero")
        slopes = [tf.convert_to_tensor(slope) for slope in slopes]
        flat = tf.concat([tf.reshape(part, [-1]) for part in (mismatch, *slopes)], 0)
        sound = tf.math.is_finite(tf.reduce_sum(tf.square(flat)))
        slopes = [tf.where(sound & (fault == 0), slope, tf.zeros_like(slope)) for slope in slopes]
        return slopes, tf.where(sound, mismatch, tf.constant(np.nan, self.dtype)), fault

    def descend(self, data: Tensor, optimizer: Any, gradients: Callable | None = None) -> Tensor:
        """The training step of both `fit` and `solve`. Returns the mean squared mismatch, [n].

        Under a `tf.distribute` strategy each replica takes its own fresh paths, and all take the
        step of their mean gradient. `gradients` may be a compiled form of that method.
        """
        replica, size = tf.distribute.get_replica_context(), data.shape[0]
        replicas, first = replica.num_replicas_in_sync, TRAINING + self.drawn.value
        if replicas > 1:
            first += tf.cast(replica.replica_id_in_sync_group, tf.int64) * size
        paths = tf.where(data == batches.FRESH, first + np.arange(size), data)
        slopes, mismatch, fault = (gradients or self.gradients)(paths)
        errors = tf.reduce_mean(tf.square(mismatch), 0)
        if replicas > 1:  # Keras adds up the replicas' gradients.
            slopes = [slope / replicas for slope in slopes]
            both = replica.all_gather(tf.concat([errors, [tf.cast(fault, self.dtype)]], 0)[None], 0)
            errors, fault = tf.reduce_mean(both[:, :-1], 0), tf.reduce_max(both[:, -1])
        optimizer.apply([optimizer.scale_loss(slope) for slope in slopes], self.trainable_weights)
        self.drawn.assign_add(size * replicas)
        self._note(fault)
        if self.compiled and optimizer is self.optimizer:  # Only `fit` reports Keras's metrics.
            self._count(data, mismatch)
        return errors

    def train_step(self, data: Tensor) -> dict[str, Tensor]:
        self.descend(data, self.optimizer)
        return self.get_metrics_result()

    def make_train_function(self, force: bool = False) -> None:
        """Puts all of an execution's steps in one XLA call.

        Keras would make a call for each, and XLA takes fresh memory for every call.
        """
        most = self.steps_per_execution
        if most == 1 or not self.jit_compile or self.run_eagerly or tf.distribute.has_strategy():
            super().make_train_function(force)
            return
        if self.train_function is not None and not force:  # type: ignore[has-type]
            return
        loop = Loop(self, self.optimizer, most)

        def train_function(iterator: Any) -> dict[str, Tensor]:
            taken: list[Array] = [next(iterator), *itertools.islice(iterator, most - 1)]
            loop(np.array(taken))
            return self.get_metrics_result()

        self.train_function = train_function

    def test_step(self, data: Tensor) -> dict[str, Tensor]:
        self._count(data, self.call(data))
        return self.get_metrics_result()

    def predict_step(self, data: Tensor) -> Tensor:
        return self.call(data)

    def compile(self, optimizer: Any = None, jit_compile: bool = True, **kwargs: Any) -> None:
        """As in Keras, but XLA is on by default, the loss is built in, and so is an Adam."""
        if kwargs.get("loss") is not None or kwargs.get("metrics"):
            raise ValueError(
                "DeepFBSDE takes no loss or metrics: its loss is the terminal mismatch."
            )
        optimizer = keras.optimizers.Adam(3e-3) if optimizer is None else optimizer
        super().compile(optimizer, jit_compile=jit_compile, **kwargs)

    @runtime.computing()
    def fit(
        self,
        x: Any = None,
        *,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        shuffle: bool = True,
        callbacks: Any = None,
        validation_data: Any = None,
        validation_split: float = 0.0,
        validation_batch_size: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in Keras. `x` is a fixed set of path numbers, or how many, or None for fresh paths.

        A batch has 256 paths by default. With fresh paths an epoch has `steps_per_epoch` batches,
        100 by default. `validation_data` is given as for `evaluate`.
        """
        if validation_split and validation_data is None:
            x, validation_data = batches.split(x, validation_split)
        if x is None:
            count = 100 if steps_per_epoch is None else steps_per_epoch
            data, steps_per_epoch = batches.fresh(batch_size, count), None
        else:
            data = batches.fixed(x, batch_size, self.seed if shuffle else None)
        self._prepare("train", data)
        if validation_data is not None:
            validation_data = batches.unseen(validation_data, validation_batch_size or batch_size)
        guard = keras.callbacks.LambdaCallback(on_epoch_end=self._check_epoch)
        return super().fit(
            data,
            steps_per_epoch=steps_per_epoch,
            shuffle=False,
            callbacks=[guard, *tf.nest.flatten(callbacks or [])],
            validation_data=validation_data,
            **kwargs,
        )

    @runtime.computing()
    def evaluate(self, x: Any = 4096, batch_size: int | None = None, **kwargs: Any) -> Any:
        """The loss on so many paths that training never sees, or on those with these numbers."""
        data = batches.unseen(x, batch_size)
        self._prepare("test", data)
        loss = super().evaluate(data, **kwargs)
        self.check_fault()
        return loss

    @runtime.computing()
    def predict(self, x: Any, batch_size: int | None = None, **kwargs: Any) -> Any:
        """The terminal mismatch on paths that are given as for `evaluate`."""
        data = batches.unseen(x, batch_size)
        self._prepare("predict", data)
        mismatch = super().predict(data, **kwargs)
        self.check_fault()
        return mismatch[batches.counted(data)[: len(mismatch)]]

    @property
    def settings(self) -> dict[str, Any]:
        policy = self.policy
        shape = {"steps": self.steps, "layout": self.layout, "width": policy.width}
        return {
            **shape,
            "knots": policy.knots,
            "seed": self.seed,
            "dtype": self.dtype,
            "rare_events": bool(policy.tails or policy.guessed.any()),
        }

    def _scheme(self, paths: Tensor, training: bool = False) -> Scheme:
        paths, steps, seed = tf.cast(paths, tf.int64), self.grid.fixed(), self._seed.tensor
        paths = tf.where(paths <= batches.FILLER, batches.FILLER - paths, paths)
        if training and self.equation.contract:
            # Y leaps from period to period, so blocks that saw only a few times in each could do
            # anything between those. Each batch has its own.
            place = Noise(seed, paths[:1], self.dtype).uniform(BRIDGE, MOST_STEPS, 3)[0, 0]
            steps = steps.shifted(self._room.tensor, place)
        return Scheme(self.equation, seed, paths, steps, self.policy.proposal)

    def _outcome(self, scheme: Scheme) -> Any:
        if self.layout == "article":
            return lambda: losses.end_to_end(self.policy, scheme)
        return losses.stepwise(self.formulation, self.policy, scheme, self.stabilised)

    def _count(self, paths: Tensor, mismatch: Tensor) -> None:
        counted = tf.cast(paths > batches.FILLER, self.dtype)
        self._loss.update_state(tf.reduce_sum(tf.square(mismatch), 1), counted)

    def _prepare(self, kind: str, data: Any) -> None:
        """Drops a function traced for another batch size, which Keras would relax to None."""
        size = data.element_spec.shape[0]
        check_memory(self.equation, self.steps, size, self.policy.width)
        if self._batch_sizes.setdefault(kind, size) != size:
            self._batch_sizes[kind] = size
            setattr(self, f"{kind}_function", None)

    def _note(self, fault: Tensor) -> None:
        """Keeps a fault code for Python, since XLA drops assertions."""
        self._fault.assign(tf.maximum(self._fault.value, tf.cast(fault, tf.int64)))

    def check_fault(self) -> None:
        """Raises if a jump rate went wrong since the last call."""
        fault = int(self._fault.numpy())
        self._fault.assign(0)
        jumps.check(fault)

    def _check_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        self.check_fault()
        if not np.isfinite(logs["loss"]):
            raise DivergenceError(
                f"The loss was not finite in epoch {epoch + 1}; those batches left the weights "
                "alone. Try a lower learning rate or more steps, or let fk.solve choose them."
            )


def assign(variables: dict[str, Any], arrays: dict[str, Array]) -> bool:
    """Gives the variables these values, and says so, if the names and shapes are the same."""
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    if shapes != {name: array.shape for name, array in arrays.items()}:
        return False
    for name, variable in variables.items():
        variable.assign(arrays[name].astype(variable.dtype))
    return True
