"""Uncertainty of each row, in nats."""

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.inputs import as_numbers, check_probabilities


def predictive_entropy(y_proba: ArrayLike) -> np.ndarray:
    """The entropy of each row.

    Parameters
    ----------
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Probabilities. One column is read as a sigmoid output.

    Returns
    -------
    array of shape (N,)
        In nats.

    Examples
    --------
    >>> predictive_entropy([[0.5, 0.5], [1, 0]]).round(4)
    array([0.6931, 0.    ])
    """
    proba = check_probabilities(y_proba, "y_proba").astype(np.float64)
    if proba.ndim == 1:
        proba = np.stack([1 - proba, proba], axis=1)
    return np.abs((proba * np.log(np.maximum(proba, 1e-300))).sum(axis=1))


def mutual_information(samples: ArrayLike) -> np.ndarray:
    """How much (S, N, K) samples disagree: the entropy of their mean, less their mean entropy.

    Parameters
    ----------
    samples : array of shape (S, N, K)
        Probabilities, as a predictor's ``predict_samples`` gives them.

    Returns
    -------
    array of shape (N,)
        In nats.

    Examples
    --------
    >>> mutual_information([[[1, 0]], [[0, 1]]]).round(4)
    array([0.6931])
    """
    draws = as_numbers(samples, "samples")
    if draws.ndim != 3:
        raise ValueError(f"samples must have shape (S, N, K); got {draws.shape}.")
    mean_entropy = np.mean([predictive_entropy(draw) for draw in draws], axis=0)
    mean = draws.mean(axis=0, dtype=np.float64)
    if mean.shape[1] > 1:
        mean /= mean.sum(axis=1, keepdims=True)  # float16 rounding was checked for each draw
    return np.maximum(predictive_entropy(mean) - mean_entropy, 0)
