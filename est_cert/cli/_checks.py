"""Mistakes that show without a network, refused before Keras takes its seconds to load.

The library finds these too, in the same words, but only once it is imported.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import est_cert  # its packages load on first use, so a wrong path waits for none
from est_cert._base.archives import open_zip
from est_cert._base.arguments import check_choice, check_count, check_number, option
from est_cert._base.files import existing_file, writable_folder
from est_cert._base.model_files import SUFFIXES, check_export_path, format_of
from est_cert._base.saving import MANIFEST, load

Options = Mapping[str, Any]

_IMAGES = ("data", "new_data", "source", "adapt_to")
_PATHS = ("model", "file", *_IMAGES, "batches", "labels", "new_labels", "published")
_NETWORKS = ("network", "witness", "backbone")  # each may also be a name
_FLAGS_THAT_NEED = {
    "adapts": {"adapt", "reclassify", "adapt_to", "save_adapted", "batches"},
    "reclassifies": {"reclassify"},
    "detects_shift": {"batches"},
}
_TABLES = (".csv", ".tsv", ".txt", ".npy", ".npz")
_FEW_FILES = 2000  # their headers are read in a fraction of Keras's time


def check_before_keras(command: str, options: Options) -> None:
    """``options`` are the parsed flags."""
    _check_values(options)
    if _runs_on_scores(command, options):
        return
    for path in _given(options, *_PATHS):
        if not Path(path).exists():
            raise FileNotFoundError(f"{path} does not exist.")
    _check_models(options)
    if "file" in options:
        _check_saved(options)
    for name in _IMAGES:
        if isinstance(path := options.get(name), str):
            _check_images(Path(path), in_class_folders=name == "data" and "labels" not in options)
    if command == "export":
        check_export_path(Path(options["out"]), options["format"])
    elif "out" in options and command not in ("calibrate", "predict"):  # those write one file
        writable_folder(options["out"])


def _given(options: Options, *names: str) -> list[Any]:
    """The values of these flags, each of which may have none, one or several."""
    values = [options[name] for name in names if name in options]
    return [one for v in values for one in (v if isinstance(v, list | tuple) else [v])]


def _check_values(options: Options) -> None:
    for name in _given(options, "corruption", "corruptions", "surrogate"):
        check_choice("Each corruption", name, est_cert.corruptions.NAMES)
    for severity in _given(options, "severities"):
        check_number("Each severity", severity, 1, 5)
    for seed in _given(options, "seed"):
        check_count(option("seed"), seed, minimum=0)
    for name in {"max_minutes", "learning_rate", "swag_rate", "shift"} & options.keys():
        check_number(option(name), options[name])
    for names in _given(options, "class_names"):
        if "," not in names:
            existing_file(names)
    for module in _given(options, "import_modules"):
        if module.endswith(".py"):
            existing_file(module)


def _runs_on_scores(command: str, options: Options) -> bool:
    """Then Keras never loads, and the command itself has the better words."""
    if command == "calibrate":
        return "data" not in options
    if command == "evaluate" and Path(options["file"]).suffix.lower() in _TABLES:
        return True
    return "file" in options and holds_calibrator(options["file"])


def holds_calibrator(file: str) -> bool:
    key = _content_of(file).get("key")
    return bool(key) and key in (
        *est_cert.calibration.CALIBRATORS,
        est_cert.calibration.PerLabel.key,
    )


def _check_models(options: Options) -> None:
    files = [name for name in _given(options, *_NETWORKS) if name.endswith(SUFFIXES["keras"])]
    for path in [*_given(options, "model"), *files]:
        format_of(Path(path))


def _check_saved(options: Options) -> None:
    if not (content := _content_of(options["file"])):
        load(options["file"])  # it says what is wrong
    with suppress(KeyError, TypeError):  # a predictor, or a multi-label head: Keras will tell
        method = est_cert.calibration.CALIBRATORS[content["state"]["calibrator"]["key"]]()
        method.require(*[need for need, flags in _FLAGS_THAT_NEED.items() if flags & {*options}])


def _content_of(file: str) -> dict[str, Any]:
    """What a saved file's manifest holds; nothing if it is no such file."""
    with suppress(OSError, ValueError, KeyError, TypeError), open_zip(file, "ours") as archive:
        return dict(json.loads(archive.read(MANIFEST))["content"])
    return {}


def _check_images(path: Path, in_class_folders: bool) -> None:
    """Opened on trial, unless that would itself take long."""
    if path.suffix.lower() == ".npz":
        with open_zip(path, "an .npz file"):
            return
    is_small = not any(islice(path.rglob("*"), _FEW_FILES, None))
    if is_small or (in_class_folders and not any(path.glob("*/"))):
        est_cert.data.open_images(
            path, labelled=in_class_folders, skip_unreadable=not in_class_folders
        )
