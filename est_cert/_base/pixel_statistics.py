"""A few numbers for each image, which noise, blur, haze and compression all disturb."""

from typing import Any

import numpy as np

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.pixels import BYTE_RANGE, MIN_SIDE, ValueRange

_FLOOR = 1 / 512  # half a grey level, so that a flat image has finite logarithms
_N_SCALES = 3


def pixel_statistics(images: np.ndarray, value_range: ValueRange = BYTE_RANGE) -> np.ndarray:
    """One row for each image."""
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
    grey = sum(channels) / len(channels)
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
            grey = _halved(grey)
    return ops.stack(columns, axis=1)


def _down(grey: Any) -> Any:
    return grey[:, 1:] - grey[:, :-1]


def _across(grey: Any) -> Any:
    return grey[:, :, 1:] - grey[:, :, :-1]


def _halved(grey: Any) -> Any:
    grey = grey[:, :-1:2] + grey[:, 1::2]
    return (grey[:, :, :-1:2] + grey[:, :, 1::2]) / 4
