"""An audit's figures: on held-out images, and on new ones, with or without their labels."""

import warnings
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import norm

from est_cert._base.archives import open_zip
from est_cert._base.scored import CLEAN, Scored, ShiftKey
from est_cert.calibration import AccuracyEstimate, ConformalSets, ForeignDetector
from est_cert.data import open_images
from est_cert.metrics import (
    abstention_threshold,
    bootstrap_interval,
    classwise_calibration_error,
    ece_noise_floor,
    expected_calibration_error,
    summarize_confidence,
)
from est_cert.model import UserJob
from est_cert.studies._study import REGISTERED_WAYS, Recalibrations, Record, auroc

_N_RESAMPLES = 400
_COVERAGES = (0.9, 0.95, 0.99)
_MAX_ROWS_TO_CERTIFY = 100_000
_FEWEST_IMAGES = 10
_STANDARD_ERRORS = 1.96


class Audit:
    """Every method on one set of labelled images, and on any corrupted copies of them."""

    def __init__(self, fits: Recalibrations, test: Scored, max_errors: Sequence[float]) -> None:
        self.fits, self.labels, self.max_errors = fits, test.labels, max_errors
        self.outputs, self.shifted = {CLEAN: test.clean, **test.shifted}, list(test.shifted)
        self.methods = list(filter(fits.can_fit, ("saved", *REGISTERED_WAYS)))
        self.own = self.methods[0]  # what the model gives as it is
        self._pairs = {}
        for name, (key, outputs) in product(self.methods, self.outputs.items()):
            # Warnings about one batch of a stress test would only alarm.
            with warnings.catch_warnings(action=None if key == CLEAN else "ignore"):
                predicted, confidence = fits.predictions(name, outputs, key[0])
            self._pairs[name, key] = predicted == test.labels, confidence

    def pair(self, method: str, *sets: ShiftKey) -> tuple[np.ndarray, np.ndarray]:
        """Whether each answer is right, and its confidence; by default on the clean images."""
        correct, confidence = zip(*(self._pairs[method, key] for key in sets or [CLEAN]))
        return np.concatenate(correct), np.concatenate(confidence)

    def _proba(self, method: str) -> np.ndarray:
        calibrator = self.fits.ready_for(method, outputs := self.outputs[CLEAN])
        proba = outputs.proba() if calibrator is None else calibrator.predict_proba(outputs)
        return proba if proba.size > len(proba) else np.column_stack([1 - proba, proba])

    @cached_property
    def figures(self) -> dict[str, Record]:
        return {method: self._figures(method) for method in self.methods}

    def _figures(self, method: str) -> Record:
        pair = self.pair(method)
        interval = bootstrap_interval(expected_calibration_error, *pair, n_resamples=_N_RESAMPLES)
        rng, losses = np.random.default_rng(0), brier_losses(*pair)
        briers = [rng.choice(losses, len(losses)).mean() for _ in range(_N_RESAMPLES)]
        return summarize_confidence(*pair) | {
            "confidence": pair[1].mean(),
            "ece_interval": interval,
            "ece_noise_floor": ece_noise_floor(pair[1]),
            "ece_noise_limit": ece_noise_floor(pair[1], quantile=0.95),
            "classwise_ece": classwise_calibration_error(self.labels, self._proba(method)),
            "auroc": auroc(*pair),
            "brier_interval": tuple(np.quantile(briers, [0.025, 0.975]).tolist()),
        }

    def prediction_sets(self) -> list[Record]:
        """At each usual coverage for which there are enough calibration images."""
        clean, labels = self.fits.held_out.clean, self.fits.held_out.labels
        sets = ConformalSets(from_logits=clean.are_logits).fit(clean, labels)
        true_entries, records = (np.arange(len(self.labels)), self.labels), []
        for aim in (aim for aim in _COVERAGES if aim / (1 - aim) < len(clean)):
            members = {key: sets.predict_set(one, aim) for key, one in self.outputs.items()}
            covered = {key: one[true_entries].mean() for key, one in members.items()}
            records.append(
                {
                    "aim": aim,
                    "coverage": covered[CLEAN],
                    "size": members[CLEAN].sum(axis=1).mean(),
                    "shifted_coverage": _mean(np.array([covered[key] for key in self.shifted])),
                }
            )
        return records

    @cached_property
    def shifted_figures(self) -> list[Record]:
        return [
            {"corruption": key[0], "severity": key[1], "recalibration": method}
            | summarize_confidence(*(pair := self.pair(method, key)))
            | {
                "confidence": pair[1].mean(),
                "ece_noise_floor": ece_noise_floor(pair[1], n_simulations=50),
            }
            for method, key in product(self.methods, self.shifted)
        ]

    def leaders(self, *sets: ShiftKey) -> list[str]:
        """An image's copies are not independent, so each image has one loss, their mean."""
        losses = {name: brier_losses(*self.pair(name, *sets)) for name in self.methods}
        return leaders({k: one.reshape(-1, len(self.labels)).mean(0) for k, one in losses.items()})

    def abstention(self, method: str) -> list[Record]:
        records, (correct, confidence) = [], self.pair(method, *self.shifted)
        for max_error in self.max_errors:
            line = abstention_threshold(*self.pair(method), max_error=max_error)
            needed = _rows_to_certify(*self.pair(method), max_error)
            records.append({"max_error": max_error, **vars(line), "images_needed": needed})
            if self.shifted:
                answered = confidence >= line.threshold
                records[-1]["shifted_coverage"] = answered.mean()
                records[-1]["shifted_error"] = _mean(~correct[answered])
        return records

    def per_class(self, method: str) -> list[Record]:
        """By predicted class, since that is all that a user knows when an answer comes."""
        proba, (correct, confidence) = self._proba(method), self.pair(method)
        predicted = proba.argmax(axis=1)
        own = self.outputs[CLEAN].proba()[np.arange(len(predicted)), predicted]
        return [
            {
                "class": int(label),
                "images": int(np.sum(self.labels == label)),
                "recall": _mean(correct[self.labels == label]),
                "predicted": int(np.sum(rows := predicted == label)),
                "precision": _mean(correct[rows]),
                "own_confidence": _mean(own[rows]),
                "confidence": _mean(confidence[rows]),
                "ece": expected_calibration_error(self.labels == label, proba[:, label]),
            }
            for label in np.union1d(self.labels, predicted)
        ]


