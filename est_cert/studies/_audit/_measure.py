"""An audit's figures, from the model's outputs alone."""

from collections.abc import Sequence

import numpy as np

from est_cert._outputs import Outputs
from est_cert.calibration import CALIBRATORS, SurrogateCalibration
from est_cert.calibration._base import ShiftKey
from est_cert.calibration._surrogate import CLEAN
from est_cert.metrics import (
    abstention_threshold,
    bootstrap_interval,
    ece_noise_floor,
    expected_calibration_error,
    summarize_confidence,
)
from est_cert.metrics._sampling_noise import central_interval
from est_cert.model._scorer import Scored
from est_cert.model._shift_plan import SURROGATE_CORRUPTION
from est_cert.studies._recalibrations import Confidence, ShiftAwareFits, adapting, top_probability
from est_cert.studies._study import Record

_N_RESAMPLES = 400
# From the simplest method to the most involved. The last two need a batch.
_BY_EFFORT = (
    *("none", "temperature", "isotonic", "histogram"),
    *("single_image", "shift_aware_single", "multi_image", "shift_aware"),
)


class Audit:
    """``correct[set]`` and ``confidence[method][set]`` hold one entry for each test image."""

    def __init__(
        self, held_out: Scored, test: Scored, from_logits: bool, max_errors: Sequence[float]
    ) -> None:
        sets = {CLEAN: test.clean, **test.shifted}
        self.labels, self.max_errors = test.labels, max_errors
        self.n_calibration = len(held_out.labels)
        self.predicted = Outputs.read(test.clean, from_logits).top
        self.shifted = list(test.shifted)
        self.correct = {
            key: Outputs.read(scores, from_logits).top == test.labels
            for key, scores in sets.items()
        }
        confidence = {
            name: {key: way(scores) for key, scores in sets.items()}
            for name, way in _fit_all(held_out, from_logits).items()
        }
        if held_out.shifted:
            fits = ShiftAwareFits(
                held_out.clean, held_out.labels, held_out.shifted, held_out.statistics, from_logits
            )
            confidence["shift_aware_single"] = {
                key: fits.lone_images(key[0], scores, test.statistics[key])
                for key, scores in sets.items()
            }
            confidence["shift_aware"] = {
                key: adapting(fits.calibrator(key[0]))(scores) for key, scores in sets.items()
            }
        self.confidence = {name: confidence[name] for name in _BY_EFFORT if name in confidence}

    def clean_figures(self, method: str) -> Record:
        pair = (self.correct[CLEAN], self.confidence[method][CLEAN])
        interval = bootstrap_interval(expected_calibration_error, *pair, n_resamples=_N_RESAMPLES)
        return summarize_confidence(*pair) | {
            "confidence": pair[1].mean(),
            "ece_interval": interval,
            "ece_noise_floor": ece_noise_floor(pair[1]),
            "ece_noise_limit": ece_noise_floor(pair[1], quantile=0.95),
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


def _fit_all(held_out: Scored, from_logits: bool) -> dict[str, Confidence]:
    data = (held_out.clean, held_out.labels)
    ways: dict[str, Confidence] = {"none": lambda scores: top_probability(scores, from_logits)}
    for name in ("temperature", "isotonic", "histogram"):
        calibrator = CALIBRATORS[name]().set_params(from_logits=from_logits)
        ways[name] = calibrator.fit(*data).predict_confidence
    if held_out.shifted:
        one = {k: v for k, v in held_out.shifted.items() if k[0] == SURROGATE_CORRUPTION}
        paper = SurrogateCalibration(from_logits=from_logits).fit(*data, shifted=one)
        ways |= {"single_image": paper.predict_confidence, "multi_image": adapting(paper)}
    return ways


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan


def _mean_interval(values: np.ndarray) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    return central_interval([rng.choice(values, len(values)).mean() for _ in range(_N_RESAMPLES)])
