"""What every calibrator promises."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import cross_validate

import est_cert
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import Outputs
from est_cert.calibration import CALIBRATORS, SurrogateCalibration
from est_cert.metrics import expected_calibration_error, negative_log_likelihood
from tests.support import overconfident

pytestmark = pytest.mark.usefixtures("few_simulated_batches")  # but not for `fitted`

KINDS = {name: kind() for name, kind in CALIBRATORS.items()}
KINDS["surrogate_temperature"] = SurrogateCalibration(per_set="temperature")
PLAIN = [name for name, one in KINDS.items() if not one.adapts]


def seen_by(calibrator, scores):
    """The scores, with what else the calibrator needs. Its features are the rows' log-odds."""
    if not calibrator.needs.features:
        return scores
    outputs = Outputs.read(scores, calibrator.from_logits)
    return replace(outputs, features=(outputs.logits - outputs.logits.mean(axis=1, keepdims=True),))


def fit(kind, logits, y, transform=None, fade=1):
    calibrator = clone(KINDS[kind]).set_params(from_logits=transform is None)
    transform = transform or (lambda scores: scores)
    noise = np.random.default_rng(0).normal(size=logits.shape)
    shifted = {("noise", level): transform(logits / fade + level * noise) for level in (1, 3)}
    options = {"shifted": shifted} if calibrator.needs.corruptions else {}
    assert calibrator.fit(seen_by(calibrator, transform(logits)), y, **options) is calibrator
    return calibrator


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def data(kind):
    """Five classes, or two for a calibrator that takes no more."""
    k = 5 if KINDS[kind].suits(Outputs.read(np.zeros((1, 5)), True)) else 2
    (logits, y), (new, new_y) = overconfident(1500, k), overconfident(4000, k, seed=1)
    if not KINDS[kind].keeps_class:  # give it a reason to change some classes
        logits, new = (one + np.arange(k) + np.roll(one, 1, axis=1) / 4 for one in (logits, new))
    return SimpleNamespace(k=k, logits=logits, y=y, new=new, new_y=new_y)


@pytest.fixture(scope="module")
def fitted(kind, data):
    return fit(kind, data.logits, data.y)


def states_of(calibrator):
    if not calibrator.adapts:
        return [calibrator]
    batch = overconfident(4000, seed=1)[0] / 3 + np.arange(5)
    return [calibrator, calibrator.adapted_to(seen_by(calibrator, batch))]


def test_the_accuracy_interval_holds_where_no_temperature_fits(kind, data, tmp_path):
    """Some of the surest answers are wrong, so the best temperature leaves the rest too modest."""
    logits, y = overconfident(20_000, data.k)
    logits[:400], y[:400] = 30 * np.eye(data.k)[y[:400]], (y[:400] + 1) % data.k
    held_out, new = np.split(np.random.default_rng(0).permutation(len(y)), 2)
    # The surrogate method knows a set only by its mean confidence, so the shifts must lower that.
    fit(kind, logits[held_out], y[held_out], fade=4).save(tmp_path / "fitted")
    calibrator = est_cert.load(tmp_path / "fitted")
    scores = seen_by(calibrator, logits[new])
    estimate = calibrator.estimate_accuracy(scores)
    assert estimate.low < np.mean(calibrator.predict(scores) == y[new]) < estimate.high


def test_it_lowers_the_error_on_new_rows(fitted, data):
    before = expected_calibration_error(data.new_y, softmax(data.new, axis=1))
    calibrator = fitted.adapted_to(seen_by(fitted, data.new)) if fitted.adapts else fitted
    assert expected_calibration_error(data.new_y, calibrator.predict_proba(data.new)) < before / 3


