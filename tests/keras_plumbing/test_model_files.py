"""Model files as people have them. The Keras 2 ones are written by Keras 2 itself."""

import shutil
import zipfile
from collections import defaultdict

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER

import est_cert
from est_cert._base.options import FLAGS
from est_cert._keras.features import checked_witness, feature_view_of
from est_cert._keras.graph import allows_xla
from est_cert._keras.model_files import load_keras_model
from est_cert.model import UserJob
from est_cert.model._user._own_preprocessing import doubt_about_raw_pixels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.random.default_rng(0).uniform(0, 255, (30, 8, 8, 3)).astype("float32")
Y = np.arange(30) % 3


def trunk(k):
    images = k.Input((8, 8, 3))
    x = k.layers.Normalization()(k.layers.Rescaling(1 / 16)(images))
    x = k.layers.BatchNormalization(trainable=False)(k.layers.DepthwiseConv2D(3, padding="same")(x))
    x = k.layers.Add()([k.layers.SeparableConv2D(3, 1)(x), x])
    return k.Model(images, k.layers.BatchNormalization()(x))


def teachable_machine(k):
    features = k.Sequential([trunk(k), k.layers.GlobalAveragePooling2D()])
    head = k.Sequential([k.layers.Dense(5, "relu", input_shape=(3,)), k.layers.Dense(3, "softmax")])
    return k.Sequential([features, head])


def around(k, preprocess):
    images = k.Input((8, 8, 3))
    x = k.layers.GlobalAveragePooling2D()(trunk(k)(preprocess(images), training=False))
    return k.Model(images, k.layers.Dense(3, "softmax")(x))


def tf_activations(k):
    dense = [
        k.layers.Dense(3, f) for f in (tf.nn.leaky_relu, tf.nn.silu, tf.nn.relu, tf.nn.softmax)
    ]
    return k.Sequential([k.Input((8, 8, 3)), k.layers.GlobalAveragePooling2D(), *dense])


MODELS = {
    "teachable machine": teachable_machine,
    "signed": lambda k: around(k, k.applications.mobilenet_v2.preprocess_input),
    "caffe": lambda k: around(k, k.applications.resnet50.preprocess_input),
    "imagenet": lambda k: around(k, k.applications.densenet.preprocess_input),
    "lambda": lambda k: around(k, k.layers.Lambda(k.applications.vgg16.preprocess_input)),
    "tf.nn": tf_activations,
}
FILES = [
    *((tf_keras, case, "m.h5") for case in MODELS),
    *((keras, case, "m.h5") for case in ("signed", "caffe", "imagenet", "tf.nn")),
    (keras, "tf.nn", "m.keras"),
]


@pytest.mark.parametrize(("k", "case", "name"), FILES, ids=lambda v: getattr(v, "__name__", v))
def test_a_file_gives_its_makers_outputs_also_once_calibrated(k, case, name, tmp_path):
    model, rng = MODELS[case](k), np.random.default_rng(0)
    model.set_weights(
        [rng.uniform(0.05, 0.3, w.shape).astype(w.dtype) for w in model.get_weights()]
    )
    for layer in model._flatten_layers():
        if isinstance(layer, k.layers.Normalization):
            layer.finalize_state()
    model.save(tmp_path / name)
    loaded, expected = load_keras_model(tmp_path / name), np.asarray(model(X.copy()))
    assert expected.std(axis=0).min() > 2e-5
    np.testing.assert_allclose(loaded(X), expected, atol=2e-6)
    assert (doubt_about_raw_pixels(loaded) is None) == (case != "tf.nn")
    est_cert.CalibratedModel(loaded).fit(X, Y).save(tmp_path / "m.estcert")
    logits = est_cert.load(tmp_path / "m.estcert").scores(X)
    np.testing.assert_allclose(keras.ops.softmax(logits), expected, atol=2e-6)


def test_a_keras_2_file_named_keras_is_not_called_damaged(tmp_path):
    (model := tf_activations(tf_keras)).save(tmp_path / "m.h5")
    job = UserJob.open(shutil.move(tmp_path / "m.h5", tmp_path / "m.keras"), (X.astype("uint8"), Y))
    np.testing.assert_allclose(job.model(X), model(X), atol=1e-5)


def test_python_code_in_an_old_file_is_not_run(tmp_path):
    around(tf_keras, tf_keras.layers.Lambda(lambda x: x / 2)).save(tmp_path / "m.h5")
    with pytest.raises(ValueError, match="m.h5 holds Python code"):
        load_keras_model(tmp_path / "m.h5")


class Halving(keras.layers.Layer):
    def call(self, x):
        return x / 2


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_layer_of_ones_own_needs_a_scope_and_the_error_says_so(name, tmp_path):
    (model := around(keras, Halving())).save(path := tmp_path / name)
    with pytest.raises(ValueError, match="code of your own.*Halving.*custom_object_scope"):
        load_keras_model(path)
    token = FLAGS.set({("import_modules", None): "--import"})
    with pytest.raises(ValueError, match="with --import"):
        load_keras_model(path)
    FLAGS.reset(token)
    with keras.saving.custom_object_scope({"Halving": Halving}):
        np.testing.assert_allclose(load_keras_model(path)(X), model(X), atol=1e-6)


def test_jit_compile_false_survives_both_kinds_of_file(tmp_path):
    model = tf_activations(keras)
    assert allows_xla(model)
    model.compile(jit_compile=False)
    model.save(tmp_path / "m.keras")
    est_cert.CalibratedModel(load_keras_model(tmp_path / "m.keras")).fit(X, Y).save(tmp_path / "m")
    assert not allows_xla(est_cert.load(tmp_path / "m").model)


def test_other_kinds_of_file_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "converted_keras.zip", "w") as archive:
        archive.writestr("keras_model.h5", "")
    shutil.copy(tmp_path / "converted_keras.zip", tmp_path / "net.pt")
    for name in ("m.onnx", "m.tflite"):
        (tmp_path / name).write_text("no model")
    for name, message in {
        "converted_keras.zip": "Unpack it",
        "net.pt": "PyTorch.*ONNX",
        "m.onnx": "m.onnx can't be run as ONNX",
        "m.tflite": "m.tflite can't be run as LiteRT",
        ".": "without saved_model.pb",
    }.items():
        with pytest.raises((ValueError, IsADirectoryError), match=message):
            UserJob.open(tmp_path / name, (X.astype("uint8"), Y))


def test_added_steps_do_not_clash_with_the_names_in_a_loaded_model(monkeypatch):
    def start_afresh():  # as a new process does
        monkeypatch.setattr(GLOBAL_STATE_TRACKER, "object_name_uids", defaultdict(int), False)

    start_afresh()
    images = keras.Input((8, 8, 3))
    maps = keras.layers.Identity()(keras.ops.mean(keras.ops.cast(images, "float32"), axis=1))
    witness, flat = keras.Model(images, maps), keras.layers.Flatten()(maps)
    model = keras.Model(images, keras.layers.Dense(3)(flat))
    start_afresh()
    rows = feature_view_of(model).network(X)
    np.testing.assert_allclose(rows, np.c_[model(X), X.mean(axis=1).reshape(30, -1)], atol=1e-3)
    start_afresh()
    np.testing.assert_allclose(checked_witness(witness)(X), X.mean(axis=(1, 2)), atol=1e-3)
