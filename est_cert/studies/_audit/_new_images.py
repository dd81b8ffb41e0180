"""What happens on images from a new source, with or without their labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.archives import open_zip
from est_cert._base.scored import Scored
from est_cert.calibration import AccuracyEstimate, ForeignDetector
from est_cert.data import open_images
from est_cert.model import UserJob
from est_cert.studies._audit._measure import Audit
from est_cert.studies._study import Record

_FEWEST_IMAGES = 10
_STANDARD_ERRORS = 1.96


def open_new_images(data: Any, job: UserJob) -> UserJob:
    labelled = _has_labels(data, job)
    images = open_images(data, labelled=labelled, class_names=job.class_names, resize=job.resize)
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(
            f"The new data needs {_FEWEST_IMAGES} images or more; it has {len(images)}."
        )
    return replace(job, images=images)


def _has_labels(data: Any, job: UserJob) -> bool:
    """Subfolders are classes if any has a class's name; else they may be days or cameras."""
    if isinstance(data, tuple):
        return len(data) > 1 and data[1] is not None
    if Path(data).is_dir():
        return any((Path(data) / name).is_dir() for name in job.class_names or ())
    if Path(data).suffix.lower() != ".npz":
        return False
    with open_zip(data, "an .npz file") as archive:
        return any(name.lower().startswith(("y.", "y_", "labels.")) for name in archive.namelist())


@dataclass(frozen=True)
class NewImages:
    """What can be told of them without labels, and with labels an `Audit` of their own."""

    job: UserJob
    rows: np.ndarray
    audit: Audit | None
    method: str | None  # that tests for shift and estimates the accuracy, if any can
    claimed: float  # the model's mean confidence, as it is
    foreign: float | None
    is_shifted: bool | None = None
    estimate: AccuracyEstimate | None = None
    reclassified: Record | None = None

    @classmethod
    def judge(cls, job: UserJob, rows: np.ndarray, scored: Scored, old: Audit) -> "NewImages":
        outputs, fits = scored.clean, old.fits
        method = next(filter(fits.can_fit, ("feature_aware", "shift_aware")), None)
        if method is None and scored.labels is None:
            raise ValueError(
                "Without labels, new images are judged by their features, and this model's can't "
                "be read. Give it a witness, or audit with the corruptions."
            )
        audit = None if scored.labels is None else Audit(fits, scored, old.max_errors)
        (answers, confidence), foreign = fits.predictions(old.own, outputs), None
        if outputs.features:
            detector = ForeignDetector().fit(fits.held_out.clean, fits.held_out.labels)
            foreign = float(detector.is_foreign(outputs).mean())
        found = cls(job, rows, audit, method, confidence.mean(), foreign)
        if method is None:
            return found
        fitted = fits.calibrator(method)
        is_shifted, reclassified = fitted.adapted_to(outputs).is_shifted_, None
        if fitted.reclassifies:
            adapted = fitted.adapted_to(outputs, reclassify=True)
            classes, believed = adapted.predict(outputs), adapted.predict_confidence(outputs)
            reclassified = _gain(answers, classes, scored.labels) | {"estimate": believed.mean()}
        estimate = fitted.estimate_accuracy(outputs)
        return replace(found, is_shifted=is_shifted, estimate=estimate, reclassified=reclassified)

    def results(self) -> Record:
        return {
            "images": len(self.rows),
            "shifted": self.is_shifted,
            "own_confidence": self.claimed,
            "estimate": self.estimate and vars(self.estimate),
            "foreign": self.foreign,
            "reclassified": self.reclassified,
            "methods": self.audit.figures if self.audit else {},
        }


def _gain(before: np.ndarray, after: np.ndarray, labels: np.ndarray | None) -> Record:
    changed = {"changed": np.mean(before != after)}
    if labels is None:
        return changed
    gains = (after == labels).astype(int) - (before == labels)
    is_clear = bool(gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)))
    return changed | {"accuracy": np.mean(after == labels), "is_clear_gain": is_clear}
