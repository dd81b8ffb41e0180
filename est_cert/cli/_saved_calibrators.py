"""A calibrator's file and the scores that it corrects. Nothing here imports Keras."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from scipy.special import expit

from est_cert._base.archives import open_zip
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import MANIFEST, load_with_extras, save
from est_cert.calibration import CALIBRATORS, Calibrator, ConformalSets, PerLabel
from est_cert.cli._output import say_notes
from est_cert.data import SavedScores, read_scores


def holds_calibrator(file: str) -> bool:
    """If it doesn't, or is damaged, the model's loader says what is wrong."""
    with suppress(ValueError, KeyError, TypeError), open_zip(file, "ours") as archive:
        return json.loads(archive.read(MANIFEST))["content"]["key"] in (*CALIBRATORS, PerLabel.key)
    return False


def save_calibrator(calibrator: Calibrator, scores: SavedScores, out: str) -> None:
    """With the class names and the prediction sets, since a calibrator has neither."""
    assert scores.labels is not None
    sets = ConformalSets(from_logits=scores.from_logits).fit(scores.values, scores.labels)
    save(out, calibrator, {"class_names": scores.class_names, "sets": sets})


def open_with_scores(
    file: str, path: str, from_logits: bool = False, **reading: Any
) -> tuple[Calibrator, ConformalSets | None, SavedScores, Outputs]:
    """What the file holds, and new scores in the class order and the form of its fit."""
    calibrator, extras = load_with_extras(file)
    if calibrator.needs.features or isinstance(calibrator, PerLabel):
        raise ValueError(
            f"{file} holds a {type(calibrator).__name__} without its network, which only Python "
            "can feed. Open it with est_cert.load."
        )
    reading.setdefault("class_names", extras.get("class_names"))
    scores = read_scores(path, from_logits=from_logits or calibrator.from_logits, **reading)
    say_notes(scores.notes)
    values = scores.values
    if (
        calibrator.from_logits
        and not from_logits
        and Outputs.read(values, True).look_like_probabilities()
    ):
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
    return calibrator, extras.get("sets"), scores, outputs
