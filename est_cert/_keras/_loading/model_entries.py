"""Keras models inside saved files. Each is opened again before it is accepted."""

import inspect
import warnings
import zipfile
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.files import scratch_folder
from est_cert._base.saving import ENTRIES, Entry
from est_cert._keras._graph.layers import all_layers, allows_xla, own_objects
from est_cert._keras._graph.preprocessors import bare_graph, has_preprocessor
from est_cert._keras._loading.keras_files import load_keras_model
from est_cert._keras._loading.runtimes import cause_of

_NO_XLA = b"jit_compile=False"  # an entry's comment: Keras keeps this only for compiled models


def save_and_reopen(model: keras.Model, path: Path) -> keras.Model:
    """Write a .keras file, and refuse one that safe mode could never open again."""
    refusal = f"The model {model.name!r} can't be saved: it"
    try:
        model.save(path)
    except (NotImplementedError, TypeError) as error:
        cause = cause_of(error)
        raise ValueError(f"{refusal} has a part that Keras can't describe ({cause}).") from error
    reopened = load_keras_model(path, own_objects(model), shown_as=refusal)
    for layer, twin in zip_longest(*map(_filled_layers, (model, reopened))):
        if change := _change(layer, twin):
            raise ValueError(
                f"{refusal} comes back from its file with {change}. Give each layer of your own a "
                "build(), and a get_config() that has all its arguments."
            )
    return reopened


def _filled_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in all_layers(model) if layer.weights or own_objects(layer)]


def _change(layer: keras.Layer | None, twin: keras.Layer | None) -> str | None:
    if layer is None or twin is None:
        return "other layers"
    stored: list[dict[str, Any]] = [{}, {}]
    for one, store in zip((layer, twin), stored):
        one.save_own_variables(store)  # as the file has them, with any LoRA update merged in
    if stored[0].keys() != stored[1].keys() or not all(
        np.allclose(*(np.asarray(store[key], np.float32) for store in stored), 1e-5, equal_nan=True)
        for key in stored[0]
    ):
        return f"other weights in {layer.name!r}"
    if type(layer) in own_objects(layer).values():
        arguments = inspect.signature(type(layer).__init__).parameters.values()
        forgotten = {one.name for one in arguments if one.default is not one.empty}
        forgotten -= layer.get_config().keys()
        if forgotten and _settings(layer) != _settings(twin):
            return f"other settings in {layer.name!r}, which lost {', '.join(sorted(forgotten))}"
    return None


def _settings(layer: keras.Layer) -> list[Any]:
    """The numbers and words that a user's class has added to those of every layer."""
    stock = {*vars(keras.Layer(name="any")), "name", "_inbound_nodes", "_build_shapes_dict"}
    added = [value for name, value in sorted(vars(layer).items()) if name not in stock]
    plain = int | float | str | np.ndarray | np.generic
    return [np.asarray(one).tolist() for one in keras.tree.flatten(added) if isinstance(one, plain)]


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
