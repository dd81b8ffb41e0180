"""The shapes and value ranges of images, and the statistics that show their quality."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from est_cert._base.blocks import map_blocks, row_blocks

MIN_SIDE = 8
BYTE_RANGE = (0.0, 255.0)
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Resizing with a cubic or Lanczos filter overshoots the range a little.
_RANGE_SLACK = 0.25
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255), (0, 65535))
_FAR_SMALLER = 50  # standardised pixels are about a hundredth of raw ones

ImageShape = tuple[int, int, int]
ValueRange = tuple[float, float]
_FLOOR = 1 / 512  # half a grey level, so that a flat image has finite logarithms
_N_SCALES = 3


def check_limits(value_range: Sequence[float]) -> ValueRange:
    limits = np.asarray(value_range, dtype=float)
    if limits.shape != (2,) or not np.isfinite(limits).all() or limits[0] >= limits[1]:
        raise ValueError(f"value_range must be (low, high) with low < high; got {value_range!r}.")
    return float(limits[0]), float(limits[1])


def check_value_range(batch: np.ndarray, value_range: Sequence[float] | None) -> ValueRange:
    if value_range is None and batch.dtype == np.uint8:
        return BYTE_RANGE
    if value_range is not None and not batch.size:
        return check_limits(value_range)
    darkest, brightest = (float(batch.min()), float(batch.max())) if batch.size else (0.0, 1.0)
    if not math.isfinite(darkest + brightest):
        row = np.flatnonzero(~np.isfinite(batch).reshape(len(batch), -1).all(axis=1))[0]
        raise ValueError(f"images hold NaN or infinity, first in image {row}.")
    found = f"These pixels run from {darkest:.4g} to {brightest:.4g}"
    if value_range is None:
        raise ValueError(
            f"value_range is needed to corrupt {batch.dtype} images. {found}, "
            f"so {_likely_range(darkest, brightest)}."
        )
    low, high = check_limits(value_range)
    slack = _RANGE_SLACK * (high - low)
    # Dim images don't fill their range, but those from 0 to 1, or centred on 0, are on another.
    is_scaled = batch.dtype.kind == "f" and (brightest <= 1 or darkest <= -1)
    is_too_small = is_scaled and is_far_smaller((darkest, brightest), (low, high))
    if is_too_small or darkest < low - slack or brightest > high + slack:
        raise ValueError(
            f"The images don't fit value_range=({low:g}, {high:g}). {found}, "
            f"so {_likely_range(darkest, brightest)}."
        )
    return low, high


def is_far_smaller(found: ValueRange, expected: ValueRange) -> bool:
    """A blank image is on every scale."""
    return found[0] < found[1] and _FAR_SMALLER * np.abs(found).max() < np.abs(expected).max()


def is_another_scale(found: ValueRange, expected: ValueRange) -> bool:
    """Whether the extremes of two sets of pixels differ by more than their content explains."""
    (darkest, brightest), (low, high) = found, expected
    usual, usual_found = _usual_range(expected), _usual_range(found)
    # A few dim images don't show how far their scale goes.
    slack = (_RANGE_SLACK if usual else 3) * (high - low)
    if is_far_smaller(found, expected) or darkest < low - slack or brightest > high + slack:
        return True
    if low >= 0 and darkest < -_RANGE_SLACK * (high - low):
        return True
    if usual_found is None:
        return False
    span = usual_found[1] - usual_found[0]
    return high - low > 1.9 * span or low < usual_found[0] - _RANGE_SLACK * span


def _usual_range(extremes: ValueRange) -> tuple[int, int] | None:
    """The scale whose two ends these pixels reach."""
    for low, high in _USUAL_RANGES:
        if np.allclose(extremes, (low, high), rtol=0, atol=0.02 * (high - low)):
            return low, high
    return None


def _likely_range(darkest: float, brightest: float) -> str:
    for low, high in _USUAL_RANGES:
        if darkest >= low - 0.1 and brightest <= high * 1.1:
            return f"the likely setting is value_range=({low}, {high})"
    return "they look standardised: corrupt the raw pixels, and standardise with `preprocess`"


def pixel_statistics(images: np.ndarray, value_range: ValueRange = BYTE_RANGE) -> np.ndarray:
    """A few numbers for each image, which noise, blur, haze and compression all disturb."""
    if images.ndim not in (3, 4) or min(images.shape[1:3]) < MIN_SIDE:
        raise ValueError(
            f"x must be a batch of images, at least {MIN_SIDE} px on each side; "
            f"got shape {images.shape}."
        )

    def of_block(rows: slice) -> np.ndarray:
        return statistics_with(np, images[rows].astype(np.float32), value_range)

    return np.concatenate(map_blocks(of_block, row_blocks(len(images), images[0].size)))


def statistics_with(ops: Any, images: Any, value_range: ValueRange) -> Any:
    """``ops`` is ``numpy`` or ``keras.ops``, so that an exported model shares these formulas."""

    def mean(values: Any) -> Any:
        return ops.mean(values, axis=(1, 2))

    def log_size(*parts: Any) -> Any:
        return ops.log(ops.sqrt(sum(mean(part * part) for part in parts)) + _FLOOR)

    low, high = value_range
    pixels = (images - low) / (high - low)
    has_colour = len(pixels.shape) == 4 and pixels.shape[3] == 3
    channels = (
        [pixels[:, :, :, c] for c in range(pixels.shape[3])] if pixels.shape[3:] else [pixels]
    )
    grey: Any = sum(channels) / len(channels)
    columns = [mean(grey), log_size(grey - ops.mean(grey, axis=(1, 2), keepdims=True))]
    if has_colour:
        tints = [channel - grey for channel in channels]
        columns += [log_size(*tints), log_size(*map(_down, tints))]
    for scale in range(_N_SCALES):
        down, across = _down(grey), _across(grey)
        details = [(down, across), (_across(down),)]
        if scale < _N_SCALES - 1:  # the last may be only 2 px wide
            details.append((_down(down), _across(across)))
        for parts in details:
            columns.append(log_size(*parts))
            if scale == 0:  # these tell a few sharp edges from grain all over
                sizes = [ops.abs(part) + _FLOOR for part in parts]
                columns.append(ops.log(sum(map(mean, sizes))))
                columns.append(sum(mean(ops.log(size)) for size in sizes) / len(sizes))
        if scale < _N_SCALES - 1:
            grey = grey[:, :-1:2] + grey[:, 1::2]  # half the size
            grey = (grey[:, :, :-1:2] + grey[:, :, 1::2]) / 4
    return ops.stack(columns, axis=1)


def _down(grey: Any) -> Any:
    return grey[:, 1:] - grey[:, :-1]


def _across(grey: Any) -> Any:
    return grey[:, :, 1:] - grey[:, :, :-1]
