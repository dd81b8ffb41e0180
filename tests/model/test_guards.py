"""Models and images that would give a wrong number in silence."""

import itertools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import est_cert
from est_cert import CalibratedModel
from est_cert._base.pixels import is_another_scale
from est_cert._keras.seeding import seeded
from est_cert.corruptions import corrupt
from est_cert.methods import DeepEnsemble, MCDropout
from tests.support import digits, trained_cnn

X, Y = digits().calibration
FLOATS = X.astype("float32")


def ending_in(step):
    with seeded(0):
        images = keras.Input((8, 8, 1))
        return keras.Model(images, step(layers.Flatten()(images) / 64))


class Task(keras.Model):
    """As KerasHub's: the preprocessor runs in predict, and not in the graph."""

    def __init__(self, preprocessor):
        super().__init__(images := keras.Input((8, 8, 1)), trained_cnn()(images))
        self.preprocessor = preprocessor

    def preprocess_samples(self, x):
        return self.preprocessor(x)

    def predict(self, x, **options):
        return super().predict(self.preprocess_samples(x), **options)


def test_a_tasks_preprocessor_is_applied_saved_and_exported(tmp_path):
    task, inverted = Task(layers.Rescaling(-1, 255)), 255 - FLOATS
    CalibratedModel(task).fit(inverted, Y).save(tmp_path / "m.estcert")
    loaded = est_cert.load(tmp_path / "m.estcert")
    expected = CalibratedModel(trained_cnn()).fit(X, Y).predict(X)
    np.testing.assert_allclose(loaded.predict(inverted), expected, atol=1e-5)
    np.testing.assert_allclose(loaded.to_keras()(inverted), expected, atol=1e-5)


def test_any_other_step_in_a_models_own_predict_is_refused():
    task = Task(None)
    task.preprocess_samples = lambda x: 255 - x
    with pytest.raises(ValueError, match=r"own predict\(\) gives other outputs"):
        CalibratedModel(task).fit(X, Y)


class AlwaysTraining(keras.layers.Wrapper):
    def call(self, x):
        return self.layer(x, training=True)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [(layers.Dropout(0.5), "Dropout"), (layers.BatchNormalization(), "Batch norm")],
)
def test_a_layer_left_in_training_mode_is_refused(layer, cause):
    model = ending_in(lambda x: layers.Dense(10, "softmax")(AlwaysTraining(layer)(x)))
    with pytest.raises(ValueError, match=f"{cause}.*training=True"):
        CalibratedModel(model).fit(X, Y)


SIGMOIDS = {
    "dense": lambda x: layers.Dense(10, "sigmoid")(x),
    "tf.nn": lambda x: layers.Dense(10, tf.nn.sigmoid)(x),
    "hidden": lambda x: ops.concatenate([layers.Dense(5, "sigmoid")(x) for _ in "ab"], axis=1),
}


@pytest.mark.parametrize("head", SIGMOIDS)
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: DeepEnsemble([model])])
def test_several_sigmoids_are_named_and_never_sent_to_logits(head, wrap):
    with pytest.raises(ValueError, match="sigmoid.*multi-label") as caught:
        CalibratedModel(wrap(ending_in(SIGMOIDS[head]))).fit(X, Y)
    assert "from_logits" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:Accuracy is")
def test_probabilities_passed_as_logits():
    hidden_softmax = ending_in(lambda x: layers.Dense(10, "softmax")(x) * 1.0)
    with pytest.raises(ValueError, match="so they are probabilities"):
        CalibratedModel(hidden_softmax, from_logits=True).fit(X, Y)
    with pytest.raises(ValueError, match="so they are probabilities"):
        DeepEnsemble([trained_cnn()], from_logits=True).predict(X)
    with pytest.raises(ValueError, match="so they are a sigmoid's probabilities"):
        CalibratedModel(ending_in(SIGMOIDS["hidden"]), from_logits=True).fit(X, Y)


def test_wrong_scales_and_labels_are_refused_and_right_ones_pass():
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = CalibratedModel(trained_cnn()).fit(X, Y)
        for images in (FLOATS, X[:1], X // 10, X // 99, 0 * X, corrupt(X, "contrast", 5)):
            model.predict(images)
    for images in (X / 255, X / 127.5 - 1, X - 120.0, X * 255.0):
        with pytest.raises(ValueError, match="those of the fit ran from 0 to 255"):
            model.predict(images)
    with pytest.raises(ValueError, match="rescales raw pixels itself"):
        CalibratedModel(trained_cnn(), preprocess=layers.Rescaling(1 / 255)).fit(X, Y)
    with pytest.raises(ValueError, match="if its class order is '1', '2', '3'"):
        CalibratedModel(trained_cnn()).fit(X, (Y + 1) % 10)
    with pytest.warns(UserWarning, match=r"near chance \(10.0%\)"):
        CalibratedModel(trained_cnn()).fit(X, np.random.default_rng(0).permutation(Y))
    with pytest.raises(ValueError, match=r"likely setting is value_range=\(0, 1\)"):
        corrupt(X / 255, "contrast", 1, value_range=(0, 255))


def test_the_usual_scales_are_all_told_apart():
    scales = [(0, 255), (0, 1), (-1, 1), (-2.12, 2.64), (-123.7, 151.1)]
    for found, expected in itertools.product(scales, scales):
        assert is_another_scale(found, expected) == (found != expected), (found, expected)


def test_weights_count_as_repeated_images_or_are_refused():
    weights = Y % 3 + 1
    repeated = X.repeat(weights, axis=0), Y.repeat(weights)
    expected = CalibratedModel(trained_cnn()).fit(*repeated).evaluate(*repeated)["nll"]
    data = tf.data.Dataset.from_tensor_slices((X, Y, weights)).shuffle(len(X)).batch(32)
    for arguments, options in (([data], {}), ([X, Y], {"sample_weight": weights})):
        model = CalibratedModel(trained_cnn()).fit(*arguments, **options)
        assert model.evaluate(*arguments, **options)["nll"] == pytest.approx(expected, rel=1e-4)
    with pytest.warns(UserWarning, match="count alike"):
        model.estimate_accuracy(data)
    with pytest.raises(ValueError, match="'surrogate' can't use weights"):
        CalibratedModel(trained_cnn(), method="surrogate", corruption="rotation").fit(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sampled", [False, True])
def test_xla_stays_off_where_the_model_says_so_or_cannot_use_it(sampled, monkeypatch):
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda self: True)  # as on a GPU

    def in_python(x):  # an op that XLA lacks
        return tf.ensure_shape(tf.numpy_function(lambda a: a, [x], tf.float32), x.shape)

    for first in (layers.Lambda(in_python, (8, 8, 1)), layers.Resizing(8, 8, "bicubic")):
        model = keras.Sequential([keras.Input((8, 8, 1)), first, trained_cnn()])
        if isinstance(first, layers.Lambda):
            model.compile(jit_compile=False)
        model = MCDropout(model, n_samples=2, seed=0) if sampled else model
        assert CalibratedModel(model).fit(X, Y).evaluate(X, Y)["accuracy"] > 0.6