def test_rows_are_probabilities_of_the_predicted_class(fitted, data):
    extremes = [[0, 0, 0, 0, 0], [0, 1e-9, 0, 0, 0], [1e4, 0, 0, 0, -1e4], [5, 5, 0, 0, 0]]
    logits = np.vstack([data.new, np.array(extremes)[:, : data.k]])
    for calibrator in states_of(fitted):
        rows = seen_by(calibrator, logits)
        proba, confidence = calibrator.predict_proba(rows), calibrator.predict_confidence(rows)
        assert (proba.argmax(axis=1) == calibrator.predict(logits)).all()
        assert (proba.argmax(axis=1) == logits.argmax(axis=1)).all() == calibrator.keeps_class
        rounded = Outputs.read(logits, True).to_float32(proba)
        assert rounded.dtype == "f4" and (rounded.argmax(axis=1) == proba.argmax(axis=1)).all()
        assert proba.min() >= 0
        np.testing.assert_allclose(proba.sum(axis=1), 1)
        assert ((confidence > 0) & (confidence < 1)).all()
        np.testing.assert_allclose(proba.max(axis=1), np.maximum(confidence, 1 / data.k), atol=1e-5)


def test_a_row_never_depends_on_the_others(fitted, data):
    for calibrator in states_of(fitted):
        rows = seen_by(calibrator, data.new)
        alone = np.vstack([calibrator.predict_proba(rows[i : i + 1]) for i in range(20)])
        # Features are multiplied in float32, whose rounding depends on the number of rows.
        slack = 1e-5 if calibrator.needs.features else 0
        np.testing.assert_allclose(alone, calibrator.predict_proba(rows)[:20], atol=slack)


@pytest.mark.parametrize("kind", [name for name, one in KINDS.items() if one.adapts], indirect=True)
def test_adapting_leaves_the_original_and_starts_from_the_fit(fitted, data):
    old, new, moved = (
        seen_by(fitted, one) for one in (data.logits, data.new, data.new / 3 + np.arange(5))
    )
    before, adapted = fitted.predict_confidence(new), fitted.adapted_to(moved)
    assert (adapted.predict_confidence(new) != before).any()
    again, direct = adapted.adapted_to(old), fitted.adapted_to(old)
    assert (again.predict_confidence(old) == direct.predict_confidence(old)).all()
    assert (fitted.predict_confidence(new) == before).all()


def test_it_takes_what_it_declares_and_refuses_the_rest(fitted, data):
    assert len(fitted.titles) <= 1 + fitted.adapts
    rows, y = seen_by(fitted, data.logits[:300]), data.y[:300]
    shifted = {("a", 1): data.new[:300]}
    needed = {"shifted": shifted} if fitted.needs.corruptions else {}
    calls = {
        "adapts": lambda: fitted.adapted_to(rows),
        "learns_from_labels": lambda: fitted.adapted_to(rows, y=y),
        "takes_features": lambda: fitted.predict(rows, features=data.logits[:300]),
        "takes_shifted": lambda: clone(fitted).fit(rows, y, shifted=shifted),
        "reclassifies": lambda: fitted.adapted_to(rows, reclassify=True),
        "takes_weights": lambda: clone(fitted).fit(rows, y, sample_weight=y + 1, **needed),
    }
    for ability, call in calls.items():
        if getattr(fitted, ability):
            call()
        else:
            with pytest.raises(ValueError, match=f"The method '{fitted.key}' can't .* can"):
                call()
    assert fitted.is_shifted_ is None
    assert (states_of(fitted)[-1].is_shifted_ is not None) == fitted.detects_shift


def test_labels_correct_an_estimate_that_the_scores_cannot(fitted, data):
    rows, y = seen_by(fitted, data.new), data.new_y.copy()
    y[::2] = (y[::2] + 1) % data.k
    estimate = fitted.estimate_accuracy(rows, y=np.where(np.arange(len(y)) < 200, y, -1))
    assert estimate.low < np.mean(fitted.predict(rows) == y) < estimate.high < estimate.low + 0.2


def test_evaluate_speaks_of_the_predicted_class(fitted, data):
    correct = fitted.predict(data.new) == data.new_y
    figures, confidence = fitted.evaluate(data.new, data.new_y), fitted.predict_confidence(data.new)
    assert figures["accuracy"] == correct.mean() == fitted.score(data.new, data.new_y)
    assert figures["ece"] == pytest.approx(expected_calibration_error(correct, confidence))


def test_it_is_a_scikit_learn_classifier(fitted, data):
    assert is_classifier(fitted) and fitted.classes_.tolist() == list(range(data.k))
    assert not hasattr(clone(fitted), "classes_")


@pytest.mark.parametrize("kind", PLAIN, indirect=True)
def test_scikit_learn_cross_validates_it(kind, fitted, data):
    rows = np.arange(len(data.y))
    folds, scoring = [(rows[:1000], rows[1000:])], ["neg_log_loss", "accuracy"]
    found = cross_validate(
        fitted, data.logits, data.y, cv=folds, scoring=scoring, error_score="raise"
    )
    figures = fit(kind, data.logits[:1000], data.y[:1000]).evaluate(
        data.logits[1000:], data.y[1000:]
    )
    assert -found["test_neg_log_loss"][0] == pytest.approx(figures["nll"])
    assert found["test_accuracy"][0] == figures["accuracy"]


@pytest.mark.parametrize("kind", PLAIN, indirect=True)
def test_a_weight_counts_as_copies_of_the_row(fitted, data):
    if not fitted.takes_weights:
        pytest.skip("it takes no weights")
    counts = np.random.default_rng(0).integers(3, size=len(data.y)) * (1 + (data.y == 0))
    copies = data.logits.repeat(counts, axis=0), data.y.repeat(counts)
    weighted = clone(fitted).fit(data.logits, data.y, sample_weight=counts)
    expected = clone(fitted).fit(*copies).predict_proba(data.new)
    np.testing.assert_allclose(weighted.predict_proba(data.new), expected, atol=1e-6)
    assert weighted.evaluate(data.logits, data.y, sample_weight=counts) == pytest.approx(
        weighted.evaluate(*copies)
    )
    shares = clone(fitted).fit(data.logits, data.y, sample_weight=np.full(len(data.y), 2.0**-11))
    np.testing.assert_allclose(
        shares.predict_proba(data.logits), fitted.predict_proba(data.logits), atol=1e-6
    )


def test_a_file_keeps_all_of_it(fitted, tmp_path, data):
    for calibrator in states_of(fitted):
        calibrator.save(tmp_path / "saved.estcert")
        loaded = est_cert.load(tmp_path / "saved.estcert")
        assert type(loaded) is type(calibrator)
        wanted = vars(calibrator).keys() - {"shift_direction_"}  # only `monitor` reads it, at once
        assert vars(loaded).keys() - {"shift_direction_"} == wanted, "add the rest to saved_fields"
        rows = seen_by(loaded, data.new)
        assert (loaded.predict_proba(rows) == calibrator.predict_proba(rows)).all()


@pytest.mark.slow
def test_its_graph_gives_its_results(fitted, data):
    import keras

    rows = data.new[:200].astype("float32")
    for calibrator in states_of(fitted):
        logits = keras.Input((data.k,))
        features = (logits - keras.ops.mean(logits, axis=1, keepdims=True),)
        graph = calibrator.to_graph(GraphOutputs(keras, logits, features=features))
        proba, confidence = map(np.asarray, keras.Model(logits, graph)(rows))
        seen = seen_by(calibrator, rows)
        np.testing.assert_allclose(proba, calibrator.predict_proba(seen), atol=1e-4)
        np.testing.assert_allclose(confidence[:, 0], calibrator.predict_confidence(seen), atol=1e-4)


def deciding(fitted, data):
    """With a threshold, and then for a mix in which class 0 is common; and that mix."""
    flagging = fitted.with_operating_point(data.new, data.new_y, positive=1, sensitivity=0.9)
    shares = np.r_[0.9, np.full(data.k - 1, 0.1 / (data.k - 1))]
    return flagging.for_class_mix(shares), shares


