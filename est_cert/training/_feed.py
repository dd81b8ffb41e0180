"""Shuffled, augmented training batches that depend on a seed and on nothing global."""

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from est_cert.training._recipe import Recipe


class TrainingBatches(keras.utils.PyDataset):
    def __init__(self, x: np.ndarray, y: np.ndarray, recipe: Recipe, seed: int) -> None:
        super().__init__()
        self.x, self.y, self.recipe, self.seed = x, y, recipe, seed
        self.epoch = -1
        self.on_epoch_end()

    def __len__(self) -> int:
        return -(-len(self.x) // self.recipe.batch_size)

    def on_epoch_end(self) -> None:
        self.epoch += 1
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.x))
        # Even batches: a last one of a few rows would give batch norm a wild step.
        self.batches = np.array_split(order, len(self))

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.batches[index]
        images = self.x[rows]
        rng = np.random.default_rng([self.seed, self.epoch, index + 1])
        if self.recipe.flip:
            flipped = rng.random(len(rows)) < 0.5
            images[flipped] = images[flipped, :, ::-1]
        if reach := self.recipe.shift:
            margins = [(0, 0), (reach, reach), (reach, reach)] + [(0, 0)] * (images.ndim - 3)
            crops = sliding_window_view(np.pad(images, margins), images.shape[1:3], axis=(1, 2))
            tops, lefts = rng.integers(2 * reach + 1, size=(2, len(rows)))
            images = np.moveaxis(crops[np.arange(len(rows)), tops, lefts], (-2, -1), (1, 2))
        return images.astype(np.float32), self.y[rows]
