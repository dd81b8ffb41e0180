"""Losses in storage. Both work on 8-bit pixels."""

import cv2
import numpy as np
from numpy.random import Generator

from est_cert.corruptions._common import each_image


def jpeg_compression(x: np.ndarray, rng: Generator, quality: int) -> np.ndarray:
    is_colour = x.shape[-1] == 3

    def round_trip(image: np.ndarray) -> np.ndarray:
        stored = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if is_colour else image
        _, encoded = cv2.imencode(".jpg", stored, [cv2.IMWRITE_JPEG_QUALITY, quality])
        flag = cv2.IMREAD_COLOR_RGB if is_colour else cv2.IMREAD_GRAYSCALE
        return np.asarray(cv2.imdecode(encoded, flag))

    return each_image(round_trip, x)


def pixelate(x: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    """Pillow's box filter, down and up again. Each step copies whole rows, which is fast."""
    n_images, height, width, channels = x.shape
    (row_edges, rows), (column_edges, columns) = _boxes(height, factor), _boxes(width, factor)

    def turned(images: np.ndarray) -> np.ndarray:
        """Swap the axes of the images, stacked into one tall one."""
        tall = cv2.transpose(images.reshape(-1, images.shape[2], channels))
        return tall.reshape(1, len(tall), -1, channels)

    coarse = _box_means(turned(_box_means(x, row_edges)), column_edges)
    return turned(coarse.take(columns, axis=1)).reshape(n_images, -1, width, channels).take(rows, 1)


def _boxes(side: int, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Where the boxes start and end along one axis, and which box each pixel shows."""
    count = int(side * factor)
    edges = (np.arange(count + 1) * (side / count) + 0.5).astype(int)
    return edges, ((np.arange(side) + 0.5) * (count / side)).astype(int)


def _box_means(x: np.ndarray, edges: np.ndarray) -> np.ndarray:
    starts, sizes = edges[:-1], np.diff(edges)
    means = np.empty((len(x), len(starts), *x.shape[2:]), np.uint8)
    for size in set(sizes.tolist()):  # one or two
        firsts = starts[sizes == size]
        total = sum((x.take(firsts + k, axis=1) for k in range(size)), np.uint16(size // 2))
        means[:, sizes == size] = total // np.uint16(size)
    return means
