"""Fitting one network to a recipe."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from est_cert._base.inputs import as_numbers, check_labels
from est_cert._base.progress import progress_bar
from est_cert._keras.graph import all_layers, allows_xla, check_model, image_shape_of
from est_cert._keras.inference import Tensor, conform
from est_cert._keras.seeding import resolve_seed
from est_cert.networks import fast_on_cpu
from est_cert.training._feed import TrainingBatches
from est_cert.training._recipe import Recipe


def train(
    model: keras.Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    recipe: Recipe | None = None,
    from_logits: bool = False,
    seed: int | None = None,
    progress: bool = False,
) -> keras.Model:
    """Train ``model`` in place on cross-entropy, and return it. It need not be compiled.

    Parameters
    ----------
    model : keras.Model
        With one image input.
    x : array of shape (N, ...)
        Training images, on the scale that the network takes.
    y : array of shape (N,), or one-hot
        The true classes.
    recipe : Recipe or None, default=None
        None means ``Recipe()``.
    from_logits : bool, default=False
        Whether the model gives logits.
    seed : int or None, default=None
        Repeats the order of the images and their augmentation.
    progress : bool, default=False
        Show a bar on standard error.

    Returns
    -------
    keras.Model
        ``model`` itself.

    Examples
    --------
    >>> from est_cert.data import load_splits
    >>> from est_cert.networks import mlp
    >>> x, y = load_splits("digits").train
    >>> train(mlp((8, 8, 1), 10), x, y, recipe=Recipe(epochs=1), seed=0).output_shape
    (None, 10)
    """
    recipe = recipe or Recipe()
    fit(model, x, y, recipe, recipe.make_schedule, from_logits, seed, "Training" * progress)
    return model


def fit(
    model: keras.Model,
    x: ArrayLike,
    y: ArrayLike,
    recipe: Recipe,
    schedule_for: Callable[[int], Any],
    from_logits: bool,
    seed: int | None,
    label: str,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> None:
    """``schedule_for`` takes the steps in an epoch. With an empty ``label``, no bar is shown."""
    model = check_model(model)
    images = conform(as_numbers(x, "x"), image_shape_of(model))
    example = keras.KerasTensor((None, *images.shape[1:]))
    n_outputs = (*model.compute_output_spec(example).shape[1:], 1)[0]
    labels = check_labels(y, (len(images), n_outputs), "y")
    batches = TrainingBatches(images, labels, recipe, resolve_seed(seed))

    # A wrapper is compiled, so that the user's model keeps its own optimizer and loss.
    trainer = _Trainer(fast_on_cpu(model), recipe.adversarial_epsilon)
    optimizer = recipe.make_optimizer(schedule_for(len(batches)))
    if any(layer.compute_dtype == "float16" for layer in all_layers(model)):
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    losses = keras.losses
    loss = losses.BinaryCrossentropy if n_outputs == 1 else losses.SparseCategoricalCrossentropy
    trainer.compile(
        optimizer, loss(from_logits=from_logits), jit_compile="auto" if allows_xla(model) else False
    )
    with progress_bar(label, recipe.epochs * len(batches), shown=bool(label)) as advance:
        report = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: advance(note=f"loss {float(logs['loss']):.3f}"),
            on_epoch_end=_stop_if_diverged,
        )
        trainer.fit(
            batches, epochs=recipe.epochs, shuffle=False, verbose=0, callbacks=[report, *callbacks]
        )


class DivergedError(ValueError):
    pass


def _stop_if_diverged(epoch: int, logs: dict[str, float]) -> None:
    if not np.isfinite(logs["loss"]):
        raise DivergedError(f"Training diverged in epoch {epoch + 1}. Lower the learning rate.")


class _Trainer(keras.Model):
    def __init__(self, network: keras.Model, adversarial_epsilon: float) -> None:
        super().__init__(autocast=False, name="trainer")
        self.network = network
        self.epsilon = adversarial_epsilon
        self.built = True

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return self.network(x, training=training)

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        # This comes first: it holds the penalties, which further calls would count again.
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if not self.epsilon:
            return loss
        slope = _gradient(lambda images: self.loss(y, self.network(images, training=False)), x)
        attack = ops.stop_gradient(x + self.epsilon * ops.sign(slope))
        attack_loss = self.loss(y, self.network(attack, training=training))
        return loss + (attack_loss - self.loss(y, y_pred)) / 2


def _gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Keras has no portable gradient with respect to an input."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(function)(x)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return tape.gradient(value, x)
