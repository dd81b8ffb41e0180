"""An audit's figures, from the model's outputs alone."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from est_cert._base.scored import CLEAN, Scored, ShiftKey
from est_cert.metrics import (
    abstention_threshold,
    bootstrap_interval,
    ece_noise_floor,
    expected_calibration_error,
    foreign_auroc,
    summarize_confidence,
)
from est_cert.studies._recalibrations import REGISTERED_WAYS, Recalibrations
from est_cert.studies._study import Record

_N_RESAMPLES = 400
_MAX_ROWS_TO_CERTIFY = 100_000
MIN_OUTCOMES = 5  # right answers, and wrong ones, for an AUROC to mean anything


class Audit:
    """``correct[set]`` and ``confidence[method][set]`` hold one entry for each test image."""

    def __init__(self, held_out: Scored, test: Scored, max_errors: Sequence[float]) -> None:
        sets, fits = {CLEAN: test.clean, **test.shifted}, Recalibrations(held_out)
        self.labels, self.max_errors = test.labels, max_errors
        self.n_calibration = len(held_out.labels)
        self.predicted, self.shifted = test.clean.top, list(test.shifted)
        self.correct = {key: outputs.top == test.labels for key, outputs in sets.items()}
        self.confidence = {
            name: {key: fits.confidence(name, outputs, key[0]) for key, outputs in sets.items()}
            for name in filter(fits.can_fit, REGISTERED_WAYS)
        }

    def clean_figures(self, method: str) -> Record:
        pair = (self.correct[CLEAN], self.confidence[method][CLEAN])
        interval = bootstrap_interval(expected_calibration_error, *pair, n_resamples=_N_RESAMPLES)
        return summarize_confidence(*pair) | {
            "confidence": pair[1].mean(),
            "ece_interval": interval,
            "ece_noise_floor": ece_noise_floor(pair[1]),
            "ece_noise_limit": ece_noise_floor(pair[1], quantile=0.95),
            "auroc": _auroc(*pair),
            "brier_interval": _mean_interval(self.losses(method, [CLEAN])),
        }

    def shifted_figures(self, method: str) -> list[Record]:
        return [
            {"corruption": key[0], "severity": key[1], "recalibration": method}
            | summarize_confidence(self.correct[key], confidence := self.confidence[method][key])
            | {
                "confidence": confidence.mean(),
                "ece_noise_floor": ece_noise_floor(confidence, n_simulations=50),
            }
            for key in self.shifted
        ]

    def losses(self, method: str, sets: Sequence[ShiftKey]) -> np.ndarray:
        """Each image's top-label Brier loss, as a mean over its copies in these sets."""
        return np.mean([(self.confidence[method][k] - self.correct[k]) ** 2 for k in sets], axis=0)

    def leaders(self, sets: Sequence[ShiftKey]) -> list[str]:
        """The method with the lowest Brier score, and those within noise of it, simplest first.

        The Brier score decides because, unlike ECE, it is unbiased and can't be won by giving
        every image the same confidence. Differences are paired by image.
        """
        losses = {method: self.losses(method, sets) for method in self.confidence}
        best = min(losses.values(), key=np.mean)
        return [method for method, own in losses.items() if _mean_interval(own - best)[0] <= 0]

    def abstention(self, method: str) -> list[Record]:
        records = []
        for max_error in self.max_errors:
            confidence = self.confidence[method]
            line = abstention_threshold(self.correct[CLEAN], confidence[CLEAN], max_error=max_error)
            outcomes = [self.correct[k][confidence[k] >= line.threshold] for k in self.shifted]
            answered = np.concatenate(outcomes or [np.empty(0)])
            records.append(
                {
                    "max_error": max_error,
                    **vars(line),
                    "images_needed": _rows_to_certify(
                        self.correct[CLEAN], confidence[CLEAN], max_error
                    ),
                    "shifted_coverage": len(answered) / max(1, len(self.labels) * len(outcomes)),
                    "shifted_error": 1 - answered.mean() if len(answered) else np.nan,
                }
            )
        return records

    def per_class(self, method: str) -> list[Record]:
        """By predicted class, since that is all that a user knows when an answer comes."""
        return [
            {
                "class": int(label),
                "images": int(np.sum(self.labels == label)),
                "recall": _mean(self.correct[CLEAN][self.labels == label]),
                "predicted": int(np.sum(rows := self.predicted == label)),
                "precision": _mean(self.correct[CLEAN][rows]),
                "own_confidence": _mean(self.confidence["none"][CLEAN][rows]),
                "confidence": _mean(self.confidence[method][CLEAN][rows]),
            }
            for label in np.union1d(self.labels, self.predicted)
        ]


def _auroc(correct: np.ndarray, confidence: np.ndarray) -> float:
    """The chance that a right answer gets more confidence than a wrong one."""
    if min(correct.sum(), (~correct).sum()) < MIN_OUTCOMES:
        return np.nan
    return foreign_auroc(confidence[correct], confidence[~correct])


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


def _mean_interval(values: np.ndarray) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    means = [rng.choice(values, len(values)).mean() for _ in range(_N_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
