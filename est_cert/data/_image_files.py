"""One image file, decoded into the pixels that a model takes."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from est_cert._base.choices import RESIZINGS
from est_cert._base.pixels import ImageShape
from est_cert.data._resizing import PILLOW_FILTERS, resized

Decoder = Callable[[bytes, int], np.ndarray]

MAX_IMAGE_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
)
_EXIF_ORIENTATION = 0x0112
_WARNING_FILTERS = threading.Lock()  # they are process-wide, and images are read in threads


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open the header. Whatever goes wrong inside the block becomes one line naming the file."""
    too_large = f"{path} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels."
    try:
        with _WARNING_FILTERS, warnings.catch_warnings():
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


def shape_of(path: Path) -> ImageShape:
    with _open_image(path) as image:
        return image.height, image.width, 1 if _is_grey(image) else 3


def read_image(
    path: Path, shape: ImageShape, resize: str, decoder: Decoder | None
) -> tuple[np.ndarray, list[str]]:
    """The pixels, and what had to be done to them."""
    with _open_image(path) as image:
        suits_decoder = image.format in ("JPEG", "MPO", "PNG") and image.mode != "CMYK"
        if decoder and suits_decoder and resize not in PILLOW_FILTERS:
            # A PNG's own getexif would decode it, to look behind its pixels.
            orientation = Image.Image.getexif(image).get(_EXIF_ORIENTATION, 1)
            upright = _turned(decoder(path.read_bytes(), shape[2]), orientation)
            pixels = resized(upright, shape, resize)
            changes = _conversions(image, shape) + _resizing(upright.shape[:2], shape, resize)
        else:
            orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
            ImageOps.exif_transpose(image, in_place=True)
            pixels, changes = fit_image(image, shape, resize)
    return pixels, changes + ["turned upright by their EXIF data"] * (orientation != 1)


def fit_image(image: Image.Image, shape: ImageShape, resize: str) -> tuple[np.ndarray, list[str]]:
    changes = _conversions(image, shape) + _resizing((image.height, image.width), shape, resize)
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        white = 65535 if _has_16_bits(image) else _white_of(values)
        changes += [f"read as 32-bit values from 0 to {white}"] * (not _has_16_bits(image))
        image = Image.fromarray(np.rint(values.clip(0, white) / (white / 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if image.mode != (mode := "L" if shape[2] == 1 else "RGB"):
        image = image.convert(mode)
    if resize in PILLOW_FILTERS:
        image = image.resize((shape[1], shape[0]), PILLOW_FILTERS[resize])
    return resized(np.atleast_3d(np.asarray(image)), shape, resize), changes


def _is_grey(image: Image.Image) -> bool:
    return image.mode[0] in "1LIF"


def _has_16_bits(image: Image.Image) -> bool:
    """Pillow widens some 16-bit files to its mode for 32 bits."""
    is_wide_tiff = isinstance(image, TiffImageFile) and image.tag_v2.get(BITSPERSAMPLE) == (32,)
    return image.mode[0] == "I" and not is_wide_tiff


def _white_of(values: np.ndarray) -> int:
    """32 bits are only a container, so the scale is the smallest usual one that fits."""
    darkest, brightest = float(values.min()), float(values.max())
    for white in (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535):
        if darkest >= -0.001 * white and brightest <= 1.001 * white:
            return white
    raise ValueError(
        f"its 32-bit pixels run from {darkest:.4g} to {brightest:.4g}, so their scale is unknown. "
        "Save it with 8 or 16 bits"
    )


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.getexif()[_EXIF_ORIENTATION] = orientation
    return np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))


def _conversions(image: Image.Image, shape: ImageShape) -> list[str]:
    wants_grey = shape[2] == 1
    happened = {
        "reduced from 16 to 8 bits": _has_16_bits(image),
        "stripped of transparency": image.has_transparency_data,
        f"converted to {'grey' if wants_grey else 'RGB'}": _is_grey(image) != wants_grey,
    }
    return [change for change, did in happened.items() if did]


def _resizing(size: tuple[int, ...], shape: ImageShape, resize: str) -> list[str]:
    change = f"resized to {shape[0]}x{shape[1]} ({resize}: {RESIZINGS[resize]})"
    return [change] * (size != tuple(shape[:2]))
