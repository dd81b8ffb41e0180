import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from est_cert.calibration._shift_aware._batch_reading import matching_weights, mix_weights
from tests.support import SimulatedNetwork

UNIFORM = np.full(4, 0.25)


def lopsided_proba():
    network = SimulatedNetwork(4, signal=2.0)
    return softmax(network.logits(network.labels(20_000, (0, 0, 0, 0, 1, 1, 2, 3))), axis=1)


def test_matching_makes_the_mean_probabilities_the_wanted_ones():
    weighted = lopsided_proba() * matching_weights(lopsided_proba(), UNIFORM)
    means = (weighted / weighted.sum(axis=1, keepdims=True)).mean(axis=0)
    np.testing.assert_allclose(means, UNIFORM, atol=1e-3)


def test_the_mix_is_the_likeliest_one_and_near_the_truth():
    proba = lopsided_proba()
    likeliest = softmax(minimize(lambda v: -np.log(proba @ softmax(v)).mean(), np.zeros(4)).x)
    weights = mix_weights(proba, UNIFORM)
    np.testing.assert_allclose(weights / weights.sum(), likeliest, atol=1e-3)
    np.testing.assert_allclose(likeliest, [0.5, 0.25, 0.125, 0.125], atol=0.015)
