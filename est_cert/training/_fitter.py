"""Fitting networks to one task. They share its frozen features, and one compiled step."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.files import PathLike, atomic_path, writable_folder
from est_cert._base.progress import progress_bar
from est_cert._base.saving import Saved, load, save
from est_cert._keras._graph.architecture import architecture_of, is_fully_described
from est_cert._keras._graph.frozen import is_frozen, is_same_trunk, split_frozen, varies_in_training
from est_cert._keras._graph.layers import all_layers, image_shape_of, weights_digest
from est_cert._keras.seeding import resolve_seed
from est_cert.methods import SWAG
from est_cert.training._examples import n_outputs_of, open_examples
from est_cert.training._recipe import Recipe
from est_cert.training._task import ClassWeight, Task, check_head, class_weights, held_out
from est_cert.training._trainer import Trainer, Values, assign, finite, values_of


@dataclass
class Progress(Saved):
    """How far one network's training has come. Saved, it is the checkpoint."""

    key = "training_progress"

    epoch: int = 0  # the next to run
    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    latest: Values = field(default_factory=list)  # the network's variables, then the optimizer's
    best: Values = field(default_factory=list)  # the network's, at the lowest validation loss
    swag: Values = field(default_factory=list)


@dataclass
class Fitter:
    """Its fields are the arguments of `train`. What the images are depends on the model."""

    x: Any
    y: Any
    recipe: Recipe
    validation_data: Any
    class_weight: ClassWeight
    checkpoint_dir: PathLike | None
    from_logits: bool
    given_seed: int | None

    def __post_init__(self) -> None:
        self.seed = _lasting_seed(self.checkpoint_dir, self.given_seed)
        self.schedule_for: Callable[[int], Any] = self.recipe.make_schedule
        self._tasks: dict[str, Task] = {}
        self._on_features: tuple[keras.Model, Task | None] | None = None
        self._trainer: tuple[object, Trainer] | None = None

    def fit(
        self, model: keras.Model, seed: int, label: str, swag: SWAG | None, is_member: bool
    ) -> None:
        """With an empty ``label``, no bar is shown. A member's checkpoint outlasts its training."""
        if not model.trainable_weights:
            raise ValueError(f"The model {model.name!r} has no trainable weights.")
        if self.validation_data is not None and not (self.recipe.patience or is_member):
            raise ValueError("validation_data serves early stopping: give the recipe a patience.")
        network, task, trainer = self._prepared(model, bool(label))
        path = None
        if self.checkpoint_dir is not None:
            # A lone model's first weights don't count: its maker may not have seeded them.
            start = weights_digest(network) if is_member else _frozen_digest(network)
            swag_settings = swag and (swag.start_epoch, swag.rank, trainer.schedule.get_config())
            settings = (architecture_of(network), start, task.digests, self.recipe, swag_settings)
            name = hashlib.sha256(repr((settings, seed)).encode()).hexdigest()[:20]
            path = Path(self.checkpoint_dir, f"{name}.checkpoint")
        with trainer.standing_in_for(network):
            trainer.start(task, seed)
            progress = self._run(trainer, task, label, swag, path)
        if path and not is_member:
            path.unlink()
        model.history = keras.callbacks.History()
        model.history.history = {"loss": progress.losses}
        if progress.validation_losses:
            model.history.history["val_loss"] = progress.validation_losses

    def accuracy(self, model: keras.Model) -> float:
        """On the validation images, or else on some of the training images."""
        network, task, trainer = self._prepared(model, False)
        with trainer.standing_in_for(network):
            return task.judge(trainer.inference)[1]

    def task_of(self, model: keras.Model) -> Task:
        shapes = image_shape_of(model) and (model.input_shape, model.output_shape)
        if (key := repr(shapes)) in self._tasks:
            return self._tasks[key]
        training, validation = open_examples(self.x, self.y, model), None
        if (given := self.validation_data) is not None:
            pair = given if isinstance(given, tuple | list) else (given, None)
            if len(pair) != 2:
                raise ValueError("validation_data must be (x, y), a folder or a data set.")
            validation = open_examples(pair[0], pair[1], model, training.class_names)
        elif self.recipe.patience:
            training, validation = held_out(training, self.seed)
        weights = class_weights(self.class_weight, training.counts)
        n_outputs = n_outputs_of(model, training.first)
        self._tasks[key] = task = Task(training, validation, weights, n_outputs, self.from_logits)
        check_head(model, task)
        return task

    def _prepared(self, model: keras.Model, progress: bool) -> tuple[keras.Model, Task, Trainer]:
        """What has to be trained: the model on the images, or only its head on their features."""
        network, task, recipe = model, self.task_of(model), self.recipe
        augments = recipe.flip or recipe.shift or recipe.adversarial_epsilon
        if not augments and (split := split_frozen(model)):
            if not (self._on_features and is_same_trunk(self._on_features[0], split.trunk)):
                varies = varies_in_training(split.trunk, task.training.first)
                is_fixed = not varies and task.training.is_fixed
                kept = task.on_features_of(split.trunk, progress) if is_fixed else None
                self._on_features = split.trunk, kept
            if self._on_features[1]:
                network, task = split.head, self._on_features[1]
        key = architecture_of(network) if is_fully_described(network) else network
        if self._trainer is None or self._trainer[0] != key:
            self._trainer = key, Trainer(network, task, recipe, self.schedule_for)
        return network, task, self._trainer[1]

    def _run(
        self, trainer: Trainer, task: Task, label: str, swag: SWAG | None, path: Path | None
    ) -> Progress:
        recipe, weights, n_steps = self.recipe, trainer.network.variables, trainer.n_steps
        progress = load(path) if path and path.exists() else Progress()
        assign(trainer.variables, progress.latest)
        if swag:
            swag.set_model(trainer.network)
            if progress.swag:
                swag._restore(progress.swag)
        # For SWAG, stopping early ends the approach, and the snapshots start from its best epoch.
        watched_until = swag.start_epoch if swag else recipe.epochs
        with progress_bar(label, recipe.epochs * n_steps, shown=bool(label)) as advance:
            if progress.epoch:
                advance(progress.epoch * n_steps, note="resumed")
            while (epoch := progress.epoch) < recipe.epochs:
                progress.losses.append(trainer.run_epoch(epoch, advance))
                progress.epoch += 1
                if recipe.patience and task.validation and epoch < watched_until:
                    losses = progress.validation_losses
                    losses.append(finite(task.judge(trainer.inference)[0], epoch))
                    if not (since_best := len(losses) - 1 - np.argmin(losses)):
                        progress.best = values_of(weights)
                    if since_best >= recipe.patience:
                        advance((watched_until - progress.epoch) * n_steps, note="stopped early")
                        progress.epoch = watched_until
                    if progress.epoch == watched_until:
                        assign(weights, progress.best)
                        progress.best = []
                if swag:
                    swag.on_epoch_end(epoch)
                if path:
                    is_done = progress.epoch == recipe.epochs
                    progress.latest = values_of(weights if is_done else trainer.variables)
                    progress.swag = swag._state() if swag else []
                    save(path, progress)
        return progress


def _frozen_digest(model: keras.Model) -> list[str]:
    layers = (part for part in all_layers(model) if not isinstance(part, keras.Model))
    return [weights_digest(layer) for layer in layers if is_frozen(layer)]


def _lasting_seed(checkpoint_dir: PathLike | None, seed: int | None) -> int:
    """An unseeded run must draw the same seed when it resumes."""
    if checkpoint_dir is None:
        return resolve_seed(seed)
    record = writable_folder(checkpoint_dir) / "seed.txt"
    if seed is None and not record.exists():
        with atomic_path(record) as draft:
            draft.write_text(str(resolve_seed(None)))
    return int(record.read_text()) if seed is None else resolve_seed(seed)
