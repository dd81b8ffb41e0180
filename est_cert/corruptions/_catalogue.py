"""Every corruption's family and constants, and the entry point that applies them to a batch."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_number
from est_cert._base.blocks import BLOCK_VALUES, map_blocks, row_blocks
from est_cert._base.pixels import BYTE_RANGE, MIN_SIDE, ValueRange, check_value_range
from est_cert._base.scored import NameOrFunction
from est_cert.corruptions import _camera, _scene
from est_cert.corruptions._camera import to_bytes

CIFAR_SIDE, IMAGENET_SIDE = 32, 224
_SWITCH_SIDE = math.sqrt(CIFAR_SIDE * IMAGENET_SIDE)  # 84.7: equally many times from both


@dataclass(frozen=True)
class Corruption:
    formula: Callable[..., np.ndarray]
    cifar: Sequence[Any]  # for severities 1 to 5: one constant, or a tuple of them
    imagenet: Sequence[Any]
    lengths: tuple[int, ...] = ()  # which constants are in pixels
    shrinks: bool = False  # whether lengths fall below 32 px; a sub-pixel blur would do nothing
    on_bytes: bool = False  # whether the formula maps uint8 to uint8
    block_scale: int = 1  # larger blocks, for a formula so cheap that calling it is the cost
    continuous: bool = False  # whether its one constant can be interpolated, from 0

    def constants(self, severity: float, side: int) -> list[Any]:
        """The nearer published table, with its lengths scaled to the shorter side."""
        small = side < _SWITCH_SIDE
        table = self.cifar if small else self.imagenet
        if self.continuous:
            return [float(np.interp(severity, range(6), [0, *table]))]
        if not self.shrinks:
            side = max(side, CIFAR_SIDE)
        scale = side / (CIFAR_SIDE if small else IMAGENET_SIDE)
        row = table[int(severity) - 1]
        values = row if isinstance(row, tuple) else (row,)
        return [value * scale if i in self.lengths else value for i, value in enumerate(values)]


_DEGREES = (15, 30, 45, 60, 90)
_ROLLS = tuple(step / 14 for step in range(1, 6))

# fmt: off
_BY_FAMILY = {
    "noise": (
        Corruption(_camera.gaussian_noise, (.04, .06, .08, .09, .10), (.08, .12, .18, .26, .38)),
        Corruption(_camera.shot_noise, (500, 250, 100, 75, 50), (60, 25, 12, 5, 3), on_bytes=True),
        Corruption(_camera.impulse_noise, (.01, .02, .03, .05, .07), (.03, .06, .09, .17, .27)),
        Corruption(_camera.speckle_noise, (.06, .10, .12, .16, .20), (.15, .20, .35, .45, .60)),
    ),
    "blur": (
        Corruption(_camera.gaussian_blur, (.4, .6, .7, .8, 1), (1, 2, 3, 4, 6), lengths=(0,)),
        Corruption(
            _camera.defocus_blur,
            ((.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)),
            ((3, .1), (4, .5), (6, .5), (8, .5), (10, .5)),
            lengths=(0, 1),
        ),
        Corruption(
            _camera.glass_blur,
            ((.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)),
            ((.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)),
            lengths=(0, 1),
        ),
        Corruption(
            _camera.motion_blur,
            ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)),
            ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15)),
            lengths=(0, 1),
        ),
        Corruption(
            _camera.zoom_blur,
            ((1.06, .01), (1.11, .01), (1.15, .01), (1.20, .01), (1.25, .01)),
            ((1.11, .01), (1.15, .01), (1.20, .02), (1.24, .02), (1.30, .03)),
        ),
    ),
    "weather_and_light": (
        Corruption(
            _scene.snow,
            ((.1, .2, 1, .6, 8, 3, .95), (.1, .2, 1, .5, 10, 4, .9),
             (.15, .3, 1.75, .55, 10, 4, .9), (.25, .3, 2.25, .6, 12, 6, .85),
             (.3, .3, 1.25, .65, 14, 12, .8)),
            ((.1, .3, 3, .5, 10, 4, .8), (.2, .3, 2, .5, 12, 4, .7),
             (.55, .3, 4, .9, 12, 8, .7), (.55, .3, 4.5, .85, 12, 8, .65),
             (.55, .3, 2.5, .85, 12, 12, .55)),
            lengths=(2, 4, 5),
        ),
        Corruption(
            _scene.frost,
            ((1, .2), (1, .3), (.9, .4), (.85, .4), (.75, .45)),
            ((1, .4), (.8, .6), (.7, .7), (.65, .7), (.6, .75)),
        ),
        Corruption(
            _scene.fog,
            ((.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)),
            ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)),
        ),
        # Its blur isn't scaled: that would change how much of the noise passes the threshold.
        Corruption(
            _scene.spatter,
            ((.62, .1, .7, .7, .5, False), (.65, .1, .8, .7, .5, False),
             (.65, .3, 1, .69, .5, False), (.65, .1, .7, .69, .6, True),
             (.65, .1, .5, .68, .6, True)),
            ((.65, .3, 4, .69, .6, False), (.65, .3, 3, .68, .6, False),
             (.65, .3, 2, .68, .5, False), (.65, .3, 1, .65, 1.5, True),
             (.67, .4, 1, .65, 1.5, True)),
        ),
        Corruption(_scene.brightness, (.05, .10, .15, .20, .30), (.1, .2, .3, .4, .5)),
        Corruption(_scene.contrast, (.75, .5, .4, .3, .15), (.4, .3, .2, .1, .05)),
        Corruption(
            _scene.saturate,
            ((.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)),
            ((.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)),
        ),
    ),
    "digital": (
        Corruption(
            _camera.jpeg_compression, (80, 65, 58, 50, 40), (25, 18, 15, 10, 7), on_bytes=True
        ),
        Corruption(
            _camera.pixelate, (.95, .9, .85, .75, .65), (.6, .5, .4, .3, .25), on_bytes=True,
            block_scale=8,
        ),
    ),
    "geometric": (
        Corruption(
            _scene.elastic_transform,
            ((0, 0, 2.56), (1.6, 6.4, 2.24), (2.56, 1.92, 1.92), (3.2, 1.28, 1.6), (3.2, .96, .96)),
            ((488, 170.8, 24.4), (488, 19.52, 48.8), (12.2, 2.44, 4.88), (17.08, 2.44, 4.88),
             (29.28, 2.44, 4.88)),
            lengths=(0, 1, 2), shrinks=True,
        ),
        Corruption(_scene.rotation, _DEGREES, _DEGREES, continuous=True),
        Corruption(_scene.translation, _ROLLS, _ROLLS, continuous=True),
    ),
}
# fmt: on

CATALOGUE = {entry.formula.__name__: entry for family in _BY_FAMILY.values() for entry in family}
NAMES = tuple(CATALOGUE)
"""The name of every corruption that `corrupt` knows, family by family."""

FAMILIES = MappingProxyType(
    {family: tuple(one.formula.__name__ for one in some) for family, some in _BY_FAMILY.items()}
)
"""A read-only map from each family to the names of its corruptions."""


def family_of(name: str) -> str:
    """The key of `FAMILIES` that a corruption belongs to.

    Parameters
    ----------
    name : str
        One of `NAMES`.

    Returns
    -------
    str

    Examples
    --------
    >>> family_of("fog")
    'weather_and_light'
    """
    check_choice("The corruption", name, NAMES)
    return next(family for family, names in FAMILIES.items() if name in names)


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
    batch = np.asarray(images)
    if batch.dtype.kind not in "uif":
        raise ValueError(f"images must hold integers or floats; got dtype {batch.dtype}.")
    has_layout = batch.ndim == 3 or (batch.ndim == 4 and batch.shape[3] in (1, 3))
    if not has_layout or min(batch.shape[1:3]) < MIN_SIDE:
        raise ValueError(
            f"images must be a batch of shape (N, H, W), (N, H, W, 1) or (N, H, W, 3), at least "
            f"{MIN_SIDE} px on each side; got shape {batch.shape}. For one image, pass image[None]."
        )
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
