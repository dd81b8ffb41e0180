"""Writing that either completes or leaves the old file as it was, and tables that open safely."""

import csv
import errno
import io
import json
import math
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]

_NO_ROOM = {
    os.strerror(errno.ENOSPC): "the disk is full",
    os.strerror(errno.EDQUOT): "the disk's quota is used up",
    os.strerror(errno.EFBIG): "the disk, or a limit on this process, allows no file so large",
}
# Where the list separator is a semicolon, a spreadsheet starts a cell after one, even in quotes.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s"']*[=+\-@])"""


class WriteError(OSError):
    """A failed write whose message names its place already."""


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Name the place if there is no room. TensorFlow and HDF5 say that in errors of their own."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        for words, cause in _NO_ROOM.items():
            if words in str(error):
                raise WriteError(f"Can't write {place}: {cause} ({words}).") from error
        raise


@contextmanager
def scratch_folder(parent: PathLike | None = None) -> Iterator[Path]:
    """A new folder in ``parent``, or in the system's scratch space, which is removed afterwards.

    On Windows, tempfile retries almost for ever where it may not write, and what is moved out of
    its folders keeps their owner-only rights.
    """
    home = Path(tempfile.gettempdir() if parent is None else parent)
    scratch = home / f".partial-{secrets.token_hex(8)}"
    try:
        home.mkdir(parents=True, exist_ok=True)
        scratch.mkdir(0o700 if parent is None else 0o777)  # the system's space is shared
    except OSError as error:
        cause = "it is a file" if home.is_file() else error.strerror
        raise WriteError(f"Can't write to the folder {home}: {cause}.") from error
    place = f"to {home}" if parent else f"to the scratch folder {home}, which TMPDIR sets"
    try:
        with writing_to(place):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def writable_folder(path: PathLike) -> Path:
    """Create the folder, and fail now rather than after the long work if it can't be written."""
    with scratch_folder(path):
        return Path(path)


def writable_file(path: PathLike) -> Path:
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"Can't write the file {target}: it is a folder.")
    writable_folder(target.parent)
    return target


def existing_file(path: PathLike) -> Path:
    source = Path(path)
    if source.is_dir():
        raise IsADirectoryError(f"{source} is a folder, and a file is needed.")
    if not source.is_file():
        raise FileNotFoundError(f"{source} does not exist.")
    return source


@contextmanager
def atomic_path(path: PathLike, *, folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path of the same name, which replaces ``path`` if the block succeeds."""
    target = Path(path) if folder else writable_file(path)
    with scratch_folder(target.parent) as scratch:
        draft, previous = scratch / target.name, scratch / f"{target.name}.previous"
        try:
            with writing_to(target):
                yield draft
                if folder and target.exists():
                    target.replace(previous)  # a rename can't land on a folder that has content
                draft.replace(target)
        except OSError as error:
            if isinstance(error, WriteError) or scratch.name not in str(error.filename or scratch):
                raise
            cause = error.strerror or str(error).rstrip(".")
            raise WriteError(f"Can't write {target}: {cause}.") from error
        finally:
            if previous.exists() and not target.exists():
                previous.replace(target)


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def to_json(value: Any) -> str:
    """Strict JSON: NumPy values become plain ones, and NaN becomes null."""
    return json.dumps(_plain(value), indent=1, ensure_ascii=False, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_text(cell: Any) -> Any:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", cell) if isinstance(cell, str) else cell


def as_written(cell: str) -> str:
    """Undo `as_text`."""
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", cell) if "'" in cell else cell


def in_one_cell(names: Iterable[object]) -> str:
    """Separated by bars, and quoted as in a CSV where a name holds one: ``cat|"dog|wolf"``."""
    csv.writer(cell := io.StringIO(), delimiter="|", lineterminator="").writerow(names)
    return cell.getvalue()


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Plain UTF-8. None becomes an empty cell."""
    with (
        atomic_path(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        csv.writer(stream).writerows(map(as_text, row) for row in chain([header], rows))
