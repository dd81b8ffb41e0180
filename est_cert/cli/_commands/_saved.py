"""A saved file with what it is to judge: a model with images, or a calibrator with scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

import est_cert
from est_cert._base.choices import RESIZINGS
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.progress import say
from est_cert._base.saving import load
from est_cert.calibration import Calibrator
from est_cert.cli._checks import holds_calibrator
from est_cert.cli._commands._shared import COLUMN_FLAGS, IMAGE_FLAGS, refuse, say_notes
from est_cert.cli._main import start_keras
from est_cert.data import open_images, read_scores, read_some_labels

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel

FEWEST_TO_ADAPT = 10  # a handful of images can't show a shift, and would pass for clean ones


@dataclass
class Batch:
    judge: "CalibratedModel | Calibrator"  # either takes the outputs
    outputs: Outputs
    names: list[str]
    labels: np.ndarray | None  # unless the batch was opened as labelled, -1 where there is none
    class_names: list[str] | None
    unreadable: Sequence[str] = ()  # why each image that has no row was left out
    other_columns: dict[str, np.ndarray] = field(default_factory=dict)
    is_adapted: bool = False

    @property
    def calibrator(self) -> Calibrator:
        return self.judge if isinstance(self.judge, Calibrator) else self.judge.calibrator_


def load_calibrated(file: str, adapt: bool, reclassify: bool = False) -> "CalibratedModel":
    if holds_calibrator(file):
        raise ValueError(f"{file} holds a calibrator for scores, and no network.")
    start_keras()
    if not isinstance(model := load(file), est_cert.CalibratedModel):
        raise ValueError(f"{file} is not calibrated yet. Run est-cert calibrate on it first.")
    model.calibrator_.require(*["adapts"] * adapt, *["reclassifies"] * reclassify)
    return model


def open_batch(
    file: str,
    source: str,
    adapt: bool = False,
    reclassify: bool = False,
    *,
    labelled: bool,
    check: Callable[["CalibratedModel"], None] = lambda model: None,
    **reading: Any,
) -> Batch:
    """Its judge is adapted, if asked. ``check`` sees a model before the long work starts."""
    adapt = adapt or reclassify
    if holds_calibrator(file):
        for_images = {*IMAGE_FLAGS, *([] if labelled else ["labels"])}
        refuse(reading.keys() & for_images, f"applies to images, and {file} takes scores")
        batch = _of_scores(file, source, labelled=labelled, **reading)
        batch.calibrator.require(*["adapts"] * adapt, *["reclassifies"] * reclassify)
    else:
        refuse(reading.keys() & {*COLUMN_FLAGS, "from_logits"}, "applies only to a file of scores")
        check(model := load_calibrated(file, adapt, reclassify))
        # A score that left out the hard images would mislead.
        batch = of_images(model, source, labelled, skip_unreadable=not labelled, **reading)
        if not adapt and (loss := model._loss_without_adapting()):
            say(f"Without --adapt, {loss}")
    batch.is_adapted = adapt and len(batch.names) >= FEWEST_TO_ADAPT
    if batch.is_adapted:
        y = None if labelled else batch.labels
        batch.judge = batch.judge.adapted_to(batch.outputs, y=y, reclassify=reclassify)
    elif adapt:
        say(
            f"est-cert: warning: Adapting needs at least {FEWEST_TO_ADAPT} images, but got "
            f"{len(batch.names)}. So nothing is adapted, and each image is judged alone."
        )
    return batch


def of_images(
    model: "CalibratedModel",
    source: str,
    labelled: bool,
    skip_unreadable: bool = False,
    class_names: str | None = None,
    labels: str | None = None,
    pixel_scale: str | None = None,
    resize: str | None = None,
    other_columns: Sequence[str] = (),
) -> Batch:
    images = open_images(
        source,
        labelled=labelled,
        class_names=class_names or model.class_names,
        labels=labels if labelled else None,
        multi_label=model.multi_label,
        skip_unreadable=skip_unreadable,
        other_columns=other_columns,
    )
    some = None
    if labels is not None and not labelled:
        model.calibrator_.require("learns_from_labels")
        some = read_some_labels(labels, images.names, model.class_names)
    if resize not in (None, model.resize):
        say(f"The model was calibrated with --resize {model.resize}, so its confidence may be off.")
    model.resize = resize or model.resize
    outputs = est_cert.model.observe_files(model, images, pixel_scale=pixel_scale, progress=True)
    say_notes(images.notes)
    failed = images.unreadable or {}
    rows = [row for row in range(len(images)) if row not in failed]
    names, causes = [images.names[row] for row in rows], [failed[row] for row in sorted(failed)]
    known = images.labels if some is None else some[rows]
    return Batch(model, outputs, names, known, model.class_names, causes, images.other_columns)


def _of_scores(file: str, path: str, from_logits: bool = False, **reading: Any) -> Batch:
    """The scores are brought into the class order and the form of the fit."""
    calibrator: Calibrator = load(file)
    if calibrator.takes_features or calibrator.multi_label:
        raise ValueError(
            f"{file} holds the method {calibrator.key!r} without its network, which only Python "
            "can feed. Open it with est_cert.load."
        )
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
    names = scores.names or [str(row) for row in range(len(outputs))]
    labels, columns = scores.labels, scores.other_columns
    return Batch(calibrator, outputs, names, labels, scores.class_names, other_columns=columns)


def resizing_of(model: "CalibratedModel") -> str:
    return f"Its resizing is {model.resize} ({RESIZINGS[model.resize]})."
