"""Data sets by name: from the folder EST_CERT_DATA, from the cache, or downloaded."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from est_cert._base.archives import read_npz
from est_cert._base.arguments import check_choice
from est_cert._base.files import atomic_path
from est_cert.data._download import DOWNLOADS, Arrays

DATASETS = ("mnist", "fashion_mnist", "cifar10", "digits", "svhn", "notmnist", "cinic10")
"""The names that `load_dataset` and `load_splits` take."""

_FULL_SIZES = {"mnist": 70_000, "fashion_mnist": 70_000, "cifar10": 60_000, "svhn": 26_032}


class Labelled(NamedTuple):
    """Images and their labels, which unpack as ``(x, y)``.

    Attributes
    ----------
    x : uint8 array of shape (N, H, W, C)
        Pixels from 0 to 255.
    y : array of shape (N,)
        Integer labels.
    """

    x: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Labelled":
        """Select some of the images, with their labels.

        Parameters
        ----------
        rows : array or slice
            Any NumPy index along the first axis.

        Returns
        -------
        Labelled
        """
        return Labelled(self.x[rows], self.y[rows])


def load_dataset(name: str) -> tuple[Labelled, Labelled]:
    """A data set's own training and test parts; either can be empty.

    A warning says when a local copy is only part of the set.

    It is read from the folder that ``EST_CERT_DATA`` names, or else downloaded and cached. "digits"
    comes with scikit-learn.

    Parameters
    ----------
    name : str
        One of `DATASETS`.

    Returns
    -------
    tuple of Labelled
        The training part, and the test part.

    Examples
    --------
    >>> train, test = load_dataset("digits")
    >>> train.x.shape, len(test.y)
    ((1797, 8, 8, 1), 0)
    """
    check_choice("dataset", name, DATASETS)
    files = [_digits()] if name == "digits" else _local_files(name) or [_downloaded(name)]
    parts = [_joined(files, split) for split in ("train", "test")]
    some = next((part for part in parts if part is not None), None)
    if some is None:
        raise ValueError(
            f"The files of {name} hold neither x_train and y_train, nor x_test and y_test."
        )
    train, test = (some.take(slice(0)) if part is None else part for part in parts)
    n_images = len(train.y) + len(test.y)
    if n_images < _FULL_SIZES.get(name, 0):
        warnings.warn(
            f"The local copy of {name} is only part of the set: "
            f"{n_images:,} of {_FULL_SIZES[name]:,} images.",
            stacklevel=2,
        )
    return train, test


def _digits() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"x_train": np.rint(digits.images * 255 / 16).astype(np.uint8), "y_train": digits.target}


def _local_files(name: str) -> list[Arrays]:
    setting = os.environ.get("EST_CERT_DATA")
    if not setting:
        return []
    folder = Path(setting).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"EST_CERT_DATA is set to {folder}, which is not a folder.")
    paths = sorted([*folder.glob(f"{name}.npz"), *folder.glob(f"{name}_*.npz")])
    return [read_npz(path) for path in paths]


def _downloaded(name: str) -> Arrays:
    if name not in DOWNLOADS:
        raise FileNotFoundError(
            f"{name} has no download. Put {name}.npz, with x_test and y_test, in the folder that "
            "EST_CERT_DATA names."
        )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "est_cert"
    path = cache / f"{name}.npz"
    if not path.exists():
        arrays = DOWNLOADS[name]()
        with atomic_path(path) as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]
    return read_npz(path)


def _joined(files: list[Arrays], split: str) -> Labelled | None:
    holders = [arrays for arrays in files if {f"x_{split}", f"y_{split}"} <= arrays.keys()]
    if not holders:
        return None
    x = np.concatenate([arrays[f"x_{split}"] for arrays in holders])
    y = np.concatenate([arrays[f"y_{split}"].ravel() for arrays in holders])
    if x.dtype != np.uint8 or x.ndim not in (3, 4) or len(x) != len(y):
        raise ValueError(
            f"x_{split} must be uint8 images, one for each label; "
            f"got {x.dtype} of shape {x.shape} and {len(y)} labels."
        )
    return Labelled(x.reshape(*x.shape[:3], -1), y.astype(np.int64))
