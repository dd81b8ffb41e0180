"""The entry point: checks a batch, brings it to the formulas' scale, and back."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_number
from est_cert._base.blocks import BLOCK_VALUES, map_blocks, row_blocks
from est_cert._base.pixels import BYTE_RANGE, MIN_SIDE, ValueRange, check_value_range
from est_cert._base.scored import NameOrFunction
from est_cert.corruptions._camera import to_bytes
from est_cert.corruptions._catalogue import CATALOGUE, NAMES, Corruption


def corrupt(
    images: ArrayLike,
    name: NameOrFunction,
    severity: float,
    *,
    value_range: Sequence[float] | None = None,
    seed: int | Sequence[int] | None = None,
) -> np.ndarray:
    """Corrupt a batch of images.

    The formulas are from Hendrycks and Dietterich, "Benchmarking Neural Network Robustness to
    Common Corruptions and Perturbations", plus rotation and translation.

    Parameters
    ----------
    images : array of shape (N, H, W), (N, H, W, 1) or (N, H, W, 3)
        Grey or RGB, at least 8 px on each side.
    name : str or function
        One of `NAMES`, or your own ``function(images, severity)``, which gets a copy of the batch
        and returns the same shape on the same scale. If it has an argument ``rng``, it also gets a
        seeded ``numpy.random.Generator``.
    severity : float from 0 to 5
        0 changes nothing. A fraction lies between its two neighbours.
    value_range : (black, white), default=None
        Needed unless the images are uint8.
    seed : int or None, default=None
        The same images and seed give the same bytes.

    Returns
    -------
    array
        New, of the same shape and dtype.

    Examples
    --------
    >>> halves = np.tile(np.repeat(np.uint8([0, 200]), 16), (1, 32, 1))
    >>> np.unique(corrupt(halves, "contrast", 2))
    array([ 50, 150], dtype=uint8)
    """
    if not callable(name):
        check_choice("The corruption", name, NAMES)
    severity = check_number("severity", severity, 0, 5)
    batch = _check_images(np.asarray(images))
    limits = check_value_range(batch, value_range)
    if severity == 0 or not len(batch):
        return batch.copy()
    if callable(name):
        return _cast(_apply_own(name, batch, severity, seed), batch.dtype, limits)

    source = np.ascontiguousarray(batch.reshape(*batch.shape[:3], -1))
    result = np.empty_like(source)
    entropy = np.random.SeedSequence(seed).entropy

    def corrupt_block(rows: slice) -> None:
        # Each block has its own stream, so the number of threads can't change the result.
        stream = np.random.SeedSequence(entropy, spawn_key=(rows.start,))
        result[rows] = _apply(CATALOGUE[name], source[rows], severity, limits, stream)

    block_values = BLOCK_VALUES * CATALOGUE[name].block_scale
    map_blocks(corrupt_block, row_blocks(len(source), source[0].size, block_values))
    return result.reshape(batch.shape)


def _check_images(batch: np.ndarray) -> np.ndarray:
    if batch.dtype.kind not in "uif":
        raise ValueError(f"images must hold integers or floats; got dtype {batch.dtype}.")
    has_layout = batch.ndim == 3 or (batch.ndim == 4 and batch.shape[3] in (1, 3))
    if not has_layout or min(batch.shape[1:3]) < MIN_SIDE:
        raise ValueError(
            f"images must be a batch of shape (N, H, W), (N, H, W, 1) or (N, H, W, 3), at least "
            f"{MIN_SIDE} px on each side; got shape {batch.shape}. For one image, pass image[None]."
        )
    return batch


def _apply(
    corruption: Corruption,
    block: np.ndarray,
    severity: float,
    limits: ValueRange,
    stream: np.random.SeedSequence,
) -> np.ndarray:
    def run(pixels: np.ndarray, level: float) -> np.ndarray:
        constants = corruption.constants(level, min(block.shape[1:3]))
        return corruption.formula(pixels, np.random.default_rng(stream), *constants)

    def run_on_unit_scale(level: float) -> np.ndarray:
        if level and corruption.on_bytes:
            return run(to_bytes(unit), level) / np.float32(255)
        return run(unit, level) if level else unit

    is_bytes = block.dtype == np.uint8 and limits == BYTE_RANGE
    fraction = 0.0 if corruption.continuous else severity % 1
    if is_bytes and corruption.on_bytes and not fraction:
        return run(block, severity)
    low, high = limits
    if is_bytes:
        unit = block * np.float32(1 / 255)
    else:
        unit = np.clip((block.astype(np.float32) - low) / (high - low), 0, 1)
    result = run_on_unit_scale(severity - fraction)
    if fraction:
        result = result + fraction * (run_on_unit_scale(math.ceil(severity)) - result)
    return to_bytes(result) if is_bytes else _cast(result * (high - low) + low, block.dtype, limits)


def _apply_own(function: Callable, batch: np.ndarray, severity: float, seed: Any) -> np.ndarray:
    takes_rng = "rng" in inspect.signature(function).parameters
    options = {"rng": np.random.default_rng(seed)} if takes_rng else {}
    level = int(severity) if severity.is_integer() else severity  # so that it can index a list
    result = np.asarray(function(batch.copy(), level, **options))
    if result.shape != batch.shape:
        raise ValueError(f"The corruption turned shape {batch.shape} into {result.shape}.")
    if np.isnan(result).any():
        raise ValueError(f"The corruption returned NaN at severity {level}.")
    return result.astype(np.float64)


def _cast(pixels: np.ndarray, dtype: np.dtype, limits: ValueRange) -> np.ndarray:
    clipped = np.clip(pixels, *limits)
    return (clipped if dtype.kind == "f" else np.rint(clipped)).astype(dtype)
