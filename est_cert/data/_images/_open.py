"""Users' images, from a folder or an .npz file: found at once, and decoded on demand."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from est_cert._base.archives import read_npz
from est_cert._base.arguments import check_choice, option
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.choices import RESIZINGS
from est_cert._base.class_names import composed, is_text, listed, number_classes, outputs_of
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_label_columns, check_labels
from est_cert._base.pixels import ImageShape
from est_cert.data._images._files import (
    SUFFIXES,
    Decoder,
    fit_pixels,
    header_of,
    read_image,
    white_of,
)
from est_cert.data._tables._labels import (
    numbered,
    read_class_names,
    read_columns,
    read_labels,
    read_marks,
)
from est_cert.data._tables._text import handed_over, naming

_CHECKED_AT_ONCE = 64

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


@dataclass(eq=False)
class ImageSet:
    """Images that have been found and checked, but not yet decoded.

    Attributes
    ----------
    names : list of str
        Each file's path within the folder, or each row's number.
    labels : array of shape (N,), or None
    class_names : list of str, or None
    own_shape : (height, width, channels) of the first image
    is_unit_scale : bool
        Whether an .npz file held floats from 0 to 1.
    resize : str
        As given to `open_images`.
    unreadable : dict of int to str, or None
        With ``skip_unreadable``: the rows that have failed to decode so far, each with the cause.
    is_deep : bool
        Whether the pixels have more than 8 bits. ``read`` keeps them if not ``rounded``.
    is_order_assumed : bool
        Whether ``class_names`` are in alphabetical order only because no other was given.
    other_columns : dict of str to array of shape (N,)
        The text of each column that was asked for.

    Examples
    --------
    >>> from est_cert.data import open_images
    >>> images = open_images((np.zeros((2, 8, 8), np.uint8), [0, 1]))
    >>> images.own_shape, images.read((16, 16, 3), rows=[1]).shape
    ((8, 8, 1), (1, 16, 16, 3))
    """

    names: list[str]
    labels: np.ndarray | None
    class_names: list[str] | None
    own_shape: ImageShape
    is_unit_scale: bool
    _items: Sequence[Path] | np.ndarray
    _notes: list[str]
    _changes: dict[int, list[str]] = field(default_factory=dict)
    resize: str = "bilinear"
    unreadable: dict[int, str] | None = None
    is_deep: bool = False
    is_order_assumed: bool = False
    other_columns: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def renumber(self, class_names: Sequence[str]) -> None:
        """Number the labels by a model's classes.

        Parameters
        ----------
        class_names : list of str
            They must include the images' own.
        """
        self.labels = outputs_of(self.class_names or [], class_names, "the images")[self.labels]
        self.class_names, self.is_order_assumed = list(class_names), False

    def read(
        self,
        shape: ImageShape | None = None,
        rows: Sequence[int] | np.ndarray | None = None,
        *,
        rounded: bool = True,
        decoder: Decoder | None = None,
    ) -> np.ndarray:
        """Decode images on all cores, converted and resized to fit.

        Parameters
        ----------
        shape : (height, width, channels) or None, default=None
            None means ``own_shape``.
        rows : array of int or None, default=None
            None reads all.
        rounded : bool, default=True
            If False, resized pixels keep their fractions, as in Keras's loader, and deep ones too.
        decoder : callable or None, default=None
            ``decoder(content, channels)`` gives the pixels of a JPEG or PNG file in place of
            Pillow, unless the resizing is Pillow's too ("antialiased" or "nearest").

        Returns
        -------
        array of shape (rows, height, width, channels)
            From 0 to 255: uint8, or float32 if not ``rounded`` and some pixels have fractions.
        """
        shape = shape or self.own_shape
        wanted = np.arange(len(self)) if rows is None else np.asarray(rows)
        if isinstance(self._items, np.ndarray) and self._items.shape[1:] == shape:
            own = self._items[wanted]
            return np.rint(own).astype(np.uint8) if rounded and self.is_deep else own
        pixels = np.empty((len(wanted), *shape), np.uint8 if rounded else np.float32)

        def fill(place: slice) -> bool:
            image = self._read_one(int(wanted[place.start]), shape, decoder)
            has_fractions = image.dtype != np.uint8
            pixels[place] = np.rint(image).clip(0, 255) if has_fractions and rounded else image
            return has_fractions

        interpolated = map_blocks(fill, row_blocks(len(wanted), 1, 1))
        return pixels if any(interpolated) else pixels.astype(np.uint8, copy=False)

    def _read_one(self, row: int, shape: ImageShape, decoder: Decoder | None) -> np.ndarray:
        item = self._items[row]
        if not isinstance(item, Path):
            pixels, self._changes[row] = fit_pixels(item, shape, self.resize)
            return pixels
        try:
            pixels, self._changes[row] = read_image(item, shape, self.resize, decoder)
        except ValueError as error:
            if self.unreadable is None:
                raise
            self.unreadable[row] = str(error)
            return np.zeros(shape, np.uint8)
        return pixels

    def check(self, shape: ImageShape, rows: Sequence[int] | np.ndarray) -> None:
        """Decode these images and drop them, so that a broken one stops a job early.

        Parameters
        ----------
        shape : (height, width, channels)
            The size at which the images are read.
        rows : array of int
            Positions among the images.
        """
        for some in row_blocks(len(rows), 1, _CHECKED_AT_ONCE):
            self.read(shape, rows[some])

    @property
    def notes(self) -> list[str]:
        """What was skipped, and what was done to the images read so far."""
        counts = Counter(change for row in sorted(self._changes) for change in self._changes[row])
        done = ", ".join(f"{count:,} {change}" for change, count in counts.most_common())
        return self._notes + [f"Images: {done}."] * bool(done)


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


def _files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in ancestors:
        return []  # a link that leads back up
    entries = sorted(entry for entry in folder.iterdir() if not _JUNK.fullmatch(entry.name))
    return [
        file
        for entry in entries
        for file in (_files_under(entry, ancestors | {real}) if entry.is_dir() else [entry])
    ]


def _images_under(root: Path, notes: list[str]) -> dict[str, Path]:
    everything = _files_under(root)
    notes += _skipped([f for f in everything if f.suffix.lower() not in SUFFIXES], "of other types")
    files = {f.relative_to(root).as_posix(): f for f in everything if f.suffix.lower() in SUFFIXES}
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
    paths, headers = list(files.values()), []
    for path in paths:
        with suppress(*[ValueError] * skip_unreadable):
            headers.append(header_of(path))
    shape = (headers or [header_of(paths[0])])[0][0]
    is_deep = any(is_deep for _, is_deep in headers)
    return ImageSet(list(files), None, None, shape, False, paths, notes, is_deep=is_deep)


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
