"""Keras models inside saved files. Each is opened again before it is accepted."""

import inspect
import warnings
import zipfile
from collections.abc import Mapping
from functools import partial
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
    filled = ([p for p in all_layers(m) if p.weights or own_objects(p)] for m in (model, reopened))
    for layer, twin in zip_longest(*filled):
        if change := _change(layer, twin):
            raise ValueError(
                f"{refusal} comes back from its file with {change}. Give each layer of your own a "
                "build(), and a get_config() that has all its arguments."
            )
    return reopened


def _change(layer: keras.Layer | None, twin: keras.Layer | None) -> str | None:
    if layer is None or twin is None:
        return "other layers"
    own, stored = _stored(layer), _stored(twin)
    if len(own) != len(stored) or not all(map(partial(np.allclose, equal_nan=True), own, stored)):
        return f"other weights in {layer.name!r}"
    if type(layer) in own_objects(layer).values():
        arguments = inspect.signature(type(layer).__init__).parameters.values()
        lost = {one.name for one in arguments if one.default is not one.empty}
        lost -= layer.get_config().keys()
        added = vars(layer).keys() & vars(twin).keys() - vars(keras.Layer(name="stock")).keys()
        if lost and _settings(layer, added) != _settings(twin, added):
            return f"other settings in {layer.name!r}, which lost {', '.join(sorted(lost))}"
    return None


def _stored(layer: keras.Layer) -> list[np.ndarray]:
    """Its weights as the file has them, with any LoRA update merged in."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return [np.asarray(value).astype(np.float32) for value in store.values()]


def _settings(layer: keras.Layer, names: set[str]) -> list[Any]:
    values = keras.tree.flatten([vars(layer)[name] for name in sorted(names)])
    plain = int | float | str | np.ndarray | np.generic
    return [np.asarray(value).tolist() for value in values if isinstance(value, plain)]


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
