"""Users' image files as a Keras data set."""

import math

import keras
import numpy as np

from est_cert.data import ImageSet
from est_cert.data._image_files import ImageShape

_BATCH_SIZE = 64


class ImageStream(keras.utils.PyDataset):
    """Decodes each batch when it is asked for, so that a large folder never sits in memory."""

    def __init__(self, images: ImageSet, shape: ImageShape, rows: np.ndarray) -> None:
        super().__init__()
        self.images, self.rows = images, rows
        self.shape = (len(rows), *shape)  # as an array has, which gives progress bars their total

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / _BATCH_SIZE)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        rows = self.rows[index * _BATCH_SIZE : (index + 1) * _BATCH_SIZE]
        pixels = self.images.read(self.shape[1:], rows)
        return (pixels,) if self.images.labels is None else (pixels, self.images.labels[rows])
