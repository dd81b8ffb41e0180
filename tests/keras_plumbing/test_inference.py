"""Running out of memory inside the compiled step, as a full device does."""

import keras
import numpy as np
import pytest

from est_cert import CalibratedModel
from est_cert._keras.seeding import seeded
from tests.support import state_of

pytestmark = pytest.mark.portable

X = np.random.default_rng(0).normal(size=(70, 5)).astype("float32")


class Cramped(keras.Layer):
    room = np.inf

    def on_device(self, x):
        if len(x) > self.room:
            raise MemoryError("RESOURCE_EXHAUSTED")
        return x

    def call(self, x):
        if keras.backend.backend() == "jax":
            import jax

            return jax.pure_callback(self.on_device, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(self.on_device, [x], x.dtype), x.shape)

    def compute_output_shape(self, shape):
        return shape


class WithOwnPredict(keras.Sequential):
    def predict(self, x, **options):
        return super().predict(x, **options)


def cramped_network(kind, room):
    with seeded(0):
        steps = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), full := Cramped()]
        network = kind([keras.Input((5,)), *steps, keras.layers.Dense(3, "softmax")])
    proba, full.room = np.asarray(network(X)), room
    return network, proba


def test_a_fit_goes_on_in_smaller_batches():
    network, proba = cramped_network(keras.Sequential, room=5)
    y, before = proba.argmax(axis=1), state_of(network)
    y[::5] = y[::5] == 0
    with pytest.warns(UserWarning, match="batches of"):
        logits = CalibratedModel(network).fit(X, y).scores(X)
    np.testing.assert_allclose(keras.ops.softmax(logits), proba, atol=1e-5)
    assert state_of(network) == before


@pytest.mark.filterwarnings("ignore:Out of memory")
@pytest.mark.parametrize(("kind", "room"), [(keras.Sequential, 0), (WithOwnPredict, 5)])
def test_a_fit_that_cannot_go_on_leaves_the_weights(kind, room):
    network, proba = cramped_network(kind, room)
    before = state_of(network)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        CalibratedModel(network).fit(X, proba.argmax(axis=1))
    assert state_of(network) == before


def test_dropout_that_is_always_on_is_noticed():
    x = keras.layers.Dropout(0.5)(inputs := keras.Input((5,)), training=True)
    with pytest.raises(ValueError, match="other outputs each time"):
        CalibratedModel(keras.Model(inputs, keras.layers.Softmax()(x))).fit(X, X.argmax(axis=1))
