"""What changes in front of the camera: weather, light, and the position of things."""

import math
from functools import lru_cache, partial

import cv2
import numpy as np
from numpy.random import Generator

from est_cert._base.pixels import LUMA
from est_cert.corruptions._camera import each_image, smooth, streak, to_bytes, zoom

_MUD, _WATER, _ICE = (63, 42, 20), (175, 238, 238), (225, 240, 255)
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32)
_TINY = np.float32(1e-12)


def _noise_layer(x: np.ndarray, rng: Generator, mean: float, sd: float) -> np.ndarray:
    return mean + sd * rng.standard_normal((*x.shape[:3], 1), np.float32)


def _tinted(layer: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """(N, H, W) times a colour. NumPy is slow to broadcast along so short a last axis."""
    return np.stack([layer * channel for channel in colour], axis=-1)


def snow(x: np.ndarray, rng: Generator, *constants: float) -> np.ndarray:
    mean, sd, flake_size, threshold, radius, blur_sd, keep = constants
    flakes = zoom(_noise_layer(x, rng, mean, sd), max(1.0, flake_size))
    flakes = np.minimum(flakes, 1) * (flakes >= threshold)
    flakes = streak(flakes, radius, blur_sd, rng.uniform(-135, -45, len(x)))
    grey = (x @ LUMA)[..., None] if x.shape[-1] == 3 else x
    whitened = keep * x + (1 - keep) * np.maximum(x, 1.5 * grey + 0.5)
    return whitened + (flakes + flakes[:, ::-1, ::-1])


def frost(x: np.ndarray, rng: Generator, keep: float, strength: float) -> np.ndarray:
    n_images, height, width, _ = x.shape
    pane = _frosted_pane(max(height, width))
    tops, lefts = (rng.integers(len(pane) - side, size=n_images) for side in (height, width))
    crops = [pane[top : top + height, left : left + width] for top, left in zip(tops, lefts)]
    return keep * x + _tinted(np.stack(crops), strength * _colour_for(x, _ICE))


@lru_cache(maxsize=4)
def _frosted_pane(image_side: int) -> np.ndarray:
    """A fixed texture, three images wide, of feathery ice needles over a patchy haze."""
    side, rng = 672, np.random.default_rng(0)
    needles = np.zeros((side, side), np.uint8)
    for _ in range(420):
        root, angle = complex(*rng.uniform(0, side, 2)), rng.uniform(0, 2 * np.pi)
        stem, shade = rng.uniform(25, 110) * np.exp(1j * angle), rng.uniform(90, 255)
        strokes = [(root, root + stem)]
        for along in rng.uniform(0, 1, 14):
            barb = 0.35 * (1 - along) * stem * np.exp(rng.choice([-1j, 1j]) * np.pi / 3)
            strokes.append((root + along * stem, root + along * stem + barb))
        for ends in strokes:
            start, end = ((int(point.real), int(point.imag)) for point in ends)
            cv2.line(needles, start, end, (shade,), 1, cv2.LINE_AA)
    crystals = needles.astype(np.float32) / 255
    glow = cv2.GaussianBlur(crystals, (0, 0), 3)
    haze = _plasma(1, 1024, 1.5, rng)[0, :side, :side]
    pane = np.clip(0.15 + 0.55 * haze + 0.35 * crystals + 0.7 * glow, 0, 1)
    return cv2.resize(pane, (3 * image_side, 3 * image_side), interpolation=cv2.INTER_AREA)


def fog(x: np.ndarray, rng: Generator, density: float, decay: float) -> np.ndarray:
    n_images, height, width, _ = x.shape
    side = 2 ** math.ceil(math.log2(max(height, width)))
    clouds = _plasma(n_images, side, decay, rng)[:, :height, :width]
    brightest = x.max(axis=(1, 2, 3), keepdims=True)
    fogged = x + _tinted(clouds, np.full(x.shape[-1], density, np.float32))
    return fogged * (brightest / (brightest + density))


def _plasma(count: int, side: int, decay: float, rng: Generator) -> np.ndarray:
    """Wrap-around diamond-square maps from 0 to 1; each level doubles the resolution."""
    grid, amplitude = np.zeros((count, 1, 1), np.float32), 1.0
    while grid.shape[1] < side:
        noise = (2 * rng.random((3, *grid.shape), np.float32) - 1) * amplitude
        down, right = grid + np.roll(grid, -1, 1), grid + np.roll(grid, -1, 2)
        centres = (down + np.roll(down, -1, 2)) / 4 + noise[0]
        finer = np.empty((count, 2 * grid.shape[1], 2 * grid.shape[1]), np.float32)
        finer[:, ::2, ::2] = grid
        finer[:, 1::2, 1::2] = centres
        finer[:, ::2, 1::2] = (right + centres + np.roll(centres, 1, 1)) / 4 + noise[1]
        finer[:, 1::2, ::2] = (down + centres + np.roll(centres, 1, 2)) / 4 + noise[2]
        grid, amplitude = finer, amplitude / decay**2
    grid -= grid.min(axis=(1, 2), keepdims=True)
    return grid / grid.max(axis=(1, 2), keepdims=True)


def spatter(x: np.ndarray, rng: Generator, *constants: float) -> np.ndarray:
    mean, sd, blur_sd, threshold, amount, is_mud = constants
    liquid = smooth(_noise_layer(x, rng, mean, sd), blur_sd)
    if is_mud:
        cover = smooth((liquid > threshold).astype(np.float32), amount)
        cover *= cover >= 0.8
        return x + cover * (_colour_for(x, _MUD) - x)
    liquid = to_bytes(liquid * (liquid >= threshold))
    drops = liquid * each_image(_highlights, liquid).astype(np.float32)
    drops *= amount / np.maximum(drops.max(axis=(1, 2, 3), keepdims=True), 1)
    return x + drops * _colour_for(x, _WATER)


def _highlights(liquid: np.ndarray) -> np.ndarray:
    """Emboss the distance from each drop's rim, so that the drop looks lit from one side."""
    depth = cv2.distanceTransform(255 - cv2.Canny(liquid, 50, 150), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(np.minimum(depth, 20), (3, 3)).astype(np.uint8))
    return cv2.blur(cv2.filter2D(relief, cv2.CV_8U, _EMBOSS), (3, 3))


def brightness(x: np.ndarray, rng: Generator, lift: float) -> np.ndarray:
    """Raise HSV value, which scales all channels alike."""
    x = x + _TINY  # so that black turns grey
    value = _over_channels(np.maximum, x)
    return x * (np.minimum(value + lift, 1) / value)


def contrast(x: np.ndarray, rng: Generator, factor: float) -> np.ndarray:
    def fade(image: np.ndarray) -> np.ndarray:
        channels = image.shape[-1]
        means = np.array(cv2.mean(image)[:channels])
        return cv2.transform(image, np.c_[factor * np.eye(channels), (1 - factor) * means])

    return each_image(fade, x)


def saturate(x: np.ndarray, rng: Generator, gain: float, offset: float) -> np.ndarray:
    """Change HSV saturation, which scales each channel's distance below the largest."""
    if x.shape[-1] == 1:
        return x
    value = _over_channels(np.maximum, x)
    chroma = value - _over_channels(np.minimum, x)
    new_chroma = np.minimum(gain * chroma + offset * value, value)
    result = value - (value - x) * (new_chroma / np.maximum(chroma, _TINY))
    if offset:  # a grey pixel has hue 0, so it turns red
        reddening = (new_chroma * (chroma == 0))[..., 0]
        result[..., 1] -= reddening
        result[..., 2] -= reddening
    return result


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
    warped = partial(cv2.warpAffine, dsize=(width, height), borderMode=cv2.BORDER_REFLECT_101)
    x = each_image(warped, x, warps)
    if not amplitude:
        return x
    noise = 2 * rng.random((2, n_images, height, width), np.float32) - 1
    columns, rows = amplitude * (_blur_matrix(height, sd) @ noise @ _blur_matrix(width, sd).T)
    columns += np.arange(width, dtype=np.float32)
    rows += np.arange(height, dtype=np.float32)[:, None]
    bent = partial(cv2.remap, interpolation=cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return each_image(bent, x, columns, rows)


@lru_cache(maxsize=16)
def _blur_matrix(side: int, sd: float) -> np.ndarray:
    """A reflecting Gaussian blur as a matrix: its kernel can be wider than the image."""
    from scipy.ndimage import gaussian_filter1d

    identity = np.eye(side, dtype=np.float32)
    return gaussian_filter1d(identity, sd, axis=0, mode="reflect", truncate=3)


def _colour_for(images: np.ndarray, rgb: tuple[int, int, int]) -> np.ndarray:
    """An 8-bit colour on the 0 to 1 scale, or its luminance for grey images."""
    colour = np.array(rgb, np.float32) / 255
    return colour if images.shape[-1] == 3 else (colour @ LUMA)[None]


def _over_channels(combine: np.ufunc, images: np.ndarray) -> np.ndarray:
    """``combine.reduce`` over the channels, which NumPy does slowly on so short an axis."""
    if images.shape[-1] == 1:
        return images
    return combine(combine(images[..., 0], images[..., 1]), images[..., 2])[..., None]
