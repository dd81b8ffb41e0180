"""An audit's figures on labelled images. With groups, its intervals and tests count those."""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd

from est_cert._base.class_mix import has_mix, prevalence_of
from est_cert._base.events import in_columns, uniform_bins
from est_cert._base.groups import Groups, check_groups, worth_of
from est_cert._base.scored import CLEAN, Scored, ShiftKey
from est_cert.calibration import CALIBRATORS, Calibrator, ConformalSets
from est_cert.metrics import (
    abstention_threshold,
    bootstrap_interval,
    classwise_calibration_error,
    ece_noise_floor,
    summarize_binary,
    summarize_confidence,
    summarize_sites,
)
from est_cert.studies._pages import Claim, counted_classes, noise_widening, reach
from est_cert.studies._study import (
    REGISTERED_WAYS,
    WAYS,
    Recalibrations,
    Record,
    auroc,
    predictions,
)

MIN_IMAGES, MOST_TO_CERTIFY = 40, 20_000
_NEGLIGIBLE_ECE = 0.02  # a real gap below two points rarely changes a decision
_NEGLIGIBLE_BRIER = 1e-4  # what a gap of one point costs
_N_BINS, _N_RESAMPLES = 15, 400
_COVERAGES = (0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Clinical:
    table: pd.DataFrame
    positive: int
    prevalence: float
    rule: str = "from a probability of 0.5"
    promise: tuple[str, str] | None = None  # its fate, as a word and as a sentence


class Audit:
    """Every method on one set of labelled images, and on any corrupted copies of them.

    The methods in ``unranked`` are measured, but don't compete. Labelled sets are often balanced,
    so a model that was saved for another class mix is moved to theirs.
    """

    def __init__(
        self,
        fits: Recalibrations,
        test: Scored,
        groups: np.ndarray | None = None,
        sites: np.ndarray | None = None,
        unranked: Sequence[str] = (),
    ) -> None:
        self.fits, self.labels, self.sites = fits, test.labels, sites
        self.groups = check_groups(groups, len(test.labels))
        self.outputs, self.shifted = {CLEAN: test.clean, **test.shifted}, list(test.shifted)
        self.methods = list(filter(fits.can_fit, ("saved", *REGISTERED_WAYS)))
        self.own = self.methods[0]  # what the model gives as it is
        # No command takes a saved model back to its bare network.
        self.ranked = [one for one in self.methods if one != "none" or one == self.own]
        if stated := fits.saved and fits.saved.class_mix_:
            self.ranked = [one for one in self.ranked if not _loses_class_mix(one)]
        self.moves_mix = bool(stated and not has_mix(self.labels, stated.shares))
        fits.calibrator("temperature")  # its warnings are about the data
        # The others' are about methods that may never be shown, or about one stress test.
        with warnings.catch_warnings(action="ignore"):
            self.calibrators = {
                m: fits.ready_for(m, test.clean) for m in (*self.methods, *unranked)
            }
            if self.moves_mix:
                self.calibrators["saved"] = _at_mix_of(self.labels, fits.saved)
            self._predictions = {
                (name, CLEAN): predictions(one, test.clean)
                for name, one in self.calibrators.items()
            }
            for name, (key, outputs) in product(self.methods, test.shifted.items()):
                ready = self.calibrators[name] if name == "saved" else fits.ready_for(name, outputs)
                self._predictions[name, key] = predictions(ready, outputs)

    def answers(self, method: str) -> np.ndarray:
        return self._predictions[method, CLEAN][0]

    def pair(self, method: str, *sets: ShiftKey) -> tuple[np.ndarray, np.ndarray]:
        """Whether each answer is right, and its confidence; by default on the clean images."""
        answers, confidence = zip(*(self._predictions[method, key] for key in sets or [CLEAN]))
        return (np.stack(answers) == self.labels).ravel(), np.concatenate(confidence)

    def claim(self, method: str, *sets: ShiftKey) -> Claim:
        units = np.arange(len(self.labels)) if self.groups is None else self.groups
        return Claim.of(*self.pair(method, *sets), np.tile(units, len(sets) or 1))

    def proba(self, method: str) -> np.ndarray:
        calibrator, outputs = self.calibrators[method], self.outputs[CLEAN]
        return in_columns(
            outputs.proba() if calibrator is None else calibrator.predict_proba(outputs)
        )

    def is_faulty(self, method: str) -> bool:
        row = self.figures[method]
        return bool(row["ece"] > max(row["ece_noise_limit"], _NEGLIGIBLE_ECE))

    @cached_property
    def figures(self) -> dict[str, Record]:
        return {method: self._figures(method) for method in self.calibrators}

    def _figures(self, method: str) -> Record:
        correct, confidence = pair = self.pair(method)
        losses, widening = brier_losses(*pair), noise_widening(correct, confidence, self.groups)
        brier, spread = losses.mean(), reach(losses, self.groups)
        return summarize_confidence(*pair) | {
            "confidence": confidence.mean(),
            "ece_interval": bootstrap_interval(
                _unchecked_ece, *pair, n_resamples=_N_RESAMPLES, groups=self.groups
            ),
            "ece_noise_floor": widening * ece_noise_floor(confidence),
            "ece_noise_limit": widening * ece_noise_floor(confidence, quantile=0.95),
            "classwise_ece": classwise_calibration_error(self.labels, self.proba(method)),
            "auroc": auroc(*pair),
            "brier_interval": (max(0.0, brier - spread), brier + spread),
        }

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

    def leaders(self, *sets: ShiftKey, among: Iterable[str] = ()) -> list[str]:
        """An image's copies are not independent, so each image has one loss, their mean."""
        losses = {name: brier_losses(*self.pair(name, *sets)) for name in among or self.ranked}
        means = {name: one.reshape(-1, len(self.labels)).mean(0) for name, one in losses.items()}
        return leaders(means, self.groups)

    def prediction_sets(self) -> list[Record]:
        """At each usual coverage for which there are enough calibration images."""
        clean, labels = self.fits.held_out.clean, self.fits.held_out.labels
        groups = self.fits.groups
        sets = ConformalSets(from_logits=clean.are_logits).fit(clean, labels, groups=groups)
        n_units = worth_of(len(labels), check_groups(groups, len(labels)))
        true_entries, records = (np.arange(len(self.labels)), self.labels), []
        for aim in (aim for aim in _COVERAGES if aim / (1 - aim) < n_units):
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

    def abstention(self, method: str, max_errors: Sequence[float]) -> list[Record]:
        records, (correct, confidence) = [], self.pair(method, *self.shifted)
        for max_error in max_errors:
            line = abstention_threshold(*self.pair(method), max_error=max_error, groups=self.groups)
            needed: int | None = len(self.labels)
            if not line.coverage:
                needed = _rows_to_certify(*self.pair(method), max_error, self.groups)
            records.append({"max_error": max_error, **vars(line), "images_needed": needed})
            if self.shifted:
                answered = confidence >= line.threshold
                records[-1]["shifted_coverage"] = answered.mean()
                records[-1]["shifted_error"] = _mean(~correct[answered])
        return records

    def per_class(self, method: str) -> list[Record]:
        """Confidences are by predicted class, since that is all that is known of an answer."""
        proba, answers = self.proba(method), self.answers(method)
        confidence, was_right = self.pair(method)[1], self.pair(self.own)[0]
        own = self.proba(self.own)[np.arange(len(answers)), answers]
        return [
            row
            | {
                "own_recall": _mean(was_right[is_own := self.labels == row["class"]]),
                "own_confidence": _mean(own[is_said := answers == row["class"]]),
                "confidence": _mean(confidence[is_said]),
                "ece": _unchecked_ece(is_own, proba[:, row["class"]]),
            }
            for row in counted_classes(self.labels, answers)
        ]

    def per_site(self, method: str) -> pd.DataFrame | None:
        if self.sites is None:
            return None
        return summarize_sites(*self.pair(method), self.sites, groups=self.groups)

    def clinical(self, method: str) -> Clinical | None:
        """For two classes or a saved threshold, which the next commands keep with any method."""
        saved, labels, outputs = self.fits.saved, self.labels, self.outputs[CLEAN]
        point = saved.operating_point_ if saved else None
        positive = point.positive if point else 1
        if not (point or outputs.n_classes == 2) or np.mean(labels == positive) in (0, 1):
            return None
        shares = saved.class_mix_.shares if saved and saved.class_mix_ else None
        prevalence = prevalence_of(positive, labels, shares)
        table = summarize_binary(
            labels, self.proba(method), positive=positive, prevalence=prevalence, groups=self.groups
        )
        if not (saved and point):
            return Clinical(table, positive, prevalence)
        flags = saved.predict_flag(outputs)
        rates, prevalence, promise = point._judged(labels, flags, self.groups, prevalence)
        table.loc[rates.index] = rates
        return Clinical(table, positive, prevalence, "by the saved threshold", promise)


def _loses_class_mix(method: str) -> bool:
    way = WAYS[method]
    return bool(way.key and way.adapts and not CALIBRATORS[way.key].detects_shift)


def _at_mix_of(labels: np.ndarray, saved: Calibrator | None) -> Calibrator:
    assert saved is not None and saved.balance_ is not None
    counts = np.bincount(labels, minlength=saved.n_classes_) * (saved.balance_.shares > 0)
    return saved._at_mix(counts / counts.sum())


def brier_losses(correct: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    return (confidence - correct) ** 2


def leaders(losses: Mapping[str, np.ndarray], groups: Groups = None) -> list[str]:
    """The method with the lowest Brier score, and those within noise of it, simplest first.

    The Brier score decides because, unlike ECE, it is unbiased and can't be won by giving
    every image the same confidence. Differences are paired by image.
    """
    best = min(losses.values(), key=np.mean)
    tail = 0.025 / max(1, len(losses) - 1)  # Bonferroni's: the best of many is ahead partly by luck
    return [
        name
        for name, own in losses.items()
        if np.mean(own - best) <= max(reach(own - best, groups, tail), _NEGLIGIBLE_BRIER)
    ]


def _unchecked_ece(happened: np.ndarray, confidence: np.ndarray) -> float:
    """Checking the input would take most of the time, over thousands of resamples."""
    bins, _ = uniform_bins(confidence, _N_BINS)
    return float(np.abs(np.bincount(bins, happened - confidence)).sum()) / len(bins)


def _rows_to_certify(
    correct: np.ndarray, confidence: np.ndarray, max_error: float, groups: Groups = None
) -> int | None:
    """About how many rows like these would certify a threshold. None if no likely number would."""

    def suffice(copies: int) -> bool:
        pair = (np.tile(correct, copies), np.tile(confidence, copies))
        units = None
        if groups is not None:
            units = np.add.outer(len(groups) * np.arange(copies), groups).ravel()
        return abstention_threshold(*pair, max_error=max_error, groups=units).coverage > 0

    tried = range(2, max(2, MOST_TO_CERTIFY // len(correct)) + 1)
    if not suffice(tried[-1]):
        return None
    return tried[bisect_left(tried, True, key=suffice)] * len(correct)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan
