"""The 95% interval of an estimated accuracy, by simulation."""

import numpy as np
import pytest
from scipy.stats import binomtest

from est_cert.calibration import TemperatureScaling
from est_cert.calibration._accuracy import labelled_estimate
from est_cert.data import read_predictions
from tests.support import SimulatedNetwork, overconfident


# After temperature scaling, both VGGs' mean confidence is still a point off their accuracy.
@pytest.mark.parametrize("name", ["vgg16_probs", "vgg19_bn", "resnet20"])
def test_it_holds_the_accuracy_and_is_narrow(data_folder, name):
    found = read_predictions(data_folder / "predictions" / f"cifar10_{name}.npz")
    scores, y, rng, held = found.y_proba, found.y_true, np.random.default_rng(0), []
    for _ in range(200):
        old, new = np.split(rng.permutation(len(y)), 2)
        fitted = TemperatureScaling().fit(scores[old], y[old])
        estimate = fitted.estimate_accuracy(scores[new])
        held.append(estimate.low < np.mean(scores[new].argmax(axis=1) == y[new]) < estimate.high)
        assert estimate.high - estimate.low < 0.04
    assert np.mean(held) >= 0.94


SPLIT = np.where(np.arange(600) % 3, 0.99, 0.02)


@pytest.mark.parametrize("confidence", [np.full(600, 0.999), SPLIT])
@pytest.mark.parametrize(("n_labels", "surprises"), [(5, 0.3), (15, 0.15), (40, 0.06), (150, 0.02)])
def test_a_few_labels_hold_the_accuracy_of_a_sure_model(confidence, n_labels, surprises):
    rng = np.random.default_rng(0)
    correct = (confidence > 0.5) & (rng.random(600) > surprises)
    picks = (rng.choice(600, n_labels, replace=False) for _ in range(500))
    found = [labelled_estimate(confidence, confidence[rows], correct[rows]) for rows in picks]
    assert np.mean([one.low <= correct.mean() <= one.high for one in found]) >= 0.94
    exact = binomtest(round(correct.mean() * n_labels), n_labels).proportion_ci()
    assert np.mean([one.high - one.low for one in found]) < 1.15 * (exact.high - exact.low)


def test_it_asks_only_for_labels_that_could_help():
    logits, y = overconfident(500)
    fitted = TemperatureScaling(from_logits=True).fit(logits, y)
    assert fitted.estimate_accuracy(logits[:12]).labels_needed == 12
    assert fitted.estimate_accuracy(logits[:12], y=[*y[:3], *[-1] * 9]).labels_needed == 0
    whole = fitted.estimate_accuracy(logits[:12], y=y[:12])
    assert whole.low == whole.high == np.mean(logits[:12].argmax(axis=1) == y[:12])


def test_it_widens_where_the_scores_show_a_shift_and_only_there():
    network = SimulatedNetwork(10, 2.8)
    y = network.labels(1000)
    fitted = TemperatureScaling(from_logits=True).fit(network.logits(y), y)
    for strength in (0, 0, 0, 0.5, 1):
        y = network.labels(1000)
        logits = network.logits(y, strength)
        estimate = fitted.estimate_accuracy(logits)
        assert estimate.low < np.mean(logits.argmax(axis=1) == y) < estimate.high
        assert bool(estimate.labels_needed) == bool(strength)


@pytest.mark.filterwarnings("ignore:These data cannot determine")
def test_a_fit_without_a_mistake_does_not_rule_mistakes_out():
    logits = np.random.default_rng(0).normal(20, 1, 2000)
    fitted = TemperatureScaling(from_logits=True).fit(logits[:100], np.ones(100))
    assert 0.95 < fitted.estimate_accuracy(logits).low < 0.025 ** (1 / 100)
