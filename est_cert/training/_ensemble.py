"""Training the members of a deep ensemble, from a factory or from a template."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count, check_number
from est_cert._base.files import PathLike
from est_cert._base.progress import say
from est_cert._keras._graph.layers import (
    all_layers,
    check_model,
    copy_weights,
    has_graph,
    own_weights,
    weights_digest,
)
from est_cert._keras._graph.sharing import is_frozen
from est_cert._keras.seeding import seeded
from est_cert.methods import DeepEnsemble
from est_cert.training._fitter import Fitter
from est_cert.training._recipe import Recipe
from est_cert.training._task import ClassWeight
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
    x, y, recipe, class_weight, from_logits, progress : various
        As in `train`.
    n_members : int, default=10
        How many networks to train.
    fresh : {"trainable", "head"} or None, default=None
        Which of a template's layers start afresh in each member. With "head", the members differ
        in their last layer and their order of the images. None means "head" for a template that
        has been trained, and "trainable" for one that hasn't.
    validation_data : (images, labels), folder, data set or None, default=None
        For the recipe's ``patience``. None then holds out a tenth of an array or a folder.
        It also serves ``min_accuracy``, which otherwise takes up to 2,048 training images.
    min_accuracy : float or None, default=None
        A member below it on ``validation_data`` is trained anew. None means 1/K + (1 - 1/K) / 9.
    max_attempts : int, default=3
        How many times in all a member may be trained before a ValueError.
    checkpoint_dir : folder or None, default=None
        Finished members and the latest epoch are kept there, and a call with the same data,
        network, recipe and seed resumes from them.
    seed : int or None, default=None
        Repeats the initial weights, the order of the images and their augmentation.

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
    if min_accuracy is not None:
        check_number("min_accuracy", min_accuracy, 0, 1)
    check_count("max_attempts", max_attempts)
    recipe = recipe or Recipe()
    fitter = Fitter(x, y, recipe, validation_data, class_weight, checkpoint_dir, from_logits, seed)
    tried: dict[str, keras.Model] = {}  # by the digest of their first weights

    def member(index: int) -> keras.Model:
        label, failures, needed = f"Training member {index + 1} of {n_members}", [], 0.0
        for attempt in range(max_attempts):
            own_seed = int(np.random.default_rng([fitter.seed, index, attempt]).integers(2**31))
            model = _new_model(factory, own_seed, tried)
            chance = 1 / fitter.task_of(model).training.n_classes
            needed = chance + (1 - chance) / 9 if min_accuracy is None else min_accuracy
            try:
                fitter.fit(model, own_seed, label * progress, swag=None, is_member=True)
            except DivergedError:
                failures.append("diverged")
                continue
            if (accuracy := fitter.accuracy(model)) >= needed:
                return model
            failures.append(f"{accuracy:.3f}")
        raise ValueError(
            f"Ensemble member {index + 1} failed to reach the minimum accuracy of {needed:.3f} "
            f"in {max_attempts} attempts ({', '.join(failures)}). Train for longer, change "
            "the learning rate, or lower the minimum."
        )

    members = map(member, range(check_count("n_members", n_members)))
    return DeepEnsemble(members, from_logits=from_logits)


def _new_model(
    factory: Callable[[], keras.Model], seed: int, tried: dict[str, keras.Model]
) -> keras.Model:
    with seeded(seed):
        model = check_model(factory(), "The factory's result")
    used = {id(weight) for other in tried.values() for weight in other.trainable_weights}
    if used.intersection(map(id, model.trainable_weights)):
        raise ValueError(
            "The factory's models share trainable layers, so training one would change the "
            "others. Make the layers inside the factory, or freeze the shared ones."
        )
    if tried.setdefault(weights_digest(model), model) is not model:
        raise ValueError(
            "Two members start from identical weights. Remove the seeds from the model's "
            "initialisers, and don't reuse one initialiser object; pass `seed` here instead."
        )
    return model


class Template:
    """Makes new members from one model. ``fresh`` is as in `train_ensemble`."""

    def __init__(self, model: keras.Model, fresh: str | None) -> None:
        self.model, self.fresh = model, fresh
        self._first: keras.Model | None = None
        self._learners = [p for p in all_layers(model) if own_weights(p) and not is_frozen(p)]
        heads = [part for part in self._learners if hasattr(part, "kernel")]
        if fresh == "head" and not heads:
            raise ValueError("fresh='head' needs a trainable dense or convolutional layer.")
        self._head = heads[-1] if heads else None

    def member(self) -> keras.Model:
        """The members share one copy of the frozen layers, so those can run once for them all."""
        clone = _clone(self._first or self.model, share=self._first is not None)
        shared = set(map(id, all_layers(self._first))) if self._first else set()
        pairs = list(zip(all_layers(self.model), all_layers(clone), strict=True))
        self.fresh = self.fresh or self._suited_fresh(pairs)
        for original, copy in pairs:
            if id(copy) in shared:
                continue
            if is_frozen(original):
                copy_weights(original, copy)  # Keras's clone starts these anew too
                copy.trainable = original.trainable
                continue
            is_kept = self.fresh == "head" and original is not self._head
            is_norm = isinstance(original, keras.layers.BatchNormalization)
            for old, new in zip(own_weights(original), own_weights(copy), strict=True):
                if is_kept or not (old.trainable or is_norm):  # as the kernel under LoRA
                    new.assign(old.numpy())
        self._first = self._first or clone
        return clone

    def _suited_fresh(self, pairs: list[tuple[keras.Layer, keras.Layer]]) -> str:
        """Keep whatever has been learnt, and else start afresh, which varies the members most."""
        body = [part for part in self._learners if part is not self._head]
        if not body:
            return "trainable"
        if self._head is not None and any(
            _has_left_its_start(old, new)
            for original, copy in pairs
            if not is_frozen(original)
            for old, new in zip(own_weights(original), own_weights(copy), strict=True)
        ):
            say("The template has been trained, so each member keeps all but its last layer.")
            return "head"
        drawn = [part for part in body if hasattr(part, "kernel_initializer")]
        if all(map(_is_as_first_drawn, drawn or self._learners)):
            return "trainable"
        raise ValueError(
            "The template's weights don't show whether it has been trained. Pass fresh='head' to "
            "keep all but its last layer, or fresh='trainable' to start afresh."
        )


def _clone(model: keras.Model, share: bool) -> keras.Model:
    def new_unless_frozen(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer) or is_frozen(layer):
            return layer
        is_plain = has_graph(layer) and type(layer).__module__.startswith("keras.")
        return _clone(layer, share) if is_plain else type(layer).from_config(layer.get_config())

    if share and has_graph(model) and any(map(is_frozen, all_layers(model))):
        return keras.models.clone_model(model, clone_function=new_unless_frozen)
    clone = keras.models.clone_model(model)
    if not clone.built:
        clone.build_from_config(model.get_build_config())
    return clone


def _has_left_its_start(old: keras.Variable, new: keras.Variable) -> bool:
    """Biases and batch norm start from a constant, which gives training away."""
    start = new.numpy()
    return start.size > 1 and not np.ptp(start) and not np.array_equal(old.numpy(), start)


def _is_as_first_drawn(layer: keras.Layer) -> bool:
    """An initialiser repeats its draw, until a file loses its seed."""
    if not (hasattr(layer, "kernel_initializer") and hasattr(layer, "kernel")):
        return False
    return np.allclose(layer.kernel_initializer(tuple(layer.kernel.shape)), layer.kernel)
