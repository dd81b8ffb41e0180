import keras
import numpy as np
import pytest
from keras import layers

from est_cert._keras._graph.fast_cpu import fast_for_inference
from est_cert._keras.device import device_name
from est_cert._keras.seeding import seeded
from est_cert.networks import fast_on_cpu

pytestmark = [pytest.mark.portable, pytest.mark.skipif(device_name() != "cpu", reason="for CPUs")]
X = np.random.default_rng(0).normal(size=(6, 2, 2, 128)).astype(np.float32)


def network():
    with seeded(0):
        return keras.Sequential(
            [
                keras.Input(X.shape[1:]),
                layers.Conv2D(64, 3, padding="same", kernel_regularizer="l2"),
                layers.BatchNormalization(momentum=0.5),
                layers.Conv2D(128, 1, strides=2, use_bias=False, activation="tanh"),
                layers.Conv2D(3, 3, padding="same"),
                layers.Flatten(),
            ]
        )


def test_outputs_and_gradients_equal_stock_keras():
    stock, ours = network(), network()
    twin = fast_on_cpu(ours)
    assert sum(type(layer).__name__ == "_MatrixConv" for layer in twin.layers) == 3
    np.testing.assert_allclose(twin(X), stock(X), atol=1e-5)
    losses = []
    for model in (stock, twin):  # at a rate of 1, a step subtracts the gradient itself
        model.compile(keras.optimizers.SGD(1.0), "mse")
        losses.append(model.train_on_batch(X, np.eye(3)[[0, 1, 2] * 2]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    for after, expected, before in zip(*(m.get_weights() for m in (ours, stock, network()))):
        np.testing.assert_allclose(after - before, expected - before, atol=1e-5)


def test_the_twin_saves_stock_layers(tmp_path):
    fast_on_cpu(network()).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [type(layer) for layer in loaded.layers] == [type(layer) for layer in network().layers]


def test_bfloat16_inference_follows_stock_keras_and_later_changes():
    norm = layers.BatchNormalization(dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.Sequential([norm])])
    fused = fast_for_inference(model)
    assert (fused is model) == (keras.backend.backend() != "tensorflow")
    norm.set_weights(np.random.default_rng(0).uniform(0.5, 2, (4, 128)))
    ours, stock = (keras.ops.cast(one(X, training=False), "float32") for one in (fused, model))
    np.testing.assert_allclose(ours, stock, rtol=2**-7, atol=1e-5)


def test_a_recorded_mask_argument_is_replayed():
    """Keras before 3.16 records mask=None on every call of batch norm."""
    images = keras.Input((4, 4, 2))
    model = keras.Model(images, keras.layers.BatchNormalization()(images, mask=None))
    x = np.random.default_rng(0).normal(size=(3, 4, 4, 2)).astype("float32")
    np.testing.assert_allclose(fast_on_cpu(model)(x), model(x), atol=1e-5)
