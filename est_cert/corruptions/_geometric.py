"""Corruptions that move pixels."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator

from est_cert.corruptions._common import each_image


def rotation(x: np.ndarray, rng: Generator, degrees: float) -> np.ndarray:
    """Turn anticlockwise about the centre; the corners are filled with black."""
    height, width = x.shape[1:3]
    turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return each_image(lambda image: cv2.warpAffine(image, turn, (width, height)), x)


def translation(x: np.ndarray, rng: Generator, share_of_width: float) -> np.ndarray:
    return np.roll(x, round(share_of_width * x.shape[2]), axis=2)


def elastic_transform(
    x: np.ndarray, rng: Generator, amplitude: float, sd: float, jitter: float
) -> np.ndarray:
    n_images, height, width, _ = x.shape
    reach = min(height, width) // 3
    anchors = np.array([width // 2, height // 2]) + reach * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = anchors + rng.uniform(-jitter, jitter, (n_images, 3, 2))
    warps = np.linalg.solve(np.c_[anchors, np.ones(3)], moved).transpose(0, 2, 1).copy()
    x = each_image(
        lambda image, warp: cv2.warpAffine(
            image, warp, (width, height), borderMode=cv2.BORDER_REFLECT_101
        ),
        x,
        warps,
    )
    if not amplitude:
        return x
    noise = 2 * rng.random((2, n_images, height, width), np.float32) - 1
    columns, rows = amplitude * (_blur_matrix(height, sd) @ noise @ _blur_matrix(width, sd).T)
    columns += np.arange(width, dtype=np.float32)
    rows += np.arange(height, dtype=np.float32)[:, None]
    return each_image(
        lambda image, *grid: cv2.remap(
            image, grid[0], grid[1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
        ),
        x,
        columns,
        rows,
    )


@lru_cache(maxsize=16)
def _blur_matrix(side: int, sd: float) -> np.ndarray:
    """A reflecting Gaussian blur as a matrix: its kernel can be wider than the image."""
    from scipy.ndimage import gaussian_filter1d

    identity = np.eye(side, dtype=np.float32)
    return gaussian_filter1d(identity, sd, axis=0, mode="reflect", truncate=3)
