"""Opening users' zip and NumPy files: no pickle, and no unbounded unpacking."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from est_cert._base.files import PathLike, existing_file

MAX_UNPACKED_BYTES = 32 * 2**30


def check_unpacked_size(name: object, n_bytes: int) -> None:
    if n_bytes > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{name} would unpack to {n_bytes / 2**30:,.0f} GiB; "
            f"the limit is {MAX_UNPACKED_BYTES / 2**30:g} GiB."
        )


@contextmanager
def open_zip(path: PathLike, kind: str) -> Iterator[zipfile.ZipFile]:
    """Open an archive. ``kind`` names what it should be, for the error."""
    try:
        with zipfile.ZipFile(existing_file(path)) as archive:
            check_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()))
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is damaged, cut short or not {kind} ({error}).") from error


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    arrays = {}
    with open_zip(path, "an .npz file") as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(".npy"):
                key = entry.filename.removesuffix(".npy")
                with archive.open(entry) as stream:
                    arrays[key] = read_array(stream, entry.file_size, f"{path} (array {key!r})")
    return arrays


def read_npy(path: PathLike) -> np.ndarray:
    source = existing_file(path)
    with source.open("rb") as stream:
        return read_array(stream, source.stat().st_size, str(path))


def read_array(stream: IO[bytes], stored_bytes: int, name: str) -> np.ndarray:
    npy = np.lib.format
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except ValueError as error:
        raise ValueError(f"{name} is damaged or not a NumPy array.") from error
    if dtype.hasobject:
        raise ValueError(
            f"{name} holds pickled Python objects, which are never loaded. "
            "Save it as an array of numbers or strings."
        )
    # NumPy allocates whatever the header claims, so compare that with what is really there.
    n_bytes = math.prod(shape) * dtype.itemsize
    check_unpacked_size(name, n_bytes)
    if n_bytes > stored_bytes - stream.tell():
        raise ValueError(f"{name} is cut short: its header promises shape {shape}.")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
