"""Finding users' images and their labels, in a folder or an .npz file."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from est_cert._base.archives import read_npz
from est_cert._base.arguments import check_choice, option
from est_cert._base.choices import RESIZINGS
from est_cert._base.class_names import composed, is_text, listed, number_classes
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_label_columns, check_labels
from est_cert.data._images._files import (
    SUFFIXES,
    ImageFile,
    header_of,
    white_of,
)
from est_cert.data._images._image_set import ImageSet
from est_cert.data._tables._labels import (
    numbered,
    read_class_names,
    read_columns,
    read_labels,
    read_marks,
)
from est_cert.data._tables._text import handed_over, naming

# What file managers, network drives and editors leave in folders, beside hidden files.
_JUNK = re.compile(
    r"[.].*|__macosx|__pycache__|thumbs\.db|desktop\.ini|lost\+found|system volume information"
    r"|@(eadir|tmp|recycle|recently-snapshot|__thumb|transcode)|#(recycle|snapshot)|\$recycle\.bin",
    re.IGNORECASE,
)
_FLOAT_ERROR = 1e-3  # of a level of 255. A 16-bit count is 4e-3.
_ARRAY_NAMES = {"x": "y", "images": "labels"} | {
    f"x_{part}": f"y_{part}" for part in ("val", "test", "train")
}


def open_images(
    path: PathLike | tuple[ArrayLike, ArrayLike],
    *,
    labelled: bool = True,
    class_names: PathLike | Sequence[str] | None = None,
    labels: PathLike | None = None,
    resize: str = "bilinear",
    skip_unreadable: bool = False,
    multi_label: bool = False,
    other_columns: Sequence[str] = (),
) -> ImageSet:
    """Find the images in a folder, an .npz file, one image file, or a pair of arrays (x, y).

    Labelled images lie in one subfolder for each class, or come with ``labels``. The classes are
    numbered in alphabetical order, as Keras does, or in the order of ``class_names``.

    Parameters
    ----------
    path : path or (x, y)
        Arrays hold raw pixels, of shape (N, H, W) or (N, H, W, channels).
    labelled : bool, default=True
        Whether to require and read labels. One image file needs False.
    class_names : list of str, path or None, default=None
        The classes in the model's order, or a file with one on each line. None means the
        subfolders' alphabetical order.
    labels : path or None, default=None
        A CSV of file and class, or with a column of 0 and 1 for each class, for a folder of any
        layout. A file whose class is empty, NA or -1 is left out.
    resize : {"bilinear", "antialiased", "nearest", "bicubic", "crop", "pad"}, default="bilinear"
        How the model's training images were resized. The default is that of Keras's loader.
    skip_unreadable : bool, default=False
        Whether a broken file is listed in ``unreadable`` and read as black, rather than refused.
    multi_label : bool, default=False
        Read a 0 or 1 for each image and label: from a ``y`` of shape (N, L), or from a CSV with a
        column for each label, or with each file's labels in one cell, as in "cat|dog".
    other_columns : list of str, default=()
        Columns of ``labels`` to hand over, such as the patient. They are never taken for a label.

    Returns
    -------
    ImageSet
        Its ``read`` gives the pixels.

    Examples
    --------
    >>> np.savez("images.npz", x=np.zeros((2, 8, 8), np.uint8), y=["dog", "cat"])
    >>> images = open_images("images.npz")
    >>> images.labels.tolist()
    [1, 0]
    """
    check_choice("resize", resize, RESIZINGS)
    names = None if class_names is None else read_class_names(class_names)
    if not isinstance(path, tuple | str | os.PathLike):
        raise TypeError(f"The data must be a path, or a pair (x, y); got {type(path).__name__}.")
    if (source := None if isinstance(path, tuple) else Path(path)) and not source.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    folder = source if source and source.is_dir() else None
    if labels is not None and not (folder and isinstance(labels, str | os.PathLike)):
        raise ValueError(f"{option('labels')} must be a table's path, for a folder of images.")
    apart = [other_columns] if isinstance(other_columns, str) else list(other_columns)
    if apart and not (labels and labelled):
        raise ValueError(f"The column {apart[0]!r} needs a table: give {option('labels')}.")
    notes: list[str] = []
    if isinstance(path, tuple):
        arrays = dict(zip("xy", map(np.asarray, path)))
        images = _from_arrays(arrays, "the data", labelled, names, multi_label)
    elif not folder and Path(path).suffix.lower() == ".npz":
        images = _from_arrays(read_npz(path), str(path), labelled, names, multi_label)
    elif not labelled:
        files = _images_under(folder, notes) if folder else {Path(path).name: Path(path)}
        images = _of_files(files, notes, skip_unreadable)
    elif folder:
        files = _images_under(folder, notes)
        y, classes = _labels_of(folder, [*files], names, labels, multi_label, notes, apart)
        why = f"that {labels} has no label for" if labels else "outside the class folders"
        notes += _skipped(sorted(files[name] for name in files.keys() - {*y.index}), why)
        images = _of_files({name: files[name] for name in y.index}, notes, skip_unreadable)
        images.labels, images.class_names = y.to_numpy(copy=True), classes
        if labels:
            with naming(labels):
                columns = read_columns(labels, images.names, apart)
                images.other_columns = handed_over(columns, np.ones(len(images), bool))
    else:
        raise ValueError(f"{path} is neither an .npz file nor a folder of images.")
    images.resize, images.unreadable = resize, {} if skip_unreadable else None
    images.is_order_assumed = not names and images.class_names == sorted(images.class_names or [])
    return images


def _files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[str]:
    """Their paths within the folder."""
    if (real := folder.resolve()) in ancestors:
        return []  # a link that leads back up
    with os.scandir(folder) as entries:  # it knows the folders without asking the disk again
        kept = {entry.name: entry.is_dir() for entry in entries if not _JUNK.fullmatch(entry.name)}
    files = []
    for name in sorted(kept, key=os.path.normcase):
        inner = _files_under(folder / name, ancestors | {real}) if kept[name] else None
        files += [name] if inner is None else [f"{name}/{file}" for file in inner]
    return files


def _images_under(root: Path, notes: list[str]) -> dict[str, Path]:
    everything = {name: root / name for name in _files_under(root)}
    files = {name: path for name, path in everything.items() if path.suffix.lower() in SUFFIXES}
    others = [path for name, path in everything.items() if name not in files]
    notes += _skipped(others, "of other types")
    if not files:
        raise ValueError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))}).")
    return files


def _labels_of(
    root: Path,
    files: list[str],
    class_names: list[str] | None,
    table: PathLike | None,
    multi_label: bool,
    notes: list[str],
    apart: list[str],
) -> tuple["pd.Series[int] | pd.DataFrame", list[str] | None]:
    """The labels of the files that have one, by the files' names; and the classes."""
    if table and multi_label:
        return (marks := read_marks(table, files, class_names, notes, apart)), [*marks]
    if table:
        found = read_labels(table, files, class_names, notes, apart)
        if found.dtype == "category":
            class_names = class_names or [name for name in found.cat.categories if name]
        return numbered(found, class_names, table, notes)
    if multi_label:
        raise ValueError(
            "The head has several sigmoids, so it is multi-label, and class folders can't hold "
            f"its labels. Give a CSV of each file's labels with {option('labels')}."
        )
    if not (classes := {name: name.split("/")[0] for name in files if "/" in name}):
        raise ValueError(
            f"{root} has no labels: put its images in one subfolder for each class, or give a "
            f"CSV of file and class with {option('labels')}."
        )
    folders = sorted(e.name for e in root.iterdir() if e.is_dir() and not _JUNK.fullmatch(e.name))
    if empty := sorted({*folders} - {*classes.values()}):
        notes.append(f"The class folder(s) {listed(empty)} of {root} hold no images.")
    y, names = number_classes([*classes.values()], class_names or [*map(composed, folders)], root)
    return pd.Series(y, [*classes]), names


