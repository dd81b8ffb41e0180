import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from est_cert._keras._graph.fast_cpu import with_depthwise_layers
from est_cert._keras._loading.keras_files import save_and_reopen
from est_cert._keras.backbones import open_backbone

X = np.random.default_rng(0).uniform(0, 255, (3, 8, 8, 3)).astype("float32")


def trunk():
    steps = [layers.Rescaling(1 / 255), layers.Conv2D(5, 3), layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((8, 8, 3)), *steps])


@pytest.mark.parametrize(
    "head",
    [
        list,  # an embedding model stays whole
        lambda: [layers.Dropout(0.5), layers.Dense(2, "softmax")],
        lambda: [layers.Dense(2)],
        lambda: [keras.Sequential([layers.Dense(2)]), layers.Softmax()],
    ],
)
def test_a_saved_model_gives_the_features_before_its_head(head, tmp_path):
    keras.Sequential([keras.Input((8, 8, 3)), own := trunk(), *head()]).save(tmp_path / "m.keras")
    backbone = save_and_reopen(open_backbone(tmp_path / "m.keras", (8, 8, 3)), tmp_path / "b.keras")
    np.testing.assert_allclose(backbone(X), own(X), atol=1e-6)
    assert backbone.count_params() == own.count_params()


@pytest.mark.parametrize("name", ["VGG16", "DenseNet121", "MobileNetV2", "EfficientNetB0"])
def test_an_application_gets_its_familys_normalisation(name, monkeypatch, tmp_path):
    def weightless(**_):
        return layers.Flatten()

    weightless.__module__ = getattr(keras.applications, name).__module__
    monkeypatch.setattr(keras.applications, name, weightless)
    backbone = save_and_reopen(open_backbone(name, (8, 8, 3)), tmp_path / "b.keras")
    family = {"VGG16": "vgg16", "DenseNet121": "densenet", "MobileNetV2": "mobilenet_v2"}
    own = getattr(keras.applications, family.get(name, "efficientnet")).preprocess_input(X.copy())
    np.testing.assert_allclose(backbone(X), own.reshape(3, -1), atol=1e-3)


def test_grouped_convolutions_keep_their_numbers_and_leave_xla_if_they_are_depthwise(tmp_path):
    convs = [layers.Conv2D(3, 3, 2, "same", groups=3), layers.Conv2D(6, 3, groups=3)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *convs])
    opened = save_and_reopen(save_and_reopen(model, tmp_path / "a.keras"), tmp_path / "b.keras")
    np.testing.assert_allclose(opened(X), model(X), atol=1e-3)
    graph = tf.function(opened).get_concrete_function(X).graph
    assert [op.type for op in graph.get_operations()].count("DepthwiseConv2dNative") == 1


class Block(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return x + self.inner(x)


def test_grouped_convolutions_become_depthwise_ones_that_compute_the_same(tmp_path):
    def grouped():
        return layers.Conv2D(3, 3, padding="same", groups=3, bias_initializer="ones", name="same")

    images = keras.Input((8, 8, 3))
    network = keras.Model(images, Block(Block(grouped()))(Block(grouped())(images)))
    expected = network(X / 255)
    plain = save_and_reopen(with_depthwise_layers(network), tmp_path / "b.keras")
    assert [type(layer) for layer in plain.layers[1:]] == [layers.DepthwiseConv2D] * 2
    np.testing.assert_allclose(plain(X / 255), expected, atol=1e-5)
