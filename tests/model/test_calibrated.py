import random
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn.exceptions import NotFittedError

from est_cert import CalibratedModel, metrics
from est_cert._keras import chunks
from est_cert.calibration import (
    CALIBRATORS,
    HistogramBinning,
    SurrogateCalibration,
    TemperatureScaling,
)
from est_cert.corruptions import corrupt
from est_cert.methods import MCDropout
from tests.support import calibrated_cnn, digits, labels_for, small_cnn, state_of, trained_cnn

CALIBRATION, TEST = digits().calibration, digits().test


@pytest.mark.portable
def test_calibrating_twice_gives_the_same_result_and_changes_nothing(tmp_path):
    model = trained_cnn()
    before = state_of(model), model.to_json(), random.getstate()
    first, second = (CalibratedModel(model).fit(*CALIBRATION) for _ in range(2))
    assert first.calibrator_.temperature_ == second.calibrator_.temperature_
    assert (state_of(model), model.to_json(), random.getstate()) == before
    reference = TemperatureScaling().fit(model.predict(CALIBRATION.x, verbose=0), CALIBRATION.y)
    assert first.calibrator_.temperature_ == pytest.approx(reference.temperature_, rel=1e-4)


@pytest.mark.portable
@pytest.mark.parametrize("method", CALIBRATORS)
def test_every_method_evaluates_its_own_class_and_confidence(method):
    calibrated, y = calibrated_cnn(method), labels_for(method, TEST.y)
    proba, plain = calibrated.predict(TEST.x), calibrated.model.predict(TEST.x, verbose=0)
    assert (proba.shape, proba.dtype) == (plain.shape, plain.dtype)
    top, plain_top = (p.argmax(axis=1) if p.shape[1] > 1 else p[:, 0] > 0.5 for p in (proba, plain))
    assert (top == calibrated.calibrator_.predict(calibrated.observe(TEST.x))).all()
    assert (top == plain_top).all() or not CALIBRATORS[method].keeps_class
    events = (y, proba) if method == "platt" else (top == y, calibrated.predict_confidence(TEST.x))
    summary = calibrated.evaluate(TEST.x, y)
    assert summary.keys() == metrics.summarize(y, proba).keys()
    assert summary["accuracy"] == pytest.approx(np.mean(top == y))
    assert summary["ece"] == pytest.approx(metrics.expected_calibration_error(*events), abs=1e-6)
    estimate = calibrated.estimate_accuracy(TEST.x)
    assert estimate.low < summary["accuracy"] < estimate.high


@pytest.mark.parametrize("sampled", [False, True])
def test_a_reshuffling_data_set_gives_the_arrays_result(sampled, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 64 * 100)
    model = MCDropout(trained_cnn(), n_samples=2, seed=0) if sampled else trained_cnn()
    shuffling = tf.data.Dataset.from_tensor_slices((CALIBRATION.x, np.eye(10)[CALIBRATION.y]))
    shuffling = shuffling.shuffle(400, reshuffle_each_iteration=True).batch(32)
    from_arrays, from_set = (
        CalibratedModel(model, method="surrogate", corruption="rotation").fit(*data)
        for data in (CALIBRATION, [shuffling])
    )
    np.testing.assert_allclose(
        from_set.calibrator_.accuracies_, from_arrays.calibrator_.accuracies_
    )
    assert from_set.evaluate(shuffling)["nll"] == pytest.approx(
        from_arrays.evaluate(*CALIBRATION)["nll"]
    )


