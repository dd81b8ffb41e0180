"""One image file, decoded to the pixels of Keras's loaders, and brought to a model's shape."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from est_cert._base.choices import RESIZINGS
from est_cert._base.pixels import LUMA, ImageShape
from est_cert.data._images._resizing import PILLOW_FILTERS, resized

Decoder = Callable[[bytes, int], np.ndarray]

MAX_IMAGE_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
)
_SAME_COLOUR = 8  # levels of 255
_WARNING_FILTERS = threading.Lock()  # they are process-wide, and images are read in threads


class ImageFile(NamedTuple):
    """A file, and what its header says. The defaults stand for a header that can't be read."""

    path: Path
    shape: ImageShape | None = None
    is_deep: bool = False  # whether it has more than 8 bits
    is_plain: bool = False  # whether Keras's decoder gives all that there is to know


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside the block becomes one line naming the file."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is over the limit of {MAX_IMAGE_PIXELS:,} pixels.") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"{path} is damaged or not an image.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{path} can't be read as an image: {error}.") from error


def _opened(path: Path) -> Image.Image:
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        image = Image.open(path, formats=_FORMATS)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def header_of(path: Path) -> ImageFile:
    with _naming(path), _opened(path) as image:
        shape, is_deep = (image.height, image.width, 1 if _is_grey(image) else 3), _bits(image) > 8
        is_plain = _suits_decoder(image) and not (is_deep or image.has_transparency_data)
        return ImageFile(path, shape, is_deep, is_plain and _orientation(image) == 1)


def read_image(
    file: ImageFile, shape: ImageShape, resize: str, decoder: Decoder | None
) -> tuple[np.ndarray, list[str]]:
    """The pixels, and what had to be done to them."""
    decoder = None if resize in PILLOW_FILTERS else decoder
    changes = _conversion(file.shape[2] == 1, shape) if file.shape else []
    with _naming(file.path):
        if decoder and file.is_plain:
            pixels = decoder(file.path.read_bytes(), shape[2])
        else:
            pixels = _with_pillow(file.path, shape[2], decoder, changes)
    pixels, fitting = fit_pixels(pixels, shape, resize)
    return pixels, list(dict.fromkeys(changes + fitting))


def _with_pillow(
    path: Path, channels: int, decoder: Decoder | None, changes: list[str]
) -> np.ndarray:
    with _opened(path) as image:
        if (orientation := _orientation(image)) != 1:
            changes.insert(0, "turned upright by their EXIF data")
        if _bits(image) > 8:
            pixels = _deep_pixels(image, path, changes)
        elif image.has_transparency_data and _is_drawing(rgba := np.asarray(image.convert("RGBA"))):
            pixels = rgba
        else:
            changes += ["stripped of transparency"] * image.has_transparency_data
            if decoder and _suits_decoder(image):
                pixels = decoder(path.read_bytes(), channels)
            else:
                solid = image.convert("RGBA") if image.has_transparency_data else image
                pixels = np.atleast_3d(np.asarray(solid.convert("L" if channels == 1 else "RGB")))
        # A TIFF's decoders have turned it already.
        return pixels if image.format == "TIFF" else _turned(pixels, orientation)


def _suits_decoder(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO", "PNG") and image.mode != "CMYK"


def _orientation(image: Image.Image) -> int:
    """A PNG's own getexif would decode it, to look behind its pixels."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def fit_pixels(pixels: np.ndarray, shape: ImageShape, resize: str) -> tuple[np.ndarray, list[str]]:
    """From uint8 or float32 pixels with 1, 3 or 4 channels."""
    changes = _conversion(pixels.shape[2] == 1, shape) if pixels.shape[2] != 4 else []
    if pixels.shape[2] == 4:
        is_drawing = _is_drawing(pixels)
        changes += ["drawn on a plain background" if is_drawing else "stripped of transparency"]
        pixels = _on_background(pixels) if is_drawing else pixels[..., :3]
    if pixels.shape[2] < shape[2]:
        pixels = pixels.repeat(3, axis=2)
    elif pixels.shape[2] > shape[2]:
        grey = (pixels @ LUMA)[..., None]
        pixels = np.rint(grey).astype(np.uint8) if pixels.dtype == np.uint8 else grey
    if pixels.shape[:2] != tuple(shape[:2]):
        changes += [f"resized to {shape[0]}x{shape[1]} ({resize}: {RESIZINGS[resize]})"]
    return resized(pixels, shape, resize), changes


def _is_drawing(rgba: np.ndarray) -> bool:
    """Whether dropping the alpha channel, as Keras's loader does, would drop the picture."""
    is_hidden = rgba[..., 3] < rgba[..., 3].max() / 2
    if not is_hidden.any():
        return False
    hidden, shown = rgba[is_hidden, :3], rgba[~is_hidden, :3]
    vanishes = np.abs(shown - np.median(hidden, axis=0)).max(axis=1) < _SAME_COLOUR
    return bool(vanishes.all() or (is_hidden.mean() > 0.5 and vanishes.mean() > 0.75))


def _on_background(rgba: np.ndarray) -> np.ndarray:
    """White for dark strokes, and black for light ones."""
    colour, alpha = rgba[..., :3], rgba[..., 3:] / np.float32(255)
    background = 255 * (np.median(colour[alpha[..., 0] < alpha.max() / 2]) < 128)
    blend = (alpha * colour + (1 - alpha) * background).astype(np.float32)
    return np.rint(blend).astype(np.uint8) if rgba.dtype == np.uint8 else blend


def _is_grey(image: Image.Image) -> bool:
    return image.mode[0] in "1LIF"


def _conversion(is_grey: bool, shape: ImageShape) -> list[str]:
    return [f"converted to {'RGB' if is_grey else 'grey'}"] * (is_grey != (shape[2] == 1))


def _bits(image: Image.Image) -> int:
    """Of each channel in the file. Pillow's mode can have fewer, or more."""
    if isinstance(image, TiffImageFile):
        return int(np.max(image.tag_v2.get(BITSPERSAMPLE, 1)))
    is_deep_png = isinstance(image, PngImageFile) and any(
        ";16" in str(tile.args) for tile in image.tile
    )
    return 16 if is_deep_png or image.mode[0] in "IF" else 8


def _deep_pixels(image: Image.Image, path: Path, changes: list[str]) -> np.ndarray:
    """As float32 from 0 to 255. 32 bits are only a container: the smallest usual scale fits."""
    if image.mode[0] in "IF":
        values = np.atleast_3d(np.asarray(image))
    else:  # Pillow would keep only the high bytes of colours
        bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if bgr is None:
            raise ValueError("it is damaged or truncated")
        values = bgr[..., [2, 1, 0, 3][: bgr.shape[2]]]
    whites = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535)
    is_container = _bits(image) > 16 or image.mode == "F"
    if not (white := white_of(values, whites if is_container else [65535])):
        raise ValueError(
            f"its pixels run from {values.min():.4g} to {values.max():.4g}, so their scale is "
            "unknown. Save it with 8 or 16 bits, unsigned"
        )
    changes += [f"read as values from 0 to {white}"]
    return (values.clip(0, white) / (white / 255)).astype(np.float32)


def white_of(values: np.ndarray, whites: Sequence[int]) -> int | None:
    """The first of these scales that the values fit."""
    darkest, brightest = float(values.min()), float(values.max())
    return next((w for w in whites if darkest >= -0.001 * w and brightest <= 1.001 * w), None)


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's 5 to 8 are 1 to 4 after swapping the axes."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    flipped = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.ascontiguousarray(np.flip(pixels, flipped))
