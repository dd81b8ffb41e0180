"""The kinds of file that a model can come in, and the one function that opens them."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras

from est_cert._base.archives import open_zip
from est_cert._base.files import PathLike, existing_file
from est_cert._base.saving import MANIFEST, Saved, load
from est_cert._keras._loading import runtimes, saved_models
from est_cert._keras._loading.keras_files import load_keras_model
from est_cert._keras._loading.runtimes import Runtime, explained


class Format(NamedTuple):
    """``read`` gives the model, or else the bytes from which ``start`` makes its own runtime."""

    title: str
    suffixes: tuple[str, ...]
    read: Callable[[Path], Any]
    start: Callable[[bytes], Runtime] | None = None


class RuntimeFile(NamedTuple):
    content: bytes
    format: str


FORMATS = {
    "keras": Format("Keras", (".keras", ".h5", ".hdf5"), load_keras_model),
    "estcert": Format("est_cert", (".estcert",), load),
    "saved_model": Format("SavedModel", (), saved_models.read, saved_models.start),
    "onnx": Format("ONNX", (".onnx",), runtimes.read_onnx, runtimes.start_onnx),
    "litert": Format("LiteRT", (".tflite", ".lite"), Path.read_bytes, runtimes.start_litert),
}
_REFUSED = {
    (".pt", ".pth", ".pt2"): "a PyTorch file. Export the model to ONNX",
    (".safetensors", ".ckpt"): "weights without their model. Load them, and save the model",
    (".pkl", ".joblib"): "a pickle, which is never opened. Load it yourself, and save the model",
    (".pb",): "a bare TensorFlow graph. Write it as a SavedModel",
}
_ACCEPTED = "a .keras, .h5, .onnx or .tflite file, or a SavedModel's folder"


def open_model(path: PathLike) -> keras.Model | Saved | RuntimeFile:
    source = Path(path).parent if Path(path).name == saved_models.GRAPH_FILE else Path(path)
    format = FORMATS[key := _format_of(source)]
    if format.start is None:
        return format.read(source)
    with explained(f"{path} can't be run as {format.title}"):
        return RuntimeFile(format.read(source), key)


def _format_of(path: Path) -> str:
    if (path / saved_models.GRAPH_FILE).is_file():
        return "saved_model"
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder without saved_model.pb. Pass {_ACCEPTED}; a KerasHub preset "
            "becomes a .keras file with model.save()."
        )
    suffix = existing_file(path).suffix.lower()
    for suffixes, what in _REFUSED.items():
        if suffix in suffixes:
            raise ValueError(f"{path} is {what}, and pass {_ACCEPTED}.")
    named = next((key for key, format in FORMATS.items() if suffix in format.suffixes), None)
    # An archive goes by what it holds. A LiteRT file may only end in one.
    if named != "litert" and zipfile.is_zipfile(path):
        with open_zip(path, "a Keras model") as archive:
            members = archive.namelist()
        if MANIFEST in members or "config.json" in members:
            return "estcert" if MANIFEST in members else "keras"
        raise ValueError(f"{path} is an archive of other files. Unpack it, and pass {_ACCEPTED}.")
    if named is None:
        raise ValueError(f"{path} is not a kind of model that est_cert reads. Pass {_ACCEPTED}.")
    return named
