"""Proper scoring rules."""

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import checked

PROBABILITY_FLOOR = 1e-15


def negative_log_likelihood(y_true: ArrayLike, y_proba: ArrayLike) -> float:
    """The mean of -ln p(true class), in nats. p is floored at 1e-15, so a row costs at most 34.5.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.

    Returns
    -------
    float
        Always finite. Lower is better.

    Examples
    --------
    >>> round(negative_log_likelihood([0, 1], [[0.5, 0.5], [0.5, 0.5]]), 4)
    0.6931
    """
    return nll_of(*checked(y_true, y_proba))


def brier_score(y_true: ArrayLike, y_proba: ArrayLike) -> float:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2.

    For one column it is the mean of (p - y)^2: from 0 to 1.

    From Brier, "Verification of Forecasts Expressed in Terms of Probability".

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.

    Returns
    -------
    float
        Lower is better.

    Examples
    --------
    >>> brier_score([0], [[0.5, 0.5]]), brier_score([0], [0.5])
    (0.5, 0.25)
    """
    return brier_of(*checked(y_true, y_proba))


def nll_of(labels: np.ndarray, proba: np.ndarray) -> float:
    if proba.ndim == 1:
        likelihood = np.where(labels == 1, proba, 1 - proba.astype(np.float64))
    else:
        likelihood = proba[np.arange(len(proba)), labels].astype(np.float64)
    return abs(float(np.log(np.maximum(likelihood, PROBABILITY_FLOOR)).mean()))


def brier_of(labels: np.ndarray, proba: np.ndarray) -> float:
    if proba.ndim == 1:
        return float(np.mean((proba.astype(np.float64) - labels) ** 2))

    def squared_error(rows: slice) -> float:
        error = proba[rows].astype(np.float64)
        error[np.arange(len(error)), labels[rows]] -= 1
        return float(np.einsum("nk,nk->", error, error))

    return sum(map_blocks(squared_error, row_blocks(*proba.shape))) / len(proba)