def test_a_class_mix_sets_the_mean_keeps_the_flags_and_is_saved(fitted, data, tmp_path):
    mixed, shares = deciding(fitted, data)
    mixed.save(tmp_path / "mixed")
    proba = (mixed := est_cert.load(tmp_path / "mixed")).predict_proba(data.new)
    weights = (shares / np.bincount(data.new_y))[data.new_y]
    np.testing.assert_allclose(weights @ proba, shares, atol=0.03)  # chance alone gives 0.01
    assert (mixed.predict(data.new) == proba.argmax(axis=1)).all() and fitted.class_mix_ is None
    np.testing.assert_allclose(mixed.predict_confidence(data.new), proba.max(axis=1))
    estimate = mixed.estimate_accuracy(seen_by(mixed, data.new))  # these rows have another mix
    assert estimate.low < mixed.score(data.new, data.new_y) < estimate.high
    flags = softmax(data.new, axis=1)[:, 1] >= mixed.operating_point_.threshold
    assert (mixed.predict_flag(data.new) == flags).all()


@pytest.mark.slow
def test_its_graph_gives_the_class_mix_and_the_flags(fitted, data):
    import keras

    rows, mixed = data.new[:500].astype("float32"), deciding(fitted, data)[0]
    outputs = GraphOutputs(keras, logits := keras.Input((data.k,)))
    model = keras.Model(logits, [*mixed.to_graph(outputs), mixed.flag_graph(outputs)])
    proba, confidence, flags = map(np.asarray, model(rows))
    np.testing.assert_allclose(proba, mixed.predict_proba(rows), atol=1e-4)
    np.testing.assert_allclose(confidence[:, 0], mixed.predict_confidence(rows), atol=1e-4)
    assert (flags[:, 0] == mixed.predict_flag(rows)).all()


def test_it_estimates_the_confusion_matrix(fitted, data):
    found = fitted.estimate_confusion(rows := seen_by(fitted, data.new))
    truth = confusion_matrix(data.new_y, fitted.predict(rows))
    np.testing.assert_allclose(found.sum(axis=0), truth.sum(axis=0))
    assert np.abs(found - truth).sum() < 0.12 * len(rows)
    assert found.trace() / len(rows) == pytest.approx(fitted.estimate_accuracy(rows).accuracy)


def test_a_subclass_is_not_saved_or_exported_as_its_parent(fitted, tmp_path):
    other = copy.copy(fitted)
    other.__class__ = type("Mine", (type(fitted),), {})
    with pytest.raises(ValueError, match="Mine can't be saved"):
        other.save(tmp_path / "mine.estcert")
    with pytest.raises(ValueError, match="Mine can't be exported"):
        other.to_graph(None)


def test_probabilities_give_the_result_of_their_logits(kind, fitted, data):
    other = fit(kind, data.logits, data.y, lambda logits: softmax(logits, axis=1))
    confidence = other.predict_confidence(softmax(data.new, axis=1))
    np.testing.assert_allclose(confidence, fitted.predict_confidence(data.new), atol=1e-6)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_sigmoid_output_keeps_its_shape(kind, shape):
    logits, y = overconfident(300, n_classes=2)
    margin = (logits[:, 1] - logits[:, 0]).reshape(shape) / 2
    calibrator = fit(kind, margin, y, expit)
    proba = calibrator.predict_proba(expit(margin))
    assert proba.shape == margin.shape
    assert ((proba.ravel() > 0.5) == calibrator.predict(expit(margin))).all()
    assert ((proba > 0.5) == (margin > 0)).all() or not calibrator.keeps_class


@pytest.mark.filterwarnings(
    "ignore:These data cannot determine", "ignore:.*(no held-out row|too few)"
)
def test_a_few_rows_that_are_all_right_leave_room_for_error(kind, data):
    calibrator = fit(kind, data.logits[:12], data.logits[:12].argmax(axis=1))
    assert calibrator.predict_confidence(data.new).max() < 1
    assert np.isfinite(negative_log_likelihood(data.new_y, calibrator.predict_proba(data.new)))


def test_misuse_is_explained(fitted, data):
    with pytest.raises(NotFittedError):
        clone(fitted).predict_proba(data.logits)
    with pytest.raises(ValueError, match=f"6 classes.*fitted on {data.k}"):
        fitted.predict_proba(np.tile(data.logits, 3)[:, :6])
    options = {"shifted": {("a", 1): data.logits}} if fitted.needs.corruptions else {}
    with pytest.raises(ValueError, match="from_logits=True"):
        clone(fitted).set_params(from_logits=False).fit(data.logits, data.y, **options)
