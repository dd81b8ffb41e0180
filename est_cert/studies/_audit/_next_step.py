"""The command that acts on an audit's recommendation."""

import os
import shlex
from pathlib import Path
from typing import Any

from est_cert.studies._recalibrations import WAYS


def flags_of(reading: dict[str, Any]) -> list[str]:
    """What ``est-cert calibrate`` needs to read the model and images as this audit did."""
    flags = []
    for name, value in reading.items():
        flag = "--logits" if name == "from_logits" else f"--{name.replace('_', '-')}"
        if value is None or value is False or (name, value) == ("pixel_scale", "0-255"):
            continue
        if name == "class_names" and not _is_path(value):
            value = ",".join(value)
        if name == "witness" and not _is_path(value):
            value = "witness.keras"
        values = [] if value is True else value if name == "image_size" else [value]
        flags += [flag, *map(str, values)]
    return flags


def next_commands(
    method: str,
    model: object,
    data: object,
    flags: list[str],
    new_data: object = None,
    reclassify: bool = False,
) -> list[str]:
    """A model or images that were given in memory get stand-in names."""
    if (way := WAYS[method]).key is None:
        return []
    model = str(model) if _is_path(model) else "model.keras"
    data = str(data) if _is_path(data) else "data.npz"
    out = f"{Path(model).stem}.calibrated.estcert"
    calibrate = ["calibrate", model, "--data", data, "--calibration", way.key, *flags, "--out", out]
    new_images = str(new_data) if _is_path(new_data) else "NEW_IMAGES"
    predict = [
        "predict",
        out,
        new_images,
        "--adapt",
        *["--reclassify"] * reclassify,
        "--out",
        "predictions.csv",
    ]
    return [shlex.join(["est-cert", *words]) for words in [calibrate, predict][: 1 + way.adapts]]


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
