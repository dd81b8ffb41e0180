from functools import cache

import numpy as np
import pytest

from est_cert.calibration import ShiftAwareCalibration, SurrogateCalibration, TemperatureScaling
from est_cert.metrics import brier_score, expected_calibration_error
from tests.support import SimulatedNetwork


@cache
def fitted(n_classes, class_mix="unknown"):
    network = SimulatedNetwork(n_classes, signal={2: 1.8, 10: 2.8, 1000: 4.0}[n_classes])
    y = network.labels(2000)
    clean, shifted = network.logits(y), network.shifted(y)
    ours = ShiftAwareCalibration(class_mix=class_mix, from_logits=True)
    ours.fit(clean, y, shifted=shifted)
    paper = SurrogateCalibration(from_logits=True).fit(clean, y, shifted=shifted)
    return ours, paper, TemperatureScaling(from_logits=True).fit(clean, y)


def errors(calibrator, n_classes, strength, classes=None, n_rows=2000):
    """The mean ECE and Brier score over several batches."""
    network = SimulatedNetwork(n_classes, {2: 1.8, 10: 2.8, 1000: 4.0}[n_classes], seed=1)
    found = []
    for _ in range(5):
        y = network.labels(n_rows, classes)
        logits = network.logits(y, strength)
        adapted = calibrator.adapted_to(logits) if calibrator.adapts else calibrator
        rows = (logits.argmax(axis=1) == y, adapted.predict_confidence(logits))
        found.append([expected_calibration_error(*rows, strategy="quantile"), brier_score(*rows)])
    return np.mean(found, axis=0)


@pytest.mark.parametrize("n_classes", [2, 10, 1000])
def test_it_beats_the_other_methods_under_shift_and_does_no_harm_without(n_classes):
    ours, paper, scaling = fitted(n_classes)
    shifted = errors(ours, n_classes, 0.8)
    assert (shifted < errors(scaling, n_classes, 0.8)).all()
    assert (shifted < errors(paper, n_classes, 0.8)).all()
    assert errors(ours, n_classes, 0)[0] <= errors(scaling, n_classes, 0)[0] + 0.005


@pytest.mark.parametrize("n_rows", [10, 100, 2000])
@pytest.mark.parametrize("classes", [(3,), (0, 7), (0, 0, 0, 0, 0, 1, 1, 2, 3, 4)])
def test_a_new_class_mix_alone_is_not_taken_for_shift(classes, n_rows):
    ours, _, scaling = fitted(10)
    assert (
        errors(ours, 10, 0, classes, n_rows)[0]
        <= errors(scaling, 10, 0, classes, n_rows)[0] + 0.005
    )


def test_until_adapted_it_is_temperature_scaling():
    ours, _, scaling = fitted(10)
    logits = SimulatedNetwork(10).logits(np.arange(10), 0.5)
    np.testing.assert_allclose(ours.predict_proba(logits), scaling.predict_proba(logits))


def test_a_known_mix_gives_a_further_gain():
    mix = (0, 0, 0, 0, 0, 0, 1, 1, 2, 3)
    stated = fitted(10, tuple(np.bincount(mix, minlength=10)))[0]
    assert errors(stated, 10, 0.8, mix)[1] < errors(fitted(10)[0], 10, 0.8, mix)[1]
    assert errors(fitted(10, "stable")[0], 10, 0.8)[1] <= errors(fitted(10)[0], 10, 0.8)[1] + 1e-3


def test_a_stated_mix_may_differ_from_that_of_the_fit():
    network = SimulatedNetwork(10, 2.8)
    y = network.labels(3000, np.repeat(np.arange(10), [8, 8, 4, 4, 2, 2, 1, 1, 1, 1]))
    ours = ShiftAwareCalibration(class_mix=np.ones(10), from_logits=True)
    ours.fit(network.logits(y), y, shifted=network.shifted(y))
    assert ours.adapted_to(network.logits(network.labels(3000))).regime_weights_["clean"] == 1
    # This network was "trained" on even classes, so Bayes' rule has nothing to correct.
    assert ours.expected_.prior_weights.min() > 0.5


