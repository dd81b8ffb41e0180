"""Users' image files as a Keras data set."""

import math
from collections.abc import Callable

import keras
import numpy as np

from est_cert._base.pixels import ImageShape
from est_cert.data import ImageSet

_BATCH_SIZE = 64


class ImageStream(keras.utils.PyDataset):
    """Decodes each batch when it is asked for, so that a large folder never sits in memory.

    The pixels run from 0 to 255, and are float32 where resizing or a greater depth has left
    fractions.
    """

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
        raw = self.images.read(self.shape[1:], rows, rounded=False, decoder=_decode_as_keras_does)
        pixels = self.prepare(raw)
        return (pixels,) if self.images.labels is None else (pixels, self.images.labels[rows])

    def as_bytes(self, places: np.ndarray | slice = slice(None)) -> np.ndarray:
        """These of the images, or all, not prepared: uint8, or float32 if they are deeper."""
        rows, rounded = self.rows[places], not self.images.is_deep
        pixels = self.images.read(
            self.shape[1:], rows, rounded=rounded, decoder=_decode_as_keras_does
        )
        return pixels if rounded else pixels.astype(np.float32, copy=False)


def _decode_as_keras_does(content: bytes, channels: int) -> np.ndarray:
    """Keras's loader uses TensorFlow's decoder on every backend. Pillow's gives other pixels."""
    import tensorflow as tf

    try:
        with tf.device("CPU"):
            decoded = tf.raw_ops.DecodeImage(
                contents=tf.constant(content), channels=channels, expand_animations=False
            )
    except tf.errors.InvalidArgumentError as error:
        raise ValueError("it is damaged or truncated") from error
    return np.asarray(decoded)
