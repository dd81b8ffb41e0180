"""The saved file: a zip of one JSON manifest, NumPy arrays and .keras models. See docs/files.md."""

import dataclasses
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._archives import open_zip, read_array
from est_cert._files import PathLike, atomic_path
from est_cert._version import VERSION
from est_cert.methods._keras_files import load_keras_model, require_safe_to_load

FORMAT_VERSION = 1
MANIFEST = "est_cert.json"


def write_archive(path: PathLike, root: object) -> None:
    with atomic_path(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        content = _encode(root, archive, draft.parent)
        manifest = {"format_version": FORMAT_VERSION, "written_by": VERSION, "content": content}
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))


def _encode(value: Any, archive: zipfile.ZipFile, scratch: Path) -> Any:
    def encode(item: Any) -> Any:
        return _encode(item, archive, scratch)

    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value))}
    if isinstance(value, dict):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    entry = str(len(archive.namelist()))
    if isinstance(value, np.ndarray):
        with archive.open(f"{entry}.npy", "w", force_zip64=True) as stream:
            np.lib.format.write_array(stream, value, allow_pickle=False)
        return {"array": f"{entry}.npy"}
    if isinstance(value, keras.Model):
        require_safe_to_load(value)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            value.save(Path(folder, "model.keras"))
            archive.write(Path(folder, "model.keras"), f"{entry}.keras")
        return {"keras": f"{entry}.keras"}
    if not type(value).__module__.startswith("est_cert."):
        raise ValueError(
            f"A {type(value).__name__} can't be saved: only est_cert's own classes can."
        )
    fields = vars(value) if dataclasses.is_dataclass(value) else value._saved_fields()
    return {"class": type(value).__name__, "fields": {k: encode(v) for k, v in fields.items()}}


def read_archive(
    path: PathLike, classes: Mapping[str, Any], custom_objects: Mapping[str, Any] | None
) -> Any:
    """Rebuild what was saved, from ``classes`` and nothing else."""

    def decode(node: Any) -> Any:
        match node:
            case list():
                return [decode(item) for item in node]
            case {"tuple": items}:
                return tuple(decode(items))
            case {"dict": items}:
                return {key: decode(item) for key, item in items.items()}
            case {"array": entry}:
                with archive.open(entry) as stream:
                    return read_array(stream, archive.getinfo(entry).file_size, str(path))
            case {"keras": entry}:
                with tempfile.TemporaryDirectory() as folder:
                    return load_keras_model(archive.extract(entry, folder), custom_objects, path)
            case {"class": name, "fields": fields}:
                build = getattr(classes[name], "_from_saved_fields", classes[name])
                return build(**decode({"dict": fields}))
        return node

    with open_zip(path, "a file that est_cert saved") as archive:
        if MANIFEST not in archive.namelist():
            raise ValueError(
                f"{path} was not saved by est_cert. If it is a Keras model, calibrate it first."
            )
        try:
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {manifest['format_version']}, but this est_cert "
                    f"reads up to {FORMAT_VERSION}. Upgrade est_cert."
                )
            return decode(manifest["content"])
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(
                f"{path} is damaged: its manifest is not valid ({error!r})."
            ) from error
