"""Shuffled, augmented training batches that depend on a seed and on nothing global."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from est_cert._keras.device import n_replicas, rounded_up
from est_cert.training._examples import Batch
from est_cert.training._recipe import Recipe
from est_cert.training._task import Task

_BLOCK_VALUES = 2**21  # pixels that Python hands to tf.data at once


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
