"""Rounded and quantised probabilities, against the exact ones that they came from."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import est_cert
from est_cert import metrics
from est_cert._base.graph_outputs import GraphOutputs
from est_cert.calibration import CALIBRATORS, PerLabel, PlattScaling, TemperatureScaling

ROUNDINGS = {
    "percent": lambda proba: proba.round(2),
    "three_decimals": lambda proba: proba.round(3).astype("float32"),
    "int8": lambda proba: np.minimum((proba * 256).round(), 255) / 256,
    "float16": lambda proba: proba.astype("float16"),
}


def sure_network(n_classes, seed, n_rows=4000):
    """Its probabilities, whose true temperature is 3, and the labels."""
    rng = np.random.default_rng(seed)
    logits = 4 * rng.normal(size=(n_rows, n_classes))
    return softmax(3 * logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("n_classes", [3, 40])
def test_the_temperature_is_that_of_the_exact_scores(rounding, n_classes):
    (old, y), (new, new_y) = (sure_network(n_classes, seed) for seed in (0, 1))
    fitted, new = TemperatureScaling().fit(ROUNDINGS[rounding](old), y), ROUNDINGS[rounding](new)
    assert fitted.temperature_ == pytest.approx(3, rel=0.15)
    assert fitted.evaluate(new, new_y)["ece"] < metrics.expected_calibration_error(new_y, new) / 3
    alone = [fitted.predict_confidence(row[None])[0] for row in new[:20]]
    np.testing.assert_allclose(alone, fitted.predict_confidence(new)[:20], rtol=1e-6)


@pytest.mark.parametrize("key", ["isotonic", "histogram", "vector", "dirichlet"])
def test_the_other_calibrators_gain_too(key, tmp_path):
    (old, y), (new, new_y) = (sure_network(5, seed) for seed in (0, 1))
    CALIBRATORS[key]().fit(old.round(2), y).save(tmp_path / "fitted")
    after = est_cert.load(tmp_path / "fitted").evaluate(new.round(2), new_y)
    before = metrics.summarize(new_y, new.round(2))
    assert after["ece"] < before["ece"] / 3 and after["brier"] < before["brier"]


@pytest.mark.parametrize("rounding", [*ROUNDINGS.values(), np.float32])
def test_sigmoids_that_saturate_at_one_end_or_both(rounding):
    rng = np.random.default_rng(0)
    odds = 4 * rng.normal(size=(6000, 2))
    scores, y = rounding(expit(4 * odds)), rng.random(odds.shape) < expit(odds)
    fitted = PerLabel().fit(scores, y)
    assert [one.slope_ for one in fitted.calibrators_] == pytest.approx([0.25] * 2, rel=0.25)
    assert fitted.evaluate(scores, y)["ece"] < 0.02


def test_scores_that_are_rounded_only_later_are_refused_where_it_matters():
    exact, y = sure_network(10, 0)
    with pytest.raises(ValueError, match=r"rounded to steps of 0\.001"):
        TemperatureScaling().fit(exact, y).predict_proba(exact.round(3))
    calibrated = exact ** (1 / 3) / np.sum(exact ** (1 / 3), axis=1, keepdims=True)
    fitted = TemperatureScaling().fit(calibrated, y)
    found = fitted.predict_confidence(calibrated.round(3))
    np.testing.assert_allclose(found, fitted.predict_confidence(calibrated), atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 6])
def test_the_graph_reads_a_zero_as_predict_does(n_classes):
    import keras

    exact, y = sure_network(n_classes, 0)
    columns = 1 if n_classes == 2 else slice(None)
    fitted = TemperatureScaling().fit(exact.round(2)[:, columns], y)
    rows = np.vstack([exact[:50].round(2), exact[:50].round(7)])
    logits = keras.Input((n_classes,))
    model = keras.Model(logits, fitted.to_graph(GraphOutputs(keras, logits))[1])
    found = np.asarray(model(np.log(np.maximum(rows, 1.2e-38)).astype("float32")))[:, 0]
    np.testing.assert_allclose(found, fitted.predict_confidence(rows[:, columns]), atol=1e-4)


def test_metrics_take_a_zero_for_under_half_a_step():
    rows = [[0.999, 0.001, 0], [1, 0, 0]]
    expected = -np.log(np.linspace(0, 0.0005, 10**5)[1:]).mean()
    assert metrics.negative_log_likelihood([2, 1], rows) == pytest.approx(expected, abs=1e-3)
    confidence = np.r_[np.full(3000, 0.997), np.full(10, 0.99)]
    correct = np.random.default_rng(0).random(3010) < confidence
    assert metrics.calibration_p_value(correct, confidence.round(2)) > 0.05


def test_rounding_explains_only_so_much_of_a_sum():
    flat = np.r_[0.6, np.zeros(99)][None]  # 99 classes of 0.004 each
    assert metrics.summarize([0], flat)["ece"] == pytest.approx(0.4)
    for row in ([0.5, 0.52], [0.3, 0.3, 0.3], [0.60123] + [0] * 99, [0.6, 0.6] + [0] * 98):
        with pytest.raises(ValueError, match="must sum to 1"):
            metrics.summarize([0], [row])
    with pytest.raises(ValueError, match="percentages: divide them by 100"):
        TemperatureScaling().fit([[33, 33, 33], [90, 5, 5]], [0, 0])


@pytest.mark.parametrize("kind", [TemperatureScaling, PlattScaling])
def test_a_few_wild_rows_never_make_the_brier_score_worse(kind):
    rng = np.random.default_rng(0)
    odds = 3 * rng.normal(size=3000)
    y = rng.random(3000) < expit(odds)
    odds[:15] = np.where(y[:15], -300, 300)
    with pytest.warns(UserWarning, match="would make the Brier score worse"):
        fitted = kind(from_logits=True).fit(odds, y)
    assert fitted.evaluate(odds, y)["brier"] <= metrics.brier_score(y, expit(odds)) + 1e-5
