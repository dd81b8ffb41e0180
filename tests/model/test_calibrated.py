import random
import tracemalloc
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from sklearn.exceptions import NotFittedError

import est_cert
from est_cert import CalibratedModel, metrics
from est_cert._base.outputs import Outputs
from est_cert._keras._running import chunks
from est_cert.calibration import (
    CALIBRATORS,
    HistogramBinning,
    SurrogateCalibration,
    TemperatureScaling,
)
from est_cert.corruptions import corrupt
from est_cert.methods import MCDropout
from est_cert.model._fit_parts import FeatureSample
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


def test_a_default_fit_neither_piles_up_features_nor_saves_any(tmp_path):
    network = keras.Sequential(
        [keras.Input((32, 32)), layers.Flatten(), layers.Dense(3, "softmax")]
    )
    x = np.random.default_rng(0).normal(size=(12_000, 32, 32)).astype("float32")
    y = np.where(np.arange(12_000) % 7, network.predict_on_batch(x).argmax(axis=1), 0)
    images = tf.data.Dataset.from_tensor_slices((x, y)).batch(500)

    def peak(n_batches):
        tracemalloc.start()
        CalibratedModel(network).fit(images.take(n_batches)).save(tmp_path / "m.estcert")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_VALUES", 500 * 1024)
        assert peak(24) - peak(8) < 0.1 * 8000 * 1024 * 4
    with zipfile.ZipFile(tmp_path / "m.estcert") as archive:
        arrays = [np.load(archive.open(name)) for name in archive.namelist() if ".npy" in name]
    assert max(min(array.shape) for array in arrays if array.ndim == 2) <= 32


def test_the_sample_of_features_is_spread_over_the_pass_and_keeps_its_rows_numbers():
    sample, rows = FeatureSample(0.05, False), np.arange(9000.0)[:, None]
    for part in np.array_split(rows, 7):
        assert not sample(Outputs.read(part, True).with_features(part)).features
    assert sample.outputs.features[0][:, 0].tolist() == sample.rows.tolist()
    assert np.histogram(sample.rows, 3, (0, 9000))[0] == pytest.approx(2048 / 3, rel=0.1)


def without_features():
    images = keras.Input((8, 8, 1))
    return keras.Model(images, layers.Average()([trained_cnn()(images)] * 2))


@pytest.mark.parametrize("network", [trained_cnn, without_features])
def test_the_default_interval_holds_under_shift_and_stays_narrow_without(network):
    model = CalibratedModel(network()).fit(*CALIBRATION)
    assert (model.foreign_detector_ is None) == (network is without_features)
    for rows in (slice(None), slice(60)):
        alone = model.calibrator_.estimate_accuracy(model.scores(TEST.x[rows]))
        assert model.estimate_accuracy(TEST.x[rows]) == alone
    shifts = [corrupt(TEST.x, name, 4, seed=0) for name in ("fog", "rotation", "impulse_noise")]
    for x in (*shifts, TEST.x[:, ::-1], 255 - TEST.x):
        estimate = model.estimate_accuracy(x)
        assert estimate.low <= model.evaluate(x, TEST.y)["accuracy"] <= estimate.high
    labelled = model.estimate_accuracy(x, np.where(np.arange(449) < 150, TEST.y, -1))
    assert (
        labelled.low <= model.evaluate(x, TEST.y)["accuracy"] <= labelled.high < labelled.low + 0.2
    )


@pytest.mark.parametrize("move", [[0, 0, 9], "swap"], ids=["new features", "one answer"])
def test_a_shift_that_leaves_the_confidence_alone_widens_the_interval(move):
    network = keras.Sequential([keras.Input((3,)), layers.Dense(2, "softmax", use_bias=False)])
    network.set_weights([np.eye(3, 2)])
    y = np.arange(1000) % 2
    x = 2 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(1000, 3)) * [1, 1, 0.1]
    model = CalibratedModel(network, value_range=(-20, 20)).fit(x, y)
    new = np.c_[np.sort(x[:, :2]), x[:, 2]] if move == "swap" else x + move
    np.testing.assert_allclose(model.predict_confidence(new), model.predict_confidence(x), 1e-5)
    assert model.estimate_accuracy(new).low < 0.7 and model.estimate_accuracy(x).low > 0.85


def test_a_folder_and_text_labels_give_the_arrays_results(tmp_path, capsys):
    names, (x, y) = np.array(list("abcdefghij")), CALIBRATION
    for row, (image, name) in enumerate(zip(x, names[y])):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / name / f"{row}.png")
    expected = calibrated_cnn("temperature")
    for data in ([tmp_path], [x, names[y].tolist()]):
        model = CalibratedModel(trained_cnn()).fit(*data, verbose=0)
        assert model.evaluate(*data, verbose=0) == pytest.approx(expected.evaluate(x, y), abs=1e-4)
    assert not capsys.readouterr().err
    answers = model.predict_all(tmp_path, 0.95, verbose=1)
    assert "Predicting" in capsys.readouterr().err
    x = x[[int(file[2:-4]) for file in answers["file"]]]
    assert (answers["name"] == names[trained_cnn().predict_on_batch(x).argmax(axis=1)]).all()
    np.testing.assert_allclose(answers["confidence"], model.predict_confidence(x), atol=1e-5)
    assert (answers["set"] == model.predict_set(x, 0.95)).mean() > 0.999
    assert (answers["foreign"] == model.is_foreign(x)).all()
    assert f"10 classes, {len(y)} images, temperature" in repr(model)
    assert {"CalibratedModel", "monitor", "metrics"} <= set(dir(est_cert))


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
