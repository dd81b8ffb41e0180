"""Users' images, from a folder or an .npz file, read on demand."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from est_cert._base.archives import read_npz
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_labels
from est_cert._base.options import option
from est_cert._base.pixels import ImageShape
from est_cert.data._class_names import read_class_names
from est_cert.data._image_files import SUFFIXES, fit_image, open_image, read_image

_ARRAY_NAMES = (
    ("x", "y"),
    ("images", "labels"),
    ("x_val", "y_val"),
    ("x_test", "y_test"),
    ("x_train", "y_train"),
)
_JUNK = ("__MACOSX", "Thumbs.db", "desktop.ini")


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

    Examples
    --------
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

    def __len__(self) -> int:
        return len(self.names)

    def read(
        self, shape: ImageShape | None = None, rows: Sequence[int] | np.ndarray | None = None
    ) -> np.ndarray:
        """Decode images, converted and resized to fit.

        Parameters
        ----------
        shape : (height, width, channels) or None, default=None
            None means ``own_shape``.
        rows : array of int or None, default=None
            None reads all.

        Returns
        -------
        uint8 array of shape (rows, height, width, channels)
        """
        shape = shape or self.own_shape
        wanted = np.arange(len(self)) if rows is None else np.asarray(rows)
        if isinstance(self._items, np.ndarray) and self._items.shape[1:] == shape:
            return self._items[wanted]
        pixels = np.empty((len(wanted), *shape), np.uint8)
        for position, row in enumerate(wanted.tolist()):
            item = self._items[row]
            if isinstance(item, Path):
                pixels[position], self._changes[row] = read_image(item, shape)
            else:
                image = Image.fromarray(item[..., 0] if item.shape[-1] == 1 else item)
                pixels[position], self._changes[row] = fit_image(image, shape)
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
        for row in rows:
            self.read(shape, [row])

    @property
    def notes(self) -> list[str]:
        """What was skipped, and what was done to the images read so far."""
        counts = Counter(change for changes in self._changes.values() for change in changes)
        done = ", ".join(f"{count:,} {change}" for change, count in counts.most_common())
        return self._notes + [f"Images: {done}."] * bool(done)


def open_images(
    path: PathLike | tuple[ArrayLike, ArrayLike],
    *,
    labelled: bool = True,
    class_names: PathLike | Sequence[str] | None = None,
) -> ImageSet:
    """Find the images in a folder, an .npz file, one image file, or a pair of arrays (x, y).

    Labelled images lie in one subfolder for each class. The classes are numbered in the
    subfolders' alphabetical order, as Keras does, or in the order of ``class_names``.

    Parameters
    ----------
    path : path or (x, y)
        Arrays hold raw pixels, of shape (N, H, W) or (N, H, W, channels).
    labelled : bool, default=True
        Whether to require and read labels. One image file needs False.
    class_names : list of str, path or None, default=None
        The classes in the model's order, or a file with one on each line. None means the
        subfolders' alphabetical order.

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
    names = None if class_names is None else list(map(_composed, read_class_names(class_names)))
    if isinstance(path, tuple):
        return _from_arrays(dict(zip("xy", map(np.asarray, path))), "the data", labelled, names)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The data must be a path, or a pair (x, y); got {type(path).__name__}.")
    source = Path(path)
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    if source.is_dir():
        return _from_folder(source, labelled, names)
    if source.suffix.lower() == ".npz":
        return _from_arrays(read_npz(source), str(source), labelled, names)
    if labelled:
        raise ValueError(
            f"{source} is neither an .npz file nor a folder with one subfolder a class."
        )
    return _from_files([source], source.parent, None, None, [])


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def _files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in ancestors:
        return []  # a link that leads back up
    entries = sorted(entry for entry in folder.iterdir() if not _is_junk(entry.name))
    return [
        file
        for entry in entries
        for file in (_files_under(entry, ancestors | {real}) if entry.is_dir() else [entry])
    ]


