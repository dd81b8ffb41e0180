"""A saved file with what it is to judge: a model with images, or a calibrator with scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert.calibration import Calibrator
from est_cert.cli import _flags as flags
from est_cert.cli import _saved_models as models
from est_cert.cli._adapting import adapted
from est_cert.cli._saved_calibrators import holds_calibrator, open_with_scores
from est_cert.data import open_images


@dataclass(frozen=True)
class Batch:
    calibrator: Calibrator  # adapted, if that was asked for
    outputs: Outputs
    names: list[str]
    labels: np.ndarray | None
    class_names: list[str] | None
    unreadable: Sequence[str] = ()  # why each image that has no row was left out


def open_batch(file: str, source: str, adapt: bool, *, labelled: bool, **reading: Any) -> Batch:
    if not holds_calibrator(file):
        for_scores = {*flags.COLUMN_FLAGS, "from_logits"}
        flags.refuse(reading.keys() & for_scores, "applies only to a file of scores")
        return _of_images(file, source, adapt, labelled, **reading)
    flags.refuse(reading.keys() & flags.IMAGE_FLAGS, f"applies to images, and {file} takes scores")
    calibrator, scores, outputs = open_with_scores(
        file, source, adapt, labelled=labelled, **reading
    )
    names = scores.names or [str(row) for row in range(len(outputs))]
    return Batch(calibrator, outputs, names, scores.labels, scores.class_names)


def _of_images(
    file: str,
    source: str,
    adapt: bool,
    labelled: bool,
    class_names: str | None = None,
    labels: str | None = None,
    **pixels: Any,
) -> Batch:
    model = models.load_calibrated(file, adapt)
    images = open_images(
        source,
        labelled=labelled,
        class_names=class_names or model.class_names,
        labels=labels,
        skip_unreadable=not labelled,  # a score that left out the hard images would mislead
    )
    n_classes = model.calibrator_.n_classes_
    if labelled and images.class_names and len(images.class_names) != n_classes:
        raise ValueError(
            f"There are {len(images.class_names)} classes in {source}, but the model has "
            f"{n_classes}. List all the model's classes, in its order, with --class-names."
        )
    outputs = models.observe(model, images, **pixels)
    if not adapt:
        models.say_if_unadapted(model, "--adapt")
    calibrator = (adapted(model, outputs) if adapt else model).calibrator_
    failed = images.unreadable or {}
    names = [name for row, name in enumerate(images.names) if row not in failed]
    causes = [failed[row] for row in sorted(failed)]
    return Batch(calibrator, outputs, names, images.labels, model.class_names, causes)
