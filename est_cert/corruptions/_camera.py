"""What a camera does to a picture: its sensor's noise, blur, and losses in storage.

Every formula takes (N, H, W, C) pixels: from 0 to 1, or 8-bit where the catalogue says so.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

_POISSON_QUANTILES = 4096


def each_image(function: Callable, images: np.ndarray, *per_image: Any) -> np.ndarray:
    """Apply a one-image function; this restores the channel axis, which OpenCV drops for grey."""
    results = np.empty_like(images)
    for index, arguments in enumerate(zip(images, *per_image)):
        results[index] = function(*arguments).reshape(images.shape[1:])
    return results


def smooth(images: np.ndarray, sd: float) -> np.ndarray:
    """Gaussian blur with replicated edges, cut at 4 sd."""
    size = 2 * int(4 * sd + 0.5) + 1
    blurred = partial(cv2.GaussianBlur, ksize=(size, size), borderType=cv2.BORDER_REPLICATE)
    return images if size == 1 else each_image(partial(blurred, sigmaX=sd), images)


def to_bytes(images: np.ndarray) -> np.ndarray:
    scaled = images * 255 + 0.5
    return np.clip(scaled, 0, 255, out=scaled).astype(np.uint8)


def gaussian_noise(x: np.ndarray, rng: Generator, sd: float) -> np.ndarray:
    return x + sd * rng.standard_normal(x.shape, np.float32)


def speckle_noise(x: np.ndarray, rng: Generator, sd: float) -> np.ndarray:
    return x * (1 + sd * rng.standard_normal(x.shape, np.float32))


def impulse_noise(x: np.ndarray, rng: Generator, share: float) -> np.ndarray:
    draws = rng.random(x.shape, np.float32)
    return np.where(draws < share, draws < share / 2, x)


def shot_noise(x: np.ndarray, rng: Generator, photons: int) -> np.ndarray:
    """Poisson(photons x) / photons, on 8-bit pixels."""
    quantiles = rng.integers(_POISSON_QUANTILES, size=x.shape, dtype=np.int32)
    return _poisson_table(photons).take(x * np.int32(_POISSON_QUANTILES) + quantiles)


@cache
def _poisson_table(photons: int) -> np.ndarray:
    """The noisy value for each grey level and quantile; a look-up is far faster than a draw."""
    from scipy.special import pdtr

    cumulative = pdtr(np.arange(photons), photons * np.arange(256)[:, None] / 255)
    quantiles = (np.arange(_POISSON_QUANTILES) + 0.5) / _POISSON_QUANTILES
    counts = np.concatenate([np.searchsorted(row, quantiles) for row in cumulative])
    return np.rint(counts * 255 / photons).astype(np.uint8)


def gaussian_blur(x: np.ndarray, rng: Generator, sd: float) -> np.ndarray:
    return smooth(x, sd)


def defocus_blur(x: np.ndarray, rng: Generator, radius: float, edge_sd: float) -> np.ndarray:
    edge_size = 3 if radius <= 8 else 5
    reach = int(radius) + edge_size // 2
    offsets = np.arange(-reach, reach + 1)
    disc = (np.add.outer(offsets**2, offsets**2) <= radius**2).astype(np.float32)
    kernel = cv2.GaussianBlur(
        disc / disc.sum(), (edge_size, edge_size), edge_sd, borderType=cv2.BORDER_CONSTANT
    )
    return each_image(lambda image: cv2.filter2D(image, -1, kernel), x)


def glass_blur(x: np.ndarray, rng: Generator, sd: float, reach: float, passes: int) -> np.ndarray:
    n_images, height, width, channels = x.shape
    reach = max(1, round(reach))
    pixels = smooth(x, sd).reshape(-1, channels)
    scanned = (n_images, height - 2 * reach, width - 2 * reach)
    for _ in range(passes):
        down, right = rng.integers(-reach, reach, (2, *scanned), dtype=np.int32)
        pixels = pixels.take(scan_sources(x.shape[:3], reach, down, right), axis=0)
    return smooth(pixels.reshape(x.shape), sd)


def scan_sources(
    shape: tuple[int, ...], reach: int, down: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Where each pixel comes from, after a scan that copies a neighbour onto each in turn.

    The scan runs in place from the bottom right, so a neighbour that it has already visited
    passes on its own copy. Following those chains in bulk equals the pixel-by-pixel loop.
    """
    own = np.arange(math.prod(shape))
    source = own.copy()
    inner = (slice(None), *(slice(reach + 1, side - reach + 1) for side in shape[1:]))
    source.reshape(shape)[inner] += down * shape[2] + right
    chained = source > own
    chain_end = np.where(chained, source, own)
    active = np.flatnonzero(chained)
    while active.size:
        active = active[chained[chain_end[active]]]
        chain_end[active] = chain_end[chain_end[active]]
    return source[chain_end]


def motion_blur(x: np.ndarray, rng: Generator, radius: float, sd: float) -> np.ndarray:
    return streak(x, radius, sd, rng.uniform(-45, 45, len(x)))


def streak(x: np.ndarray, radius: float, sd: float, degrees: np.ndarray) -> np.ndarray:
    """One-sided Gaussian blur along each image's own direction."""
    taps = np.arange(round(2 * radius) + 1)
    weights = np.exp(-(taps**2) / (2 * sd**2))
    visible = weights > 1e-5
    taps, weights = taps[visible], weights[visible] / weights[visible].sum()
    angles = np.radians(degrees)[:, None]
    offsets = np.ceil(np.stack([np.sin(angles), np.cos(angles)], axis=1) * taps - 0.5).astype(int)
    corners = offsets.min(axis=2)
    offsets -= corners[..., None]
    kernels = np.zeros((len(x), *(offsets.max(axis=(0, 2)) + 1)), np.float32)
    np.add.at(kernels, (np.arange(len(x))[:, None], offsets[:, 0], offsets[:, 1]), weights)

    def blur(image: np.ndarray, kernel: np.ndarray, corner: list[int]) -> np.ndarray:
        anchor = (-corner[1], -corner[0])
        return cv2.filter2D(image, -1, kernel, anchor=anchor, borderType=cv2.BORDER_REPLICATE)

    return each_image(blur, x, kernels, corners.tolist())


def zoom_blur(x: np.ndarray, rng: Generator, top_factor: float, step: float) -> np.ndarray:
    n_zooms = round((top_factor - 1) / step)
    total = 2 * x  # the image itself, and its zoom by 1
    for count in range(1, n_zooms + 1):
        total += zoom(x, 1 + count * step)
    return total / (n_zooms + 2)


def zoom(x: np.ndarray, factor: float) -> np.ndarray:
    """Enlarge the centre bilinearly, keeping the image's size."""
    height, width = x.shape[1:3]
    (row_step, top), (column_step, left) = _zoom_axis(height, factor), _zoom_axis(width, factor)
    to_source = np.array([[column_step, 0, left], [0, row_step, top]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = partial(cv2.warpAffine, M=to_source, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return each_image(partial(warped, dsize=(width, height)), x)


def _zoom_axis(side: int, factor: float) -> tuple[float, float]:
    """Step and start of the sampling grid: crop, enlarge corner to corner, then trim."""
    crop = math.ceil(side / factor)
    enlarged = round(crop * factor)
    step = (crop - 1) / (enlarged - 1)
    return step, (side - crop) // 2 + (enlarged - side) // 2 * step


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
