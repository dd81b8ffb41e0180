import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit

from est_cert.methods import VariationalModel
from est_cert.networks import FlipoutConv2D, FlipoutDense
from tests.support import small_cnn, trained_cnn

RNG = np.random.default_rng(0)


def built(layer, shape):
    layer.build((None, *shape))
    layer.kernel.assign(RNG.normal(0, 0.5, layer.kernel.shape))
    layer.rho.assign(RNG.normal(-1, 0.5, layer.rho.shape))
    return layer


def test_the_kl_term_matches_tfp_and_is_scaled_by_the_training_size():
    from tensorflow_probability import distributions

    layer = built(FlipoutDense(3, train_size=50, prior_stddev=0.7), (4,))
    posterior = distributions.Normal(layer.kernel.numpy(), layer.stddev)
    expected = np.sum(distributions.kl_divergence(posterior, distributions.Normal(0.0, 0.7)))
    layer(np.ones((2, 4)))
    assert [float(loss) for loss in layer.losses] == pytest.approx([expected / 50], rel=1e-5)


@pytest.mark.portable
@pytest.mark.parametrize("is_conv", [False, True])
def test_flipout_has_the_moments_of_plain_weight_sampling(is_conv):
    layer = (
        FlipoutConv2D(2, 3, train_size=1, seed=0)
        if is_conv
        else FlipoutDense(2, train_size=1, seed=0)
    )
    x = RNG.normal(size=(3, 3, 2) if is_conv else (18,)).astype("float32")
    built(layer, x.shape)
    kernels = RNG.normal(layer.kernel.numpy(), layer.stddev, (40000, *layer.kernel.shape))
    plain = x.ravel() @ kernels.reshape(-1, 18, 2)
    batches = np.array([layer(np.stack([x] * 50), training=True) for _ in range(300)]).reshape(
        300, 50, 2
    )
    np.testing.assert_allclose(batches.mean((0, 1)), plain.mean(0), atol=0.06)
    np.testing.assert_allclose(batches.std((0, 1)), plain.std(0), rtol=0.06)
    assert batches.std(axis=1).min() > 0  # rows of one batch get their own noise


@pytest.mark.parametrize("first", [[], [FlipoutDense(3, train_size=1)]], ids=["last", "all"])
def test_prediction_has_the_moments_of_plain_weight_sampling(first):
    last = built(FlipoutDense(1, train_size=1, activation="sigmoid"), (3,))
    model = keras.Sequential([keras.Input((3,)), *first, layers.Identity(), last])
    for layer in first:
        layer.set_weights([np.eye(3), np.full((3, 3), -30), np.zeros(3)])
    x = np.array([[1.0, -2.0, 0.5]])
    plain = expit(x @ RNG.normal(last.kernel.numpy(), last.stddev, (40000, 3, 1)))
    ours = VariationalModel(model, n_samples=1000, seed=0).predict_samples(x)
    assert ours.mean() == pytest.approx(plain.mean(), abs=0.02)
    assert ours.std() == pytest.approx(plain.std(), rel=0.1)


def test_training_moves_both_means_and_spreads():
    fresh, trained = small_cnn(variational=True), trained_cnn(variational=True)
    for before, after in zip(fresh.trainable_weights, trained.trainable_weights):
        assert not np.array_equal(before.numpy(), after.numpy()), before.path


def test_a_plain_model_is_refused():
    with pytest.raises(ValueError, match="no variational layer"):
        VariationalModel(small_cnn())
