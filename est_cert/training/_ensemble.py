"""Training the members of a deep ensemble."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count, check_number
from est_cert._base.files import PathLike
from est_cert._keras._graph.layers import check_model, weights_digest
from est_cert._keras.seeding import seeded
from est_cert.methods import DeepEnsemble
from est_cert.training._fitter import Fitter
from est_cert.training._recipe import Recipe
from est_cert.training._task import ClassWeight, TaskData
from est_cert.training._templates import Template
from est_cert.training._trainer import DivergedError


def train_ensemble(
    factory: Callable[[], keras.Model] | keras.Model,
    x: Any,
    y: ArrayLike | None = None,
    *,
    n_members: int = 10,
    fresh: str | None = None,
    recipe: Recipe | None = None,
    validation_data: Any = None,
    class_weight: ClassWeight = None,
    min_accuracy: float | None = None,
    max_attempts: int = 3,
    checkpoint_dir: PathLike | None = None,
    from_logits: bool = False,
    seed: int | None = None,
    progress: bool = False,
) -> DeepEnsemble:
    """Train independent networks on the same data.

    From Lakshminarayanan et al., "Simple and Scalable Predictive Uncertainty Estimation using Deep
    Ensembles".

    Parameters
    ----------
    factory : callable or keras.Model
        A function that returns a new model, or a model to take as a template. A template's frozen
        layers keep their weights. The members share one copy of them, which runs once over the
        images unless something augments those.
    x : array of shape (N, ...), folder, tf.data.Dataset or keras.utils.PyDataset
        Training images, on the scale that the network takes. A folder has a subfolder for each
        class, and gives raw pixels at the model's size; so does an `est_cert.data.ImageSet`.
        Folders and data sets are streamed, and regrouped into the recipe's batches.
    y : array of shape (N,) or (N, K)
        The true classes, or each class's share, as from MixUp. Left out for a folder or a data set.
    n_members : int, default=10
        How many networks to train.
    fresh : {"trainable", "head"} or None, default=None
        Which of a template's layers start afresh in each member. With "head", the members differ
        in their last layer and their order of the images. None means "head" for a template that
        has been trained, and "trainable" for one that hasn't.
    recipe : Recipe or None, default=None
        None means ``Recipe()``.
    validation_data : (images, labels), folder, data set or None, default=None
        For the recipe's ``patience``. None then holds out a tenth of an array or a folder.
        It also serves ``min_accuracy``, which otherwise takes up to 2,048 training images.
    class_weight : dict, "balanced" or None, default=None
        How much each class's images count, by its number. This tilts the probabilities too.
    min_accuracy : float or None, default=None
        A member below it on ``validation_data`` is trained anew. None means 1/K + (1 - 1/K) / 9.
    max_attempts : int, default=3
        How many times in all a member may be trained before a ValueError.
    checkpoint_dir : folder or None, default=None
        Finished members and the latest epoch are kept there, and a call with the same data,
        network, recipe and seed resumes from them.
    from_logits : bool, default=False
        Whether the model gives logits.
    seed : int or None, default=None
        Repeats the initial weights, the order of the images and their augmentation.
    progress : bool, default=False
        Show progress on standard error.

    Returns
    -------
    DeepEnsemble

    Examples
    --------
    >>> template = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    >>> ensemble = train_ensemble(template, np.eye(4), [0, 1, 0, 1], n_members=2, min_accuracy=0)
    >>> len(ensemble.models)
    2
    """
    check_choice("fresh", fresh, (None, "trainable", "head"))
    if isinstance(factory, keras.Model):
        factory = Template(check_model(factory, "factory"), fresh).member
    elif fresh == "head":
        raise ValueError("fresh='head' applies to a template. Pass a model, and not a function.")
    data = TaskData(x, y, validation_data, class_weight, from_logits)
    trainer = MemberTrainer(
        factory,
        Fitter(data, recipe, checkpoint_dir, seed),
        None if min_accuracy is None else check_number("min_accuracy", min_accuracy, 0, 1),
        check_count("max_attempts", max_attempts),
    )
    members = [
        trainer.member(index, f"Training member {index + 1} of {n_members}" * progress)
        for index in range(check_count("n_members", n_members))
    ]
    return DeepEnsemble(members, from_logits=from_logits)


@dataclass
class MemberTrainer:
    factory: Callable[[], keras.Model]
    fitter: Fitter
    min_accuracy: float | None
    max_attempts: int
    starts: set[str] = field(default_factory=set)  # digests of the initial weights so far
    used_weights: dict[int, Any] = field(default_factory=dict)  # by id; held so that ids last

    def member(self, index: int, label: str) -> keras.Model:
        accuracies, needed, seed = [], 0.0, self.fitter.seed
        for attempt in range(self.max_attempts):
            attempt_seed = int(np.random.default_rng([seed, index, attempt]).integers(2**31))
            model = self._new_model(attempt_seed)
            try:
                self.fitter.fit(model, attempt_seed, label, is_member=True)
            except DivergedError:
                accuracies.append("diverged")
                continue
            chance = 1 / self.fitter.task_of(model).training.n_classes
            needed = chance + (1 - chance) / 9 if self.min_accuracy is None else self.min_accuracy
            if (accuracy := self.fitter.accuracy(model)) >= needed:
                return model
            accuracies.append(f"{accuracy:.3f}")
        minimum = f"the minimum accuracy of {needed:.3f}" if needed else "the minimum accuracy"
        raise ValueError(
            f"Ensemble member {index + 1} failed to reach {minimum} "
            f"in {self.max_attempts} attempts ({', '.join(accuracies)}). Train for longer, change "
            "the learning rate, or lower the minimum."
        )

    def _new_model(self, seed: int) -> keras.Model:
        with seeded(seed):
            model = check_model(self.factory(), "The factory's result")
        if any(id(weight) in self.used_weights for weight in model.trainable_weights):
            raise ValueError(
                "The factory's models share trainable layers, so training one would change the "
                "others. Make the layers inside the factory, or freeze the shared ones."
            )
        self.used_weights.update({id(weight): weight for weight in model.trainable_weights})
        if (start := weights_digest(model)) in self.starts:
            raise ValueError(
                "Two members start from identical weights. Remove the seeds from the model's "
                "initialisers, and don't reuse one initialiser object; pass `seed` here instead."
            )
        self.starts.add(start)
        return model
