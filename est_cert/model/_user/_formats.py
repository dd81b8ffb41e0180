"""The kinds of file that a user's model can come in."""

import zipfile
from pathlib import Path
from typing import Any

from est_cert._base.archives import open_zip
from est_cert._base.files import PathLike, existing_file
from est_cert._base.saving import MANIFEST, Saved, load
from est_cert._keras._graph.layers import check_model
from est_cert._keras._loading.keras_files import load_keras_model
from est_cert.calibration import Calibrator
from est_cert.model._user._runtime_model import RuntimeModel

_RUNTIMES = {".onnx": "onnx", ".tflite": "litert", ".lite": "litert"}
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_ACCEPTED = "a .keras, .h5, .onnx or .tflite file, or a SavedModel's folder"
_OTHER_KINDS = {
    suffix: what
    for what, suffixes in {
        "a PyTorch file. Export the model to ONNX": (".pt", ".pth", ".pt2"),
        "weights without their model. Load them, and save the model": (".safetensors", ".ckpt"),
        "a pickle, which is never opened. Load it yourself, and save the model": (
            ".pkl",
            ".joblib",
        ),
        "a bare TensorFlow graph. Write it as a SavedModel": (".pb",),
    }.items()
    for suffix in suffixes
}


def load_user_model(
    path: PathLike, from_logits: bool = False, pixel_scale: str | None = None
) -> Any:
    """A Keras model, what est_cert saved, or a file for another runtime."""
    source = Path(path)
    folder = source.parent if source.name == "saved_model.pb" else source
    if (folder / "saved_model.pb").is_file():
        return RuntimeModel.open(folder, "saved_model", from_logits, pixel_scale)
    if source.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder without saved_model.pb. Pass {_ACCEPTED}; a KerasHub preset "
            "becomes a .keras file with model.save()."
        )
    if (suffix := existing_file(source).suffix.lower()) in _RUNTIMES:
        return RuntimeModel.open(source, _RUNTIMES[suffix], from_logits, pixel_scale)
    if suffix in _OTHER_KINDS:
        raise ValueError(f"{path} is {_OTHER_KINDS[suffix]}, and pass {_ACCEPTED}.")
    if zipfile.is_zipfile(source):
        with open_zip(source, "a Keras model") as archive:
            members = archive.namelist()
        if MANIFEST in members:
            return _load_saved(path)
        if "config.json" not in members:
            raise ValueError(
                f"{path} is an archive of other files. Unpack it, and pass {_ACCEPTED}."
            )
    elif suffix not in (*_KERAS_SUFFIXES, ".estcert"):
        raise ValueError(f"{path} is not a kind of model that est_cert reads. Pass {_ACCEPTED}.")
    return check_model(load_keras_model(path), str(path))


def _load_saved(path: PathLike) -> Saved:
    if isinstance(saved := load(path), Calibrator):
        raise ValueError(f"{path} holds a calibrator of scores, and no model. Pass {_ACCEPTED}.")
    return saved
