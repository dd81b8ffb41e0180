"""Each way of resizing, to the pixels of Keras's and Pillow's loaders, without TensorFlow."""

from typing import Any

import cv2
import numpy as np
from PIL import Image

from est_cert._base.pixels import ImageShape

PILLOW_FILTERS = {"antialiased": Image.Resampling.BILINEAR, "nearest": Image.Resampling.NEAREST}
_CUBIC_STEPS = 1024  # TensorFlow looks its cubic weights up in a table of this size


def resized(pixels: np.ndarray, shape: ImageShape, how: str) -> np.ndarray:
    """To float32, unless the size is right already, or the filter is Pillow's."""
    height, width = shape[:2]
    if pixels.shape[:2] == (height, width):
        return pixels
    if how in PILLOW_FILTERS:  # which take floats only one channel at a time
        is_rgb = pixels.dtype == np.uint8 and pixels.shape[2] == 3
        channels: Any = map(Image.fromarray, [pixels] if is_rgb else np.moveaxis(pixels, 2, 0))
        return np.dstack([one.resize((width, height), PILLOW_FILTERS[how]) for one in channels])
    if how == "bicubic":
        return _cubic_rows(_cubic_rows(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1)
    if how == "pad":
        return _padded(pixels, height, width)
    return _bilinear(_cropped(pixels, height, width) if how == "crop" else pixels, height, width)


def _centres(n_old: int, n_new: int) -> np.ndarray:
    """Where each new row lies among the old. In float32, which decides TensorFlow's ties."""
    return (np.arange(n_new, dtype=np.float32) + 0.5) * np.float32(n_old / n_new) - 0.5


def _bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    if len(pixels) > 2 * height:  # most rows of a photo aren't needed, so don't convert them
        above, share = np.divmod(_centres(len(pixels), height), 1)
        upper, lower = (pixels[above.astype(int) + step] for step in (0, 1))
        pixels = np.subtract(lower, upper, dtype=np.float32)
        pixels *= share[:, None, None]
        pixels += upper
    return np.atleast_3d(cv2.resize(pixels.astype(np.float32, copy=False), (width, height)))


def _cubic_rows(pixels: np.ndarray, n_rows: int) -> np.ndarray:
    """Keys's kernel with a = -0.5. OpenCV's has a = -0.75, and Pillow's antialiases."""
    above, share = np.divmod(_centres(len(pixels), n_rows), 1)
    steps = np.arange(-1, 3)[:, None]
    rows = above.astype(int) + steps
    x = np.abs(steps - np.rint(share * _CUBIC_STEPS) / _CUBIC_STEPS)
    weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights *= (rows >= 0) & (rows < len(pixels))
    weights = (weights / weights.sum(axis=0)).astype(np.float32)
    return np.einsum("th,thwc->hwc", weights, pixels.take(rows, axis=0, mode="clip"))


def _cropped(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    n_rows, n_columns = pixels.shape[:2]
    kept_rows = min(n_rows, max(1, n_columns * height // width))
    kept_columns = min(n_columns, max(1, n_rows * width // height))
    top, left = (n_rows - kept_rows) // 2, (n_columns - kept_columns) // 2
    return pixels[top : top + kept_rows, left : left + kept_columns]


def _padded(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    own, wanted = np.array([pixels.shape[:2], (height, width)], np.float32)  # as TensorFlow rounds
    size = own / (own / wanted).max()
    n_rows, n_columns = np.maximum(size, 1).astype(int).tolist()
    top, left = np.maximum((wanted - size) / 2, 0).astype(int)
    canvas = np.zeros((height, width, pixels.shape[2]), np.float32)
    canvas[top : top + n_rows, left : left + n_columns] = _bilinear(pixels, n_rows, n_columns)
    return canvas
