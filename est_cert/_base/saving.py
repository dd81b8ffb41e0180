"""The saved file: a zip of one JSON manifest and the arrays and models that it names.

docs/files.md gives the format.
"""

import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from est_cert._base.archives import open_zip, read_array
from est_cert._base.files import PathLike, atomic_path
from est_cert._base.upgrades import FORMAT_VERSION, UPGRADES
from est_cert._base.version import VERSION

MANIFEST = "est_cert.json"
_MODEL_SUFFIXES = (".h5", ".hdf5", ".onnx", ".tflite")
# Imported in turn until a key is found, so that a file of arrays alone never loads Keras.
_PACKAGES_WITH_KEYS = ("est_cert.calibration", "est_cert.model")


class Saved:
    """What a file can hold. ``key`` and ``saved_fields`` are the format: changes need an upgrade.

    A subclass that sets no ``key`` of its own can't be saved, since it would load as its parent.
    """

    key: ClassVar[str]
    saved_fields: ClassVar[tuple[str, ...]] = ()  # a dataclass needs none: it saves its fields

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "key" in vars(cls) and cls.__module__.startswith("est_cert."):
            taken_by = _CLASSES.get(cls.key, cls)
            assert taken_by.__name__ == cls.__name__, f"{taken_by} has the key {cls.key!r}"
            _CLASSES[cls.key] = cls

    def _state(self) -> dict[str, Any]:
        names = self.saved_fields or [field.name for field in fields(self)]  # type: ignore[arg-type]
        return {name: getattr(self, name) for name in names}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)


class SavedEstimator(Saved):
    """As in scikit-learn, the fields that end in an underscore exist only once it is fitted."""

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` opens without Keras.

        Parameters
        ----------
        path : path
            An old file there survives a failed write.
        """
        from sklearn.utils.validation import check_is_fitted  # `metrics` loads without it

        check_is_fitted(self)
        save(path, self)

    @classmethod
    def _fields(cls) -> tuple[str, ...]:
        return cls.saved_fields

    def _state(self) -> dict[str, Any]:
        """An unfitted one is saved where it is a setting of something else."""
        is_fitted = any(name.endswith("_") for name in vars(self))
        names = (name for name in self._fields() if is_fitted or not name.endswith("_"))
        return {name: getattr(self, name) for name in names}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored, is_fitted = cls(), any(name.endswith("_") for name in state)
        for name in cls._fields():
            if is_fitted or not name.endswith("_"):
                setattr(restored, name, state[name])
        return restored


class Entry(NamedTuple):
    """A type whose values each get a file of their own in the archive."""

    kind: type
    suffix: str
    write: Callable[[Any, zipfile.ZipFile, str], None]
    read: Callable[[zipfile.ZipFile, str, Mapping[str, Any] | None], Any]  # with custom_objects


def _write_array(array: np.ndarray, archive: zipfile.ZipFile, name: str) -> None:
    with archive.open(name, "w", force_zip64=True) as stream:
        np.lib.format.write_array(stream, array, allow_pickle=False)


def _read_array(archive: zipfile.ZipFile, name: str, _: object) -> np.ndarray:
    with archive.open(name) as stream:
        return read_array(stream, archive.getinfo(name).file_size, str(archive.filename))


_CLASSES: dict[str, type[Saved]] = {}
ENTRIES = {"array": Entry(np.ndarray, ".npy", _write_array, _read_array)}  # `_keras` adds its own


def is_registered(value: object) -> bool:
    return isinstance(value, Saved) and _CLASSES.get(getattr(value, "key", "")) is type(value)


def save(path: PathLike, root: Saved) -> None:
    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": encode(list(value))}
        if isinstance(value, dict):
            return {"dict": {name: encode(item) for name, item in value.items()}}
        for tag, entry in ENTRIES.items():
            if isinstance(value, entry.kind):
                entry.write(value, archive, name := f"{len(archive.namelist())}{entry.suffix}")
                return {tag: name}
        if not is_registered(value):
            raise ValueError(
                f"A {type(value).__name__} can't be saved: only est_cert's own classes can."
            )
        return {"key": value.key, "state": encode(value._state())["dict"]}

    with atomic_path(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        manifest = {
            "format_version": FORMAT_VERSION,
            "written_by": VERSION,
            "content": encode(root),
        }
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))


def load(path: PathLike, *, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Open what a `CalibratedModel`, a calibrator or a predictor saved, in any release.

    Nothing is unpickled, and Keras's safe mode stays on. A calibrator's file opens without Keras.

    Parameters
    ----------
    path : path
    custom_objects : dict, optional
        Any layers of your own, by name, as in ``keras.saving.load_model``.

    Returns
    -------
    CalibratedModel, Calibrator or Predictor
        Whichever was saved.

    Examples
    --------
    >>> from est_cert.calibration import TemperatureScaling
    >>> TemperatureScaling().fit([0.99] * 5, [1, 1, 1, 1, 0]).save("scaling.estcert")
    >>> load("scaling.estcert").predict_proba([0.99]).round(2)
    array([0.8])
    """

    def decode(node: Any) -> Any:
        match node:
            case list():
                return [decode(item) for item in node]
            case {"tuple": items}:
                return tuple(decode(items))
            case {"dict": items}:
                return {name: decode(item) for name, item in items.items()}
            case {"key": key, "state": state}:
                for package in _PACKAGES_WITH_KEYS:
                    if key not in _CLASSES:
                        import_module(package)
                return _CLASSES[key]._from_state(decode({"dict": state}))
            case dict():
                tag = next(iter(node), "")
                return ENTRIES[tag].read(archive, node[tag], custom_objects)
        return node

    if _is_bare_model(Path(path)):
        raise ValueError(
            f"{path} is a model or an export. Give the .estcert that calibrate writes."
        )
    with open_zip(path, "a file that est_cert saved") as archive:
        if MANIFEST not in archive.namelist():
            raise ValueError(
                f"{path} was not saved by est_cert. Give the .estcert file that calibrate writes."
            )
        try:
            manifest = json.loads(archive.read(MANIFEST))
            if (version := manifest["format_version"]) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {version}, but this est_cert reads up to "
                    f"{FORMAT_VERSION}. Upgrade est_cert."
                )
            for older in range(version, FORMAT_VERSION):
                UPGRADES[older](manifest)
            root = manifest["content"]
            return decode({"key": root["key"], "state": root["state"]})
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(
                f"{path} is damaged, or from a newer est_cert: its manifest is not valid "
                f"({error!r})."
            ) from error


def _is_bare_model(path: Path) -> bool:
    if path.is_dir():
        return (path / "saved_model.pb").is_file()
    return path.is_file() and path.suffix in _MODEL_SUFFIXES and not zipfile.is_zipfile(path)
