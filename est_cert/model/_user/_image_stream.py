"""Users' image files as a Keras data set."""

import math
from collections.abc import Callable

import keras
import numpy as np

from est_cert._base.pixels import ImageShape
from est_cert.data import ImageSet

_BATCH_SIZE = 64


class ImageStream(keras.utils.PyDataset):
    """Decodes each batch when it is asked for, so that a large folder never sits in memory."""

    def __init__(
        self,
        images: ImageSet,
        shape: ImageShape,
        rows: np.ndarray,
        prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        super().__init__()
        self.images, self.rows, self.prepare = images, rows, prepare
        self.shape = (len(rows), *shape)  # as an array has, which gives progress bars their total

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / _BATCH_SIZE)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        rows = self.rows[index * _BATCH_SIZE : (index + 1) * _BATCH_SIZE]
        pixels = self.prepare(self.images.read(self.shape[1:], rows))
        return (pixels,) if self.images.labels is None else (pixels, self.images.labels[rows])
