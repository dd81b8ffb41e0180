"""The kinds of file that a model can come in, and the one function that opens them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras

from est_cert._base.files import PathLike
from est_cert._base.model_files import GRAPH_FILE, format_of
from est_cert._base.saving import Saved, load
from est_cert._keras._loading import runtimes, saved_models
from est_cert._keras._loading.keras_files import load_keras_model
from est_cert._keras._loading.runtimes import Runtime, explained


class Format(NamedTuple):
    """``read`` gives the model, or else the bytes from which ``start`` makes its own runtime."""

    title: str
    read: Callable[[Path], Any]
    start: Callable[[bytes], Runtime] | None = None


class RuntimeFile(NamedTuple):
    content: bytes
    format: str


FORMATS = {
    "keras": Format("Keras", load_keras_model),
    "estcert": Format("est_cert", load),
    "saved_model": Format("SavedModel", saved_models.read, saved_models.start),
    "onnx": Format("ONNX", runtimes.read_onnx, runtimes.start_onnx),
    "litert": Format("LiteRT", Path.read_bytes, runtimes.start_litert),
}


def open_model(path: PathLike) -> keras.Model | Saved | RuntimeFile:
    source = Path(path).parent if Path(path).name == GRAPH_FILE else Path(path)
    format = FORMATS[key := format_of(source)]
    if format.start is None:
        return format.read(source)
    with explained(f"{path} can't be run as {format.title}"):
        return RuntimeFile(format.read(source), key)
