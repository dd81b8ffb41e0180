"""Last-layer Laplace, against the dense Hessian."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from est_cert._keras.seeding import seeded
from est_cert.methods import LastLayerLaplace
from est_cert.methods._laplace import KroneckerPosterior

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 4)).astype("float32"), RNG.integers(2, size=40)


def dense_hessian(inputs, weights):
    """Of the summed cross-entropy, by differences of its gradient."""

    def gradient(flat):
        logits = inputs @ flat.reshape(weights.shape)
        proba = softmax(logits, axis=1) if logits.shape[1] > 1 else 1 / (1 + np.exp(-logits))
        return (inputs.T @ proba).ravel()  # the labels add only a constant

    steps = 1e-5 * np.eye(weights.size)
    return (
        np.array([gradient(weights.ravel() + s) - gradient(weights.ravel() - s) for s in steps])
        / 2e-5
    )


@pytest.mark.parametrize("n_classes", [1, 3])
def test_it_is_exact_where_the_hessian_is_a_kronecker_product(n_classes):
    """That is so when all rows have the same probabilities: here the weights ignore the inputs."""
    inputs = np.column_stack([X, np.ones(len(X))])
    weights = np.zeros((5, n_classes))
    weights[-1] = [1.5, -0.5, 0.2][:n_classes]
    hessian, identity = dense_hessian(inputs, weights), np.eye(weights.size)

    def negative_evidence(log_precision):
        precision = np.exp(log_precision)
        log_ratio = np.linalg.slogdet(hessian / precision + identity)[1]
        return precision * np.sum(weights**2) + log_ratio

    batches = [(part, part @ weights) for part in np.split(inputs, [7])]
    posterior = KroneckerPosterior.fit(batches, weights)
    best = np.exp(minimize_scalar(negative_evidence, bounds=(-9, 9)).x)
    assert posterior.prior_precision == pytest.approx(best, rel=1e-3)
    jacobian = np.kron(new := RNG.normal(size=(1, 5)), np.eye(n_classes))
    expected = jacobian @ np.linalg.inv(hessian + best * identity) @ jacobian.T
    root = posterior.class_axes * posterior.deviations(new)
    np.testing.assert_allclose(root @ root.T, expected, rtol=1e-3, atol=1e-5)


def test_its_predictions_are_near_those_of_the_dense_posterior():
    with seeded(0):
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    inputs, weights = np.column_stack([X, np.ones(len(X))]), np.vstack(model.get_weights())
    covariance = np.linalg.inv(dense_hessian(inputs, weights) + np.eye(weights.size))
    draws = RNG.multivariate_normal(weights.ravel(), covariance, 20000).reshape(-1, 5, 3)
    far = np.column_stack([3 * X, np.ones(len(X))])
    dense = softmax(far @ draws, axis=2).mean(axis=0)
    laplace = LastLayerLaplace(model, X, Y, prior_precision=1, n_samples=2000, seed=0)
    gap, effect = (np.abs(p - dense).mean() for p in (laplace.predict(3 * X), model(3 * X)))
    assert gap < effect / 4


def test_the_head_is_found_in_a_nested_model_and_as_a_convolution():
    kernel, bias = RNG.normal(size=(4, 3)), RNG.normal(size=3)
    flat = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    inner = keras.Sequential([keras.Input((1, 1, 4)), layers.Conv2D(3, 1)])
    tail = [layers.Flatten(), layers.Activation("softmax")]
    nested = keras.Sequential([keras.Input((4,)), layers.Reshape((1, 1, 4)), inner, *tail])
    flat.set_weights([kernel, bias])
    nested.set_weights([kernel[None, None], bias])
    first, second = (LastLayerLaplace(model, X, Y, seed=0) for model in (flat, nested))
    assert first.prior_precision == pytest.approx(second.prior_precision, rel=1e-4)
    np.testing.assert_allclose(first.predict(X), second.predict(X), atol=1e-4)


@pytest.mark.parametrize("kind", ["lora", "int8"])
def test_a_lora_or_int8_head_counts_as_the_plain_head_that_it_computes(kind):
    kernel, bias = 2 * RNG.normal(size=(4, 3)), RNG.normal(size=3)
    plain, other = (keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")]) for _ in "ab")
    other.set_weights([kernel, bias])
    if kind == "int8":
        other.quantize("int8")
    else:
        (head := other.layers[0]).enable_lora(2)
        head.lora_kernel_b.assign(update := RNG.normal(size=(2, 3)))
        kernel = kernel + head.lora_kernel_a.numpy() @ update
    plain.set_weights([kernel, bias])
    first, second = (LastLayerLaplace(model, X, Y, seed=0) for model in (plain, other))
    assert first.prior_precision == pytest.approx(second.prior_precision, rel=0.02)
    np.testing.assert_allclose(first.predict(X), second.predict(X), atol=0.02)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (lambda: [layers.Dense(3)], "has no softmax.*from_logits=True"),
        (lambda: [layers.Dense(3), layers.Rescaling(9), layers.Softmax()], "not those of its last"),
        (lambda: [layers.Softmax()], "can't be found"),
    ],
)
def test_a_head_that_it_cannot_describe_is_refused(tail, cause):
    with seeded(0), pytest.raises(ValueError, match=cause):
        LastLayerLaplace(keras.Sequential([keras.Input((4,)), *tail()]), X, Y)
