"""Writing that either completes or leaves the old file as it was."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]


def writable_folder(path: PathLike) -> Path:
    """Create the folder, and fail now rather than after the long work if it can't be written."""
    folder = Path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise OSError(f"Can't write to the folder {folder}: {cause}.") from error
    return folder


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
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=writable_folder(target.parent)))
    draft, previous = scratch / target.name, scratch / f"{target.name}.previous"
    try:
        yield draft
        if folder and target.exists():
            target.replace(previous)  # a rename can't land on a folder that has content
        draft.replace(target)
    finally:
        if previous.exists() and not target.exists():
            previous.replace(target)
        shutil.rmtree(scratch, ignore_errors=True)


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