def _from_folder(root: Path, labelled: bool, class_names: list[str] | None) -> ImageSet:
    everything = _files_under(root)
    files = [file for file in everything if file.suffix.lower() in SUFFIXES]
    notes = _skipped([f for f in everything if f.suffix.lower() not in SUFFIXES], "of other types")
    if not files:
        raise ValueError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))}).")
    if not labelled:
        return _from_files(files, root, None, None, notes)
    notes += _skipped([file for file in files if file.parent == root], "outside the class folders")
    files = [file for file in files if file.parent != root]
    if not files:
        raise ValueError(f"{root} has no labels: put its images in one subfolder for each class.")
    folders = sorted(e.name for e in root.iterdir() if e.is_dir() and not _is_junk(e.name))
    class_names = class_names or [_composed(name) for name in folders]
    index_of = {name: index for index, name in enumerate(class_names)}
    own_folders = [_composed(file.relative_to(root).parts[0]) for file in files]
    if unknown := sorted(set(own_folders) - index_of.keys()):
        raise ValueError(f"The folder {root / unknown[0]} is not among the given class names.")
    if repeated := sorted(
        {name for name in own_folders if class_names.count(name) > 1}
        if len(index_of) < len(class_names)
        else ()
    ):
        raise ValueError(
            f"The class name {repeated[0]!r} is given twice, so its folder is ambiguous."
        )
    labels = np.array([index_of[name] for name in own_folders])
    return _from_files(files, root, labels, class_names, notes)


def _skipped(files: list[Path], why: str) -> list[str]:
    return [f"Skipped {len(files):,} file(s) {why}, such as {files[0]}."] if files else []


def _from_files(
    files: list[Path],
    root: Path,
    labels: np.ndarray | None,
    class_names: list[str] | None,
    notes: list[str],
) -> ImageSet:
    shapes = []
    for file in files:  # headers are cheap, and a bad one should stop the job before it starts
        with open_image(file) as image:
            shapes.append((image.height, image.width, 1 if image.mode[0] in "1LI" else 3))
    names = [file.relative_to(root).as_posix() for file in files]
    return ImageSet(names, labels, class_names, shapes[0], False, files, notes)


def _from_arrays(
    named: dict[str, np.ndarray], path: str, labelled: bool, class_names: list[str] | None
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
    pixels, is_unit_scale = _as_bytes(arrays[x_key], f"{path}, array {x_key!r}", notes)
    labels = None
    if labelled and y_key:
        labels, class_names = _npz_labels(arrays[y_key], len(pixels), class_names, path)
    height, width, channels = pixels.shape[1:]
    shape = (height, width, min(channels, 3))
    names = [str(row) for row in range(len(pixels))]
    return ImageSet(names, labels, class_names, shape, is_unit_scale, pixels, notes)


def _as_bytes(x: np.ndarray, where: str, notes: list[str]) -> tuple[np.ndarray, bool]:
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
    notes.append(f"Read the {x.dtype} values as pixels from 0 to {white}, and rounded to 8 bits.")
    return np.rint(x.astype(np.float32) * (255 / white)).astype(np.uint8), white == 1


def _npz_labels(
    y: np.ndarray, n_images: int, class_names: list[str] | None, path: str
) -> tuple[np.ndarray, list[str] | None]:
    if y.dtype.kind in "US":
        texts = [_composed(text) for text in y.astype(str).ravel()]
        class_names = class_names or sorted(set(texts))
        if unknown := sorted(set(texts) - set(class_names)):
            raise ValueError(
                f"The label {unknown[0]!r} in {path} is not among the given class names."
            )
        y = np.array([class_names.index(text) for text in texts])
    is_one_hot = y.ndim == 2 and y.shape[1] > 1
    n_classes = y.shape[1] if is_one_hot else np.iinfo(np.int32).max  # the model knows, later
    return check_labels(y, (n_images, n_classes), f"The label array of {path}"), class_names
