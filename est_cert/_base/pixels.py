"""The shapes and value ranges of images."""

import math
from collections.abc import Sequence

import numpy as np

MIN_SIDE = 8
BYTE_RANGE = (0.0, 255.0)
# Resizing with a cubic or Lanczos filter overshoots the range a little.
_RANGE_SLACK = 0.25

ImageShape = tuple[int, int, int]
ValueRange = tuple[float, float]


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
    if darkest < low - slack or brightest > high + slack:
        raise ValueError(
            f"The images don't fit value_range=({low:g}, {high:g}). {found}, "
            f"so {_likely_range(darkest, brightest)}."
        )
    return low, high


def _likely_range(darkest: float, brightest: float) -> str:
    for low, high in ((0, 1), (-1, 1), (0, 255), (0, 65535)):
        if darkest >= low - 0.1 and brightest <= high * 1.1:
            return f"the likely setting is value_range=({low}, {high})"
    return "they look standardised: corrupt the raw pixels, and standardise with `preprocess`"
