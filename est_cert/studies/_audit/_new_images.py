"""What happens on images from a new source, with or without their labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.archives import open_zip
from est_cert._base.outputs import Outputs
from est_cert._base.progress import progress_bar
from est_cert._base.scored import CLEAN
from est_cert.calibration import AccuracyEstimate, ForeignDetector
from est_cert.data import ImageSet, open_images
from est_cert.metrics import summarize_confidence
from est_cert.model import UserJob
from est_cert.report import Number, Table
from est_cert.studies._audit._measure import Audit, auroc, brier_losses, leaders
from est_cert.studies._diagrams import reliability_picture
from est_cert.studies._recalibrations import FLAG_NAMES
from est_cert.studies._study import Record

_FEWEST_IMAGES = 10


def open_new_images(data: Any, job: UserJob) -> ImageSet:
    labelled = _has_labels(data, job)
    images = open_images(data, labelled=labelled, class_names=job.class_names, resize=job.resize)
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(
            f"The new data needs {_FEWEST_IMAGES} images or more; it has {len(images)}."
        )
    return images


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
    n_images: int
    claimed: float  # the network's own mean confidence
    method: str | None  # that tests for shift and estimates the accuracy, if any can
    is_shifted: bool | None
    estimate: AccuracyEstimate | None
    foreign: float | None
    events: dict[str, tuple[np.ndarray, np.ndarray]]  # by method; empty without labels
    notes: list[str]

    @classmethod
    def judge(
        cls, images: ImageSet, job: UserJob, audit: Audit, limit: int, seed: int, progress: bool
    ) -> "NewImages":
        rows = np.random.default_rng(seed).permutation(len(images))[:limit]
        with progress_bar("New images", len(rows), shown=progress) as advance:
            scored = job.scorer.score(
                replace(job, images=images).stream(rows),
                labelled=images.labels is not None,
                features=[CLEAN],
                advance=advance,
            )
        outputs, fits = scored.clean, audit.fits
        method = next(filter(fits.can_fit, ("feature_aware", "shift_aware")), None)
        if method is None and scored.labels is None:
            raise ValueError(
                "Without labels, new images are judged by their features, and this model's can't "
                "be read. Give it a witness, or audit with the corruptions."
            )
        adapted = None if method is None else fits.ready_for(method, outputs)
        events = {}
        for name in audit.confidence if scored.labels is not None else ():
            predicted, confidence = fits.predictions(name, outputs)
            events[name] = (predicted == scored.labels, confidence)
        return cls(
            len(outputs),
            1 - outputs.doubt().mean(),
            method,
            adapted and adapted.is_shifted_,
            adapted and adapted.estimate_accuracy(outputs),
            _foreign_share(audit, outputs),
            events,
            images.notes,
        )

    @property
    def figures(self) -> dict[str, Record]:
        return {
            name: summarize_confidence(*pair)
            | {"confidence": pair[1].mean(), "auroc": auroc(*pair)}
            for name, pair in self.events.items()
        }

    @property
    def leaders(self) -> list[str]:
        """By their labels; without any, the method for a shift, if there is one."""
        if self.events:
            return leaders({name: brier_losses(*pair) for name, pair in self.events.items()})
        return [self.method] if self.method and self.is_shifted else []

    @property
    def sentence(self) -> str:
        finding = {True: "have shifted", False: "show no shift", None: "were not tested for shift"}
        opening = f"The {self.n_images:,} new images {finding[self.is_shifted]}."
        opening += f" On them it claims {self.claimed:.1%}"
        if self.events:
            return f"{opening}, and is right {self.events['none'][0].mean():.1%} of the time."
        return f"{opening}, and its estimated accuracy is {self.estimate}."

    def results(self) -> Record:
        return {
            "images": self.n_images,
            "shifted": self.is_shifted,
            "own_confidence": self.claimed,
            "estimate": self.estimate and vars(self.estimate),
            "foreign": self.foreign,
            "methods": self.figures,
        }

    def parts(self) -> list[Any]:
        parts: list[Any] = []
        if self.method is not None:
            parts += [f"Without labels, {self.method} estimates an accuracy of {self.estimate}."]
        if self.foreign is not None:
            parts += [f"{self.foreign:.1%} of them look foreign; of ordinary images, up to 5% do."]
        if not self.events:
            advice = "For a valid interval, label 50 of them: see est-cert predict --to-label."
            return [*parts, advice, *self.notes]
        best = min(self.events, key=lambda name: brier_losses(*self.events[name]).mean())
        shown = {FLAG_NAMES[name]: self.events[name] for name in ("none", best)}
        columns = {"accuracy": "Accuracy", "confidence": "Mean confidence", "ece": "ECE"}
        columns |= {"top_label_brier": "Top-label Brier", "auroc": "AUROC"}
        styles = dict.fromkeys(("accuracy", "confidence"), ".1%")
        rows = [
            [FLAG_NAMES[name], *(Number(row[key], styles.get(key, ".3f")) for key in columns)]
            for name, row in self.figures.items()
        ]
        table = Table("new", "No method saw these labels.", ["Method", *columns.values()], rows)
        picture = reliability_picture("new", "Below the diagonal is overconfident.", shown)
        return [*parts, picture, table, *self.notes]


def _foreign_share(audit: Audit, outputs: Outputs) -> float | None:
    if not outputs.features:
        return None
    detector = ForeignDetector().fit(audit.held_out.clean, audit.held_out.labels)
    return float(detector.is_foreign(outputs).mean())
