import keras
import numpy as np
import pytest
from keras import layers

from est_cert.methods import MCDropout
from tests.support import digits, state_of, trained_cnn

RNG = np.random.default_rng(0)


def head():
    return [layers.Flatten(), layers.Dense(3, activation="softmax")]


def spread(model, x, **options):
    return MCDropout(model, n_samples=4, seed=0, **options).predict_samples(x).std(axis=0).max()


@pytest.mark.parametrize("extra", [[], [layers.Dropout(0.0)]])
def test_a_model_without_dropout_is_refused(extra):
    with pytest.raises(ValueError, match="no dropout layer"):
        MCDropout(keras.Sequential([keras.Input((4,)), *extra, *head()]))


@pytest.mark.portable
@pytest.mark.parametrize("last_layer_only", [False, True])
def test_dropout_only_in_a_nested_model(last_layer_only):
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dropout(0.5)])
    inputs = keras.Input((4,))
    model = keras.Model(
        inputs, layers.Dense(3, activation="softmax")(inner(inputs, training=False))
    )
    assert spread(model, RNG.normal(size=(5, 4)), last_layer_only=last_layer_only) > 0.01


@pytest.mark.parametrize("kind", [layers.Dropout, layers.GaussianDropout, layers.AlphaDropout])
def test_the_noise_has_the_moments_of_the_keras_layer(kind):
    model = keras.Sequential([keras.Input((1,)), kind(0.3, seed=0), layers.Activation("sigmoid")])
    ours = MCDropout(model, n_samples=8000, seed=0).predict_samples([[0.8]])
    theirs = np.asarray(model(np.full((8000, 1), 0.8), training=True))
    assert ours.mean() == pytest.approx(theirs.mean(), abs=0.01)
    assert ours.std() == pytest.approx(theirs.std(), abs=0.01)


def test_spatial_dropout_drops_whole_channels():
    model = keras.Sequential(
        [keras.Input((2, 2, 3)), layers.SpatialDropout2D(0.5), layers.Flatten(), layers.Softmax()]
    )
    samples = MCDropout(model, n_samples=6, seed=0).predict_samples(np.ones((1, 2, 2, 3)))
    by_pixel = samples.reshape(6, 4, 3)
    assert np.ptp(by_pixel, axis=1).max() < 1e-7 < np.ptp(by_pixel, axis=2).max()


@pytest.mark.portable
def test_dropout_hidden_in_attention():
    inputs = keras.Input((5, 4))
    x = layers.Flatten()(layers.MultiHeadAttention(2, 4, dropout=0.5)(inputs, inputs))
    model = keras.Model(inputs, layers.Dense(3, activation="softmax")(x))
    data, before = RNG.normal(size=(3, 5, 4)), state_of(model)
    assert spread(model, data) > 1e-3
    assert state_of(model) == before
    np.testing.assert_array_equal(*(model.predict(data, verbose=0) for _ in range(2)))


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.drop, self.dense = layers.Dropout(0.5), layers.Dense(3)

    def call(self, x):
        return self.dense(self.drop(x))


def test_a_subclassed_model_with_logits():
    model, data = Subclassed(), RNG.normal(size=(5, 4)).astype("float32")
    model(data)
    assert spread(model, data, from_logits=True) > 0.01
    with pytest.raises(ValueError, match="from_logits=True"):
        MCDropout(model, seed=0).predict(data)  # a mask that drops every unit would give zeros


def test_only_dropout_varies():
    """With a negligible rate, noise layers and batch norm must leave the plain prediction."""
    model = keras.models.clone_model(
        trained_cnn(),
        clone_function=lambda part: layers.Dropout(1e-9) if type(part) is layers.Dropout else part,
    )
    x = digits().test.x[:20]
    for sample in MCDropout(model, n_samples=2, seed=0).predict_samples(x):
        np.testing.assert_allclose(sample, model.predict(x, verbose=0), atol=1e-5)


class CountsRows(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seen = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.seen.assign_add(keras.ops.cast(keras.ops.shape(x)[0], "float32"))
        return x


def test_last_layer_sampling_runs_the_trunk_once():
    counter = CountsRows()
    parts = [layers.Dropout(0.5), counter, layers.Dense(6), layers.Dropout(0.5), *head()]
    model = keras.Sequential([keras.Input((4,)), *parts])
    MCDropout(model, n_samples=128, last_layer_only=True).predict(np.ones((10, 4)))
    assert float(counter.seen.numpy()) == 10


@pytest.mark.parametrize("nested", [False, True])
def test_a_path_around_the_dropout_keeps_rows_aligned(nested):
    inputs = keras.Input((3,))
    model = keras.Model(
        inputs, layers.Softmax()(layers.Add()([inputs, layers.Dropout(0.5)(inputs)]))
    )
    model = keras.Sequential([keras.Input((3,)), model]) if nested else model
    assert MCDropout(model, n_samples=5).predict(np.eye(3)).argmax(axis=1).tolist() == [0, 1, 2]
