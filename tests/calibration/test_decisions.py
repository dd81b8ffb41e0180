"""A stated class mix, a carried threshold, and the expected confusion matrix."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.metrics import confusion_matrix

import est_cert
from est_cert.calibration import (
    ConformalSets,
    FeatureAwareCalibration,
    PerLabel,
    TemperatureScaling,
)
from est_cert.metrics import operating_point
from tests.patients import screening
from tests.support import overconfident

OLD_FILE = Path(__file__).parents[1] / "cli" / "scores_v2.estcert"


def biased(n_rows, prevalence, seed=0):
    """An overconfident network that favours class 1: its logits, the labels, and the truth."""
    y, truth, _ = screening(np.random.default_rng(seed), n_rows, prevalence=prevalence)
    return 2 * (logit(truth) - logit(prevalence)) + 3, y, truth


@pytest.mark.parametrize(("n_rows", "error"), [(30, 0.06), (300, 0.015), (3000, 0.005)])
def test_a_biased_model_gets_the_true_probabilities_of_the_new_mix(n_rows, error):
    (new, new_y, truth), errors = biased(5000, 0.05, seed=99), []
    for seed in range(15):
        fitted = TemperatureScaling(from_logits=True).fit(*biased(n_rows, 0.5, seed)[:2])
        errors.append(
            np.abs((mixed := fitted.for_class_mix(0.05)).predict_proba(new) - truth).mean()
        )
    assert np.median(errors) < error and fitted.predict_proba(new).mean() > 0.3
    estimate = mixed.estimate_accuracy(new)
    assert estimate.low < mixed.score(new, new_y) < estimate.high
    assert n_rows < 3000 or estimate.high - estimate.low < 0.04


@pytest.mark.parametrize("prevalence", [0.2, 0.5, 0.8])
def test_the_answers_for_a_wrong_mix_are_judged_at_the_true_one(prevalence):
    (logits, y, _), (new, new_y, _) = biased(3000, 0.5), biased(3000, prevalence, seed=1)
    mixed = TemperatureScaling(from_logits=True).fit(logits, y).for_class_mix(0.05)
    truth = confusion_matrix(new_y, mixed.predict(new)) / 3000
    assert mixed.predict_confidence(new).mean() > truth.trace() + 0.04
    np.testing.assert_allclose(mixed.estimate_confusion(new) / 3000, truth, atol=0.03)
    both = PerLabel(from_logits=True).fit(np.c_[logits, -logits], np.c_[y, 1 - y])
    for estimate in (
        mixed.estimate_accuracy(new),
        both.for_class_mix([0.05, 0.95]).estimate_accuracy(np.c_[new, -new]),
    ):
        assert estimate.accuracy == pytest.approx(truth.trace(), abs=0.03)
        assert estimate.low < truth.trace() < estimate.high


def test_weights_and_a_rare_class_count_in_the_mix_of_the_fit():
    logits, y, _ = biased(30_000, 0.1)
    new, _, truth = biased(2000, 0.4, seed=1)
    fitted = TemperatureScaling(from_logits=True).fit(logits, y, sample_weight=1 + 2 * y)
    assert np.abs(fitted.for_class_mix([0.6, 0.4]).predict_proba(new) - truth).mean() < 0.01
    both = PerLabel(from_logits=True).fit(np.c_[logits, -logits], np.c_[y, 1 - y])
    proba = both.for_class_mix([0.4, 0.6]).predict_proba(np.c_[new, -new])
    assert np.abs(proba - np.c_[truth, 1 - truth]).mean() < 0.01


def test_shares_by_name_and_bad_shares():
    logits, y = overconfident(300, 3)
    fitted = TemperatureScaling(from_logits=True).fit(pd.DataFrame(logits, columns=[*"abc"]), y)
    mixed = fitted.for_class_mix(pd.Series({"c": 0, "b": 0.75, "a": 0.25}))
    assert mixed.class_mix_.shares.tolist() == [0.25, 0.75, 0] and mixed.predict(logits).max() == 1
    bad = {
        "sum to 1.5": [0.5] * 3,
        "each of the 3": 0.05,
        "from 0 to 1": [-1, 1, 1],
        "'d'": {"d": 1},
        "share for 'b' too": {"a": 0.5, "c": 0.5},
    }
    for message, shares in bad.items():
        with pytest.raises(ValueError, match=message):
            fitted.for_class_mix(shares)
    with pytest.raises(ValueError, match="share of class 2, but no held-out row"):
        fitted.fit(logits[y < 2], y[y < 2]).for_class_mix([0.2, 0.3, 0.5])
    with pytest.raises(ValueError, match="older est_cert"):
        est_cert.load(OLD_FILE).for_class_mix([0.5, 0.5])


def test_a_threshold_that_depends_on_the_prevalence_is_not_moved_to_another():
    logits, y, _ = biased(1000, 0.5)
    fitted = TemperatureScaling(from_logits=True).fit(logits, y)
    with pytest.raises(ValueError, match="no threshold"):
        fitted.predict_flag(logits)
    flagging = fitted.for_class_mix(0.1).with_operating_point(logits, y, costs=(1, 9))
    point = operating_point(y, expit(logits), costs=(1, 9), prevalence=0.1)
    assert (flagging.predict_flag(logits) == (expit(logits) >= point.threshold)).all()
    with pytest.raises(ValueError, match="set for costs, and is wrong at another class mix"):
        flagging.for_class_mix(0.05)
    assert flagging.fit(logits, y).operating_point_ is None


def test_logits_whose_probabilities_round_to_one_give_the_same_flags():
    logits, y, _ = biased(1000, 0.5)
    flags = [
        TemperatureScaling(from_logits=True)
        .fit(one, y)
        .with_operating_point(one, y, specificity=0.95)
        .predict_flag(one)
        for one in (logits, 100 * logits)
    ]
    assert (flags[0] == flags[1]).all() and 0.95 < 1 - flags[1][y == 0].mean() < 0.98


def test_saturated_scores_are_named_as_the_cause_of_a_useless_threshold():
    logits, y, _ = biased(1000, 0.5)
    fitted = TemperatureScaling().fit(proba := expit(5 * logits - 15).round(2), y)
    for aim, words in (("sensitivity", "every negative"), ("specificity", "no positive")):
        with pytest.warns(match=f"must flag {words}"):
            fitted.with_operating_point(proba, y, **{aim: 0.99})
    top = f"highest {np.sum(proba == 1)} rows hold {y[proba == 1].sum()} positives"
    with pytest.raises(ValueError, match=top):
        fitted.with_operating_point(proba, y, precision=0.97)


def test_the_specificity_and_the_sets_hold_where_the_hard_class_is_common():
    def rows(rng, n_rows, shares):
        y = rng.choice(3, n_rows, p=shares)  # class 1 looks much like class 2
        return np.array([[4, 0, 0], [0, 1, 1], [0, 0, 2]])[y] + rng.normal(size=(n_rows, 3)), y

    rng, shares = np.random.default_rng(0), [0.1, 0.8, 0.1]
    (new, new_y), passed, covered = rows(rng, 5000, shares), [], []
    for logits, y in (rows(rng, 600, [1 / 3] * 3) for _ in range(30)):
        fitted = TemperatureScaling(from_logits=True).fit(logits, y)
        fitted.conformal_sets_ = ConformalSets(score="lac", from_logits=True).fit(logits, y)
        mixed = fitted.for_class_mix(shares)
        flagging = mixed.with_operating_point(logits, y, positive=2, specificity=0.9)
        passed.append(1 - flagging.predict_flag(new)[new_y != 2].mean())
        sets = [one.conformal_sets_.predict_set(new) for one in (fitted, mixed)]
        covered.append([one[np.arange(5000), new_y].mean() for one in sets])
    assert np.sum(np.array(passed) < 0.9) <= 4 and np.mean(passed) < 0.95
    before, after = np.mean(covered, axis=0)
    assert before < 0.85 and after == pytest.approx(0.905, abs=0.015)


def test_adapting_never_corrects_the_mix_twice_and_keeps_the_flags():
    rng = np.random.default_rng(0)

    def batch(shares, shift=0):
        y = rng.choice(3, 400, p=shares)
        features = 2.5 * np.eye(3, 9)[y] + rng.normal(size=(400, 9)) + shift
        return {"scores": features[:, :3], "features": features}, y

    (old, y), shares = batch([1 / 3] * 3), [0.8, 0.1, 0.1]
    fitted = FeatureAwareCalibration(from_logits=True).fit(y=y, **old)
    flagging = fitted.with_operating_point(old["scores"], y, positive=1, sensitivity=0.9)
    mixed = flagging.for_class_mix(shares)
    same, moved = batch(shares)[0], batch(shares, np.array([0, 2, 0] + [3] * 6))[0]
    for true_shares in (shares, [1 / 3] * 3):
        new, new_y = batch(true_shares, np.array([2, 0, 0] + [3] * 6))
        estimate, truth = mixed.estimate_accuracy(**new), np.mean(mixed.predict(**new) == new_y)
        assert estimate.low < truth < estimate.high
        assert mixed.estimate_confusion(**new).trace() / 400 == pytest.approx(estimate.accuracy)
    assert abs(estimate.accuracy - truth) < 0.1 < mixed.predict_confidence(**new).mean() - truth
    kept = mixed.adapted_to(**same)
    assert kept.is_shifted_ is False and kept.operating_point_.level == 0.95
    assert (kept.predict_proba(**same) == mixed.predict_proba(**same)).all()
    with pytest.warns(match="replaces the stated one"), pytest.warns(match="promises nothing"):
        adapted = mixed.adapted_to(**moved)
    assert (
        adapted.predict_proba(**moved) == fitted.adapted_to(**moved).predict_proba(**moved)
    ).all()
    assert (adapted.predict_flag(moved["scores"]) == flagging.predict_flag(moved["scores"])).all()
    assert adapted.operating_point_.level == 0
    with pytest.raises(ValueError, match="adapted to a batch"):
        adapted.for_class_mix(shares)


def test_a_few_labels_correct_the_confusion_and_all_give_it_exactly():
    fitted = TemperatureScaling().fit(softmax((old := overconfident())[0], axis=1), old[1])
    logits, y = overconfident(5000, seed=1)
    y[(y == 0) & (np.arange(5000) % 2 == 0)] = 1  # which no score shows
    proba, truth = softmax(logits, axis=1), confusion_matrix(y, logits.argmax(axis=1))
    some = np.where(np.arange(5000) < 500, y, -1)
    blind, taught = (fitted.estimate_confusion(proba, y=one) for one in (None, some))
    assert np.abs(taught - truth).sum() < 0.7 * np.abs(blind - truth).sum()
    assert taught.trace() / 5000 == pytest.approx(fitted.estimate_accuracy(proba, y=some).accuracy)
    np.testing.assert_allclose(fitted.estimate_confusion(proba, y=y), truth, atol=1e-6)
