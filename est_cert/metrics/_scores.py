"""Proper scoring rules."""

import math

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import Weights, checked, weighted
from est_cert._base.rounding import half_step

PROBABILITY_FLOOR = 1e-15


def negative_log_likelihood(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """The mean of -ln p(true class), in nats. p is floored at 1e-15, so a row costs at most 34.5.

    Among rounded probabilities, a 0 costs what one anywhere under half a step does on average.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

    Returns
    -------
    float
        Always finite. Lower is better.

    Examples
    --------
    >>> round(negative_log_likelihood([0, 1], [[0.5, 0.5], [0.5, 0.5]]), 4)
    0.6931
    """
    return nll_of(*weighted(checked(y_true, y_proba), sample_weight))


def brier_score(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2.

    For one column it is the mean of (p - y)^2: from 0 to 1.

    From Brier, "Verification of Forecasts Expressed in Terms of Probability".

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

    Returns
    -------
    float
        Lower is better.

    Examples
    --------
    >>> brier_score([0], [[0.5, 0.5]]), brier_score([0], [0.5])
    (0.5, 0.25)
    """
    return brier_of(*weighted(checked(y_true, y_proba), sample_weight))


def nll_of(labels: np.ndarray, proba: np.ndarray, weights: Weights = None) -> float:
    if proba.ndim == 1:
        likelihood = np.where(labels == 1, proba, 1 - proba.astype(np.float64))
    else:
        likelihood = proba[np.arange(len(proba)), labels].astype(np.float64)
    if not likelihood.all():
        written = proba if proba.ndim == 2 else np.minimum(proba, 1 - proba)
        likelihood = np.where(likelihood, likelihood, half_step(written) / math.e)
    losses = -np.log(np.maximum(likelihood, PROBABILITY_FLOOR))
    return abs(float(np.average(losses, weights=weights)))


def brier_of(labels: np.ndarray, proba: np.ndarray, weights: Weights = None) -> float:
    if proba.ndim == 1:
        return float(np.average((proba.astype(np.float64) - labels) ** 2, weights=weights))

    def squared_errors(rows: slice) -> np.ndarray:
        error = proba[rows].astype(np.float64)
        error[np.arange(len(error)), labels[rows]] -= 1
        return np.einsum("nk,nk->n", error, error)

    errors = np.concatenate(map_blocks(squared_errors, row_blocks(*proba.shape)))
    return float(np.average(errors, weights=weights))
