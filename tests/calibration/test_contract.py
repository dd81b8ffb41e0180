"""What every calibrator promises."""

import copy
from inspect import signature

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import est_cert
from est_cert._base.graph_outputs import GraphOutputs
from est_cert.calibration import CALIBRATORS, SurrogateCalibration
from est_cert.metrics import expected_calibration_error, negative_log_likelihood
from tests.support import overconfident

LOGITS, LABELS = overconfident(1500)
NEW_LOGITS, NEW_LABELS = overconfident(4000, seed=1)
KINDS = {name: kind() for name, kind in CALIBRATORS.items()}
KINDS["surrogate_temperature"] = SurrogateCalibration(per_set="temperature")


def fit(kind, logits, y, transform=None):
    calibrator = clone(KINDS[kind]).set_params(from_logits=transform is None)
    transform = transform or (lambda scores: scores)
    noise = np.random.default_rng(0).normal(size=logits.shape)
    shifted = {("noise", level): transform(logits + level * noise) for level in (1, 3)}
    options = {"shifted": shifted} if calibrator.needs.corruptions else {}
    assert calibrator.fit(transform(logits), y, **options) is calibrator
    return calibrator


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(kind):
    return fit(kind, LOGITS, LABELS)


def states_of(calibrator):
    if not hasattr(calibrator, "adapted_to"):
        return [calibrator]
    return [calibrator, calibrator.adapted_to(NEW_LOGITS / 3 + np.arange(5))]


def test_it_lowers_the_error_on_new_rows(fitted):
    before = expected_calibration_error(NEW_LABELS, softmax(NEW_LOGITS, axis=1))
    calibrator = fitted.adapted_to(NEW_LOGITS) if hasattr(fitted, "adapted_to") else fitted
    assert expected_calibration_error(NEW_LABELS, calibrator.predict_proba(NEW_LOGITS)) < before / 3


def test_rows_are_probabilities_and_keep_their_class(fitted):
    extremes = [[0, 0, 0, 0, 0], [0, 1e-9, 0, 0, 0], [1e4, 0, 0, 0, -1e4], [5, 5, 0, 0, 0]]
    logits = np.vstack([NEW_LOGITS, extremes])
    for calibrator in states_of(fitted):
        proba, confidence = calibrator.predict_proba(logits), calibrator.predict_confidence(logits)
        assert (proba.argmax(axis=1) == logits.argmax(axis=1)).all()
        assert proba.min() >= 0
        np.testing.assert_allclose(proba.sum(axis=1), 1)
        assert ((confidence > 0) & (confidence < 1)).all()
        np.testing.assert_allclose(proba.max(axis=1), np.maximum(confidence, 0.2), atol=1e-5)


def test_a_row_never_depends_on_the_others(fitted):
    for calibrator in states_of(fitted):
        alone = np.vstack([calibrator.predict_proba(row[None]) for row in NEW_LOGITS[:20]])
        np.testing.assert_allclose(alone, calibrator.predict_proba(NEW_LOGITS)[:20])


@pytest.mark.parametrize(
    "kind", [name for name, one in KINDS.items() if one.adapts], scope="module"
)
def test_adapting_leaves_the_original_and_starts_from_the_fit(fitted):
    before = fitted.predict_confidence(NEW_LOGITS)
    adapted = fitted.adapted_to(NEW_LOGITS / 3 + np.arange(5))
    assert (adapted.predict_confidence(NEW_LOGITS) != before).any()
    again, direct = adapted.adapted_to(LOGITS), fitted.adapted_to(LOGITS)
    assert (again.predict_confidence(LOGITS) == direct.predict_confidence(LOGITS)).all()
    assert (fitted.predict_confidence(NEW_LOGITS) == before).all()


def test_it_describes_itself_truly(fitted):
    assert fitted.adapts == hasattr(fitted, "adapted_to") == (len(fitted.titles) == 2)
    assert bool(fitted.needs.corruptions) == ("shifted" in signature(fitted.fit).parameters)


def test_a_file_keeps_all_of_it(fitted, tmp_path):
    for calibrator in states_of(fitted):
        calibrator.save(tmp_path / "saved.estcert")
        loaded = est_cert.load(tmp_path / "saved.estcert")
        assert type(loaded) is type(calibrator)
        assert vars(loaded).keys() == vars(calibrator).keys(), "add the missing to saved_fields"
        assert (loaded.predict_proba(NEW_LOGITS) == calibrator.predict_proba(NEW_LOGITS)).all()


@pytest.mark.slow
def test_its_graph_gives_its_results(fitted):
    import keras

    rows = NEW_LOGITS[:200].astype("float32")
    for calibrator in states_of(fitted):
        logits = keras.Input((5,))
        model = keras.Model(logits, calibrator.to_graph(GraphOutputs(keras, logits)))
        proba, confidence = map(np.asarray, model(rows))
        np.testing.assert_allclose(proba, calibrator.predict_proba(rows), atol=1e-4)
        np.testing.assert_allclose(confidence[:, 0], calibrator.predict_confidence(rows), atol=1e-4)


def test_a_subclass_is_not_saved_or_exported_as_its_parent(fitted, tmp_path):
    other = copy.copy(fitted)
    other.__class__ = type("Mine", (type(fitted),), {})
    with pytest.raises(ValueError, match="Mine can't be saved"):
        other.save(tmp_path / "mine.estcert")
    with pytest.raises(ValueError, match="Mine can't be exported"):
        other.to_graph(None)


def test_probabilities_give_the_result_of_their_logits(kind, fitted):
    other = fit(kind, LOGITS, LABELS, lambda logits: softmax(logits, axis=1))
    confidence = other.predict_confidence(softmax(NEW_LOGITS, axis=1))
    np.testing.assert_allclose(confidence, fitted.predict_confidence(NEW_LOGITS), atol=1e-6)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_sigmoid_output_keeps_its_shape(kind, shape):
    logits, y = overconfident(300, n_classes=2)
    margin = (logits[:, 1] - logits[:, 0]).reshape(shape) / 2
    proba = fit(kind, margin, y, expit).predict_proba(expit(margin))
    assert proba.shape == margin.shape
    assert ((proba > 0.5) == (margin > 0)).all()


@pytest.mark.filterwarnings("ignore:These data cannot determine")
def test_a_few_rows_that_are_all_right_leave_room_for_error(kind):
    calibrator = fit(kind, LOGITS[:12], LOGITS[:12].argmax(axis=1))
    assert calibrator.predict_confidence(NEW_LOGITS).max() < 1
    assert np.isfinite(negative_log_likelihood(NEW_LABELS, calibrator.predict_proba(NEW_LOGITS)))


def test_misuse_is_explained(fitted):
    with pytest.raises(NotFittedError):
        clone(fitted).predict_proba(LOGITS)
    with pytest.raises(ValueError, match="3 classes.*fitted on 5"):
        fitted.predict_proba(LOGITS[:, :3])
    options = {"shifted": {("a", 1): LOGITS}} if fitted.needs.corruptions else {}
    with pytest.raises(ValueError, match="from_logits=True"):
        clone(fitted).set_params(from_logits=False).fit(LOGITS, LABELS, **options)
