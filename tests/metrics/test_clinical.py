"""A binary model's figures, results by site, and the queue for review."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import logit, ndtr, softmax
from scipy.stats import binom, binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score

from est_cert.metrics import calibration_line, summarize_binary, summarize_sites, suspect_labels
from est_cert.plots import decision_curve_plot
from tests.patients import LAYOUTS, screening
from tests.support import overconfident


def test_the_figures_agree_with_scipy_and_scikit_learn():
    y, proba, _ = screening(np.random.default_rng(0), 400)
    proba = (proba**2).round(2).clip(0.01, 0.99)
    figures = summarize_binary(y, np.c_[1 - proba, proba], threshold=0.3)
    (tn, fp), (fn, tp) = confusion_matrix(y, proba >= 0.3)
    counts = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    for name, (right, wrong) in counts.items():
        test = binomtest(right, right + wrong)
        np.testing.assert_allclose(figures.loc[name], [test.statistic, *test.proportion_ci()])
    assert figures.value["auroc"] == pytest.approx(roc_auc_score(y, proba))
    fit = LogisticRegression(C=1e12, tol=1e-10).fit(logit(proba)[:, None], y)
    for line in (calibration_line(y, proba), figures.value[["slope", "intercept"]]):
        np.testing.assert_allclose(line, [fit.coef_[0, 0], fit.intercept_[0]], atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n_rows", [30, 300, 3000])
def test_the_intervals_hold_the_truth(n_rows, layout):
    rng, rate = np.random.default_rng(0), ndtr(1)
    truth = [rate, rate, rate / (4 - 3 * rate), 4 * rate / (3 * rate + 1), ndtr(2**0.5), 1, 0]
    each = [screening(rng, n_rows, layout) for _ in range(60)]
    found = [summarize_binary(y, p, groups=g, prevalence=0.2) for y, p, g in each if y.std()]
    values, low, high = np.transpose(found, (2, 0, 1))
    assert ((low > truth) | (high < truth)).sum(axis=0).max() <= binom.isf(0.002, 60, 0.05)
    assert n_rows < 3000 or ((high - low).mean(axis=0) < 6 * values.std(axis=0)).all()


def test_classes_that_do_not_overlap_have_no_line():
    y, proba = [0] * 10 + [1] * 10, np.linspace(0, 1, 20)
    figures = summarize_binary(y, proba)
    assert figures.loc["slope"].isna().all() and 0.5 < figures.low["auroc"] < 0.9
    with pytest.raises(ValueError, match="no finite slope"):
        calibration_line(y, proba)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n_rows", "n_sites"), [(30, 2), (300, 10), (3000, 50)])
def test_equal_sites_raise_no_alarm(layout, n_rows, n_sites):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(40):
        y, proba, groups = screening(rng, n_rows, layout)
        sites = (np.arange(n_rows) if groups is None else groups) % n_sites
        table = summarize_sites(
            y == (proba > 0.5), np.maximum(proba, 1 - proba), sites, groups=groups
        )
        alarms += (table.worse | table.overconfident).any()
    assert alarms <= binom.isf(0.01, 40, 0.05)


def test_a_bad_site_comes_before_an_unlucky_tiny_one():
    sites = np.r_[np.arange(3000) % 30, 30]
    correct = np.random.default_rng(0).random(3001) < np.select(
        [sites == 7, sites == 30], [0.7, 0], 0.9
    )
    table = summarize_sites(correct, np.full(3001, 0.9), sites)
    assert (
        table.index[:2].tolist() == [7, 30] and table.worse.sum() == table.overconfident.sum() == 1
    )
    exact = binomtest(correct[sites == 7].sum(), 100).proportion_ci()
    assert (table.low[7], table.high[7]) == pytest.approx(exact)


def test_the_decision_curve_counts_alarms():
    y, proba, _ = screening(np.random.default_rng(0), 500)
    for prevalence in (None, 0.1):
        share = prevalence or y.mean()
        model, everyone, _ = decision_curve_plot(y, proba, prevalence=prevalence).lines
        (_, false), (_, found) = confusion_matrix(y, proba >= 0.2, normalize="true")
        assert np.interp(0.2, *model.get_data()) == pytest.approx(
            share * found - (1 - share) * false / 4
        )
        assert np.interp(0.2, *everyone.get_data()) == pytest.approx(share - (1 - share) / 4)
    rare = decision_curve_plot(y, proba, prevalence=0.002)
    assert rare.get_xlim()[1] < 0.05 and np.sum(rare.lines[1].get_ydata() > 0) > 5
    plt.close("all")


def test_planted_errors_lead_the_queue():
    logits, y = overconfident(4000, 10, temperature=4)
    y[:200] = (y[:200] + np.random.default_rng(1).integers(1, 10, 200)) % 10
    queue = suspect_labels(y, softmax(logits, axis=1))
    assert np.mean(queue[:100] < 200) > 0.5 > 0.05 > np.mean(queue[-500:] < 200)
    assert {*queue} == {*np.flatnonzero(logits.argmax(axis=1) != y)}
    assert len(suspect_labels([0, 1], [0.1, 0.9])) == 0


def test_a_few_hard_patients_do_not_narrow_the_interval_of_the_slope():
    rng = np.random.default_rng(1)
    each = (screening(rng, 300, "unequal") for _ in range(300))
    lows = [summarize_binary(y, proba, groups=groups).low["slope"] for y, proba, groups in each]
    assert np.mean(np.array(lows) > 1) < 0.04
