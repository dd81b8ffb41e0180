"""Published data sets: by name, local or downloaded; and CIFAR-10-C and ImageNet-C folders."""

import gzip
import hashlib
import http.client
import io
import os
import tarfile
import urllib.request
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.arguments import check_choice, check_count
from est_cert._base.files import PathLike, atomic_path
from est_cert.data._images._open import open_images

DATASETS = ("mnist", "fashion_mnist", "cifar10", "digits", "svhn", "notmnist", "cinic10")
"""The names that `load_dataset` and `load_splits` take."""

_FULL_SIZES = {"mnist": 70_000, "fashion_mnist": 70_000, "cifar10": 60_000, "svhn": 26_032}
_MAX_DEFAULT_CALIBRATION = 5000
Arrays = dict[str, np.ndarray]

# MNIST's own site no longer serves its files; this is the Common Visual Data Foundation's mirror.
_MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/"
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_SVHN_URL = "http://ufldl.stanford.edu/housenumbers/test_32x32.mat"
_IDX_FILES = {
    "x_train": "train-images-idx3-ubyte.gz",
    "y_train": "train-labels-idx1-ubyte.gz",
    "x_test": "t10k-images-idx3-ubyte.gz",
    "y_test": "t10k-labels-idx1-ubyte.gz",
}
_MNIST_MD5 = (
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
_FASHION_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)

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
    files = [_digits()] if name == "digits" else _local_files(name) or [_downloaded(name)]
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


def _downloaded(name: str) -> Arrays:
    if name not in _DOWNLOADS:
        raise FileNotFoundError(
            f"{name} has no download. Put {name}.npz, with x_test and y_test, in the folder that "
            "EST_CERT_DATA names."
        )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "est_cert"
    path = cache / f"{name}.npz"
    if not path.exists():
        arrays = _DOWNLOADS[name]()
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


def fetch(url: str, md5: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content: bytes = response.read()
    except http.client.HTTPException as error:
        raise OSError(f"The download of {url} was cut short ({error!r}). Try again.") from error
    except OSError as error:
        raise OSError(
            f"Can't download {url} ({error}). Without a network, set EST_CERT_DATA to a folder "
            "that holds the data set, or use the built-in 'digits'."
        ) from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise OSError(f"The download of {url} doesn't match its published checksum. Try again.")
    return content


def _idx_set(base_url: str, checksums: tuple[str, ...]) -> Arrays:
    arrays = {}
    for (key, file_name), md5 in zip(_IDX_FILES.items(), checksums):
        content = gzip.decompress(fetch(base_url + file_name, md5))
        n_axes = content[3]
        shape = np.frombuffer(content, ">u4", n_axes, offset=4)
        arrays[key] = np.frombuffer(content, np.uint8, offset=4 + 4 * n_axes).reshape(shape)
    return arrays


def _cifar10() -> Arrays:
    content = fetch(_CIFAR_URL, "c32a1d4ab5d03f1284b67883e8d87530")
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        files = {one.name: stream.read() for one in archive if (stream := archive.extractfile(one))}
    arrays = {}
    for split, marker in (("train", "data_batch"), ("test", "test_batch")):
        joined = b"".join(files[name] for name in sorted(files) if marker in name)
        records = np.frombuffer(joined, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        arrays[f"x_{split}"] = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        arrays[f"y_{split}"] = records[:, 0]
    return arrays


def _svhn() -> Arrays:
    from scipy.io import loadmat

    content = loadmat(io.BytesIO(fetch(_SVHN_URL, "eb5a983be6a315427106f1b164d9cef3")))
    # The file labels the digit 0 as 10.
    return {"x_test": content["X"].transpose(3, 0, 1, 2).copy(), "y_test": content["y"][:, 0] % 10}


_DOWNLOADS: dict[str, Callable[[], Arrays]] = {
    "mnist": partial(_idx_set, _MNIST_URL, _MNIST_MD5),
    "fashion_mnist": partial(_idx_set, _FASHION_URL + "fashion/", _FASHION_MD5),
    "cifar10": _cifar10,
    "svhn": _svhn,
}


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
