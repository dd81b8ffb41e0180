"""Fitting one network to a recipe, plainly or with SWAG's schedule and callback."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.files import PathLike
from est_cert._base.progress import say
from est_cert._keras._graph.frozen import learning_batch_norms
from est_cert._keras._graph.layers import check_model
from est_cert.methods import SWAG, SWAGModel, SWAGPosterior, SWAGSchedule
from est_cert.training._fitter import Fitter
from est_cert.training._recipe import Recipe
from est_cert.training._task import ClassWeight

_BATCH_NORM_ROWS = 2048
_SETTLED_RATIO, _SETTLED_GAP = 1.2, 0.03  # of a settled epoch's loss to the last; the gap in nats


def train(
    model: keras.Model,
    x: Any,
    y: ArrayLike | None = None,
    *,
    recipe: Recipe | None = None,
    validation_data: Any = None,
    class_weight: ClassWeight = None,
    checkpoint_dir: PathLike | None = None,
    from_logits: bool = False,
    seed: int | None = None,
    progress: bool = False,
) -> keras.Model:
    """Train ``model`` in place on cross-entropy, and return it. It need not be compiled.

    A frozen backbone runs once over the images, unless something augments them.

    Parameters
    ----------
    model : keras.Model
        With one image input.
    x : array of shape (N, ...), folder, tf.data.Dataset or keras.utils.PyDataset
        Training images, on the scale that the network takes. A folder has a subfolder for each
        class, and gives raw pixels at the model's size; so does an `est_cert.data.ImageSet`.
        Folders and data sets are streamed, and regrouped into the recipe's batches.
    y : array of shape (N,) or (N, K)
        The true classes, or each class's share, as from MixUp. Left out for a folder or a data set.
    recipe : Recipe or None, default=None
        None means ``Recipe()``.
    validation_data : (images, labels), folder, data set or None, default=None
        For the recipe's ``patience``. None then holds out a tenth of an array or a folder.
    class_weight : dict, "balanced" or None, default=None
        How much each class's images count, by its number. This tilts the probabilities too.
    checkpoint_dir : folder or None, default=None
        Each epoch is saved there, and the same call resumes from the last one.
    from_logits : bool, default=False
        Whether the model gives logits. A model that shows otherwise is refused.
    seed : int or None, default=None
        Repeats the order of the images and their augmentation.
    progress : bool, default=False
        Show a bar on standard error.

    Returns
    -------
    keras.Model
        ``model`` itself. Its ``history`` holds each epoch's losses, as after Keras's ``fit``.

    Examples
    --------
    >>> from est_cert.data import load_splits
    >>> from est_cert.networks import mlp
    >>> x, y = load_splits("digits").train
    >>> train(mlp((8, 8, 1), 10), x, y, recipe=Recipe(epochs=1), seed=0).output_shape
    (None, 10)
    """
    recipe = recipe or Recipe()
    fitter = Fitter(x, y, recipe, validation_data, class_weight, checkpoint_dir, from_logits, seed)
    network = check_model(model)
    fitter.fit(network, fitter.seed, "Training" * progress, swag=None, is_member=False)
    model.history = network.history
    return model


def train_swag(
    model: keras.Model,
    x: Any,
    y: ArrayLike | None = None,
    *,
    recipe: Recipe | None = None,
    start_epoch: int | None = None,
    swag_rate: float | None = None,
    keep_descent: bool = False,
    rank: int = 20,
    n_samples: int = 30,
    validation_data: Any = None,
    class_weight: ClassWeight = None,
    checkpoint_dir: PathLike | None = None,
    from_logits: bool = False,
    seed: int | None = None,
    progress: bool = False,
) -> SWAGModel:
    """Train ``model`` in place, and return the predictor for its SWAG posterior.

    `SWAGSchedule` replaces the recipe's schedule. Its ``patience`` watches the epochs before
    ``start_epoch``, and the snapshots then start from the best of them. Batch norm is refreshed on
    up to 2,048 random training images.

    From Maddox et al., "A Simple Baseline for Bayesian Uncertainty in Deep Learning".

    Parameters
    ----------
    model : keras.Model
        With one image input.
    x, y, recipe, validation_data, class_weight, checkpoint_dir, from_logits, progress : various
        As in `train`.
    start_epoch : int or None, default=None
        The epoch of the first snapshot, counting from 0. None means half of the epochs.
    swag_rate : float or None, default=None
        The rate while snapshots are taken. None means the recipe's learning rate.
    keep_descent : bool, default=False
        Keep the snapshots from while the training loss still fell, as Maddox et al. do. Samples
        from those are half trained, so by default they are left out.
    rank : int, default=20
        How many of the latest deviations from the mean to keep.
    n_samples : int, default=30
        How many versions of the network are averaged.
    seed : int or None, default=None
        Repeats the order of the images, their augmentation, and the sampled weights.

    Returns
    -------
    SWAGModel

    Examples
    --------
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    >>> swag = train_swag(model, np.eye(4), [0, 1, 0, 1], recipe=Recipe(epochs=4))
    >>> swag.posterior.n_snapshots
    2
    """
    recipe = recipe or Recipe()
    swag = SWAG(start_epoch=recipe.epochs // 2 if start_epoch is None else start_epoch, rank=rank)
    if recipe.epochs < swag.start_epoch + 2:
        raise ValueError(
            f"SWAG needs at least 2 snapshots. Starting at epoch {swag.start_epoch}, that takes "
            f"{swag.start_epoch + 2} epochs; got {recipe.epochs}."
        )
    rates = (recipe.learning_rate, recipe.learning_rate if swag_rate is None else swag_rate)
    fitter = Fitter(x, y, recipe, validation_data, class_weight, checkpoint_dir, from_logits, seed)
    fitter.schedule_for = lambda n_steps: SWAGSchedule(
        *rates, start_epoch=swag.start_epoch, steps_per_epoch=n_steps
    )
    model, seed = check_model(model), fitter.seed
    fitter.fit(model, seed, "Training SWAG" * progress, swag, is_member=False)
    images = None
    if learning_batch_norms(model):
        examples = fitter.task_of(model).training
        sizes = [n_rows := min(examples.n_rows, _BATCH_NORM_ROWS), examples.n_rows - n_rows]
        images = next(examples.shuffled(sizes, np.random.default_rng(seed)))[0]
    losses = model.history.history["loss"][-swag.n_snapshots :]
    posterior = swag.posterior if keep_descent else _settled_posterior(swag, losses)
    sampling: dict[str, Any] = {"n_samples": n_samples, "seed": seed, "from_logits": from_logits}
    return SWAGModel(model, posterior, batch_norm_data=images, **sampling)


def _settled_posterior(swag: SWAG, losses: list[float]) -> SWAGPosterior:
    """From the snapshots since the training loss first came near its last value."""
    n_early = int(np.argmax(np.array(losses) <= _SETTLED_RATIO * losses[-1] + _SETTLED_GAP))
    if not n_early:
        return swag.posterior
    n_settled = len(losses) - n_early
    swag.keep_latest(min(max(n_settled, 2), swag.rank))
    posterior, kept = swag.posterior, f"keeps only its last {swag.n_snapshots} snapshots"
    if n_settled == 1:  # the one before is half trained too, so it gives only the spread
        posterior = replace(posterior, mean=posterior.mean + posterior.deviations[-1])
        kept = "is centred on the last weights"
    say(
        f"The loss still fell from {losses[0]:.2f} to {losses[-1]:.2f}, so SWAG {kept}. With more "
        "epochs it could average more."
    )
    return posterior
