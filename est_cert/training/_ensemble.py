"""Training the members of a deep ensemble."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_count, check_number
from est_cert._base.files import PathLike, atomic_path, writable_folder
from est_cert._base.inputs import as_numbers, check_labels
from est_cert._base.outputs import Outputs
from est_cert._keras.graph import all_layers, check_model, copy_weights, weights_digest
from est_cert._keras.inference import Inference
from est_cert._keras.seeding import resolve_seed, seeded
from est_cert.methods import DeepEnsemble
from est_cert.training._fit import DivergedError, fit
from est_cert.training._recipe import Recipe

_FALLBACK_VALIDATION_ROWS = 2048

Labelled = tuple[ArrayLike, ArrayLike]


def train_ensemble(
    factory: Callable[[], keras.Model] | keras.Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_members: int = 10,
    recipe: Recipe | None = None,
    validation_data: Labelled | None = None,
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
        A function that returns a new model, or a model to take as a template. A template's
        trainable layers start afresh in each member. Its frozen ones, such as a pretrained
        backbone, keep their weights.
    x : array of shape (N, ...)
        Training images, on the scale that the network takes.
    y : array of shape (N,), or one-hot
        The true classes.
    n_members : int, default=10
        How many networks to train.
    recipe : Recipe or None, default=None
        None means ``Recipe()``.
    validation_data : (images, labels) or None, default=None
        For ``min_accuracy``. None takes up to 2,048 of the training images.
    min_accuracy : float or None, default=None
        A member below it on ``validation_data`` is trained anew. None means 1/K + (1 - 1/K) / 9.
    max_attempts : int, default=3
        How many times in all a member may be trained before a ValueError.
    checkpoint_dir : folder or None, default=None
        Finished members are kept there, and a call with the same data, network, recipe and seed
        reuses them.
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
    seed = resolve_seed(seed) if checkpoint_dir is None else _remembered_seed(checkpoint_dir, seed)
    trainer = MemberTrainer(
        factory,
        (x, y),
        recipe or Recipe(),
        validation_data,
        None if min_accuracy is None else check_number("min_accuracy", min_accuracy, 0, 1),
        check_count("max_attempts", max_attempts),
        None if checkpoint_dir is None else Path(checkpoint_dir),
        from_logits,
    )
    members = [
        trainer.member(seed, index, f"Training member {index + 1} of {n_members}" * progress)
        for index in range(check_count("n_members", n_members))
    ]
    return DeepEnsemble(members, from_logits=from_logits)


def _remembered_seed(folder: PathLike, seed: int | None) -> int:
    """An unseeded run must draw the same seed when it resumes."""
    record = writable_folder(folder) / "seed.txt"
    if seed is None and not record.exists():
        with atomic_path(record) as draft:
            draft.write_text(str(resolve_seed(None)))
    return int(record.read_text()) if seed is None else resolve_seed(seed)


@dataclass
class MemberTrainer:
    factory: Callable[[], keras.Model] | keras.Model
    data: Labelled
    recipe: Recipe
    validation_data: Labelled | None = None
    min_accuracy: float | None = None
    max_attempts: int = 3
    checkpoint_dir: Path | None = None
    from_logits: bool = False
    starts: set[str] = field(default_factory=set)  # digests of the initial weights so far
    used_weights: dict[int, Any] = field(default_factory=dict)  # by id; held so that ids last

    def member(self, seed: int, index: int, label: str = "") -> keras.Model:
        accuracies, needed = [], 0.0
        for attempt in range(self.max_attempts):
            attempt_seed = int(np.random.default_rng([seed, index, attempt]).integers(2**31))
            model = self._new_model(attempt_seed)
            try:
                self._train_or_restore(model, attempt_seed, label)
            except DivergedError:
                accuracies.append("diverged")
                continue
            accuracy, needed = self._accuracy_and_minimum(model)
            if accuracy >= needed:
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
            if isinstance(self.factory, keras.Model):
                model = _fresh_clone(check_model(self.factory, "factory"))
            else:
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

    def _train_or_restore(self, model: keras.Model, seed: int, label: str) -> None:
        checkpoint = self.checkpoint_dir and self.checkpoint_dir / self._file_name(model, seed)
        if checkpoint and checkpoint.exists():
            model.load_weights(checkpoint)
            return
        recipe = self.recipe
        fit(model, *self.data, recipe, recipe.make_schedule, self.from_logits, seed, label)
        if checkpoint:
            with atomic_path(checkpoint) as draft:
                model.save_weights(draft)

    def _file_name(self, model: keras.Model, seed: int) -> str:
        """Made from all that the trained weights depend on, so a stale file is never reused."""
        layer_settings = [
            (type(layer).__name__, _plain_settings(layer)) for layer in all_layers(model)
        ]
        settings = (weights_digest(model), layer_settings, self.recipe, self.from_logits, seed)
        digest = hashlib.sha256(repr(settings).encode())
        for part in self.data:
            digest.update(np.ascontiguousarray(part).data)
        return f"member-{digest.hexdigest()[:20]}.weights.h5"

    def _accuracy_and_minimum(self, model: keras.Model) -> tuple[float, float]:
        images, labels = (np.asarray(part) for part in self.validation_data or self.data)
        if self.validation_data is None:
            stride = -(-len(images) // _FALLBACK_VALIDATION_ROWS)
            images, labels = images[::stride], labels[::stride]
        scores = Inference([model]).run(as_numbers(images, "validation_data"), 64)
        outputs = Outputs.read(
            scores, self.from_logits or scores.shape[1] > 1, "The model's output"
        )
        accuracy = np.mean(outputs.top == check_labels(labels, outputs.values.shape, "The labels"))
        chance = 1 / outputs.n_classes
        default = chance + (1 - chance) / 9
        return float(accuracy), default if self.min_accuracy is None else self.min_accuracy


def _plain_settings(layer: keras.Layer) -> Any:
    """A layer's configuration, less the names and ids that differ from run to run."""

    def without_names(value: Any) -> Any:
        if isinstance(value, dict):
            kept = sorted(value.keys() - {"name", "shared_object_id"})
            return [(key, without_names(value[key])) for key in kept]
        return [without_names(item) for item in value] if isinstance(value, list) else value

    return None if isinstance(layer, keras.Model) else without_names(layer.get_config())


def _fresh_clone(template: keras.Model) -> keras.Model:
    """Keras's clone also re-randomises frozen layers and resets Normalization; undo that."""
    clone = keras.models.clone_model(template)
    if not clone.built:
        clone.build_from_config(template.get_build_config())
    for original, copy in zip(all_layers(template), all_layers(clone), strict=True):
        if original.weights and not original.trainable_weights:
            copy_weights(original, copy)
            copy.trainable = original.trainable
    return clone
