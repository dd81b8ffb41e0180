"""Exports of awkward models, and classifiers that come as SavedModel, ONNX or LiteRT files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import est_cert
from est_cert import CalibratedModel
from est_cert._keras.portable import portable
from est_cert._keras.seeding import seeded
from est_cert.model import UserJob, _exports
from tests.runtimes import FILE_NAMES, run_export

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIXELS = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
X = PIXELS.astype("float32")


def network(activation="softmax", n_outputs=3, dtype="float32", first=()):
    with seeded(0):
        return keras.Sequential(
            [
                keras.Input((8, 8, 3)),
                *first,
                layers.Rescaling(1 / 64, -2, dtype=dtype),
                layers.Conv2D(4, 3, activation="gelu", dtype=dtype),
                layers.BatchNormalization(dtype=dtype),
                layers.Flatten(dtype=dtype),
                layers.Dropout(0.1, dtype=dtype),
                layers.Dense(n_outputs, activation, dtype=dtype),
            ]
        )


def labels_for(model):
    scores = np.asarray(model(X), np.float32)
    y = scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0.5).astype(int)
    y[::5] = y[::5] == 0
    return y


HEADS = [("softmax", 3, "mixed_float16"), ("sigmoid", 1, "mixed_bfloat16"), (None, 3, "float32")]


@pytest.mark.parametrize("format", FILE_NAMES)
@pytest.mark.parametrize(("activation", "n_outputs", "dtype"), HEADS)
def test_an_export_has_named_outputs_and_classes(activation, n_outputs, dtype, format, tmp_path):
    inner = network(activation, n_outputs, dtype, [layers.Resizing(6, 10, "bicubic")])
    names = ["caf\u00e9", "two\nlines", "=3"][: max(2, n_outputs)]
    model = CalibratedModel(inner, from_logits=not activation, class_names=names)
    model.fit(X, labels_for(inner)).export(path := tmp_path / FILE_NAMES[format], format, True)
    expected = {"probabilities": model.predict(X), "confidence": model.predict_confidence(X)}
    tolerance = 1e-4 if dtype == "float32" else 0.03
    for size in (1, 60):
        outputs, classes = run_export(path, format, X[:size])
        assert (classes, set(outputs)) == (names, set(expected))
        for name, wanted in expected.items():
            assert outputs[name].shape == wanted[:size].shape
            np.testing.assert_allclose(outputs[name], wanted[:size], atol=tolerance)
    assert inner.layers[-1].dtype_policy.name == dtype


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "lanczos3", "crop_to_aspect_ratio": True},
        {"antialias": True, "pad_to_aspect_ratio": True},
    ],
)
def test_matrices_resize_as_the_layer_does(options):
    resizing = layers.Resizing(5, 11, **options)
    assert portable(resizing) is not resizing
    np.testing.assert_allclose(portable(resizing)(X[:, 1:]), resizing(X[:, 1:]), atol=1e-3)


def test_an_export_that_disagrees_is_not_kept(tmp_path, monkeypatch):
    def write_wrongly(model, path, names):
        path.write_text("")
        return lambda images: {"probabilities": np.asarray(model(images[[0] * len(images)]))}

    monkeypatch.setitem(_exports._WRITERS, "litert", write_wrongly)
    with pytest.raises(ValueError, match="to LiteRT: in batches of 7.*away from predict"):
        CalibratedModel(network()).fit(X, labels_for(network())).export(
            tmp_path / "m.tflite", "litert"
        )
    assert not list(tmp_path.iterdir())


def write_quantized(model, path):
    model.export(folder := str(path.with_name("source")), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([X[row : row + 1]] for row in range(len(X)))
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())


def write_channels_first(model, path):
    images = keras.Input(batch_shape=(7, 3, 8, 8))
    turned = keras.Model(images, model(layers.Permute((2, 3, 1))(images)))
    turned(np.zeros((7, 3, 8, 8), "float32"))
    turned.export(str(path), "onnx", input_signature=[tf.TensorSpec((7, 3, 8, 8))], verbose=False)


@pytest.mark.parametrize(
    ("name", "write", "activation", "tolerance"),
    [
        ("m", lambda model, path: model.export(str(path), verbose=False), None, 1e-4),
        ("m.onnx", write_channels_first, None, 1e-4),
        ("m.tflite", write_quantized, "softmax", 0.05),
    ],
)
def test_a_file_of_another_runtime_is_calibrated(name, write, activation, tolerance, tmp_path):
    with seeded(0):
        steps = [layers.Rescaling(1 / 128, -1), layers.Flatten(), layers.Dropout(0.1)]
        inner = keras.Sequential([keras.Input((8, 8, 3)), *steps, layers.Dense(3, activation)])
    write(inner, tmp_path / name)
    y, options = labels_for(inner), {"from_logits": not activation}
    with pytest.warns(UserWarning, match="doesn't show its pixel scale"):
        job = UserJob.open(tmp_path / name, (PIXELS, y), **options)
    CalibratedModel(job.model, **options).fit(PIXELS, y).save(tmp_path / "m.estcert")
    (tmp_path / name).rename(tmp_path / "gone")
    loaded, expected = est_cert.load(tmp_path / "m.estcert"), CalibratedModel(inner, **options)
    np.testing.assert_allclose(loaded.predict(X), expected.fit(X, y).predict(X), atol=tolerance)
    with pytest.raises(ValueError, match="can't be exported: it came as"):
        loaded.export(tmp_path / "out.keras")


def test_a_saved_model_that_reads_files_is_refused(tmp_path):
    (tmp_path / "gain").write_text("2")
    module = tf.Module()
    module.serve = tf.function(
        lambda x: x[:, 0, 0] * tf.strings.to_number(tf.io.read_file(str(tmp_path / "gain"))),
        input_signature=[tf.TensorSpec((None, 8, 8, 3))],
    )
    tf.saved_model.save(module, str(tmp_path / "m"), module.serve)
    with pytest.raises(ValueError, match="ReadFile"):
        UserJob.open(tmp_path / "m", (PIXELS, np.arange(60) % 3))


def test_save_refuses_a_saved_model_inside_a_layer(tmp_path):
    network().export(folder := str(tmp_path / "m"), verbose=False)
    images = keras.Input((8, 8, 3))
    model = CalibratedModel(keras.Model(images, layers.TFSMLayer(folder)(images)))
    with pytest.raises(ValueError, match="can't be saved.*SavedModel's own folder"):
        model.fit(X, labels_for(network())).save(tmp_path / "m.estcert")
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
