"""A saved file with what it is to judge: a model with images, or a calibrator with scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert.calibration import Calibrator, ConformalSets
from est_cert.cli import _flags as flags
from est_cert.cli import _saved_models as models
from est_cert.cli._adapting import adapted, require_adapting
from est_cert.cli._saved_calibrators import holds_calibrator, open_with_scores
from est_cert.data import open_images, read_some_labels


@dataclass(frozen=True)
class Batch:
    judge: Any  # a CalibratedModel or a calibrator; adapted, if that was asked for
    calibrator: Calibrator  # the judge's
    sets: ConformalSets | None  # for a calibrator alone
    outputs: Outputs
    names: list[str]
    labels: np.ndarray | None  # unless the batch was opened as labelled, -1 where there is none
    class_names: list[str] | None
    unreadable: Sequence[str] = ()  # why each image that has no row was left out


def open_batch(
    file: str,
    source: str,
    adapt: bool,
    *,
    labelled: bool,
    check: Callable[[Any], Any] = lambda judge: None,
    **reading: Any,
) -> Batch:
    """``check`` sees what the file holds before the long work starts."""
    if not holds_calibrator(file):
        for_scores = {*flags.COLUMN_FLAGS, "from_logits"}
        flags.refuse(reading.keys() & for_scores, "applies only to a file of scores")
        check(model := models.load_calibrated(file, adapt))
        return _of_images(model, source, adapt, labelled, **reading)
    for_images = {*flags.IMAGE_FLAGS, *([] if labelled else ["labels"])}
    flags.refuse(reading.keys() & for_images, f"applies to images, and {file} takes scores")
    calibrator, sets, scores, outputs = open_with_scores(file, source, labelled=labelled, **reading)
    check(calibrator)
    if adapt:
        require_adapting(calibrator, file)
        calibrator = adapted(calibrator, outputs)
    names = scores.names or [str(row) for row in range(len(outputs))]
    return Batch(calibrator, calibrator, sets, outputs, names, scores.labels, scores.class_names)


def _of_images(
    model: Any,
    source: str,
    adapt: bool,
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
    n_classes = model.calibrator_.n_classes_
    if labelled and images.class_names and len(images.class_names) != n_classes:
        raise ValueError(
            f"There are {len(images.class_names)} classes in {source}, but the model has "
            f"{n_classes}. List all the model's classes, in its order, with --class-names."
        )
    known = images.labels
    if labels is not None and not labelled:
        known = read_some_labels(labels, images.names, model.class_names)
        if not model.calibrator_.needs.features:
            flags.refuse(["labels"], "needs a model with --calibration feature_aware")
    outputs, failed = models.observe(model, images, **pixels), images.unreadable or {}
    rows = [row for row in range(len(images)) if row not in failed]
    known = None if known is None else known[rows]
    if adapt:
        model = adapted(model, outputs, y=None if labelled else known)
    else:
        models.say_if_unadapted(model, "--adapt")
    names, causes = [images.names[row] for row in rows], [failed[row] for row in sorted(failed)]
    return Batch(model, model.calibrator_, None, outputs, names, known, model.class_names, causes)
