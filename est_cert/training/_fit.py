"""Fitting one network to a recipe."""

from typing import Any

import keras
from numpy.typing import ArrayLike

from est_cert._base.files import PathLike
from est_cert._keras._graph.layers import check_model
from est_cert.training._fitter import Fitter
from est_cert.training._recipe import Recipe
from est_cert.training._task import ClassWeight, TaskData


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
        Whether the model gives logits.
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
    data = TaskData(x, y, validation_data, class_weight, from_logits)
    fitter = Fitter(data, recipe, checkpoint_dir, seed)
    fitter.fit(network := check_model(model), fitter.seed, "Training" * progress)
    model.history = network.history
    return model
