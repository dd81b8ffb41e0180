from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, log_loss

from est_cert import metrics
from tests.support import overconfident

LOGITS, LABELS = overconfident(1500)
PROBA = softmax(LOGITS, axis=1)
EVENTS = PROBA.argmax(axis=1) == LABELS, PROBA.max(axis=1).round(2)  # with ties
COUNTS = np.random.default_rng(0).choice([0, 1, 2, 40], 1500, p=[0.2, 0.4, 0.38, 0.02])
METRICS = [
    metrics.negative_log_likelihood,
    metrics.brier_score,
    metrics.expected_calibration_error,
    partial(metrics.expected_calibration_error, strategy="quantile"),
    metrics.maximum_calibration_error,
    metrics.adaptive_expected_calibration_error,
    metrics.adaptive_maximum_calibration_error,
    metrics.smooth_calibration_error,
    metrics.classwise_calibration_error,
    metrics.summarize,
]
CASES = [(metric, rows) for metric in METRICS for rows in ((LABELS, PROBA), EVENTS)] + [
    (metrics.summarize_confidence, EVENTS),
    (metrics.summarize_labels, (np.eye(5)[LABELS], PROBA**2)),
]


@pytest.mark.parametrize(("metric", "rows"), CASES)
def test_a_weight_counts_as_copies_of_the_row(metric, rows):
    copies = (one.repeat(COUNTS, axis=0) for one in rows)
    assert metric(*rows, sample_weight=COUNTS) == pytest.approx(metric(*copies))
    assert metric(*rows, sample_weight=np.full(1500, 1 / 1500)) == pytest.approx(metric(*rows))


def test_fractional_weights_follow_scikit_learn():
    options = {"sample_weight": np.random.default_rng(0).exponential(size=1500)}
    figures = metrics.summarize(*EVENTS, **options)
    assert figures["brier"] == pytest.approx(brier_score_loss(*EVENTS, **options))
    nll = metrics.negative_log_likelihood(LABELS, PROBA, **options)
    assert nll == pytest.approx(log_loss(LABELS, PROBA, **options))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "each of the 2 rows"),
        ([1, -1], "negative in row 1"),
        ([0, 0], "more than 0"),
        ([1, np.nan], "NaN"),
    ],
)
def test_bad_weights_are_explained(weights, message):
    with pytest.raises(ValueError, match=message):
        metrics.brier_score([0, 1], [0.5, 0.5], sample_weight=weights)
