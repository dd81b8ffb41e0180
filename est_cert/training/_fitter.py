"""Fitting networks to one task. They share its frozen features, and one compiled step."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from est_cert._base.files import PathLike
from est_cert._base.progress import progress_bar
from est_cert._keras._graph.architecture import architecture_of, is_fully_described
from est_cert._keras._graph.layers import all_layers, image_shape_of, weights_digest
from est_cert._keras.frozen import is_same_trunk, split_frozen, varies_in_training
from est_cert.methods import SWAG
from est_cert.training._feed import Feed, batch_sizes
from est_cert.training._progress import Progress, lasting_seed
from est_cert.training._recipe import Recipe
from est_cert.training._task import Task, TaskData
from est_cert.training._trainer import Trainer, assign, finite, values_of


class Fitter:
    def __init__(
        self,
        data: TaskData,
        recipe: Recipe | None,
        checkpoint_dir: PathLike | None,
        seed: int | None,
        schedule_for: Callable[[int], Any] | None = None,  # from the steps in an epoch
    ) -> None:
        self.data, self.recipe, self.checkpoint_dir = data, recipe or Recipe(), checkpoint_dir
        self.seed = lasting_seed(checkpoint_dir, seed)
        self.schedule_for = schedule_for or self.recipe.make_schedule
        self._tasks: dict[str, Task] = {}
        self._on_features: tuple[keras.Model, Task | None] | None = None
        self._trainer: tuple[object, Trainer] | None = None

    def fit(
        self,
        model: keras.Model,
        seed: int,
        label: str,
        swag: SWAG | None = None,
        is_member: bool = False,
    ) -> None:
        """With an empty ``label``, no bar is shown. A member's checkpoint outlasts its training."""
        if not model.trainable_weights:
            raise ValueError(f"The model {model.name!r} has no trainable weights.")
        if self.data.validation_data is not None and not (self.recipe.patience or is_member):
            raise ValueError(
                "validation_data serves early stopping, so give the recipe a patience."
            )
        network, task, trainer = self._prepared(model, bool(label))
        path = None
        if self.checkpoint_dir is not None:
            # A lone model's first weights don't count: its maker may not have seeded them.
            start = weights_digest(network) if is_member else _frozen_digest(network)
            swag_settings = swag and (swag.start_epoch, swag.rank, trainer.schedule.get_config())
            settings = (architecture_of(network), start, task.digests, self.recipe, swag_settings)
            name = hashlib.sha256(repr((settings, seed)).encode()).hexdigest()[:20]
            path = Path(self.checkpoint_dir, f"{name}.npz")
        with trainer.standing_in_for(network):
            progress = self._run(trainer, task, seed, label, swag, path)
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
        if (key := repr(shapes)) not in self._tasks:
            self._tasks[key] = self.data.open(model, self.seed if self.recipe.patience else None)
        return self._tasks[key]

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
            n_steps = len(batch_sizes(task.training.n_rows, recipe.batch_size))
            schedule = self.schedule_for(n_steps)
            n_values = task.training.first[0].size
            self._trainer = key, Trainer(network, recipe, schedule, task.loss, n_values)
        return network, task, self._trainer[1]

    def _run(
        self,
        trainer: Trainer,
        task: Task,
        seed: int,
        label: str,
        swag: SWAG | None,
        path: Path | None,
    ) -> Progress:
        recipe, weights = self.recipe, trainer.network.variables
        trainer.reset_optimizer()
        progress = Progress.read(path) if path and path.exists() else Progress()
        assign(trainer.variables, progress.latest)
        if swag:
            swag.set_model(trainer.network)
            if progress.swag:
                swag._restore(progress.swag)
        # For SWAG, stopping early ends the approach, and the snapshots start from its best epoch.
        watched_until = swag.start_epoch if swag else recipe.epochs
        feed = Feed(task, recipe, seed)
        n_steps = len(feed.sizes)
        with progress_bar(label, recipe.epochs * n_steps, shown=bool(label)) as advance:
            if progress.epoch:
                advance(progress.epoch * n_steps, note="resumed")
            while (epoch := progress.epoch) < recipe.epochs:
                progress.losses.append(trainer.run_epoch(feed, epoch, advance))
                progress.epoch += 1
                if recipe.patience and task.validation and epoch < watched_until:
                    loss = task.judge(trainer.inference)[0]
                    progress.validation_losses.append(finite(loss, epoch))
                    if not progress.epochs_since_best:
                        progress.best = values_of(weights)
                    if progress.epochs_since_best >= recipe.patience:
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
                    progress.write(path)
        return progress


def _frozen_digest(model: keras.Model) -> list[str]:
    frozen = (part for part in all_layers(model) if part.weights and not part.trainable_weights)
    return [weights_digest(part) for part in frozen if not isinstance(part, keras.Model)]
