"""What a path's name and contents say of a model's format, before any runtime is loaded."""

import zipfile
from pathlib import Path

from est_cert._base.archives import open_zip
from est_cert._base.arguments import check_choice
from est_cert._base.choices import EXPORT_SUFFIXES
from est_cert._base.files import existing_file
from est_cert._base.saving import MANIFEST

GRAPH_FILE = "saved_model.pb"
SUFFIXES = {
    "keras": (".keras", ".h5", ".hdf5"),
    "estcert": (".estcert",),
    "onnx": (".onnx",),
    "litert": (".tflite", ".lite"),
}
_REFUSED = {
    (".pt", ".pth", ".pt2"): "a PyTorch file. Export the model to ONNX",
    (".safetensors", ".ckpt"): "weights without their model. Load them, and save the model",
    (".pkl", ".joblib"): "a pickle, which is never opened. Load it yourself, and save the model",
    (".pb",): "a bare TensorFlow graph. Write it as a SavedModel",
}
_ACCEPTED = "a .keras, .h5, .onnx or .tflite file, or a SavedModel's folder"


def format_of(path: Path) -> str:
    if ((path.parent if path.name == GRAPH_FILE else path) / GRAPH_FILE).is_file():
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
    named = next((key for key, own in SUFFIXES.items() if suffix in own), None)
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


def check_export_path(path: Path, format: str) -> None:
    check_choice("format", format, EXPORT_SUFFIXES)
    if (suffix := EXPORT_SUFFIXES[format]) and path.suffix != suffix:
        raise ValueError(f"The name of a {format} file must end in {suffix}; got {path}.")
    is_taken = path.is_file() or any(path.glob("*"))
    if format == "saved_model" and is_taken and not (path / GRAPH_FILE).exists():
        raise FileExistsError(f"{path} exists and is not a SavedModel, so it is not replaced.")
