"""Labelled batches of many sizes and class mixes, drawn from the fit's corrupted sets."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert._base.scored import ShiftKey
from est_cert.calibration._shift_aware._batch_reading import BatchReading, ExpectedBatch, read_batch
from est_cert.calibration._shift_aware._class_matching import reweighted_confidence
from est_cert.calibration._shift_aware._evidence import CleanReference
from est_cert.calibration._shift_aware._regime_gate import REGIMES, SKEWED, STABLE
from est_cert.corruptions import NAMES, family_of

_N_BATCHES, _MAX_BATCH_VALUES = 900, 2**19
_SMALLEST_BATCH, _LARGEST_BATCH = 50, 4000


@dataclass(frozen=True, eq=False)
class Trial:
    family: str
    regime: int
    reading: BatchReading
    top: np.ndarray  # (N,)
    views: np.ndarray  # (N, 3): each row's confidence under each of the reading's class weights
    correct: np.ndarray  # (N,)


def simulate(
    shifted: Mapping[ShiftKey, Outputs],
    labels: np.ndarray,
    reference: CleanReference,
    expected: ExpectedBatch,
) -> list[Trial]:
    rng, n_classes = np.random.default_rng(0), len(reference.mean_proba)
    largest = np.clip(_MAX_BATCH_VALUES // n_classes, 10 * _SMALLEST_BATCH, _LARGEST_BATCH)
    trials = []
    for (name, _), outputs in shifted.items():
        rows = reference.describe(outputs.logits).in_float32()
        family = family_of(name) if name in NAMES else name
        for regime in np.resize(range(len(REGIMES)), max(3, _N_BATCHES // len(shifted))):
            size = int(np.exp(rng.uniform(np.log(_SMALLEST_BATCH), np.log(largest))))
            chances = _class_chances(regime, reference.class_counts, rng)[labels]
            drawn = rng.choice(len(labels), size, p=chances / chances.sum())
            batch = rows.take(drawn)
            reading = read_batch(batch, reference, expected)
            views = reweighted_confidence(batch.proba, batch.top, reading.class_weights)
            correct = batch.top == labels[drawn]
            trials.append(Trial(family, regime, reading, batch.top, views, correct))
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
