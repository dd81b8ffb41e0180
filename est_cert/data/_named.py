"""Published data sets: by name, local or downloaded; and CIFAR-10-C and ImageNet-C folders."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.arguments import check_choice, check_count
from est_cert._base.files import PathLike
from est_cert.data._downloads import Arrays, downloaded
from est_cert.data._images._open import open_images

DATASETS = ("mnist", "fashion_mnist", "cifar10", "digits", "svhn", "notmnist", "cinic10")
"""The names that `load_dataset` and `load_splits` take."""

_FULL_SIZES = {"mnist": 70_000, "fashion_mnist": 70_000, "cifar10": 60_000, "svhn": 26_032}
_MAX_DEFAULT_CALIBRATION = 5000
_N_SEVERITIES = 5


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
    files = [_digits()] if name == "digits" else _local_files(name) or [downloaded(name)]
    parts = [_joined(files, split) for split in ("train", "test")]
    if not (some := parts[0] or parts[1]):
        raise ValueError(f"{name}'s files hold neither x_train and y_train, nor x_test and y_test.")
    train, test = (part or some.take(slice(0)) for part in parts)
    if (n_images := len(train.y) + len(test.y)) < _FULL_SIZES.get(name, 0):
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
    if not (setting := os.environ.get("EST_CERT_DATA")):
        return []
    folder = Path(setting).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"EST_CERT_DATA is set to {folder}, which is not a folder.")
    paths = sorted([*folder.glob(f"{name}.npz"), *folder.glob(f"{name}_*.npz")])
    return [read_npz(path) for path in paths]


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


@dataclass(frozen=True)
class Splits:
    """Three disjoint parts of one data set.

    Attributes
    ----------
    train, calibration, test : Labelled
        Each a pair ``(x, y)``.
    num_classes : int
        The highest label, plus one.
    held_out_rows : array of int
        Each calibration image's row in the data set's own test part, and then each test image's. It
        is negative for an image from the training part.
    """

    train: Labelled
    calibration: Labelled
    test: Labelled
    num_classes: int
    held_out_rows: np.ndarray

    @property
    def sizes(self) -> dict[str, int]:
        """The number of images in "train", "calibration" and "test"."""
        return {name: len(getattr(self, name).y) for name in ("train", "calibration", "test")}


def load_splits(
    name: str,
    *,
    train_size: int | None = None,
    calibration_size: int | None = None,
    test_size: int | None = None,
    seed: int = 0,
) -> Splits:
    """Split a named data set.

    Its own training part and its own test part are each shuffled, and laid end to end. Training
    rows come from the front, test rows from the back, and calibration rows from just before
    those. So the test split stays inside the official one whenever it fits there.

    Parameters
    ----------
    name : str
        One of `DATASETS`.
    train_size : int or None, default=None
        None means all that remains.
    calibration_size : int or None, default=None
        None means a fifth of the images, at most 5,000.
    test_size : int or None, default=None
        None means the official test part, or a quarter of a set that has only one part.
    seed : int, default=0
        For the shuffles.

    Returns
    -------
    Splits

    Examples
    --------
    >>> load_splits("digits").sizes
    {'train': 989, 'calibration': 359, 'test': 449}
    """
    own_train, own_test = load_dataset(name)
    n_train, n_test = len(own_train.y), len(own_test.y)
    total = n_train + n_test
    if test_size is None:
        test_size = n_test if n_train and n_test else total // 4
    if calibration_size is None:
        calibration_size = min(total // 5, _MAX_DEFAULT_CALIBRATION)
    held_out = check_count("test_size", test_size)
    held_out += check_count("calibration_size", calibration_size)
    if train_size is None:
        train_size = max(1, total - held_out)
    if check_count("train_size", train_size) + held_out > total:
        raise ValueError(
            f"{name} has {total:,} images, too few for {train_size:,} train, "
            f"{calibration_size:,} calibration and {test_size:,} test."
        )
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    order = np.concatenate([rng.permutation(n_train), n_train + rng.permutation(n_test)])
    everything = Labelled(*(np.concatenate(pair) for pair in zip(own_train, own_test)))
    return Splits(
        train=everything.take(order[:train_size]),
        calibration=everything.take(order[-held_out:-test_size]),
        test=everything.take(order[-test_size:]),
        num_classes=int(everything.y.max()) + 1,
        held_out_rows=order[-held_out:] - n_train,
    )


def read_published_corruption(
    folder: PathLike, name: str, severity: int, *, rows: Sequence[int] | np.ndarray | None = None
) -> Labelled:
    """One corruption at one severity, in the order of the clean test set.

    Parameters
    ----------
    folder : path
        CIFAR-10-C (``fog.npy``, ``labels.npy``) or ImageNet-C (``fog/3/<class>/<image>``, also one
        level down, as in ``weather/fog``).
    name : str
        The corruption, as the folder spells it.
    severity : int
        From 1 to 5.
    rows : array of int or None, default=None
        None reads all. One severity of ImageNet-C takes 7.5 GB, so read it in parts.

    Returns
    -------
    Labelled
        uint8 images, and their labels.

    Examples
    --------
    >>> np.save("fog.npy", np.zeros((10, 32, 32, 3), np.uint8))
    >>> np.save("labels.npy", [0, 1] * 5)
    >>> read_published_corruption(".", "fog", 3).x.shape
    (2, 32, 32, 3)
    """
    root = Path(folder)
    if check_count("severity", severity) > _N_SEVERITIES:
        raise ValueError(f"The published sets have severities 1 to 5; got {severity}.")
    if (root / f"{name}.npy").is_file():
        x, y = read_npy(root / f"{name}.npy"), read_npy(root / "labels.npy").ravel()
        if len(x) % _N_SEVERITIES or len(y) != len(x) or x.ndim != 4 or x.dtype != np.uint8:
            raise ValueError(
                f"{root / name}.npy must hold five equal blocks of uint8 images, with one label "
                f"for each; got {x.dtype} of shape {x.shape}, and {len(y)} labels."
            )
        block = np.split(np.arange(len(x)), _N_SEVERITIES)[severity - 1]
        return Labelled(x, y.astype(np.int64)).take(block if rows is None else block[rows])
    for candidate in (root / name, *(group / name for group in sorted(root.glob("*/")))):
        if (candidate / str(severity)).is_dir():
            images = open_images(candidate / str(severity))
            assert images.labels is not None
            pixels = images.read((*images.own_shape[:2], 3), rows)
            return Labelled(pixels, images.labels if rows is None else images.labels[rows])
    raise FileNotFoundError(f"{root} holds neither {name}.npy nor the folder {name}/{severity}.")
