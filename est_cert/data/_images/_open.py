"""Users' images, from a folder or an .npz file, read on demand."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.archives import read_npz
from est_cert._base.arguments import check_choice
from est_cert._base.choices import RESIZINGS
from est_cert._base.class_names import composed, listed, number_classes
from est_cert._base.files import PathLike
from est_cert._base.options import option
from est_cert.data._images._arrays import from_arrays
from est_cert.data._images._files import SUFFIXES, header_of
from est_cert.data._images._set import ImageSet
from est_cert.data._tables._labels import labelled_rows, read_class_names, read_labels, read_marks
from est_cert.data._tables._text import Column, naming

# What file managers, network drives and editors leave in folders, beside hidden files.
_JUNK = re.compile(
    r"[.].*|__macosx|__pycache__|thumbs\.db|desktop\.ini|lost\+found|system volume information"
    r"|@(eadir|tmp|recycle|recently-snapshot|__thumb|transcode)|#(recycle|snapshot)|\$recycle\.bin",
    re.IGNORECASE,
)


def open_images(
    path: PathLike | tuple[ArrayLike, ArrayLike],
    *,
    labelled: bool = True,
    class_names: PathLike | Sequence[str] | None = None,
    labels: PathLike | None = None,
    resize: str = "bilinear",
    skip_unreadable: bool = False,
    multi_label: bool = False,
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
    if not isinstance(path, tuple) and not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist.")
    is_folder = not isinstance(path, tuple) and Path(path).is_dir()
    if labels is not None and not (is_folder and isinstance(labels, str | os.PathLike)):
        raise ValueError(f"{option('labels')} must be a table's path, for a folder of images.")
    if isinstance(path, tuple):
        arrays = dict(zip("xy", map(np.asarray, path)))
        images = from_arrays(arrays, "the data", labelled, names, multi_label)
    elif (source := Path(path)).is_dir():
        images = _from_folder(source, labelled, names, labels, skip_unreadable, multi_label)
    elif source.suffix.lower() == ".npz":
        images = from_arrays(read_npz(source), str(source), labelled, names, multi_label)
    elif labelled:
        raise ValueError(f"{source} is neither an .npz file nor a folder of images.")
    else:
        images = _of_files({source.name: source}, None, None, [], False)
    images.resize, images.unreadable = resize, {} if skip_unreadable else None
    images.is_order_assumed = names is None and images.class_names == sorted(
        images.class_names or []
    )
    return images


def _is_junk(name: str) -> bool:
    return bool(_JUNK.fullmatch(name))


def _files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in ancestors:
        return []  # a link that leads back up
    entries = sorted(entry for entry in folder.iterdir() if not _is_junk(entry.name))
    return [
        file
        for entry in entries
        for file in (_files_under(entry, ancestors | {real}) if entry.is_dir() else [entry])
    ]


def _from_folder(
    root: Path,
    labelled: bool,
    class_names: list[str] | None,
    table: PathLike | None,
    skip_unreadable: bool,
    multi_label: bool,
) -> ImageSet:
    everything = _files_under(root)
    notes = _skipped([f for f in everything if f.suffix.lower() not in SUFFIXES], "of other types")
    files = {f.relative_to(root).as_posix(): f for f in everything if f.suffix.lower() in SUFFIXES}
    if not files:
        raise ValueError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))}).")
    if not labelled:
        return _of_files(files, None, None, notes, skip_unreadable)
    if table is None and multi_label:
        raise ValueError(
            "The head has several sigmoids, so it is multi-label, and class folders can't hold "
            f"its labels. Give a CSV of each file's labels with {option('labels')}."
        )
    if table is None:
        kept = [name for name in files if "/" in name]
        classes, folders = [name.split("/")[0] for name in kept], _subfolders(root)
        if not kept:
            raise ValueError(
                f"{root} has no labels: put its images in one subfolder for each class, or give a "
                f"CSV of file and class with {option('labels')}."
            )
        if empty := sorted({*folders} - {*classes}):
            notes.append(f"The class folder(s) {listed(empty)} of {root} hold no images.")
        labels, class_names = number_classes(
            classes, class_names or [*map(composed, folders)], root
        )
    elif multi_label:
        marks = read_marks(table, list(files), class_names, notes)
        kept, labels, class_names = list(marks.index), marks.to_numpy(), list(marks)
    else:
        found = read_labels(table, list(files), class_names, notes)
        with naming(table):
            found = found[labelled_rows(Column("label", found.to_numpy()), class_names, notes)]
        if found.dtype == "category":
            class_names = class_names or [name for name in found.cat.categories if name]
        kept = list(found.index)
        labels, class_names = number_classes(found, class_names, table, may_be_indices=True)
    why = "outside the class folders" if table is None else f"that {table} has no label for"
    notes += _skipped(sorted(files[name] for name in files.keys() - {*kept}), why)
    return _of_files(
        {name: files[name] for name in kept}, labels, class_names, notes, skip_unreadable
    )


def _subfolders(root: Path) -> list[str]:
    return sorted(e.name for e in root.iterdir() if e.is_dir() and not _is_junk(e.name))


def _skipped(files: list[Path], why: str) -> list[str]:
    return [f"Skipped {len(files):,} file(s) {why}, such as {files[0]}."] if files else []


def _of_files(
    files: dict[str, Path],
    labels: np.ndarray | None,
    class_names: list[str] | None,
    notes: list[str],
    skip_unreadable: bool,
) -> ImageSet:
    """Headers are cheap, and a bad one should stop the job before it starts."""
    paths, headers = list(files.values()), []
    for path in paths:
        with suppress(*[ValueError] * skip_unreadable):
            headers.append(header_of(path))
    shape = (headers or [header_of(paths[0])])[0][0]
    is_deep = any(is_deep for _, is_deep in headers)
    return ImageSet(list(files), labels, class_names, shape, False, paths, notes, is_deep=is_deep)
