import keras
import numpy as np
import pytest
from scipy.special import expit

from est_cert.methods import DeepEnsemble
from tests.support import digits, small_cnn

X = digits().test.x[:10]


def test_probabilities_are_averaged_and_not_logits():
    models = [small_cnn(seed, activation=None, n_outputs=1) for seed in range(2)]
    expected = np.mean([expit(model.predict(X, verbose=0)) for model in models], axis=0)
    ensemble = DeepEnsemble(models, from_logits=True)
    np.testing.assert_allclose(ensemble.predict(X), expected, atol=1e-6)
    np.testing.assert_allclose(
        ensemble.to_graph(lambda model, _: model(X, training=False)), expected, atol=1e-6
    )


def test_identical_members_get_a_warning():
    with pytest.warns(UserWarning, match="identical weights"):
        DeepEnsemble([small_cnn(0), small_cnn(0)])


def test_bad_members_are_refused():
    with pytest.raises(ValueError, match="empty"):
        DeepEnsemble([])
    with pytest.raises(ValueError, match="same classes"):
        DeepEnsemble([small_cnn(), small_cnn(n_outputs=3)])
    with pytest.raises(TypeError, match=r"models\[0\] must be a Keras 3 model"):
        DeepEnsemble(["model.keras"])


def test_members_that_feed_one_backbone_differently_are_not_run_as_one():
    backbone, x = keras.layers.Dense(4, trainable=False), np.eye(3, dtype="float32")
    members = [
        keras.Sequential(
            [
                keras.Input((3,)),
                keras.layers.Rescaling(scale),
                backbone,
                keras.layers.Dense(2, "softmax"),
            ]
        )
        for scale in (1, 5)
    ]
    mean = np.mean([member(x) for member in members], axis=0)
    np.testing.assert_allclose(DeepEnsemble(members).predict(x), mean, atol=1e-6)
