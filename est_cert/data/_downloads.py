"""Downloading the named data sets once, each against its published checksum."""

import gzip
import hashlib
import http.client
import io
import os
import tarfile
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from est_cert._base.archives import read_npz
from est_cert._base.files import atomic_path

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


def downloaded(name: str) -> Arrays:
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
