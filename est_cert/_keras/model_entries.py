"""Keras models inside saved files. Each is opened again before it is accepted."""

import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from est_cert._base.files import scratch_folder
from est_cert._base.saving import ENTRIES, Entry
from est_cert._keras.graph import allows_xla, own_objects, weights_digest
from est_cert._keras.model_files import load_keras_model
from est_cert._keras.preprocessors import bare_graph, has_preprocessor

_NO_XLA = b"jit_compile=False"  # an entry's comment: Keras keeps this only for compiled models


def save_and_reopen(model: keras.Model, path: Path) -> keras.Model:
    """Write a .keras file, and refuse one that safe mode could never open again."""
    refusal = f"The model {model.name!r} can't be saved: it"
    try:
        model.save(path)
    except (NotImplementedError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{refusal} has a part that Keras can't describe ({cause}).") from error
    reopened = load_keras_model(path, own_objects(model), shown_as=refusal)
    if weights_digest(reopened) != weights_digest(model):
        raise ValueError(
            f"{refusal} comes back from its file with other weights. Give each layer of your own "
            "a get_config() and a build()."
        )
    return reopened


def _write_entry(model: keras.Model, archive: zipfile.ZipFile, name: str) -> None:
    # Beside the archive, since the system's scratch space may be too small for a large model.
    draft = Path(f"{archive.filename}.{name}")
    try:
        save_and_reopen(model, draft)
        archive.write(draft, name)
    finally:
        draft.unlink(missing_ok=True)
    if not allows_xla(model):
        archive.getinfo(name).comment = _NO_XLA


def _read_entry(
    archive: zipfile.ZipFile, name: str, custom_objects: Mapping[str, Any] | None
) -> keras.Model:
    with scratch_folder() as folder:
        model = load_keras_model(archive.extract(name, folder), custom_objects, archive.filename)
    if has_preprocessor(model):  # only format version 1 kept a task whole, and its numbers stay
        warnings.warn(
            f"{archive.filename} was fitted without its model's own preprocessor, and still runs "
            "without it. Calibrate the model again.",
            stacklevel=2,
        )
        model = bare_graph(model)
    if archive.getinfo(name).comment == _NO_XLA and keras.backend.backend() == "tensorflow":
        model.jit_compile = False
    return model


ENTRIES["keras"] = Entry(keras.Model, ".keras", _write_entry, _read_entry)
