"""Helpers of the corruption formulas, which all take (N, H, W, C) pixels from 0 to 1."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from est_cert._base.pixels import LUMA


def each_image(
    function: Callable[..., np.ndarray], images: np.ndarray, *per_image: Any
) -> np.ndarray:
    """Apply a one-image function; this restores the channel axis, which OpenCV drops for grey."""
    results = np.empty_like(images)
    for index, arguments in enumerate(zip(images, *per_image)):
        results[index] = function(*arguments).reshape(images.shape[1:])
    return results


def smooth(images: np.ndarray, sd: float) -> np.ndarray:
    """Gaussian blur with replicated edges, cut at 4 sd."""
    size = 2 * int(4 * sd + 0.5) + 1
    if size == 1:
        return images
    return each_image(
        lambda image: cv2.GaussianBlur(image, (size, size), sd, borderType=cv2.BORDER_REPLICATE),
        images,
    )


def colour_for(images: np.ndarray, rgb: tuple[int, int, int]) -> np.ndarray:
    """An 8-bit colour on the 0 to 1 scale, or its luminance for grey images."""
    colour = np.array(rgb, np.float32) / 255
    return colour if images.shape[-1] == 3 else (colour @ LUMA)[None]


def to_bytes(images: np.ndarray) -> np.ndarray:
    scaled = images * 255 + 0.5
    return np.clip(scaled, 0, 255, out=scaled).astype(np.uint8)


def over_channels(combine: np.ufunc, images: np.ndarray) -> np.ndarray:
    """``combine.reduce`` over the channels, which NumPy does slowly on so short an axis."""
    if images.shape[-1] == 1:
        return images
    return combine(combine(images[..., 0], images[..., 1]), images[..., 2])[..., None]
