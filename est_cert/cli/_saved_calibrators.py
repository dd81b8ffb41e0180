"""A calibrator's file and the scores that it corrects. Nothing here imports Keras."""

import json
import zipfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from est_cert._base.archives import open_zip
from est_cert._base.files import atomic_path, to_json
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import MANIFEST, load
from est_cert.calibration import CALIBRATORS, Calibrator
from est_cert.cli._adapting import adapted, require_adapting
from est_cert.cli._output import say_notes
from est_cert.data import SavedScores, read_scores

_CLASS_NAMES = "class_names.json"  # beside the manifest, since a calibrator knows only numbers
_ENOUGH_SIGMOIDS = 20  # this many logits hardly ever all lie from 0 to 1


def holds_calibrator(file: str) -> bool:
    """If it doesn't, or is damaged, the model's loader says what is wrong."""
    with suppress(ValueError, KeyError, TypeError), open_zip(file, "ours") as archive:
        return json.loads(archive.read(MANIFEST))["content"]["key"] in CALIBRATORS
    return False


def save_calibrator(calibrator: Calibrator, class_names: list[str] | None, out: str) -> None:
    with atomic_path(out) as draft:
        calibrator.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(_CLASS_NAMES, to_json(class_names))


def open_with_scores(
    file: str, path: str, adapt: bool, from_logits: bool = False, **reading: Any
) -> tuple[Calibrator, SavedScores, Outputs]:
    """The calibrator, and new scores in the class order and the form of its fit."""
    calibrator = load(file)
    if adapt:
        require_adapting(calibrator, file)
    with open_zip(file, "a file that est_cert saved") as archive:
        if _CLASS_NAMES in archive.namelist():
            reading.setdefault("class_names", json.loads(archive.read(_CLASS_NAMES)))
    scores = read_scores(path, from_logits=from_logits or calibrator.from_logits, **reading)
    say_notes(scores.notes)
    values = scores.values
    if calibrator.from_logits and not from_logits and look_like_probabilities(values):
        raise ValueError(
            f"{file} was fitted on logits, but {path} seems to hold probabilities. Save the "
            "logits, or calibrate on probabilities. If they really are logits, set --logits."
        )
    if scores.from_logits and not calibrator.from_logits:
        values = expit(values) if values.ndim == 1 else softmax(values)
    if scores.class_names and not reading.get("class_names"):
        say_notes([f"{file} holds no class names, so the columns are taken in their own order."])
    outputs = Outputs.read(values, calibrator.from_logits)
    scores = replace(scores, values=values, from_logits=calibrator.from_logits)
    return adapted(calibrator, outputs) if adapt else calibrator, scores, outputs


def look_like_probabilities(values: np.ndarray) -> bool:
    if values.min() < 0 or values.max() > 1:
        return False
    if values.ndim == 1:
        return len(values) >= _ENOUGH_SIGMOIDS
    return np.allclose(values.sum(axis=1), 1, atol=0.05)
