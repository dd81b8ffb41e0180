"""The kinds of file that a user's model can come in."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from est_cert._keras._loading import litert_files, onnx_files, saved_models
from est_cert._keras._loading.runtimes import Runtime


class RuntimeFormat(NamedTuple):
    title: str
    read: Callable[[Path], bytes]
    start: Callable[[bytes], Runtime]


RUNTIMES = {
    "saved_model": RuntimeFormat("SavedModel", saved_models.read, saved_models.start),
    "onnx": RuntimeFormat("ONNX", onnx_files.read, onnx_files.start),
    "litert": RuntimeFormat("LiteRT", Path.read_bytes, litert_files.start),
}