def _skipped(files: list[Path], why: str) -> list[str]:
    return [f"Skipped {len(files):,} file(s) {why}, such as {files[0]}."] if files else []


def _of_files(files: dict[str, Path], notes: list[str], skip_unreadable: bool) -> ImageSet:
    """Headers are cheap, and a bad one should stop the job before it starts."""
    found = [ImageFile(path) for path in files.values()]
    for row, file in enumerate(found):
        with suppress(*[ValueError] * skip_unreadable):
            found[row] = header_of(file.path)
    shape = next((file.shape for file in found if file.shape), None)
    shape = shape or header_of(found[0].path).shape  # which says why none can be read
    assert shape is not None
    is_deep = any(file.is_deep for file in found)
    return ImageSet(list(files), None, None, shape, False, found, notes, is_deep=is_deep)


def _from_arrays(
    named: dict[str, np.ndarray], path: str, labelled: bool, names: list[str] | None, multi: bool
) -> ImageSet:
    arrays = {key.lower(): array for key, array in named.items()}
    x_key = next((x for x in arrays if len(arrays) == 1), None)
    x_key = next((x for x in _ARRAY_NAMES if x in arrays), x_key)
    y_key = next((y for y in (_ARRAY_NAMES.get(x_key or ""), "y", "labels") if y in arrays), None)
    if x_key is None or (labelled and y_key is None):
        raise ValueError(
            f"{path} must hold the arrays x and y (or images and labels, or x_test and y_test); "
            f"it holds {', '.join(arrays) or 'none'}."
        )
    notes = [f"Read the array {x_key!r} of {path}."] if len(arrays) > 2 else []
    pixels, is_unit_scale = _on_byte_scale(arrays[x_key], f"{path}, array {x_key!r}", notes)
    height, width, channels = pixels.shape[1:]
    rows, shape = [str(row) for row in range(len(pixels))], (height, width, min(channels, 3))
    images = ImageSet(rows, None, names, shape, is_unit_scale, pixels, notes)
    images.is_deep = pixels.dtype != np.uint8
    if not (labelled and y_key):
        return images
    if is_text(y := arrays[y_key]) and not multi:
        y, images.class_names = number_classes(y, names, path)
    if multi and y.ndim != 2:
        raise ValueError(
            f"The head has several sigmoids, so it is multi-label, and {path} must hold a 0 or "
            f"1 for each image and label; its labels have shape {y.shape}."
        )
    has_columns = y.ndim == 2 and (multi or y.shape[1] > 1)
    n_classes = y.shape[1] if has_columns else np.iinfo(np.int32).max  # the model knows, later
    check = check_label_columns if multi else check_labels
    images.labels = check(y, (len(pixels), n_classes), f"The label array of {path}")
    return images


def _on_byte_scale(x: np.ndarray, where: str, notes: list[str]) -> tuple[np.ndarray, bool]:
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4) or not x.size or x.dtype.kind not in "uif":
        raise ValueError(
            f"{where} must hold numbers of shape (N, H, W) or (N, H, W, channels), channels last; "
            f"got {x.dtype} of shape {x.shape}."
        )
    if x.dtype == np.uint8:
        return x, False
    whites = (1, 255) if x.dtype.kind == "f" else (255, 65535) if x.dtype == np.uint16 else (255,)
    if not (white := white_of(x, whites)):
        raise ValueError(
            f"{where} runs from {x.min():.4g} to {x.max():.4g}. Save raw pixels, from 0 to 255 "
            f"or 0 to 1, and give the model's own scale with {option('pixel_scale')}."
        )
    notes.append(f"Read the {x.dtype} values as pixels from 0 to {white}.")
    pixels = (x.astype(np.float32) / np.float32(white / 255)).clip(0, 255)
    whole = np.rint(pixels).astype(np.uint8)
    return whole if np.abs(pixels - whole).max() < _FLOAT_ERROR else pixels, white == 1
