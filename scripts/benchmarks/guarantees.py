"""Prediction sets, the test of calibration, and the errors beyond ECE."""

import warnings
from typing import Self

import numpy as np
import relplot
import torch
from mapie.classification import SplitConformalClassifier
from mapie.metrics.calibration import kuiper_p_value
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from torchmetrics.functional.classification import binary_calibration_error

from est_cert import metrics
from est_cert.calibration import ConformalSets
from scripts.benchmarks.timing import agreement, overconfident_logits, race, report


class Identity(ClassifierMixin, BaseEstimator):
    """Hands MAPIE the probabilities at no cost."""

    def fit(self, proba: np.ndarray, y: np.ndarray) -> Self:
        self.n_features_in_, self.classes_ = proba.shape[1], np.arange(proba.shape[1])
        return self

    def predict_proba(self, proba: np.ndarray) -> np.ndarray:
        return proba

    def predict(self, proba: np.ndarray) -> np.ndarray:
        return proba.argmax(axis=1)


def mapie_sets(score: str, held_out: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Randomised, which gives its smallest sets."""
    peer = SplitConformalClassifier(Identity().fit(held_out, y), 0.9, score, random_state=0)
    options = {"include_last_label": "randomized"}
    return peer.conformalize(held_out, y).predict_set(new, options)[1][..., 0]


def prediction_sets(score: str, n_rows: int, n_classes: int) -> None:
    logits, labels = overconfident_logits(2 * n_rows, n_classes)
    held_out, new = np.split(softmax(logits.astype(np.float64), axis=1), 2)
    y, new_y = np.split(labels, 2)
    times, found = race(
        lambda: ConformalSets(score=score).fit(held_out, y).predict_set(new),
        lambda: mapie_sets(score, held_out, y, new),
        rounds=3,
    )
    ours, theirs = (sets[np.arange(n_rows), new_y].mean() for sets in found)
    sizes = " against ".join(f"{sets.sum(axis=1).mean():.2f}" for sets in found)
    check = f"{agreement('coverage', ours, theirs, 0.015)}; size {sizes}"
    report(f"{score.upper()} sets, {n_rows:,} x {n_classes:,}", "MAPIE", times[0], times[1], check)


def classwise_error(n_rows: int, n_classes: int) -> None:
    logits, labels = overconfident_logits(n_rows, n_classes)
    proba = softmax(logits, axis=1)
    columns, y = torch.from_numpy(proba.T.copy()), torch.from_numpy(labels)

    def torchmetrics() -> float:
        each = [
            binary_calibration_error(column, y == k, 15, validate_args=False)
            for k, column in enumerate(columns)
        ]
        return float(np.mean(each))

    times, found = race(lambda: metrics.classwise_calibration_error(labels, proba), torchmetrics)
    work = f"Class-wise ECE, {n_rows:,} x {n_classes:,}"
    report(work, "torchmetrics", times[0], times[1], agreement("error", found[0], found[1], 1e-5))


def unbinned(n_rows: int) -> None:
    rng = np.random.default_rng(0)
    confidence = rng.beta(5, 2, n_rows)
    correct = (rng.random(n_rows) < confidence - n_rows**-0.5).astype(int)
    times, found = race(
        lambda: metrics.smooth_calibration_error(correct, confidence),
        lambda: relplot.smECE(confidence, correct),
        lambda: metrics.calibration_p_value(correct, confidence),
        lambda: kuiper_p_value(correct, confidence),
        rounds=3,
    )
    check = agreement("error", found[0], found[1], 5e-4)
    report(f"Smooth ECE, {n_rows:,} rows", "relplot", times[0], times[1], check)
    check = agreement("p", found[2], found[3], 1e-3)
    report(f"Test of calibration, {n_rows:,} rows", "MAPIE", times[2], times[3], check)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="mapie")
    for name in ("lac", "aps", "raps"):
        prediction_sets(name, 5000, 10)
        prediction_sets(name, 20_000, 1000)  # MAPIE's RAPS needs two rows of every class
    classwise_error(10_000, 10)
    classwise_error(25_000, 1000)
    unbinned(10_000)
    unbinned(1_000_000)
