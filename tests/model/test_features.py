"""What `CalibratedModel` does with features: adapting, witnesses, sets and foreign images."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import est_cert
from est_cert import CalibratedModel
from est_cert._keras._graph.views import feature_view_of
from est_cert.calibration import ConformalSets, FeatureAwareCalibration
from est_cert.corruptions import corrupt
from est_cert.methods import DeepEnsemble
from tests.support import calibrated_cnn, digits, trained_cnn

FOGGY = corrupt(digits().test.x, "fog", 4, seed=0)


def pixels_as_witness():
    return keras.Sequential([keras.Input((8, 8, 1)), layers.Flatten()])


def penultimate(x):
    for layer in trained_cnn().layers[:-1]:
        x = layer(keras.ops.cast(x, "float32"), training=False)
    return np.asarray(x)


@pytest.fixture(scope="module")
def witnessed():
    model = CalibratedModel(trained_cnn(), method="feature_aware", witness=pixels_as_witness())
    return model.fit(*digits().calibration)


@pytest.mark.portable
def test_it_equals_the_calibrator_on_features_read_by_hand(witnessed):
    def by_hand(x):
        return {"scores": witnessed.scores(x), "features": [penultimate(x), x.reshape(len(x), -1)]}

    (x, y), some = digits().calibration, np.where(np.arange(449) < 50, digits().test.y, -1)
    fitted = FeatureAwareCalibration(from_logits=True).fit(y=y, **by_hand(x))
    expected = fitted.adapted_to(y=some, **by_hand(FOGGY))
    adapted = witnessed.adapted_to(FOGGY, some)
    assert adapted.calibrator_.is_shifted_
    np.testing.assert_allclose(
        adapted.predict_confidence(FOGGY), expected.predict_confidence(**by_hand(FOGGY)), atol=2e-3
    )
    assert witnessed.estimate_accuracy(FOGGY, some).low < np.mean(
        adapted.predict(FOGGY).argmax(axis=1) == digits().test.y
    )


@pytest.mark.parametrize(
    ("format", "name"), [("keras", "m.keras"), ("litert", "m.tflite"), ("onnx", "m.onnx")]
)
def test_an_adapted_model_is_saved_and_exported_with_its_witness(witnessed, format, name, tmp_path):
    adapted = witnessed.adapted_to(FOGGY)
    adapted.export(tmp_path / name, format, with_confidence=True)  # which compares with predict
    if format == "keras":
        wanted = adapted.predict_confidence(FOGGY)
        exported = keras.saving.load_model(tmp_path / name)(FOGGY)[1]
        np.testing.assert_allclose(exported, wanted, atol=1e-3)
        adapted.save(tmp_path / "m.estcert")
        loaded = est_cert.load(tmp_path / "m.estcert")
        np.testing.assert_array_equal(loaded.predict_confidence(FOGGY), wanted)
        np.testing.assert_array_equal(loaded.predict_set(FOGGY), adapted.predict_set(FOGGY))
        np.testing.assert_array_equal(loaded.is_foreign(FOGGY), adapted.is_foreign(FOGGY))


@pytest.mark.filterwarnings("ignore:Some members have identical", "ignore:These images have")
def test_an_ensemble_and_corruptions_combine_with_it():
    ensemble, (x, y) = DeepEnsemble([trained_cnn()] * 2), digits().test
    turned = corrupt(x, "rotation", 4, seed=0)
    model = CalibratedModel(ensemble, method="feature_aware", corruption="rotation")
    adapted = model.fit(*digits().calibration).adapted_to(turned)
    exported = adapted.to_keras(with_confidence=True)(turned)[1]
    np.testing.assert_allclose(exported, adapted.predict_confidence(turned), atol=1e-3)
    assert adapted.evaluate(turned, y)["ece"] < 0.5 * model.evaluate(turned, y)["ece"]


def test_sets_come_from_scores_that_no_fit_has_touched():
    x, y = digits().calibration
    model = CalibratedModel(trained_cnn(), method="vector").fit(x, y)
    expected = ConformalSets(from_logits=True).fit(model.scores(x), y)
    found = model.predict_set(digits().test.x, 0.95)
    np.testing.assert_array_equal(found, expected.predict_set(model.scores(digits().test.x), 0.95))
    assert found[np.arange(449), digits().test.y].mean() == pytest.approx(0.95, abs=0.04)


def test_the_class_that_a_calibrator_changes_is_the_one_given():
    favour = layers.Rescaling(1, [4.0] + [0.0] * 9)  # of class 0, which vector scaling takes back
    biased = keras.Sequential(
        [keras.Input((8, 8, 1)), trained_cnn(), layers.Activation(keras.ops.log), favour]
    )
    model = CalibratedModel(biased, method="vector", from_logits=True).fit(*digits().calibration)
    classes = model.predict(FOGGY).argmax(axis=1)
    assert (classes != model.scores(FOGGY).argmax(axis=1)).any()
    np.testing.assert_array_equal(classes, model.calibrator_.predict(model.scores(FOGGY)))


def test_noise_is_foreign_and_the_features_are_not_kept():
    model = calibrated_cnn("temperature")
    noise = np.random.default_rng(0).integers(256, size=(50, 8, 8, 1))
    assert model.is_foreign(noise).mean() > 0.9 and model.is_foreign(digits().test.x).mean() < 0.1
    assert not model.observe(noise).features


def test_a_flattened_map_is_folded():
    network = keras.Sequential([keras.Input((70, 70, 1)), layers.Flatten(), layers.Dense(2)])
    x = np.random.default_rng(0).random((3, 70, 70, 1), "float32")
    features = np.asarray(feature_view_of(network).network(x))[:, 2:]
    np.testing.assert_allclose(features, x.reshape(3, 2, 2450).sum(axis=1), rtol=1e-6)


def test_what_cannot_work_says_why(witnessed):
    x, y = digits().calibration
    weighted = CalibratedModel(trained_cnn()).fit(x, y, sample_weight=1 + y)
    images = keras.Input((8, 8, 1))
    branched = keras.Model(images, layers.Average()([trained_cnn()(images)] * 2))
    for call, words in [
        (lambda: weighted.predict_set(x), "images had weights"),
        (lambda: weighted.is_foreign(x), "images had weights"),
        (lambda: witnessed.adapted_to(tf.data.Dataset.from_tensors(x), y), "may reshuffle"),
        (lambda: CalibratedModel(branched, method="feature_aware").fit(x, y), "Give it a witness"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
