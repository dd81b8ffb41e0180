"""The compiled training step, which every network of one architecture can use, and its batches.

They are shuffled and augmented by a seed, and depend on nothing global.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from est_cert._base.progress import Advance
from est_cert._keras._graph.layers import all_layers, allows_xla
from est_cert._keras._graph.sharing import learning_batch_norms
from est_cert._keras._running.inference import Inference, Tensor
from est_cert._keras.device import device_name, is_out_of_memory, n_replicas, rounded_up
from est_cert.networks import fast_on_cpu
from est_cert.training._examples import Batch
from est_cert.training._recipe import Recipe
from est_cert.training._task import Task

_STEPS_AT_ONCE = 32
# Ctrl-C waits for the steps that run at once, so on a CPU only light ones do.
_LIGHT_STEP = 2**36  # weights, times pixels in a batch
_FEWEST_FOR_BATCH_NORM = 4  # images in a part of a batch
# Lifts gradients that float16 would round to 0. Keras's 2**15 overflows, and skips the first steps.
_LOSS_SCALE = 2.0**10
_BLOCK_VALUES = 2**21  # pixels that Python hands to tf.data at once

Values = list[np.ndarray]


class DivergedError(ValueError):
    pass


class Trainer:
    """Compiles a wrapper of ``network``, so that the user's model keeps its optimizer and loss."""

    def __init__(
        self, network: keras.Model, task: Task, recipe: Recipe, schedule_for: Callable[[int], Any]
    ) -> None:
        self.network, self.recipe, self.loss = network, recipe, task.loss
        self.n_steps = math.ceil(task.training.n_rows / recipe.batch_size)  # in an epoch
        self.schedule, self.inference = schedule_for(self.n_steps), Inference([network])
        self._twin, n_values = fast_on_cpu(network), task.training.first[0].size
        is_light = network.count_params() * n_values * recipe.batch_size <= _LIGHT_STEP
        # Keras's loop of steps fails under MirroredStrategy.
        can_loop = n_replicas() == 1 and (is_light or device_name() != "cpu")
        self._at_once = _STEPS_AT_ONCE if can_loop else 1
        self._n_parts = 1
        self._compile()
        # The loss scale is the one variable that doesn't start from 0.
        self._first_scalars = [None if v.ndim else v.numpy() for v in self._optimizer_state()]

    def _compile(self) -> None:
        self._step = _Step(self._twin, self.recipe.adversarial_epsilon)
        schedule = _ByWholeBatch(self.schedule, self._n_parts)
        self._optimizer = optimizer = self.recipe.make_optimizer(schedule)
        if self._n_parts > 1:
            optimizer.gradient_accumulation_steps = self._n_parts
        if any(layer.compute_dtype == "float16" for layer in all_layers(self.network)):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, _LOSS_SCALE)
        xla = "auto" if allows_xla(self.network) else False
        self._step.compile(optimizer, self.loss, steps_per_execution=self._at_once, jit_compile=xla)
        self._step.optimizer.build(self._step.trainable_variables)

    def _optimizer_state(self) -> list[keras.Variable]:
        """Less the gradients of a batch's parts, which are used up by the end of an epoch."""
        return [v for v in self._step.optimizer.variables if "gradient_accumulator" not in v.name]

    @property
    def variables(self) -> list[keras.Variable]:
        """All that training changes."""
        return [*self.network.variables, *self._optimizer_state()]

    @contextmanager
    def standing_in_for(self, other: keras.Model) -> Iterator[None]:
        """Inside the block, ``network`` has the other's values. Afterwards each has its own."""
        pairs = zip(self.network.variables, other.variables, strict=True)
        differing = [(own, theirs) for own, theirs in pairs if own is not theirs]
        ours, others = ([pair[side] for pair in differing] for side in (0, 1))
        before = values_of(ours)
        assign(ours, values_of(others))
        try:
            yield
            assign(others, values_of(ours))
        finally:
            assign(ours, before)

    def start(self, task: Task, seed: int) -> None:
        """Begin a network's training, with the optimizer as new."""
        for variable, first in zip(self._optimizer_state(), self._first_scalars):
            variable.assign(ops.zeros(variable.shape, variable.dtype) if first is None else first)
        self._new_feed = partial(Feed, task, self.recipe, seed, self.n_steps)
        self._feed = self._new_feed(self._n_parts)

    def run_epoch(self, epoch: int, advance: Advance) -> float:
        """The mean loss. If memory runs out, each batch's gradient is summed from its halves.

        An epoch that fails is undone: it may leave NaN, and on JAX no weights at all.
        """
        before = values_of(self.variables)
        while True:
            try:
                return finite(self._fit(epoch, advance), epoch)
            except BaseException as error:
                assign(self.network.variables, before)
                if self._feed.error:
                    raise self._feed.error from None
                if not (is_out_of_memory(error) and self._can_halve()):
                    raise
            self._n_parts *= 2
            self._feed = self._new_feed(self._n_parts)
            self._compile()
            assign(self.variables, before)
            warnings.warn(
                f"Out of memory, so each batch now runs in {self._n_parts} parts. The steps "
                "stay the same, except that batch norm sees one part at a time.",
                stacklevel=2,
            )

    def _can_halve(self) -> bool:
        has_norm = bool(learning_batch_norms(self.network))
        n_rows = self._feed.sizes[0] / self._n_parts / n_replicas()
        return n_rows >= 2 * _FEWEST_FOR_BATCH_NORM if has_norm else n_rows > 1

    def _fit(self, epoch: int, advance: Advance) -> float:
        n_reported, self._feed.epoch = 0, epoch
        counter = self._optimizer.variables[0]  # the schedule follows it
        counter.assign(epoch * self.n_steps * self._n_parts)

        def report(last_step: int, logs: dict[str, float]) -> None:
            nonlocal n_reported
            n_done = min((last_step + 1) // self._n_parts, self.n_steps)
            if n_done > n_reported:
                advance(n_done - n_reported, note=f"loss {float(logs['loss']):.3f}")
            n_reported = n_done

        reporter = keras.callbacks.LambdaCallback(on_train_batch_end=report)
        history = self._step.fit(self._feed.batches, shuffle=False, verbose=0, callbacks=[reporter])
        if self._feed.error:
            raise self._feed.error
        return float(history.history["loss"][0])


def finite(loss: float, epoch: int) -> float:
    if not np.isfinite(loss):
        raise DivergedError(f"Training diverged in epoch {epoch + 1}. Lower the learning rate.")
    return loss


def values_of(variables: Sequence[keras.Variable]) -> Values:
    return [np.array(variable.numpy()) for variable in variables]


def assign(variables: Sequence[keras.Variable], values: Values) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)


