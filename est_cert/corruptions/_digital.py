"""Losses in storage. Both work on 8-bit pixels."""

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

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
    n_images, height, width, channels = x.shape
    # Stacked into one tall image: no box straddles two of them, and Pillow is called once.
    tall = x.reshape(-1, width, 3) if channels == 3 else x.reshape(-1, width)
    coarse_size = (int(width * factor), n_images * int(height * factor))
    coarse = np.asarray(Image.fromarray(tall).resize(coarse_size, Image.Resampling.BOX))
    # Enlarging with a box filter picks the nearest pixel.
    columns, rows = (
        ((np.arange(fine) + 0.5) * (small / fine)).astype(int)
        for fine, small in zip((width, n_images * height), coarse_size)
    )
    return coarse.take(columns, axis=1).take(rows, axis=0).reshape(x.shape)
