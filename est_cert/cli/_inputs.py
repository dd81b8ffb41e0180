"""A saved file with what it is to judge: a model with images, or a calibrator with scores."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from est_cert._base.archives import open_zip
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.progress import say
from est_cert._base.saving import MANIFEST, load
from est_cert.calibration import CALIBRATORS, Calibrator, PerLabel
from est_cert.cli import _flags as flags
from est_cert.cli import _saved_models as models
from est_cert.cli._output import say_notes
from est_cert.data import open_images, read_scores, read_some_labels

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel


@dataclass(frozen=True)
class Batch:
    calibrator: Calibrator  # adapted, if that was asked for
    outputs: Outputs
    names: list[str]
    labels: np.ndarray | None  # unless the batch was opened as labelled, -1 where there is none
    class_names: list[str] | None
    model: "CalibratedModel | None" = None  # whose calibrator that is
    unreadable: Sequence[str] = ()  # why each image that has no row was left out


def open_batch(
    file: str,
    source: str,
    adapt: bool,
    reclassify: bool,
    *,
    labelled: bool,
    check: Callable[["CalibratedModel"], None] = lambda model: None,
    **reading: Any,
) -> Batch:
    """``check`` sees the file's model before the long work starts."""
    if _holds_calibrator(file):
        for_images = {*flags.IMAGE_FLAGS, *([] if labelled else ["labels"])}
        flags.refuse(reading.keys() & for_images, f"applies to images, and {file} takes scores")
        return _of_scores(file, source, adapt, reclassify, labelled=labelled, **reading)
    for_scores = {*flags.COLUMN_FLAGS, "from_logits"}
    flags.refuse(reading.keys() & for_scores, "applies only to a file of scores")
    check(model := models.load_calibrated(file, adapt, reclassify))
    return _of_images(model, source, adapt, reclassify, labelled, **reading)


def _holds_calibrator(file: str) -> bool:
    """If it doesn't, or is damaged, the model's loader says what is wrong."""
    with suppress(ValueError, KeyError, TypeError), open_zip(file, "ours") as archive:
        return json.loads(archive.read(MANIFEST))["content"]["key"] in (*CALIBRATORS, PerLabel.key)
    return False


def _of_scores(
    file: str, path: str, adapt: bool, reclassify: bool, from_logits: bool = False, **reading: Any
) -> Batch:
    """The scores are brought into the class order and the form of the fit."""
    calibrator: Calibrator = load(file)
    if calibrator.takes_features or isinstance(calibrator, PerLabel):
        raise ValueError(
            f"{file} holds a {type(calibrator).__name__} without its network, which only Python "
            "can feed. Open it with est_cert.load."
        )
    calibrator.require(*["adapts"] * adapt, *["reclassifies"] * reclassify)
    reading.setdefault("class_names", calibrator.class_names_)
    scores = read_scores(path, from_logits=from_logits or calibrator.from_logits, **reading)
    say_notes(scores.notes)
    values = scores.values
    if scores.from_logits and not calibrator.from_logits:
        values = expit(values) if values.ndim == 1 else softmax(values)
    outputs = Outputs.read(values, calibrator.from_logits)
    if calibrator.from_logits and not from_logits and outputs.look_like_probabilities():
        raise ValueError(
            f"{file} was fitted on logits, but {path} seems to hold probabilities. Save the "
            "logits, or calibrate on probabilities. If they really are logits, set --logits."
        )
    if scores.class_names and not reading["class_names"]:
        say(f"{file} holds no class names, so the columns are taken in their own order.")
    if adapt and models.can_adapt_to(outputs):
        calibrator = calibrator.adapted_to(outputs)
    names = scores.names or [str(row) for row in range(len(outputs))]
    return Batch(calibrator, outputs, names, scores.labels, scores.class_names)


def _of_images(
    model: "CalibratedModel",
    source: str,
    adapt: bool,
    reclassify: bool,
    labelled: bool,
    class_names: str | None = None,
    labels: str | None = None,
    **pixels: Any,
) -> Batch:
    images = open_images(
        source,
        labelled=labelled,
        class_names=class_names or model.class_names,
        labels=labels if labelled else None,
        multi_label=model.multi_label,
        skip_unreadable=not labelled,  # a score that left out the hard images would mislead
    )
    some = None
    if labels is not None and not labelled:
        model.calibrator_.require("learns_from_labels")
        some = read_some_labels(labels, images.names, model.class_names)
    outputs, failed = models.observe(model, images, **pixels), images.unreadable or {}
    rows = [row for row in range(len(images)) if row not in failed]
    some = None if some is None else some[rows]
    if adapt and models.can_adapt_to(outputs):
        model = model.adapted_to(outputs, some, reclassify=reclassify)
    elif not adapt and (loss := model._loss_without_adapting()):
        say(f"Without --adapt, {loss}")
    names, causes = [images.names[row] for row in rows], [failed[row] for row in sorted(failed)]
    known = images.labels if labelled else some
    return Batch(model.calibrator_, outputs, names, known, model.class_names, model, causes)
