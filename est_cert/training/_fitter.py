"""Fitting networks to a recipe, plainly or with SWAG's schedule and callback.

Those of one task share its frozen features, and one compiled step.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.files import PathLike, atomic_path, writable_folder
from est_cert._base.progress import progress_bar, say
from est_cert._base.saving import Saved, load, save
from est_cert._keras._graph.layers import all_layers, check_model, image_shape_of, weights_digest
from est_cert._keras._graph.sharing import (
    architecture_of,
    is_frozen,
    is_fully_described,
    is_same_trunk,
    learning_batch_norms,
    split_frozen,
    varies_in_training,
)
from est_cert._keras.seeding import resolve_seed
from est_cert.methods import SWAG, SWAGModel, SWAGPosterior, SWAGSchedule
from est_cert.training._examples import n_outputs_of, open_examples
from est_cert.training._recipe import Recipe
from est_cert.training._task import ClassWeight, Task, check_head, class_weights, held_out
from est_cert.training._trainer import Trainer, Values, assign, finite, values_of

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
            data = [part.digest for part in (task.training, task.validation) if part]
            lesson = [*data, task.class_weights.tolist(), task.from_logits]
            settings = (architecture_of(network), start, lesson, self.recipe, swag_settings)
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
