"""The promises of a threshold, against a truth that is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binom, binomtest
from sklearn.metrics import precision_score, recall_score

from est_cert.metrics import operating_point
from tests.patients import LAYOUTS, screening, true_rates
from tests.support import overconfident


def reached(n_runs, n_rows, layout, **aim):
    """The true sensitivity and specificity of each run that gave a threshold."""
    rng, found = np.random.default_rng(0), []
    for _ in range(n_runs):
        y, proba, groups = screening(rng, n_rows, layout)
        try:
            found.append(true_rates(operating_point(y, proba, groups=groups, **aim).threshold))
        except ValueError as error:
            assert "needs at least" in str(error) or not y.std()
    return np.reshape(found, (-1, 2)).T


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("aim", ["sensitivity", "specificity"])
@pytest.mark.parametrize(
    ("n_rows", "target", "slack"), [(30, 0.3, 0.5), (300, 0.8, 0.16), (3000, 0.95, 0.03)]
)
def test_a_rate_is_reached_with_little_to_spare(aim, layout, n_rows, target, slack):
    rates = reached(150, n_rows, layout, **{aim: target})[int(aim == "specificity")]
    assert len(rates) > 75 and np.sum(rates < target) <= binom.isf(0.01, 150, 0.05)
    assert rates.mean() < target + slack


def test_counting_images_would_break_the_promise():
    rng = np.random.default_rng(0)
    points = [
        operating_point(*screening(rng, 300, "fives")[:2], sensitivity=0.8) for _ in range(150)
    ]
    assert np.mean([true_rates(point.threshold)[0] < 0.8 for point in points]) > 0.12


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("n_rows", "target", "prevalence", "slack"),
    [(30, 0.55, 0.5, 0.45), (300, 0.7, 0.5, 0.2), (3000, 0.8, 0.5, 0.07), (3000, 0.25, 0.05, 0.12)],
)
def test_a_precision_is_reached_at_the_prevalence(layout, n_rows, target, prevalence, slack):
    found, kept = reached(40, n_rows, layout, precision=target, prevalence=prevalence)
    precisions = prevalence * found / (prevalence * found + (1 - prevalence) * (1 - kept))
    assert np.sum(precisions < target) <= binom.isf(0.01, 40, 0.05)
    assert n_rows == 30 or (len(found) >= 10 and np.median(precisions) < target + slack)


def test_the_threshold_is_the_last_that_scipys_exact_bound_allows():
    y, proba, _ = screening(np.random.default_rng(0), 500)
    point = operating_point(y, proba, sensitivity=0.9)
    n_found = (proba >= point.threshold)[y == 1].sum()
    tests = (binomtest(k, y.sum(), alternative="greater") for k in (n_found, n_found - 1))
    enough, too_few = (test.proportion_ci().low for test in tests)
    assert too_few < 0.9 <= enough
    copies = [one.repeat(3) for one in (y, proba, np.arange(500))]
    assert (
        operating_point(*copies[:2], sensitivity=0.9, groups=copies[2]).threshold == point.threshold
    )


def test_the_promise_holds_for_the_average_patient_where_large_groups_are_easy():
    groups = np.r_[np.arange(200), np.arange(200, 400).repeat(10), 400]
    proba = np.r_[np.linspace(0.2, 0.6, 200), np.linspace(0.6, 1, 2000), 0]
    point = operating_point(proba > 0, proba, sensitivity=0.9, groups=groups)
    assert pd.Series(proba >= point.threshold).groupby(groups).mean()[:400].mean() > 0.9


@pytest.mark.parametrize("aim", ["sensitivity", "specificity", "precision"])
def test_ties_stay_on_their_side_in_float32(aim):
    y, proba, _ = screening(np.random.default_rng(0), 2000)
    point = operating_point(y, tied := proba.round(1), **{aim: 0.9})
    assert getattr(point, aim) > 0.9
    assert ((tied.astype("f4") >= np.float32(point.threshold)) == (tied >= point.threshold)).all()


def test_costs_find_bayes_threshold_even_if_the_scores_are_miscalibrated():
    y, proba, _ = screening(np.random.default_rng(0), 50_000)
    for prevalence, odds in ((None, 1 / 4), (0.1, 9 / 4)):
        point = operating_point(y, proba**3, costs=(1, 4), prevalence=prevalence)
        assert point.threshold ** (1 / 3) == pytest.approx(odds / (1 + odds), abs=0.04)


def test_one_named_class_against_the_rest_agrees_with_scikit_learn_and_is_saved():
    logits, y = overconfident(n_classes=3)
    table = pd.DataFrame(expit(logits) / expit(logits).sum(1, keepdims=True), columns=[*"abc"])
    point = operating_point(table.columns[y], table, specificity=0.9, positive="c", prevalence=0.1)
    flags, weights = (
        table["c"] >= point.threshold,
        np.where(y == 2, 0.1 / np.sum(y == 2), 0.9 / np.sum(y != 2)),
    )
    assert point.sensitivity == recall_score(y == 2, flags)
    assert point.specificity == pytest.approx(recall_score(y != 2, ~flags))
    assert point.precision == pytest.approx(precision_score(y == 2, flags, sample_weight=weights))
    assert point.flagged == pytest.approx(weights @ flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one aim"),
        ({"sensitivity": 0.9, "costs": (1, 2)}, "got sensitivity and costs"),
        ({"sensitivity": 95}, "between 0 and 1"),
        ({"sensitivity": 0.95}, "at least 59 positives, but there are 58"),
        ({"specificity": 0.9, "groups": np.arange(116) // 8}, "29 groups with negatives.* are 15"),
        ({"precision": 0.9}, "needs at least 44 positives"),
        ({"costs": (0, 1)}, "both above 0"),
        ({"costs": (1, 1), "positive": 2}, "one of '0', '1'; got 2"),
        ({"costs": (1, 1), "groups": ["ann"] * 116}, "only one value, 'ann'"),
        ({"costs": (1, 1), "groups": [1, 2, None, 3] * 29}, "no value in row 2"),
        ({"costs": (1, 1), "groups": [1, 2]}, "each of the 116 rows"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        operating_point([0, 1] * 58, np.linspace(0, 1, 116), **options)
