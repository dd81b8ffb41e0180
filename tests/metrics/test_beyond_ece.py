"""Class-wise and smooth errors, the test of calibration, and multi-label summaries."""

import numpy as np
import pytest
import relplot
from mapie.metrics.calibration import kuiper_p_value
from scipy.special import softmax
from scipy.stats import binom, norm
from sklearn.metrics import log_loss

from est_cert import metrics
from tests.support import overconfident


def events(n_rows, gap, seed=0, shape=(5, 2)):
    rng = np.random.default_rng(seed)
    confidence = rng.beta(*shape, n_rows)
    return rng.random(n_rows) < confidence + gap * np.sin(9 * confidence), confidence


@pytest.mark.parametrize(("n_classes", "n_bins"), [(2, 1), (5, 15), (300, 10)])
def test_classwise_error_is_each_columns_ece(n_classes, n_bins):
    logits, y = overconfident(1000, n_classes)
    proba = softmax(logits, axis=1).astype("f4")
    each = [
        metrics.expected_calibration_error(y == k, proba[:, k], n_bins=n_bins)
        for k in range(n_classes)
    ]
    found = metrics.classwise_calibration_error(y, proba, n_bins=n_bins, average=False)
    np.testing.assert_allclose(found, each, atol=1e-12)


@pytest.mark.parametrize("gap", [0, 0.1, 0.4])
def test_smooth_error_follows_relplot(gap):
    happened, confidence = events(3000, gap)
    found = metrics.smooth_calibration_error(happened, confidence)
    assert found == pytest.approx(relplot.smECE(confidence, happened), abs=5e-4)


def test_smooth_error_is_its_own_kernels_width_also_at_the_edge():
    happened, confidence = events(500, 0.2, shape=(3, 0.1))
    found = metrics.smooth_calibration_error(happened, confidence)
    grid = (np.arange(1000)[:, None] + 0.5) / 1000
    kernel = sum(norm.pdf(grid, at, found) for at in (confidence, -confidence, 2 - confidence))
    assert found == pytest.approx(np.abs(kernel @ (happened - confidence)).mean() / 500, rel=2e-3)


@pytest.mark.parametrize(
    ("n_rows", "shape"), [(15, (5, 2)), (40, (30, 0.1)), (150, (5, 2)), (2000, (5, 2))]
)
def test_the_p_value_keeps_its_level(n_rows, shape):
    p = np.array([metrics.calibration_p_value(*events(n_rows, 0, s, shape)) for s in range(400)])
    for level in (0.01, 0.05, 0.2):
        assert np.sum(p <= level) <= binom.ppf(0.999, 400, level)
    assert np.mean(p <= 0.2) > 0.05


def test_the_p_value_sees_errors_that_cancel_and_follows_mapie():
    assert metrics.calibration_p_value(*events(3000, 0.1)) < 1e-4
    happened, confidence = events(3000, 0.02)
    theirs = kuiper_p_value(happened.astype(int), confidence)
    assert metrics.calibration_p_value(happened, confidence) == pytest.approx(theirs, abs=1e-3)


def test_the_p_value_of_sure_rows_is_the_binomials():
    found = metrics.calibration_p_value([1] * 99 + [0], [0.999] * 100)
    assert found == pytest.approx(1 - 0.999**100, abs=0.03)
    assert metrics.calibration_p_value([1, 1], [1.0, 1.0]) == 1
    assert metrics.calibration_p_value([1, 0], [1.0, 1.0]) == 0.001


def test_label_summaries():
    y, proba = (np.column_stack(part) for part in zip(events(200, 0), events(200, 0.3, seed=1)))
    each = [log_loss(y[:, j], proba[:, j]) for j in range(2)]
    np.testing.assert_allclose(metrics.summarize_labels(y, proba, average=False)["nll"], each)
    assert metrics.summarize_labels(y, proba)["accuracy"] == pytest.approx(
        np.mean(y == (proba > 0.5))
    )
    with pytest.raises(ValueError, match="several sigmoids.*summarize_labels"):
        metrics.summarize(y, proba)


@pytest.mark.parametrize(("n_rows", "lowest", "gap"), [(300, 0.4, 0), (60, 0.999, 0.03)])
def test_an_interval_holds_the_ece_and_its_true_value(n_rows, lowest, gap):
    def ece(correct, confidence):
        return (
            np.abs(np.bincount((confidence * 10).astype(int), correct - confidence)).sum() / n_rows
        )

    rng, held = np.random.default_rng(0), []
    for _ in range(60):
        confidence = rng.uniform(lowest, 1, n_rows)
        correct = rng.random(n_rows) < confidence - gap
        low, high = metrics.bootstrap_interval(ece, correct, confidence, n_resamples=200)
        assert 0 <= low <= ece(correct, confidence) <= high < 0.2
        held.append(low <= gap <= high)
    assert np.mean(held) >= 0.9
