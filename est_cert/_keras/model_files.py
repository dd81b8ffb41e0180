"""Loading users' Keras models, always in safe mode."""

import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from est_cert._base.archives import check_unpacked_size, open_zip
from est_cert._base.files import PathLike, existing_file
from est_cert._base.saving import ENTRIES, Entry

_LAMBDA_ADVICE = (
    "holds Python code in a Lambda layer, which Keras's safe mode refuses to load. "
    "Replace that layer with stock ones, such as Rescaling, or with keras.ops."
)


def load_keras_model(
    path: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    shown_as: PathLike | None = None,
) -> keras.Model:
    """Load a .keras or legacy .h5 model, uncompiled. Any failure is one line naming the file."""
    source, name = existing_file(path), shown_as or path
    if source.suffix not in (".keras", ".h5", ".hdf5"):
        raise ValueError(f"{name} is not a Keras model: its name must end in .keras or .h5.")
    try:
        if source.suffix == ".keras":
            with open_zip(source, "a Keras model") as archive:
                archive.getinfo("config.json")
        else:
            _check_legacy_file(source)
        return keras.saving.load_model(
            source, custom_objects=dict(custom_objects or {}), compile=False, safe_mode=True
        )
    except Exception as error:  # Keras and h5py raise many kinds
        raise ValueError(_explanation(error, name, source)) from error


def _check_legacy_file(source: PathLike) -> None:
    import h5py

    with h5py.File(source, "r") as file:
        if "model_config" not in file.attrs:
            raise ValueError("it holds only weights, and no model. Write it with model.save()")
        sizes: list[int] = []
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
        check_unpacked_size("it", sum(sizes))


def _explanation(error: BaseException, name: PathLike, source: PathLike) -> str:
    if isinstance(error.__cause__, zipfile.BadZipFile):
        return str(error).replace(str(source), str(name))
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = " ".join(str(error).split())
    if "lambda" in cause.lower() and "safe" in cause:
        return f"{name} {_LAMBDA_ADVICE}"
    if cause.startswith(("Could not locate", "Unknown layer")):
        return (
            f"{name} needs code of your own ({cause.split('. ')[0]}). In Python, import and "
            "register it first, or pass custom_objects."
        )
    return f"{name} can't be loaded as a Keras model: {cause[:200].rstrip('.')}."


def require_safe_to_load(model: keras.Model) -> None:
    """Refuse to write a file that could never be opened again."""
    if '"__lambda__"' in json.dumps(keras.saving.serialize_keras_object(model.get_config())):
        raise ValueError(f"The model {model.name!r} {_LAMBDA_ADVICE}")


def _write_entry(model: keras.Model, archive: zipfile.ZipFile, name: str) -> None:
    require_safe_to_load(model)
    # Beside the archive, since the system's scratch space may be too small for a large model.
    with tempfile.TemporaryDirectory(dir=Path(str(archive.filename)).parent) as folder:
        model.save(Path(folder, name))
        archive.write(Path(folder, name), name)


def _read_entry(
    archive: zipfile.ZipFile, name: str, custom_objects: Mapping[str, Any] | None
) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        return load_keras_model(archive.extract(name, folder), custom_objects, archive.filename)


ENTRIES["keras"] = Entry(keras.Model, ".keras", _write_entry, _read_entry)
