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
from est_cert._base.arguments import FLAGS
from est_cert._keras._graph.layers import allows_xla
from est_cert._keras._graph.views import checked_witness, feature_view_of
from est_cert._keras._loading.keras_files import load_keras_model, save_and_reopen
from est_cert.model import UserJob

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
    est_cert.CalibratedModel(loaded).fit(X, Y).save(tmp_path / "m.estcert")
    logits = est_cert.load(tmp_path / "m.estcert").scores(X)
    np.testing.assert_allclose(keras.ops.softmax(logits), expected, atol=2e-6)


def keras_2_branches(images):
    """Every kind of layer that classifiers have, as Keras 2 builds it."""
    k, rows = tf_keras.layers, tf_keras.layers.Reshape((8, 24))(images)
    names = "elu gelu hard_sigmoid leaky_relu mish relu6 selu sigmoid softplus softsign swish tanh"
    shared = k.Dense(3)
    on_images = [
        *map(k.Activation, names.split()),
        *(k.LeakyReLU(), k.PReLU(shared_axes=[1, 2]), k.ReLU(3, 0.1), k.ThresholdedReLU(0.5)),
        k.Conv2D(3, 3, groups=3, dilation_rate=2, activation="hard_sigmoid"),
        k.DepthwiseConv2D(3, depth_multiplier=2, activation="hard_sigmoid"),
        k.TimeDistributed(k.Dense(2, "hard_sigmoid")),
        *(k.SeparableConv2D(2, 3, 2, "same"), k.Conv2DTranspose(2, 3, 2, "same")),
        *(k.BatchNormalization(), k.LayerNormalization(), k.GroupNormalization(3)),
        *(k.AveragePooling2D(3, 2, "same"), k.MaxPooling2D(3, 2, "same")),
        *(k.UpSampling2D(interpolation="bilinear"), k.ZeroPadding2D(((0, 1), (2, 0)))),
        *(k.Resizing(5, 7, crop_to_aspect_ratio=True), k.CenterCrop(5, 3), k.CenterCrop(9, 5)),
        *(k.RandomFlip(), k.RandomRotation(0.1), k.RandomZoom(0.1), k.RandomTranslation(0.1, 0.1)),
        *(k.RandomContrast(0.1), k.RandomBrightness(0.1), k.RandomCrop(5, 4), k.RandomHeight(0.1)),
        *(k.SpatialDropout2D(0.1), k.GaussianNoise(0.1)),
        lambda x: shared(k.ReLU()(shared(x * 2))),
    ]
    return [
        *(step(images) for step in on_images),
        k.MultiHeadAttention(2, 3)(rows, rows),
        k.LSTM(3, recurrent_activation="hard_sigmoid")(rows),
    ]


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_each_layer_of_a_keras_2_file_predicts_as_in_keras_2(name, tmp_path):
    images, rng, x = tf_keras.Input((8, 8, 3)), np.random.default_rng(0), X[:2] / 40 - 3
    model = tf_keras.Model(images, keras_2_branches(images))
    model.set_weights([rng.uniform(0.02, 0.2, w.shape) for w in model.get_weights()])
    model.save(tmp_path / name)
    loaded = save_and_reopen(load_keras_model(tmp_path / name), tmp_path / "again.keras")
    outputs = zip(
        model.output_names, loaded(x, training=False), model(x, training=False), strict=True
    )
    for layer, found, expected in outputs:
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=layer)


def test_a_changed_meaning_is_mended_also_where_keras_3_would_open_the_file(tmp_path):
    steps = [tf_keras.Input((8, 8, 3)), tf_keras.layers.Activation("hard_sigmoid")]
    tf_keras.Sequential(steps).save(tmp_path / "old.h5")
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Activation("hard_sigmoid")]).save(
        tmp_path / "new.h5"
    )
    for name, slope in (("old.h5", 1 / 5), ("new.h5", 1 / 6)):
        found = load_keras_model(tmp_path / name)(X / 255)
        np.testing.assert_allclose(found, 0.5 + slope * X / 255, atol=1e-6)


class Gain(keras.layers.Layer):
    def __init__(self, gain=1.0, **options):
        super().__init__(**options)
        self._factors = [gain]

    def call(self, x):
        return x * self._factors[0]

    def get_config(self):
        return {"name": self.name}


class Forgetful(keras.layers.Dense):
    def load_own_variables(self, store):
        pass


def test_a_layer_that_would_come_back_otherwise_is_not_saved(tmp_path):
    save_and_reopen(around(keras, Gain()), tmp_path / "m.keras")
    for layer, message in ((Gain(0.9), "which lost gain"), (Forgetful(3), "other weights")):
        with pytest.raises(ValueError, match=f"can't be saved.*{message}"):
            save_and_reopen(around(keras, layer), tmp_path / "m.keras")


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
