"""Images and labels that come as arrays."""

import numpy as np

from est_cert._base.class_names import is_text, number_classes
from est_cert._base.inputs import check_label_columns, check_labels
from est_cert._base.options import option
from est_cert.data._images._set import ImageSet

_FLOAT_ERROR = 1e-3  # of a level of 255. A 16-bit count is 4e-3.
_ARRAY_NAMES = (
    ("x", "y"),
    ("images", "labels"),
    ("x_val", "y_val"),
    ("x_test", "y_test"),
    ("x_train", "y_train"),
)


def from_arrays(
    named: dict[str, np.ndarray],
    path: str,
    labelled: bool,
    class_names: list[str] | None,
    multi_label: bool,
) -> ImageSet:
    arrays = {key.lower(): array for key, array in named.items()}
    x_key = next((x for x, _ in _ARRAY_NAMES if x in arrays), None)
    y_key = next(
        (y for y in (dict(_ARRAY_NAMES).get(x_key or ""), "y", "labels") if y in arrays), None
    )
    if x_key is None and len(arrays) == 1:
        (x_key,) = arrays
    if x_key is None or (labelled and y_key is None):
        raise ValueError(
            f"{path} must hold the arrays x and y (or images and labels, or x_test and y_test); "
            f"it holds {', '.join(arrays) or 'none'}."
        )
    notes = [f"Read the array {x_key!r} of {path}."] if len(arrays) > 2 else []
    pixels, is_unit_scale = _on_byte_scale(arrays[x_key], f"{path}, array {x_key!r}", notes)
    labels = None
    if labelled and y_key and multi_label:
        if (y := arrays[y_key]).ndim != 2:
            raise ValueError(
                f"The head has several sigmoids, so it is multi-label, and {path} must hold a 0 or "
                f"1 for each image and label; its labels have shape {y.shape}."
            )
        labels = check_label_columns(y, (len(pixels), y.shape[1]), f"The label array of {path}")
    elif labelled and y_key:
        labels, class_names = _npz_labels(arrays[y_key], len(pixels), class_names, path)
    height, width, channels = pixels.shape[1:]
    shape = (height, width, min(channels, 3))
    names = [str(row) for row in range(len(pixels))]
    is_deep = pixels.dtype != np.uint8
    return ImageSet(
        names, labels, class_names, shape, is_unit_scale, pixels, notes, is_deep=is_deep
    )


def _on_byte_scale(x: np.ndarray, where: str, notes: list[str]) -> tuple[np.ndarray, bool]:
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4) or not x.size or x.dtype.kind not in "uif":
        raise ValueError(
            f"{where} must hold numbers of shape (N, H, W) or (N, H, W, channels), channels last; "
            f"got {x.dtype} of shape {x.shape}."
        )
    if x.dtype == np.uint8:
        return x, False
    darkest, brightest = float(x.min()), float(x.max())
    white = 1 if x.dtype.kind == "f" and brightest <= 1.001 else 255
    if x.dtype == np.uint16 and brightest > white:
        white = 65535
    if not (darkest >= -0.001 * white and brightest <= 1.001 * white):
        raise ValueError(
            f"{where} runs from {darkest:.4g} to {brightest:.4g}. Save raw pixels, from 0 to 255 "
            f"or 0 to 1, and give the model's own scale with {option('pixel_scale')}."
        )
    notes.append(f"Read the {x.dtype} values as pixels from 0 to {white}.")
    pixels = (x.astype(np.float32) / np.float32(white / 255)).clip(0, 255)
    whole = np.rint(pixels).astype(np.uint8)
    return whole if np.abs(pixels - whole).max() < _FLOAT_ERROR else pixels, white == 1


def _npz_labels(
    y: np.ndarray, n_images: int, class_names: list[str] | None, path: str
) -> tuple[np.ndarray, list[str] | None]:
    if is_text(y):
        y, class_names = number_classes(y, class_names, path)
    is_one_hot = y.ndim == 2 and y.shape[1] > 1
    n_classes = y.shape[1] if is_one_hot else np.iinfo(np.int32).max  # the model knows, later
    return check_labels(y, (n_images, n_classes), f"The label array of {path}"), class_names