def test_a_stated_class_needs_an_example():
    with pytest.raises(ValueError, match="expects class 2, but y has no example"):
        ShiftAwareCalibration(class_mix=[1, 1, 1]).fit(
            np.eye(3), [0, 1, 1], shifted={("a", 1): np.eye(3)}
        )


@pytest.mark.parametrize("classes", [None, (0, 7), (0, 0, 0, 0, 0, 1, 1, 2, 3, 4)])
def test_it_covers_a_new_mix_and_a_shift_that_the_fit_never_saw(classes):
    network, covered, misses = SimulatedNetwork(10, 2.8, seed=3), [], []
    for strength in np.linspace(0, 1, 40):
        y = network.labels(2000, classes)
        logits = network.logits(y, strength)
        truth = np.mean(logits.argmax(axis=1) == y)
        both = [one.estimate_accuracy(logits) for one in (fitted(10)[0], fitted_on_fading_alone())]
        covered += [estimate.low <= truth <= estimate.high for estimate in both]
        misses.append(abs(both[0].accuracy - truth))
    assert np.mean(covered) >= 0.95
    assert classes or np.mean(misses) < 0.04


def test_the_interval_of_a_clean_batch_stays_narrow():
    network = SimulatedNetwork(10, 2.8, seed=3)
    estimate = fitted(10)[0].estimate_accuracy(logits := network.logits(y := network.labels(2000)))
    assert estimate.high - 0.06 < estimate.low < np.mean(logits.argmax(1) == y) < estimate.high


@pytest.mark.parametrize("class_mix", ["same", [0.5, 0.5], [1, 1, -1], [0, 0, 0]])
def test_a_bad_class_mix_is_explained(class_mix):
    with pytest.raises(ValueError, match="class_mix"):
        ShiftAwareCalibration(class_mix=class_mix).fit(
            np.eye(3), [0, 1, 2], shifted={("a", 1): np.eye(3)}
        )


@cache
def fitted_on_fading_alone():
    network = SimulatedNetwork(10, 2.8)
    y = network.labels(2000)
    clean = network.logits(y)
    faded = {("fade", level): clean / (1 + level / 2) for level in (1, 2, 3)}  # as accurate
    return ShiftAwareCalibration(from_logits=True).fit(clean, y, shifted=faded)


def test_it_restores_the_confidence_that_a_harmless_shift_took():
    ours, network = fitted_on_fading_alone(), SimulatedNetwork(10, 2.8, seed=1)
    y = network.labels(3000)
    faded = network.logits(y) / 2.2
    accuracy = np.mean(faded.argmax(axis=1) == y)
    assert ours.predict_confidence(faded).mean() < accuracy - 0.15
    assert ours.adapted_to(faded).predict_confidence(faded).mean() == pytest.approx(
        accuracy, abs=0.03
    )


def test_a_harmless_fit_still_takes_confidence_from_a_pile_of_errors():
    ours, network = fitted_on_fading_alone(), SimulatedNetwork(10, 2.8, seed=1)
    harmed = network.logits(network.labels(1000), 1.0)
    adapted = ours.adapted_to(harmed)
    assert adapted.shift_score_ > 6
    assert adapted.predict_confidence(harmed).mean() < ours.predict_confidence(harmed).mean() - 0.1


def test_a_mild_shift_of_a_thousand_classes_is_not_taken_for_a_severe_one():
    ours, _, scaling = fitted(1000)
    assert errors(ours, 1000, 0.3)[0] < errors(scaling, 1000, 0.3)[0] / 2


@pytest.mark.parametrize("n_rows", [1, 9])
def test_a_handful_of_rows_changes_nothing(n_rows):
    ours, network = fitted(10)[0], SimulatedNetwork(10, 2.8, seed=1)
    logits = network.logits(network.labels(n_rows), 3.0)
    adapted = ours.adapted_to(logits)
    assert adapted.shift_score_ > 6
    np.testing.assert_allclose(adapted.predict_confidence(logits), ours.predict_confidence(logits))
    estimate = ours.estimate_accuracy(logits)
    assert (estimate.low, estimate.high) == (0, 1)
