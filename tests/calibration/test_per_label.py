import numpy as np
import pytest
from scipy.special import expit

import est_cert
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import Outputs
from est_cert.calibration import (
    CALIBRATORS,
    ConformalSets,
    HistogramBinning,
    PerLabel,
    TemperatureScaling,
)
from est_cert.metrics import summarize_labels

RNG = np.random.default_rng(0)
TRUE_ODDS = RNG.normal([0, -3, 1], 2, (3000, 3))
Y = RNG.random(TRUE_ODDS.shape) < expit(TRUE_ODDS)
LOGITS = TRUE_ODDS * [2, 1, 0.5] + [0, 3, -1]


def test_it_recovers_each_labels_true_probability():
    fitted = PerLabel().fit(expit(LOGITS), Y)
    proba = fitted.predict_proba(expit(LOGITS))
    assert np.abs(proba - expit(TRUE_ODDS)).mean(axis=0).max() < 0.015
    assert (fitted.predict(expit(LOGITS)) == (proba > 0.5)).all()
    confidence = fitted.predict_confidence(expit(LOGITS))
    np.testing.assert_allclose(confidence, np.maximum(proba, 1 - proba))
    figures, estimate = fitted.evaluate(expit(LOGITS), Y), fitted.estimate_accuracy(expit(LOGITS))
    assert figures == pytest.approx(summarize_labels(Y, proba))
    assert estimate.low < figures["accuracy"] < estimate.high


@pytest.mark.parametrize("method", ["platt", "isotonic", HistogramBinning(n_bins=5)])
def test_a_column_is_its_own_weighted_fit_also_once_saved(method, tmp_path):
    weights = np.arange(3000) % 3
    PerLabel(method, from_logits=True).fit(LOGITS, Y, sample_weight=weights).save(tmp_path / "f")
    alone = CALIBRATORS[method]() if isinstance(method, str) else HistogramBinning(n_bins=5)
    alone.set_params(from_logits=True).fit(LOGITS[:, 1].repeat(weights), Y[:, 1].repeat(weights))
    found = est_cert.load(tmp_path / "f").predict_proba(LOGITS)[:, 1]
    np.testing.assert_allclose(found, alone.predict_proba(LOGITS[:, 1]))


def test_a_label_that_never_occurs_is_left_as_it_is():
    with pytest.warns(UserWarning, match=r"columns \[1\] never occur") as caught:
        fitted = PerLabel(from_logits=True).fit(LOGITS, Y * [1, 0, 1])
    assert len(caught) == 1
    np.testing.assert_allclose(fitted.predict_proba(LOGITS)[:, 1], expit(LOGITS[:, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["platt", "temperature", "dirichlet"])
def test_its_graph_gives_its_results(method):
    import keras

    fitted, logits = PerLabel(method, from_logits=True).fit(LOGITS, Y), keras.Input((3,))
    model = keras.Model(logits, fitted.to_graph(GraphOutputs(keras, logits)))
    proba, confidence = map(np.asarray, model(LOGITS.astype("f4")))
    np.testing.assert_allclose(proba, fitted.predict_proba(LOGITS), atol=1e-5)
    np.testing.assert_allclose(confidence, fitted.predict_confidence(LOGITS), atol=1e-5)


def test_what_makes_no_sense_says_so():
    head = Outputs.read(LOGITS, True, multi_label=True)
    assert PerLabel.suits(head) and not any(kind.suits(head) for kind in CALIBRATORS.values())
    for other in (TemperatureScaling(), ConformalSets(), PerLabel("surrogate")):
        with pytest.raises(ValueError, match="multi-label"):
            other.fit(head, Y)
    with pytest.raises(ValueError, match="0 or 1 for each row and label"):
        PerLabel().fit(head, Y.argmax(axis=1))
    with pytest.raises(ValueError, match="only 0 and 1, but row 0 holds -1"):
        PerLabel().fit(head, -np.ones((3000, 3), int))


def test_several_sigmoids_are_never_sent_to_from_logits():
    with pytest.raises(ValueError, match="several sigmoids.*PerLabel") as error:
        TemperatureScaling().fit(expit(LOGITS), Y)
    assert "logits" not in str(error.value)
    with pytest.raises(ValueError, match="several sigmoids.*PerLabel"):
        TemperatureScaling(from_logits=True).fit(LOGITS, Y)


def test_weights_count_in_the_misfit_of_a_label_that_never_occurs():
    scores, y, weights = expit(LOGITS), Y.copy(), 1 + 9 * (LOGITS[:, 0] > 0)
    y[:, 0] = 0
    with pytest.warns(UserWarning, match="never occur"):
        fitted = PerLabel().fit(scores, y, sample_weight=weights)
    gaps = (fitted.predict(scores) == y) - fitted.predict_confidence(scores)
    assert fitted.misfit_ == pytest.approx(np.average(gaps.mean(axis=1), weights=weights), abs=1e-6)
