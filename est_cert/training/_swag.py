"""Training with SWAG's schedule and callback, in one call."""

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._keras.seeding import resolve_seed
from est_cert.methods import SWAG, SWAGModel, SWAGSchedule
from est_cert.training._fit import fit
from est_cert.training._recipe import Recipe

_BATCH_NORM_ROWS = 2048


def train_swag(
    model: keras.Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    recipe: Recipe | None = None,
    start_epoch: int | None = None,
    swag_rate: float | None = None,
    rank: int = 20,
    n_samples: int = 30,
    from_logits: bool = False,
    seed: int | None = None,
    progress: bool = False,
) -> SWAGModel:
    """Train ``model`` in place, and return the predictor for its SWAG posterior.

    `SWAGSchedule` replaces the recipe's schedule. Batch norm is refreshed on up to 2,048 random
    training images. From Maddox et al., "A Simple Baseline for Bayesian Uncertainty in Deep
    Learning".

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
    start_epoch : int or None, default=None
        The epoch of the first snapshot, counting from 0. None means half of the epochs.
    swag_rate : float or None, default=None
        The rate while snapshots are taken. None means the recipe's learning rate.
    rank : int, default=20
        How many of the latest deviations from the mean to keep.
    n_samples : int, default=30
        How many versions of the network are averaged.
    from_logits : bool, default=False
        Whether the model gives logits.
    seed : int or None, default=None
        Repeats the order of the images, their augmentation, and the sampled weights.
    progress : bool, default=False
        Show progress on standard error.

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
    recipe, seed = recipe or Recipe(), resolve_seed(seed)
    swag = SWAG(start_epoch=recipe.epochs // 2 if start_epoch is None else start_epoch, rank=rank)
    if recipe.epochs < swag.start_epoch + 2:
        raise ValueError(
            f"SWAG needs at least 2 snapshots. Starting at epoch {swag.start_epoch}, that takes "
            f"{swag.start_epoch + 2} epochs; got {recipe.epochs}."
        )
    rates = (recipe.learning_rate, recipe.learning_rate if swag_rate is None else swag_rate)

    def schedule_for(steps: int) -> SWAGSchedule:
        return SWAGSchedule(*rates, start_epoch=swag.start_epoch, steps_per_epoch=steps)

    fit(model, x, y, recipe, schedule_for, from_logits, seed, "Training SWAG" * progress, [swag])
    images = np.asarray(x)
    rows = np.random.default_rng(seed).permutation(len(images))[:_BATCH_NORM_ROWS]
    return SWAGModel(
        model,
        swag.posterior,
        n_samples=n_samples,
        batch_norm_data=images[rows],
        seed=seed,
        from_logits=from_logits,
    )