def test_images_stream_and_are_never_all_held(monkeypatch):
    class Stream(keras.utils.PyDataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            rng = np.random.default_rng(index)
            return rng.integers(256, size=(32, 48, 48, 3), dtype=np.uint8), rng.integers(3, size=32)

    monkeypatch.setattr(chunks, "CHUNK_VALUES", 2**18)
    pooling = [layers.GlobalAveragePooling2D(), layers.Softmax()]
    model = keras.Sequential([keras.Input((48, 48, 3)), *pooling])
    calibrated = CalibratedModel(model, method="surrogate", severities=[5])
    tracemalloc.start()
    calibrated.fit(Stream())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert calibrated.calibrator_.n_rows_ == 60 * 32
    assert peak < 0.4 * (60 * 32 * 48 * 48 * 3)


def test_the_surrogate_fit_equals_the_array_class():
    model = trained_cnn()
    wrapped = CalibratedModel(model, method=SurrogateCalibration(top_k=3), corruption="rotation")
    wrapped.fit(*CALIBRATION)

    def outputs(x, severity=0):
        return model.predict_on_batch(corrupt(x, "rotation", severity))

    shifted = {("rotation", s): outputs(CALIBRATION.x, s) for s in range(1, 6)}
    plain = SurrogateCalibration(top_k=3).fit(
        outputs(CALIBRATION.x), CALIBRATION.y, shifted=shifted
    )
    turned = corrupt(TEST.x, "rotation", 2)
    adapted = wrapped.adapted_to(turned)
    assert adapted.calibrator_.chosen_set_ == plain.adapted_to(outputs(turned)).chosen_set_
    assert wrapped.calibrator_.chosen_set_ is None
    for name in ("predict_confidence", "predict_top_k_confidence"):
        ours, theirs = getattr(wrapped, name)(turned), getattr(plain, name)(outputs(turned))
        assert np.mean(np.abs(ours - theirs) < 1e-4) > 0.99


@pytest.mark.parametrize("sampled", [False, True])
def test_corruptions_come_before_preprocessing(sampled):
    inner = keras.Sequential(
        [keras.Input((8, 8, 1)), layers.Rescaling(127.5, 127.5), trained_cnn()]
    )
    models = [MCDropout(m, n_samples=2, seed=0) if sampled else m for m in (inner, trained_cnn())]
    options = {"method": "surrogate", "corruption": "impulse_noise"}
    standardised = CalibratedModel(models[0], preprocess=layers.Rescaling(1 / 127.5, -1), **options)
    raw = CalibratedModel(models[1], **options)
    means = [model.fit(*CALIBRATION).calibrator_.mean_confidences_ for model in (standardised, raw)]
    np.testing.assert_allclose(*means, atol=1e-5)


def test_even_severities_lower_accuracy_in_even_steps():
    even = CalibratedModel(
        trained_cnn(), method="surrogate", corruption="rotation", severities="even"
    )
    even, plain = even.fit(*CALIBRATION), calibrated_cnn("surrogate")
    even_steps, plain_steps = (-np.diff(model.calibrator_.accuracies_) for model in (even, plain))
    assert even_steps.std() < 0.25 * even_steps.mean() < plain_steps.std()


def test_a_harmless_corruption_of_ones_own_gets_a_warning():
    def nothing(images, severity):
        return images

    with pytest.warns(UserWarning, match=r"\(nothing\) barely lowers accuracy"):
        CalibratedModel(trained_cnn(), method="surrogate", corruption=nothing).fit(*CALIBRATION)


def test_a_given_calibrator_is_cloned():
    method = HistogramBinning(n_bins=3)
    calibrated = CalibratedModel(trained_cnn(), method=method).fit(*CALIBRATION)
    assert len(calibrated.calibrator_.histogram_.accuracy) == 3
    assert vars(method) == {"n_bins": 3, "from_logits": False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "temprature"}, "Did you mean 'temperature'"),
        ({"method": "surrogate"}, r"value_range=\(0, 255\)"),
        ({"method": "surrogate", "corruption": "fogg"}, "Did you mean 'fog'"),
        ({"method": "surrogate", "severities": [7]}, "severity"),
        ({"corruption": "fog"}, "apply only to"),
        ({"from_logits": True}, "ends in a softmax"),
        ({"class_names": ["a", "b"]}, "2 class names"),
        ({"value_range": (1, 0)}, "low < high"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        CalibratedModel(trained_cnn(), **options).fit(TEST.x[:20].astype("float32"), TEST.y[:20])


def test_wrong_uses_are_explained():
    with pytest.raises(NotFittedError, match="fit"):
        CalibratedModel(trained_cnn()).predict(TEST.x)
    with pytest.raises(ValueError, match="can't adapt"):
        CalibratedModel(trained_cnn()).fit(*CALIBRATION).adapted_to(TEST.x)
    with pytest.raises(ValueError, match="from_logits=True"):
        CalibratedModel(small_cnn(activation=None)).fit(*CALIBRATION)
    with pytest.raises(ValueError, match="not built"):
        CalibratedModel(keras.Sequential([layers.Dense(2)]))
