"""Keras models in users' files and inside saved ones, always loaded in safe mode.

Each that is written is opened again before it is accepted.
"""

import importlib.util
import inspect
import json
import re
import shutil
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from est_cert._base.archives import check_unpacked_size, open_zip
from est_cert._base.arguments import FLAGS, option
from est_cert._base.files import PathLike, existing_file, scratch_folder
from est_cert._base.saving import ENTRIES, Entry
from est_cert._keras._graph.fast_cpu import use_depthwise_kernels
from est_cert._keras._graph.layers import (
    all_layers,
    allows_xla,
    bare_graph,
    finalize_weights,
    has_preprocessor,
    own_objects,
)
from est_cert._keras._loading.legacy_files import CHANGED_MEANINGS, from_keras_2, rebuild
from est_cert._keras._loading.runtimes import cause_of

_MISSING_CODE = re.compile(
    r"Could not (?:(?:locate|deserialize)(?: class| function)? '|interpret activation .*?: )"
    r"(?:keras\.layers\.)?([\w.>]+)"
)
# Keras can write tf.nn's activations, but reads them back only if it is given their names.
_TF_ACTIVATIONS = {
    "softmax_v2": keras.activations.softmax,
    "log_softmax_v2": keras.activations.log_softmax,
} | {
    name: getattr(keras.activations, name)
    for names in (
        ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "swish"),
        ("sigmoid", "tanh", "softplus", "softsign"),
    )
    for name in names
}
_NO_XLA = b"jit_compile=False"  # an entry's comment: Keras keeps this only for compiled models


def load_keras_model(
    path: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    shown_as: PathLike | None = None,
) -> keras.Model:
    """Load a .keras or legacy .h5 model, uncompiled. Any failure is one line naming the file."""
    source, name = existing_file(path), shown_as or path
    # Keras goes by the name, but Keras 2 wrote HDF5 also under the name .keras.
    suffix = ".h5" if h5py.is_hdf5(source) else ".keras"
    registered = keras.saving.get_registered_object
    objects = {key: registered(key) or value for key, value in _TF_ACTIVATIONS.items()}
    objects |= custom_objects or {}
    try:
        with scratch_folder() as folder:
            if source.suffix != suffix:
                source = shutil.copyfile(source, folder / f"model{suffix}")
            return (_load_hdf5 if suffix == ".h5" else _load_archive)(source, objects)
    except Exception as error:  # Keras and h5py raise many kinds
        raise ValueError(_explanation(error, name, source)) from error


def _load_archive(source: Path, objects: dict[str, Any]) -> keras.Model:
    with open_zip(source, "a Keras model") as archive:
        text = archive.read("config.json").decode()
        version = json.loads(archive.read("metadata.json"))["keras_version"]
    if '"module": "keras_hub.' in text:
        if not importlib.util.find_spec("keras_hub"):
            raise ValueError("it needs keras-hub. Install est_cert with its 'hub' extra")
        importlib.import_module("keras_hub")
    is_old = version.startswith("2.")
    model = _load_legacy(source, objects, text, version) if is_old else _load(source, objects)
    compiled = json.loads(text).get("compile_config") or {}
    if compiled.get("jit_compile") is False and keras.backend.backend() == "tensorflow":
        model.jit_compile = False  # JAX would then run it op by op, so there it is left alone
    return model


def _load_hdf5(source: Path, objects: dict[str, Any]) -> keras.Model:
    with h5py.File(source, "r") as file:
        if "model_config" not in file.attrs:
            raise ValueError("it holds only weights, and no model. Write it with model.save()")
        sizes: list[int] = []
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
        check_unpacked_size("it", sum(sizes))
        text, version = file.attrs["model_config"], str(file.attrs.get("keras_version"))
    return _load_legacy(source, objects, text if isinstance(text, str) else text.decode(), version)


def _load(source: Path, objects: dict[str, Any]) -> keras.Model:
    with warnings.catch_warnings():  # a KerasHub task compiles itself, and we never train it
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model = keras.saving.load_model(source, objects, compile=False, safe_mode=True)
    return use_depthwise_kernels(model)


def _load_legacy(source: Path, objects: dict[str, Any], text: str, version: str) -> keras.Model:
    """Keras 3 opens what it can, unless it would misread it. The rest is rebuilt."""
    model, hook = None, None if version.startswith("3.") else from_keras_2
    if hook is None or not any(f'"{name}"' in text for name in CHANGED_MEANINGS):
        with suppress(Exception):  # what Keras can't open, it reports in many ways
            model = _load(source, objects)
    if model is None or not model.built:
        model = rebuild(json.loads(text, object_hook=hook), objects)
        model.load_weights(source, **({"by_name": True} if source.suffix == ".h5" else {}))
    finalize_weights(model)
    return model


def _explanation(error: BaseException, name: PathLike, source: PathLike) -> str:
    if isinstance(error.__cause__, zipfile.BadZipFile):
        return str(error).replace(str(source), str(name))
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = " ".join(str(error).split())
    if "TFSMLayer" in cause:
        return (
            f"{name} holds a TFSMLayer, which Keras's safe mode refuses to load. Use the "
            "SavedModel's own folder as the model instead."
        )
    if "lambda" in cause.lower() and "safe" in cause:
        return (
            f"{name} holds Python code in a Lambda layer, which Keras's safe mode refuses to load. "
            "Replace that layer with stock ones, such as Rescaling, or with keras.ops."
        )
    if missing := _MISSING_CODE.match(cause):
        remedy = (
            f"Name the module that defines it with {option('import_modules')}"
            if FLAGS.get()
            else "Register it with Keras first, or open the file in a custom_object_scope"
        )
        return f"{name} needs code of your own ({missing[1]}). {remedy}."
    return f"{name} can't be loaded as a Keras model: {cause[:200].rstrip('.')}."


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
