"""One image file, decoded into the 8-bit pixels that a model takes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from est_cert._base.pixels import ImageShape

MAX_IMAGE_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
)
_EXIF_ORIENTATION = 0x0112


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open the header. Whatever goes wrong inside the block becomes one line naming the file."""
    too_large = f"{path} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"{path} is damaged or not an image.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{path} can't be read as an image: {error}.") from error


def read_image(path: Path, shape: ImageShape) -> tuple[np.ndarray, list[str]]:
    """The pixels, and what had to be done to them."""
    with open_image(path) as image:
        is_turned = image.getexif().get(_EXIF_ORIENTATION, 1) != 1
        pixels, changes = fit_image(ImageOps.exif_transpose(image) or image, shape)
    return pixels, changes + ["turned upright by their EXIF data"] * is_turned


def fit_image(image: Image.Image, shape: ImageShape) -> tuple[np.ndarray, list[str]]:
    height, width, channels = shape
    changes = []
    if image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
        changes.append("reduced from 16 to 8 bits")
    elif image.mode == "F":
        raise ValueError("its pixels are floating-point, so their scale is unknown")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        changes.append("stripped of transparency")
    is_grey = image.mode in ("1", "L")
    if is_grey != (channels == 1):
        changes.append("converted to grey" if channels == 1 else "converted to RGB")
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        changes.append(f"resized to {height}x{width}")
    return np.asarray(image).reshape(shape), changes
