"""However a model ends, its temperature must be that of its true logits."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from est_cert import CalibratedModel
from est_cert._keras._graph.views import LogitView
from est_cert.calibration import TemperatureScaling
from tests.support import overconfident

# So sure that over a quarter of the float32 probabilities are exactly 0.
LOGITS, Y = overconfident(500, 10, temperature=30)
LOGITS = LOGITS.astype("float32")


def identity_dense(activation=None, n=10):
    return layers.Dense(n, activation=activation, kernel_initializer="identity")


def functional(*steps, n=10):
    x = inputs = keras.Input((n,))
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x)


def sequential(*steps):
    return keras.Sequential([keras.Input((10,)), *steps])


def convolutional():
    conv = layers.Conv2D(10, 1, activation="softmax")
    model = sequential(layers.Reshape((1, 1, 10)), conv, layers.Flatten())
    conv.set_weights([np.eye(10)[None, None], np.zeros(10)])
    return model


ENDINGS = {
    "dense": lambda: sequential(identity_dense("softmax")),
    "softmax layer": lambda: functional(identity_dense(), layers.Softmax()),
    "activation": lambda: sequential(identity_dense(), layers.Activation("softmax")),
    "op": lambda: functional(identity_dense(), ops.softmax),
    "nested": lambda: functional(
        layers.Identity(), sequential(functional(identity_dense("softmax")))
    ),
    "nested softmax alone": lambda: sequential(identity_dense(), sequential(layers.Softmax())),
    "cast after": lambda: sequential(identity_dense("softmax"), layers.Activation("linear")),
    "convolution": convolutional,
}


@pytest.mark.portable
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_saturated_softmax_gives_the_temperature_of_its_logits(ending):
    model = ENDINGS[ending]()
    before = model.predict_on_batch(LOGITS)
    assert np.mean(before == 0) > 0.25
    expected = TemperatureScaling(from_logits=True).fit(LOGITS, Y).temperature_
    assert CalibratedModel(model).fit(LOGITS, Y).calibrator_.temperature_ == pytest.approx(expected)
    np.testing.assert_allclose(model(LOGITS), before, atol=1e-6)


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_one_output_keeps_its_shape(activation):
    x, y = np.full((100, 1), 50.0), [1] * 80 + [0] * 20
    model = functional(identity_dense(activation, 1), n=1)
    calibrated = CalibratedModel(model, from_logits=activation is None).fit(x, y)
    assert calibrated.calibrator_.temperature_ == pytest.approx(50 / np.log(4))
    np.testing.assert_allclose(calibrated.predict(x[:2]), [[0.8], [0.8]], rtol=1e-6)
    assert calibrated.evaluate(x, y)["accuracy"] == 0.8


def test_an_applications_model():
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=5)
    model.get_layer("conv_preds").bias.assign(np.arange(5.0))
    logits = LogitView(model).network.predict_on_batch(np.zeros((1, 32, 32, 3)))
    np.testing.assert_allclose(logits, [np.arange(5)], atol=1e-6)


def test_later_training_of_the_last_layer_is_followed():
    model = ENDINGS["dense"]()
    calibrated = CalibratedModel(model).fit(LOGITS, Y)
    model.layers[-1].kernel.assign(-np.eye(10))
    assert (calibrated.predict(LOGITS).argmax(axis=1) == LOGITS.argmin(axis=1)).all()


class Subclassed(keras.Model):
    def call(self, x):
        return ops.softmax(x)


def test_a_subclassed_model_is_calibrated_on_its_probabilities():
    model = Subclassed()
    model(LOGITS)
    expected = TemperatureScaling(from_logits=True).fit(LOGITS / 20, Y).temperature_
    found = CalibratedModel(model).fit(LOGITS / 20, Y).calibrator_.temperature_
    assert found == pytest.approx(expected, rel=1e-4)


class Squashing(keras.Model):
    def call(self, x):
        return ops.sigmoid(x[:, :1] / 30)


def test_a_hidden_sigmoid_is_not_taken_for_logits():
    (model := Squashing())(LOGITS)
    with pytest.raises(ValueError, match="a sigmoid's probabilities. Leave it out"):
        CalibratedModel(model, from_logits=True).fit(LOGITS, Y > 4)


def test_independent_sigmoids_are_not_taken_for_a_softmax():
    with pytest.raises(ValueError, match="multi-label.*one-hot"):
        CalibratedModel(sequential(identity_dense("sigmoid"))).fit(LOGITS, Y)