class _ByWholeBatch(keras.optimizers.schedules.LearningRateSchedule):
    """Keras counts each part of a batch as a step."""

    def __init__(self, schedule: Any, n_parts: int) -> None:
        self.schedule, self.n_parts = schedule, n_parts

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule(ops.cast(step, "int32") // self.n_parts)


class _Step(keras.Model):
    def __init__(self, network: keras.Model, adversarial_epsilon: float) -> None:
        super().__init__(autocast=False, name="trainer")
        self.network = network
        self.epsilon = adversarial_epsilon
        self.built = True

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return self.network(ops.cast(x, "float32"), training=training)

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
        x = ops.cast(x, "float32")
        slope = _gradient(lambda images: _LOSS_SCALE * self.loss(y, self.call(images)), x)
        attack = ops.stop_gradient(x + self.epsilon * ops.sign(ops.nan_to_num(slope)))
        attack_loss = self.loss(y, self.network(attack, training=training), sample_weight)
        return loss + (attack_loss - self.loss(y, y_pred, sample_weight)) / 2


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


class Feed:
    """A ``tf.data`` pipeline that works ahead of the device, and keeps bytes as bytes.

    Each pass over ``batches`` gives those of ``epoch``, each cut into ``n_parts``.
    """

    def __init__(self, task: Task, recipe: Recipe, seed: int, n_steps: int, n_parts: int) -> None:
        import tensorflow as tf

        self.task, self.recipe, self.seed, self.n_parts = task, recipe, seed, n_parts
        self.epoch, self._n_replicas, first = 0, n_replicas(), task.training.first
        self.error: Exception | None = None  # tf.data would bury it in one of its own
        # Even batches: a last one of a few rows would give batch norm a wild step.
        size, n_larger = divmod(task.training.n_rows, n_steps)
        self.sizes = [size + 1] * n_larger + [size] * (n_steps - n_larger)
        self._dtype = np.uint8 if first.dtype == np.uint8 else np.float32
        signature = (
            tf.TensorSpec((None, None, *first.shape[1:]), self._dtype),
            tf.TensorSpec((None, None, task.n_outputs), tf.float32),
            tf.TensorSpec((None, None), tf.float32),
        )
        blocks = tf.data.Dataset.from_generator(self._make_blocks, output_signature=signature)
        counted = tf.data.experimental.assert_cardinality(n_steps * n_parts)
        # Keras opens an iterator that it never reads after each epoch, which must read nothing.
        options = tf.data.Options()
        options.experimental_warm_start = False
        self.batches = blocks.prefetch(2).unbatch().apply(counted).with_options(options)

    def _make_blocks(self) -> Iterator[tuple[np.ndarray, ...]]:
        n_stacked = max(1, _BLOCK_VALUES // (self.sizes[0] * self.task.training.first[0].size))
        try:
            for _, alike in itertools.groupby(self._parts(), key=lambda part: len(part[1])):
                while block := list(itertools.islice(alike, n_stacked)):
                    yield tuple(map(np.stack, zip(*block)))
        except Exception as error:
            self.error = error
            raise

    def _parts(self) -> Iterator[Batch]:
        key, n_parts = [self.seed, self.epoch + 1], self.n_parts
        batches = self.task.training.shuffled(self.sizes, np.random.default_rng(key))
        for index, (images, shares, weights) in enumerate(batches):
            images = _augmented(images.astype(self._dtype), self.recipe, [*key, index + 1])
            weights = (weights * (shares @ self.task.class_weights)).astype(np.float32)
            labels = shares[:, -self.task.n_outputs :]  # a sigmoid learns the second class's share
            n_rows, n_filled = len(labels), rounded_up(len(labels), n_parts * self._n_replicas)
            size = n_filled // n_parts
            if n_filled > n_rows:  # equal shares, filled with repeats that count for nothing
                images, labels = (np.resize(a, (n_filled, *a.shape[1:])) for a in (images, labels))
                weights = np.pad(weights * (n_filled / n_rows), (0, n_filled - n_rows))
            for start in range(0, n_filled, size):
                part = slice(start, start + size)
                yield images[part], labels[part], weights[part]


def _augmented(images: np.ndarray, recipe: Recipe, seed: list[int]) -> np.ndarray:
    if not (recipe.flip or recipe.shift):
        return images
    rng, n_rows = np.random.default_rng(seed), len(images)
    if recipe.flip:
        flipped = rng.random(n_rows) < 0.5
        images[flipped] = images[flipped, :, ::-1]
    if reach := recipe.shift:
        margins = [(0, 0), (reach, reach), (reach, reach)] + [(0, 0)] * (images.ndim - 3)
        crops = sliding_window_view(np.pad(images, margins), images.shape[1:3], axis=(1, 2))
        tops, lefts = rng.integers(2 * reach + 1, size=(2, n_rows))
        images = np.moveaxis(crops[np.arange(n_rows), tops, lefts], (-2, -1), (1, 2))
    return images
