"""Each way of resizing image files, for images whose size is known only when the export runs.

The runtimes' own resizing ops differ from each other and from ours. So every new line of pixels is
spelled out as a weighted sum of old ones, in stock ops that all formats have.
"""

from typing import Any

import numpy as np
from keras import KerasTensor, ops
from PIL import Image

_ROWS, _COLUMNS = 1, 2
_CUBIC_STEPS = 1024  # TensorFlow looks its cubic weights up in a table of this size
_LONGEST_SIDE = 2**14  # up to which Pillow's ties are looked up

Length = Any  # a number, or a tensor of shape (1, 1)


def resized_in_graph(images: KerasTensor, height: int, width: int, how: str) -> KerasTensor:
    """What `est_cert.data.open_images` makes of these pixels, with ``resize=how``."""
    if how == "antialiased":
        return _antialiased(images, height, width)
    n_rows, n_columns = _length(images, _ROWS), _length(images, _COLUMNS)
    # Optimisers multiply by a constant's reciprocal, which moves TensorFlow's ties. Hide it.
    new_rows, new_columns = (ops.minimum(n_rows, 1.0) * side for side in (height, width))
    shrinking = ops.maximum(n_rows / new_rows, n_columns / new_columns)
    for axis, n_old, n_new, fitting in (
        (_ROWS, n_rows, height, _quotient(n_columns * height, width)),
        (_COLUMNS, n_columns, width, _quotient(n_rows * width, height)),
    ):
        places = np.arange(n_new, dtype=np.float32)[None]
        if how == "nearest":
            images = _weighted_sum(images, axis, [(_nearest(places, n_old), None)])
        elif how == "bicubic":
            images = _weighted_sum(images, axis, _cubic(places, n_old, n_new))
        elif how == "crop":
            kept = ops.minimum(ops.maximum(fitting, 1.0), n_old)
            taps = _linear(places, kept, n_new, first=_quotient(n_old - kept, 2))
            images = _weighted_sum(images, axis, taps)
        elif how == "pad":
            images = _weighted_sum(images, axis, _padded(places, n_old, n_old / shrinking))
        else:
            images = _weighted_sum(images, axis, _linear(places, n_old, n_new))
    return images


Taps = list[tuple[Any, Any]]  # old lines and their weights, each of shape (1, new lines)


def _weighted_sum(images: KerasTensor, axis: int, taps: Taps) -> KerasTensor:
    total = None
    for lines, weights in taps:
        part = ops.take(images, ops.cast(ops.reshape(lines, (-1,)), "int32"), axis=axis)
        if weights is not None:
            part = part * ops.reshape(weights, (-1, 1, 1) if axis == _ROWS else (-1, 1))
        total = part if total is None else total + part
    return total


def _ones_along(images: KerasTensor, axis: int) -> KerasTensor:
    """Shape (old lines, 1). A symbolic tensor has no other way to tell its size."""
    return ops.ones_like(images[0, :, 0, :1] if axis == _ROWS else images[0, 0, :, :1])


def _length(images: KerasTensor, axis: int) -> KerasTensor:
    return ops.sum(_ones_along(images, axis), axis=0, keepdims=True)


def _quotient(whole: KerasTensor, divisor: int) -> KerasTensor:
    return ops.floor((whole + 0.5) / divisor)


def _clipped(lines: KerasTensor, n_old: Length) -> KerasTensor:
    return ops.minimum(ops.maximum(lines, 0.0), n_old - 1)


def _linear(places: Any, n_old: Length, n_new: Length, first: Length = 0.0) -> Taps:
    above = ops.floor(centres := n_old / n_new * (places + 0.5) - 0.5)
    share = centres - above
    return [
        (_clipped(above, n_old) + first, 1 - share),
        (_clipped(above + 1, n_old) + first, share),
    ]


def _padded(places: np.ndarray, n_old: Length, size: Length) -> Taps:
    n_filled = ops.floor(ops.maximum(size, 1.0))
    inner = -ops.floor(ops.maximum((places.size - size) / 2, 0.0)) + places
    is_filled = ops.cast(ops.equal(inner, _clipped(inner, n_filled)), "float32")
    return [(lines, share * is_filled) for lines, share in _linear(inner, n_old, n_filled)]


def _cubic(places: np.ndarray, n_old: Length, n_new: int) -> Taps:
    above = ops.floor(centres := n_old / n_new * (places + 0.5) - 0.5)
    share, taps = ops.floor((centres - above) * _CUBIC_STEPS + 0.5) / _CUBIC_STEPS, []
    for step in range(-1, 3):
        x, lines = ops.abs(step - share), _clipped(above + step, n_old)
        weights = (1.5 * x - 2.5) * x * x + 1 if step in (0, 1) else ((2.5 - x / 2) * x - 4) * x + 2
        taps.append((lines, weights * ops.cast(ops.equal(lines, above + step), "float32")))
    total = sum(weights for _, weights in taps)
    return [(lines, weights / total) for lines, weights in taps]


def _nearest(places: np.ndarray, n_old: Length) -> KerasTensor:
    """A centre may lie on a border, where float64's rounding decides for Pillow. So we ask it."""
    n_new, lower = places.size, [-1]
    step = 2 * (n_new & -n_new)  # only its multiples have such ties
    for size in range(step, _LONGEST_SIDE, step):
        ramp = Image.fromarray(np.arange(size, dtype=np.int32)[None])
        picked = np.asarray(ramp.resize((n_new, 1), Image.Resampling.NEAREST))[0]
        exact = (2 * np.arange(n_new) + 1) * size // (2 * n_new)
        lower += (size * n_new + np.flatnonzero(picked < exact)).tolist()
    is_lower = ops.equal(n_old * n_new + places, np.array(lower, np.float32)[:, None])
    exact = _quotient(n_old * (2 * places + 1), 2 * n_new)
    return exact - ops.sum(ops.cast(is_lower, "float32"), axis=0, keepdims=True)


def _antialiased(images: KerasTensor, height: int, width: int) -> KerasTensor:
    """Its filter widens with the image, so it is a matrix. Pillow rounds bytes after each axis."""
    has_fractions = ops.cast(ops.greater(images, ops.floor(images)), "float32")
    are_bytes = 1 - ops.max(has_fractions, axis=(1, 2, 3), keepdims=True)
    x = ops.transpose(images, (0, 3, 1, 2))
    for axis, n_new in ((_COLUMNS, width), (_ROWS, height)):
        scale = _length(images, axis) / n_new
        centres = scale * (np.arange(n_new, dtype=np.float32)[None] + 0.5)
        gaps = ops.abs(ops.cumsum(_ones_along(images, axis), axis=0) - 0.5 - centres)
        weights = ops.maximum(1 - gaps / ops.maximum(scale, 1.0), 0.0)
        x = ops.matmul(x, weights / ops.sum(weights, axis=0, keepdims=True))
        x = ops.transpose(x + are_bytes * (ops.floor(x + 0.5) - x), (0, 1, 3, 2))
    return ops.transpose(x, (0, 2, 3, 1))
