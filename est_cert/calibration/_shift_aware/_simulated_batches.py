"""Labelled batches of many sizes and class mixes, drawn from the fit's corrupted sets, and a gate
that learns from them whether a batch's mix is stable, skewed, or down to a few classes.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import Saved
from est_cert.calibration._shift_aware._batch_reading import (
    BatchReading,
    ExpectedBatch,
    read_batch,
    reweighted_confidence,
)
from est_cert.calibration._shift_aware._evidence import CleanReference

_N_BATCHES, _MAX_BATCH_VALUES = 900, 2**19
_SMALLEST_BATCH, _LARGEST_BATCH = 50, 4000
REGIMES = ("stable", "skewed", "few_classes")
STABLE, SKEWED, FEW_CLASSES = range(3)
REGIME_PRIOR = np.array([0.85, 0.10, 0.05])


@dataclass(frozen=True, eq=False)
class Trial:
    regime: int
    reading: BatchReading
    top: np.ndarray  # (N,)
    views: np.ndarray  # (N, 3): each row's confidence under each of the reading's class weights
    correct: np.ndarray  # (N,)


def simulate(
    shifted: list[Outputs], labels: np.ndarray, reference: CleanReference, expected: ExpectedBatch
) -> list[Trial]:
    rng, n_classes = np.random.default_rng(0), len(reference.mean_proba)
    largest = np.clip(_MAX_BATCH_VALUES // n_classes, 10 * _SMALLEST_BATCH, _LARGEST_BATCH)
    trials = []
    for outputs in shifted:
        rows = reference.describe(outputs.logits).in_float32()
        for regime in np.resize(range(len(REGIMES)), max(3, _N_BATCHES // len(shifted))):
            size = int(np.exp(rng.uniform(np.log(_SMALLEST_BATCH), np.log(largest))))
            chances = _class_chances(regime, reference.class_counts, rng)[labels]
            drawn = rng.choice(len(labels), size, p=chances / chances.sum())
            batch = rows.take(drawn)
            reading = read_batch(batch, reference, expected)
            views = reweighted_confidence(batch.proba, batch.top, reading.class_weights)
            correct = batch.top == labels[drawn]
            trials.append(Trial(regime, reading, batch.top, views, correct))
    return trials


def _class_chances(regime: int, class_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n_classes = len(class_counts)
    if regime == STABLE:
        return np.ones(n_classes)
    if regime == SKEWED:
        return rng.permutation(np.geomspace(1, rng.uniform(0.03, 0.3), n_classes))
    present = rng.permutation(np.flatnonzero(class_counts))
    most = max(1, round(0.4 * len(present)))
    return np.isin(range(n_classes), present[: round(most ** rng.random())]).astype(float)


@dataclass(frozen=True, eq=False)
class RegimeGate(Saved):
    """A logistic model, which gives way to the prior for a batch unlike any that it has seen."""

    key = "shift_aware.gate"
    saved_fields = ("limits", "centre", "weights", "intercepts", "precision")

    limits: np.ndarray  # (2, F): the range of each feature in the fit
    centre: np.ndarray  # (F,)
    weights: np.ndarray  # (F, regimes)
    intercepts: np.ndarray  # (regimes,)
    precision: np.ndarray  # (F, F): its quadratic form is below 1 for 99% of the fit's batches

    @classmethod
    def fit(cls, features: np.ndarray, regimes: np.ndarray) -> "RegimeGate":
        centre, spread = features.mean(axis=0), features.std(axis=0) + 1e-6
        standard = (features - centre) / spread
        model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(standard, regimes)
        precision = np.linalg.inv(np.cov(standard.T) + 0.01 * np.eye(len(centre)))
        usual = np.quantile(np.sum(standard @ precision * standard, axis=1), 0.99) + 1e-6
        return cls(
            limits=np.stack([features.min(axis=0), features.max(axis=0)]),
            centre=centre,
            weights=model.coef_.T / spread[:, None],
            intercepts=model.intercept_,
            precision=precision / np.outer(spread, spread) / usual,
        )

    def weigh(self, features: np.ndarray) -> np.ndarray:
        centred = np.clip(features, *self.limits) - self.centre
        posterior = softmax(centred @ self.weights + self.intercepts + np.log(REGIME_PRIOR))
        novelty = np.clip(centred @ self.precision @ centred - 1, 0, 1)
        return (1 - novelty) * posterior + novelty * REGIME_PRIOR
