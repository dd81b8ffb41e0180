"""Images from a new source: what can be told of them without labels, and with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.archives import open_zip
from est_cert._base.arguments import option
from est_cert._base.files import PathLike
from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored
from est_cert.calibration import AccuracyEstimate, ForeignDetector
from est_cert.data import open_images
from est_cert.model import UserJob
from est_cert.studies._audit._folder import Folder
from est_cert.studies._audit._measure import Audit
from est_cert.studies._pages import Claim, estimated_classes, reach
from est_cert.studies._study import Recalibrations, Record, predictions

_FEWEST_IMAGES = 10


def open_new_images(
    data: Any, job: UserJob, labels: PathLike | None, groups: str | None, by: str | None
) -> Folder:
    labelled = labels is not None or _has_labels(data, job)
    if labelled and groups and labels is None:
        raise ValueError(
            f"The new images have labels, so they too need the column {groups!r}. Give their "
            f"table with {option('new_labels')}."
        )
    images = open_images(
        data,
        labelled=labelled,
        class_names=job.class_names,
        resize=job.resize,
        labels=labels,
        other_columns=[*filter(None, (groups, by))] if labelled else (),
    )
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(
            f"The new data needs {_FEWEST_IMAGES} images or more; it has {len(images)}."
        )
    return Folder(replace(job, images=images), groups, by)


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
class Guess:
    """What the adapted method believes, without any labels."""

    method: str
    is_shifted: bool
    estimate: AccuracyEstimate
    per_class: list[Record]
    answers: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True)
class NewImages:
    """Without labels there is no ``audit``, and with no method for shift no ``guess``."""

    folder: Folder
    size: int
    claimed: float  # the model's mean confidence, as it is
    foreign: float | None
    audit: Audit | None
    guess: Guess | None
    reclassified: Record | None

    @classmethod
    def judge(cls, folder: Folder, rows: np.ndarray, scored: Scored, old: Audit) -> "NewImages":
        outputs, fits = scored.clean, old.fits
        answers, confidence = predictions(fits.saved, outputs)
        audit = foreign = reclassified = None
        can_reclassify = fits.can_fit("reclassified")
        if scored.labels is not None:
            audit = Audit(fits, scored, *folder.columns(rows), ["reclassified"] * can_reclassify)
            answers, confidence = audit.answers(audit.own), audit.pair(audit.own)[1]
        if outputs.features:
            detector = ForeignDetector().fit(fits.held_out.clean, fits.held_out.labels)
            foreign = float(detector.is_foreign(outputs).mean())
        if can_reclassify:
            judge = audit.calibrators["reclassified"] if audit else None
            classes, believed = predictions(
                judge or fits.ready_for("reclassified", outputs), outputs
            )
            reclassified = {"changed": np.mean(answers != classes), "estimate": believed.mean()}
            if audit:
                gains = (correct := classes == audit.labels) - 1.0 * (answers == audit.labels)
                is_clear = bool(gains.mean() > reach(gains, audit.groups))
                reclassified |= {"accuracy": correct.mean(), "is_clear_gain": is_clear}
        guess = _guess(fits, outputs, audit)
        return cls(folder, len(outputs), confidence.mean(), foreign, audit, guess, reclassified)

    @property
    def estimated_claim(self) -> Claim:
        assert self.guess is not None
        estimate = self.guess.estimate
        return Claim(self.claimed, estimate.accuracy, (estimate.low, estimate.high))

    def results(self) -> Record:
        guess = self.guess
        return {
            "images": self.size,
            "shifted": guess and guess.is_shifted,
            "own_confidence": self.claimed,
            "estimate": guess
            and {key: getattr(guess.estimate, key) for key in ("accuracy", "low", "high")},
            "estimated_per_class": guess and guess.per_class,
            "foreign": self.foreign,
            "reclassified": self.reclassified,
            "methods": self.audit.figures if self.audit else {},
        }


def _guess(fits: Recalibrations, outputs: Outputs, audit: Audit | None) -> Guess | None:
    if (method := next(filter(fits.can_fit, ("feature_aware", "shift_aware")), None)) is None:
        return None
    fitted = fits.calibrator(method)
    adapted = audit.calibrators[method] if audit else fitted.adapted_to(outputs)
    assert adapted is not None
    per_class = estimated_classes(fitted.estimate_confusion(outputs))
    found = bool(adapted.is_shifted_), fitted.estimate_accuracy(outputs), per_class
    return Guess(method, *found, *predictions(adapted, outputs))
