"""On simulated clusters, whose true accuracy is known, and against dense mathematics."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.linear_model import Ridge as ExactRidge

from est_cert.calibration import ConformalSets, FeatureAwareCalibration, TemperatureScaling
from est_cert.calibration._accuracy import AccuracyEstimate, labelled_estimate
from est_cert.calibration._feature_aware._geometry import Ridge
from tests.support import Clusters


def fitted_on(world, n_rows=300, **options):
    logits, features, y = world.draw(n_rows, **options)
    return FeatureAwareCalibration(from_logits=True).fit(logits, y, features=features)


def confidences(fitted, logits, features, **labels):
    adapted = fitted.adapted_to(logits, features=features, **labels)
    return fitted.predict_confidence(logits), adapted.predict_confidence(logits, features=features)


def brier(confidence, logits, y):
    return np.mean((confidence - (logits.argmax(axis=1) == y)) ** 2)


pytestmark = pytest.mark.filterwarnings("ignore:These data cannot determine")


@pytest.mark.parametrize(
    ("n_classes", "n_fitted", "fit_options", "mix"),
    [
        (2, 100, {}, None),
        (6, 100, {}, None),
        (6, 300, {}, [8, 4, 2, 1, 1, 1]),
        (6, 300, {"mix": [1, 1, 1, 1, 1, 0]}, None),
        (2, 400, {"mix": [9, 1]}, [9, 1]),
        (100, 1000, {}, None),
    ],
    ids=["two", "few-rows", "new-mix", "missing-class", "rare-class", "hundred"],
)
def test_it_corrects_a_shift_that_keeps_the_clusters(n_classes, n_fitted, fit_options, mix):
    world = Clusters(n_classes, width=max(32, n_classes), gap=3.5 + (n_classes > 10))
    fitted = fitted_on(world, n_fitted, **fit_options)
    logits, features, y = world.draw(max(600, 20 * n_classes), shift=1, mix=mix)
    plain, adapted = confidences(fitted, logits, features)
    assert brier(adapted, logits, y) < 0.67 * brier(plain, logits, y)
    assert adapted.mean() == pytest.approx(np.mean(logits.argmax(axis=1) == y), abs=0.065)


@pytest.mark.parametrize(("n_classes", "width"), [(3, 24), (8, 40), (25, 100)])
@pytest.mark.parametrize("n_present", [1, 2])
def test_a_harmless_camera_costs_a_batch_of_few_classes_nothing(n_classes, width, n_present):
    world = Clusters(n_classes, width, gap=5)
    fitted, span = fitted_on(world, 800), np.linalg.qr(world.centres.T)[0]
    logits, features, y = world.draw(200, mix=np.arange(n_classes) < n_present)
    features += 1.5 * (world.move - span @ span.T @ world.move)  # which moves no logit
    adapted = fitted.adapted_to(logits, features=features, reclassify=True)
    assert adapted.is_shifted_ and np.mean(adapted.predict(logits, features=features) == y) > 0.97
    assert confidences(fitted, logits, features)[1].mean() > 0.85


def test_without_a_shift_it_is_temperature_scaling_and_no_class_mix_passes_for_one():
    world, alarms = Clusters(6), []
    logits, features, y = world.draw(200)
    fitted = FeatureAwareCalibration(from_logits=True).fit(logits, y, features=features)
    assert fitted.temperature_ == TemperatureScaling(from_logits=True).fit(logits, y).temperature_
    for size in (10, 100, 2000):
        np.testing.assert_allclose(*confidences(fitted, *world.draw(size)[:2]))
        for mix in [*np.eye(6), *world.rng.dirichlet(np.ones(6), 10)]:
            logits, features, _ = world.draw(size, mix=mix)
            alarms.append(fitted.adapted_to(logits, features=features).is_shifted_)
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("bias", [0, 1])
def test_a_change_of_class_mix_alone_gives_the_bayes_posterior(bias):
    world = Clusters(2, gap=1.5)
    logits, features, y = world.draw(3000)
    fitted = FeatureAwareCalibration(from_logits=True)
    fitted.fit(logits + np.array([0, bias]), y, features=features)
    logits, features, y = world.draw(4000, mix=[95, 5])
    exact = softmax(logits + np.log([0.95, 0.05]), axis=1)
    logits += [0, bias]
    plain, adapted = confidences(fitted, logits, features)
    flagged = logits.argmax(axis=1) == 1
    assert plain[flagged].mean() > 0.7 and y[flagged].mean() < 0.3
    assert adapted[flagged].mean() == pytest.approx(exact[flagged, 1].mean(), abs=0.05)


def test_reclassifying_mends_the_class_and_keeps_the_users_labels():
    fitted = fitted_on(world := Clusters(6))
    logits, features, y = world.draw(600, shift=1)
    given = {"scores": logits, "features": features}
    assert (fitted.adapted_to(**given).predict(**given) == logits.argmax(axis=1)).all()
    mended = fitted.adapted_to(**given, reclassify=True)
    answers, proba = mended.predict(**given), mended.predict_proba(**given)
    assert np.mean(answers == y) > np.mean(logits.argmax(axis=1) == y) + 0.1
    assert (answers == proba.argmax(axis=1)).all()
    np.testing.assert_allclose(mended.predict_confidence(**given), proba.max(axis=1), atol=1e-5)
    estimate = mended.estimate_accuracy(**given)
    assert estimate.low < np.mean(answers == y) < estimate.high
    some = np.where(np.arange(600) < 20, (y + 1) % 6, -1)  # against all that the features say
    told = fitted.adapted_to(**given, y=some, reclassify=True)
    assert (told.predict(**given)[:20] == some[:20]).all()


def test_a_batch_of_one_class_says_nothing_of_later_images_of_others():
    fitted = fitted_on(world := Clusters(6, gap=5))
    logits, features, _ = world.draw(200, shift=0.4, mix=np.eye(6)[2])
    adapted = fitted.adapted_to(logits, features=features, reclassify=True)
    logits, features, y = world.draw(200, shift=0.4, mix=np.eye(6)[4])
    assert adapted.is_shifted_ and np.mean(adapted.predict(logits, features=features) == y) > 0.95


def test_it_judges_later_images_too_and_keeps_a_bounded_sample():
    fitted = fitted_on(world := Clusters(6))
    logits, features, _ = world.draw(6000, shift=1)
    adapted = fitted.adapted_to(logits, features=features)
    assert len(adapted.adaptation_.opinion.points) == 4096
    logits, features, y = world.draw(1000, shift=1)
    confidence = adapted.predict_confidence(logits, features=features)
    assert brier(confidence, logits, y) < brier(fitted.predict_confidence(logits), logits, y) / 2


@pytest.mark.parametrize(("width", "gap"), [(128, 6.0), (512, 4.5)], ids=["clustered", "diffuse"])
def test_with_many_classes_the_confidence_holds_for_the_batch_and_for_later_images(width, gap):
    world = Clusters(200, width, gap)
    fitted = fitted_on(world, 2000)
    logits, features, y = world.draw(2000, shift=2)
    adapted = fitted.adapted_to(logits[:1000], features=features[:1000])
    confidence = adapted.predict_confidence(logits, features=features)
    assert adapted.is_shifted_
    for rows in (slice(1000), slice(1000, None)):
        correct = logits[rows].argmax(axis=1) == y[rows]
        assert confidence[rows].mean() == pytest.approx(correct.mean(), abs=0.05)


def test_a_good_witness_helps_and_one_of_noise_is_ignored():
    world = Clusters(6, gap=2.5)
    (old_logits, old, old_y), (logits, new, y) = world.draw(300), world.draw(600, shift=1)

    def brier_with(witness):
        fitted = FeatureAwareCalibration(from_logits=True)
        fitted.fit(old_logits, old_y, features=[old, *witness(old_y)])
        return brier(confidences(fitted, logits, [new, *witness(y)])[1], logits, y)

    def noise(labels):
        return world.rng.normal(size=(len(labels), 20))

    alone = brier_with(lambda labels: [])
    assert brier_with(lambda labels: [noise(labels) + 5 * np.eye(6, 20)[labels]]) < alone / 2
    with pytest.warns(UserWarning, match="witness.*is ignored"):
        assert brier_with(lambda labels: [noise(labels)]) == pytest.approx(alone, abs=0.002)


def test_labels_overrule_clusters_that_mislead():
    fitted = fitted_on(world := Clusters(4))
    logits, features, y = world.draw(600, shift=0.6)
    y = np.where(y < 2, 1 - y, y)  # two classes have swapped their looks, which no feature shows
    some, accuracy = np.where(np.arange(600) < 100, y, -1), np.mean(logits.argmax(axis=1) == y)
    assert fitted.estimate_accuracy(logits, features=features).low > accuracy
    estimate = fitted.estimate_accuracy(logits, features=features, y=some)
    assert estimate.low < accuracy < estimate.high
    confidence = confidences(fitted, logits, features, y=some)[1]
    assert confidence.mean() == pytest.approx(estimate.accuracy, abs=1e-4)


@pytest.mark.parametrize(("quality", "width"), [("good", 0.8), ("useless", 1.15), ("wrong", 1.15)])
@pytest.mark.parametrize("n_labels", [10, 50])
def test_the_labelled_interval_covers_whatever_the_confidence(quality, width, n_labels):
    rng = np.random.default_rng(0)
    chance = rng.beta(0.2, 0.1, 5000)
    correct = rng.random(5000) < chance
    confidence = {"good": chance, "useless": rng.random(5000), "wrong": 1 - chance}[quality]
    picks = [rng.choice(5000, n_labels, replace=False) for _ in range(500)]
    found = [labelled_estimate(confidence, confidence[rows], correct[rows]) for rows in picks]
    assert np.mean([one.low <= correct.mean() <= one.high for one in found]) >= 0.93
    if n_labels == 50:
        wilson = binomtest(round(50 * correct.mean()), 50).proportion_ci(method="wilson")
        assert np.mean([one.high - one.low for one in found]) < width * (wilson.high - wilson.low)


def test_a_wide_interval_says_how_many_labels_would_settle_it():
    assert AccuracyEstimate(0.5, 0.2, 0.8).labels_needed == 97  # 1.96^2 / 4 / 0.1^2
    assert AccuracyEstimate(0.5, 0.45, 0.55).labels_needed == 0


def test_adapted_sets_regain_their_coverage():
    world = Clusters(6)
    logits, features, y = world.draw(1000)
    fitted = FeatureAwareCalibration(from_logits=True).fit(logits, y, features=features)
    sets = ConformalSets(from_logits=True).fit(logits, y)
    logits, features, y = world.draw(3000, shift=1)
    adapted = fitted.adapted_to(logits, features=features)
    widened = partial(sets.adapted_to, logits, adapted, features=features)
    some = np.where(np.arange(3000) < 1000, y, -1)

    def coverage(one):
        return one.predict_set(logits)[np.arange(3000), y][1000:].mean()

    assert coverage(sets) < 0.8
    assert 0.87 < coverage(widened()) < 0.97  # no guarantee, so it errs wide
    assert coverage(widened(y=some)) == pytest.approx(0.9, abs=0.025)


def test_left_out_scores_equal_refits_without_the_row():
    rng = np.random.default_rng(0)
    rows, targets, weights = rng.normal(size=(20, 4)), rng.normal(size=(20, 2)), rng.random(20) + 1
    fast = Ridge(rows, weights).left_out(targets)
    for row, others in enumerate(~np.eye(20, dtype=bool)):
        exact = ExactRidge(fit_intercept=False).fit(rows[others], targets[others], weights[others])
        np.testing.assert_allclose(fast[row], exact.predict(rows[[row]])[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore:Adapting needs at least")
@pytest.mark.parametrize(("size", "mix"), [(5, None), (12, None), (200, np.eye(6)[1])])
def test_where_little_can_be_told_the_interval_is_wide_and_holds(size, mix):
    fitted = fitted_on(world := Clusters(6))
    logits, features, y = world.draw(size, shift=1, mix=mix)
    estimate = fitted.estimate_accuracy(logits, features=features)
    assert estimate.low <= np.mean(logits.argmax(axis=1) == y) <= estimate.high
    assert estimate.labels_needed


def test_more_classes_than_rows_do_no_harm():
    fitted = fitted_on(world := Clusters(1000, width=64, gap=6), 100)
    logits, features, _ = world.draw(500)
    np.testing.assert_allclose(*confidences(fitted, logits, features))
    logits, features, y = world.draw(500, shift=1.5)
    plain, adapted = confidences(fitted, logits, features)
    assert brier(adapted, logits, y) < brier(plain, logits, y) + 0.01


def test_identical_and_exploding_features_give_finite_results():
    fitted = fitted_on(world := Clusters(3))
    logits, features, y = world.draw(300, shift=1)
    usual = confidences(fitted, logits, features)[1]
    features[:3] *= 1e8
    exploded = confidences(fitted, logits, features)[1]
    assert brier(exploded, logits, y) == pytest.approx(brier(usual, logits, y), abs=0.01)
    assert np.isfinite(confidences(fitted, logits, 0 * features + 7)[1]).all()


def test_misuse_is_explained():
    fitted = fitted_on(world := Clusters(3))
    logits, features, y = world.draw(100, shift=1)
    for options, words in [
        ({}, "needs the images' features"),
        ({"features": features[:50]}, r"shape \(100, D\)"),
        ({"features": [features, features]}, "as in the fit"),
        ({"features": features * np.nan}, "NaN or infinity, first in row 0"),
        ({"features": features, "y": y - 2}, "labels from 0 to 2"),
    ]:
        with pytest.raises(ValueError, match=words):
            fitted.adapted_to(logits, **options)
    with pytest.raises(ValueError, match="needs the images' features"):
        fitted.adapted_to(logits, features=features).predict_confidence(logits)
