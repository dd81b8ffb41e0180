"""What holds of the metrics on any input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from est_cert import metrics
from tests.strategies import labelled_logits

STRATEGIES = st.sampled_from(["uniform", "quantile"])


@given(labelled_logits(), st.integers(1, 20), st.sampled_from(["uniform", "quantile", "adaptive"]))
def test_ece_lies_between_the_overall_gap_and_the_worst_bins(case, n_bins, strategy):
    proba, y = softmax(case[0], axis=1), case[1]
    curve = metrics.reliability_curve(y, proba, n_bins=n_bins, strategy=strategy)
    gap = abs(np.mean(proba.max(axis=1) - (proba.argmax(axis=1) == y)))
    assert curve.counts.sum() == len(y)
    assert gap - 1e-12 <= curve.expected_error <= curve.maximum_error + 1e-12 <= 1 + 1e-12


@given(labelled_logits(), STRATEGIES, st.randoms())
def test_the_order_of_the_rows_does_not_matter(case, strategy, rng):
    proba, y = softmax(case[0], axis=1), case[1]
    rows = rng.sample(range(len(y)), len(y))
    shuffled = metrics.expected_calibration_error(y[rows], proba[rows], strategy=strategy)
    assert shuffled == pytest.approx(
        metrics.expected_calibration_error(y, proba, strategy=strategy)
    )


@given(labelled_logits())
def test_the_scores_are_proper(case):
    """On rows that share one prediction, none beats the labels' own frequencies."""
    proba, y = softmax(case[0], axis=1), case[1]
    frequencies = np.bincount(y, minlength=proba.shape[1]) / len(y)
    for score in (metrics.brier_score, metrics.negative_log_likelihood):
        honest, other = (score(y, np.tile(row, (len(y), 1))) for row in (frequencies, proba[0]))
        assert 0 <= honest <= other + 1e-9
