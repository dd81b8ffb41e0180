"""Against published figures, and against other libraries."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from est_cert import metrics
from est_cert.calibration import TemperatureScaling
from est_cert.data import read_predictions
from tests.support import overconfident

PUBLISHED = {  # accuracy %, NLL, ECE %
    "cifar10_densenet40.npz": (92.42, 0.4282, 5.50),
    "cifar10_resnet20.npz": (92.60, 0.2815, 3.90),
    "cifar10_vgg19_bn.npz": (93.91, 0.3519, 5.00),
    "cifar100_resnet20.npz": (68.83, 1.2253, 10.34),
    "pathmnist_resnet50.npz": (90.75, None, 7.17),  # its published NLL is not clipped
    "cifar10_vgg16_probs.npz": (93.59, 0.2571, 3.98),
    "efficientnet_b3a.csv": (81.87, None, 12.38),
    "gluon_senet154.csv": (81.22, None, 5.06),
    "resnet101.csv": (77.37, None, 4.91),
    "inception_v3.csv": (77.32, None, 1.63),
    "probs_densenet40_c10_logits.csv": (92.42, None, 5.50),
    "probs_resnet110_c10_logits.csv": (93.56, None, 4.75),
    "probs_resnet110_c100_logits.csv": (71.48, None, 18.48),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_predictions(data_folder, name):
    found = read_predictions(data_folder / "predictions" / name)
    figures = found.summarize(n_bins=10 if name.endswith("csv") else 15)
    accuracy, nll, ece = PUBLISHED[name]
    assert 100 * figures["accuracy"] == pytest.approx(accuracy, abs=0.0051)
    assert 100 * figures["ece"] == pytest.approx(ece, abs=0.0051)
    if nll is not None:
        assert figures["nll"] == pytest.approx(nll, abs=5.1e-5)


def test_published_temperature_scaling(data_folder):
    arrays = np.load(data_folder / "predictions" / "cifar10_densenet40.npz")
    scaling = TemperatureScaling(from_logits=True).fit(arrays["logits_val"], arrays["labels_val"])
    figures = metrics.summarize(arrays["labels"], scaling.predict_proba(arrays["logits"]))
    assert scaling.temperature_ == pytest.approx(2.883, abs=5e-4)
    assert figures["ece"] == pytest.approx(0.00946, abs=1e-5)
    assert figures["nll"] == pytest.approx(0.2251, abs=5e-5)


@pytest.mark.parametrize("case", range(8))
def test_adaptive_bins_match_their_authors_program(data_folder, case):
    arrays = np.load(data_folder / "adaptive_binning_cases.npz")
    rows = (arrays[f"correct_{case}"], arrays[f"confidence_{case}"])
    curve = metrics.reliability_curve(*rows, strategy="adaptive")
    assert curve.counts[::-1].tolist() == arrays[f"bin_counts_{case}"].tolist()
    aece, amce = (float(arrays[f"{name}_{case}"]) for name in ("aece", "amce"))
    assert metrics.adaptive_expected_calibration_error(*rows) == pytest.approx(aece, abs=1e-9)
    assert metrics.adaptive_maximum_calibration_error(*rows) == pytest.approx(amce, abs=1e-9)


def test_against_scikit_learn():
    logits, y = overconfident(1500)
    proba = softmax(logits / 2, axis=1)
    assert metrics.negative_log_likelihood(y, proba) == pytest.approx(sk.log_loss(y, proba))
    event, chance = y == 0, proba[:, 0]
    assert metrics.brier_score(event, chance) == pytest.approx(sk.brier_score_loss(event, chance))
    for strategy in ("uniform", "quantile"):
        curve = metrics.reliability_curve(event, chance, n_bins=10, strategy=strategy)
        theirs = calibration_curve(event, chance, n_bins=10, strategy=strategy)
        np.testing.assert_allclose((curve.accuracy, curve.confidence), theirs)
    familiar, foreign = chance[event].round(1), chance[~event].round(1)
    auroc = sk.roc_auc_score(event, chance.round(1))
    assert metrics.foreign_auroc(familiar, foreign) == pytest.approx(auroc)
    false, true, _ = sk.roc_curve(event, chance, drop_intermediate=False)
    rate = metrics.foreign_false_positive_rate(chance[event], chance[~event])
    assert rate == pytest.approx(false[np.argmax(true >= 0.95)])


def test_against_tensorflow_probability():
    import tensorflow_probability as tfp

    logits, y = overconfident()
    proba, logits = softmax(logits, axis=1), logits.astype(np.float32)
    ece = tfp.stats.expected_calibration_error(15, logits, y.astype(np.int32))
    assert metrics.expected_calibration_error(y, proba) == pytest.approx(float(ece), abs=1e-5)
    brier = 1 + np.mean(tfp.stats.brier_score(y, logits))  # it leaves out the constant
    assert metrics.brier_score(y, proba) == pytest.approx(brier, abs=1e-5)


@pytest.mark.parametrize("n_rows", [1, 10, 300])
def test_the_bins_intervals_are_exact_and_hold_for_a_sure_model(n_rows):
    hits = np.arange(n_rows + 1)
    curves = (metrics.reliability_curve(hits[1:] <= k, [0.8] * n_rows, n_bins=1) for k in hits)
    low, high = np.hstack([curve.accuracy_interval for curve in curves])
    np.testing.assert_allclose((low[1], high[1]), stats.binomtest(1, n_rows).proportion_ci())
    truth = 1 - np.geomspace(1e-5, 0.5, 500)[:, None]
    held = stats.binom.pmf(hits, n_rows, truth) * ((low <= truth) & (truth <= high))
    assert held.sum(axis=1).min() >= 0.95


def test_the_bootstrap_agrees_with_the_normal_interval():
    logits, y = overconfident()
    proba = softmax(logits, axis=1)
    losses = np.square(proba - np.eye(5)[y]).sum(axis=1)
    expected = stats.norm.interval(0.95, losses.mean(), stats.sem(losses))
    interval = metrics.bootstrap_interval(metrics.brier_score, y, proba)
    np.testing.assert_allclose(interval, expected, atol=0.003)


def test_the_noise_floor_is_what_a_calibrated_model_scores():
    draws = [overconfident(1000, seed=seed) for seed in range(100)]
    errors = [metrics.expected_calibration_error(y, softmax(z / 2, axis=1)) for z, y in draws]
    floor = metrics.ece_noise_floor(softmax(draws[0][0] / 2, axis=1))
    assert floor == pytest.approx(np.mean(errors), rel=0.08)
