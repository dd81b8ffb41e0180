"""Small inputs with known answers, and bad inputs."""

import numpy as np
import pytest

from est_cert import metrics
from est_cert.metrics import expected_calibration_error as ece

PROBA = np.array([[0.1, 0.9], [0.3, 0.7], [0.25, 0.75]])
EVERY_METRIC = [
    metrics.negative_log_likelihood,
    metrics.brier_score,
    ece,
    metrics.maximum_calibration_error,
    metrics.adaptive_expected_calibration_error,
    metrics.adaptive_maximum_calibration_error,
]


@pytest.mark.parametrize(
    ("y", "proba", "expected"),
    [
        ([1, 1, 0], PROBA, 1.15 / 3),
        ([1, 1], [0.1, 0.9], 0.5),
        ([1, 1], [[0.1], [0.9]], 0.5),
        ([1, 1], [[0.9, 0.1], [0.1, 0.9]], 0.4),
        ([0, 1, 1, 1], [0, 0, 1, 1], 0.25),
    ],
)
def test_ece_by_hand(y, proba, expected):
    assert ece(y, proba) == pytest.approx(expected)


def test_rounding_is_tolerated():
    assert ece([1, 0], np.float32([1 + 2**-23, 0.5])) == pytest.approx(0.25)
    half = np.float16([[0.333, 0.333, 0.333], [0.1, 0.2, 0.699]])
    assert ece([0, 2], half) == pytest.approx((2 / 3 + 0.3) / 2, abs=1e-3)


@pytest.mark.parametrize("metric", EVERY_METRIC)
def test_every_form_of_labels_gives_the_same(metric):
    y = np.array([1, 1, 0])
    for form in (y[:, None], y.astype(bool), np.eye(2)[y], y.tolist(), y.astype(np.uint8)):
        assert metric(form, PROBA.tolist()) == metric(y, PROBA)


@pytest.mark.parametrize("metric", EVERY_METRIC)
@pytest.mark.parametrize(
    ("y", "proba", "cause"),
    [
        ([0, 1], [[0.5, 0.5], [2.0, -1.0]], "row 1"),
        ([0, 1], [[0.5, 0.5], [0.2, 0.2]], "row 1"),
        ([0, 1], [[0.5, 0.5], [np.nan, 1]], "NaN.*row 1"),
        ([1, 2], [[0.5, 0.5], [0.5, 0.5]], "from 1|1 to"),
        ([0, 1, 1], [[0.5, 0.5], [0.5, 0.5]], "3.*2"),
        ([], np.empty((0, 2)), "no rows"),
    ],
)
def test_bad_input_names_its_cause(metric, y, proba, cause):
    with pytest.raises(ValueError, match=cause):
        metric(y, proba)


def test_classes_missing_from_the_labels_keep_their_columns():
    proba = np.full((2, 10), 0.05) + 0.5 * np.eye(10)[[9, 3]]
    figures = metrics.summarize([3, 3], proba)
    assert figures["accuracy"] == 0.5
    assert figures["nll"] == pytest.approx(-np.log(0.05 * 0.55) / 2)


def test_nll_is_finite_for_a_certain_mistake():
    assert metrics.negative_log_likelihood([0], [[0.0, 1.0]]) == pytest.approx(-np.log(1e-15))


def test_ties_share_a_quantile_bin_in_any_order():
    rng = np.random.default_rng(0)
    confidence, correct = rng.choice([0.6, 0.9, 1.0], 500, p=[0.1, 0.2, 0.7]), rng.random(500) < 0.8
    groups = [confidence == value for value in (0.6, 0.9, 1.0)]
    expected = sum(abs(np.sum(correct[rows] - confidence[rows])) for rows in groups) / 500
    for order in (np.argsort(correct), rng.permutation(500)):
        assert ece(correct[order], confidence[order], strategy="quantile") == pytest.approx(
            expected
        )


def test_the_two_summaries_read_one_column_differently():
    y, proba = [0, 0, 1, 1], [0.1, 0.2, 0.9, 0.8]
    assert metrics.summarize(y, proba)["accuracy"] == 1
    assert metrics.summarize_confidence(y, proba)["accuracy"] == 0.5


@pytest.mark.parametrize("seed", range(12))
def test_invariants(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_classes = int(rng.choice([1, 2, 7, 60, 900])), int(rng.integers(2, 12))
    proba = rng.dirichlet(np.full(n_classes, rng.uniform(0.2, 2)), n_rows)
    y = rng.integers(n_classes, size=n_rows)
    figures = metrics.summarize(y, proba)
    rows, columns = rng.permutation(n_rows), rng.permutation(n_classes)
    shuffled = metrics.summarize(np.argsort(columns)[y[rows]], proba[rows][:, columns])
    assert shuffled == pytest.approx(figures)
    assert ece(y, proba, n_bins=1) == pytest.approx(abs(figures["accuracy"] - proba.max(1).mean()))