def brier_losses(correct: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    return (confidence - correct) ** 2


def leaders(losses: Mapping[str, np.ndarray]) -> list[str]:
    """The method with the lowest Brier score, and those within noise of it, simplest first.

    The Brier score decides because, unlike ECE, it is unbiased and can't be won by giving
    every image the same confidence. Differences are paired by image.
    """
    best = min(losses.values(), key=np.mean)
    # Bonferroni's correction, since the best of many is ahead partly by luck.
    reach = norm.isf(0.025 / max(1, len(losses) - 1)) / np.sqrt(len(best))
    return [
        name for name, own in losses.items() if np.mean(own - best) <= reach * np.std(own - best)
    ]


def _rows_to_certify(correct: np.ndarray, confidence: np.ndarray, max_error: float) -> int | None:
    """About how many rows like these would certify a threshold. None if no likely number would."""

    def suffice(copies: int) -> bool:
        pair = (np.tile(correct, copies), np.tile(confidence, copies))
        return abstention_threshold(*pair, max_error=max_error).coverage > 0

    tried = range(1, max(2, _MAX_ROWS_TO_CERTIFY // len(correct) + 1))
    index = bisect_left(tried, True, key=suffice)
    return tried[index] * len(correct) if index < len(tried) else None


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan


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
            reclassified = {"changed": np.mean(answers != classes), "estimate": believed.mean()}
            if (labels := scored.labels) is not None:
                gains = (correct := classes == labels).astype(int) - (answers == labels)
                is_clear = bool(gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)))
                reclassified |= {"accuracy": correct.mean(), "is_clear_gain": is_clear}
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
