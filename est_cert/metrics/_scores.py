"""Proper scoring rules, entropies, and the summaries that add the calibration errors to them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import Weights, checked, checked_outcomes, events, matched, weighted
from est_cert._base.inputs import (
    as_numbers,
    check_label_columns,
    check_probabilities,
    check_sigmoids,
    half_step,
)
from est_cert.metrics._reliability import curve_of

PROBABILITY_FLOOR = 1e-15


def negative_log_likelihood(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """The mean of -ln p(true class), in nats. p is floored at 1e-15, so a row costs at most 34.5.

    Among rounded probabilities, a 0 costs what one anywhere under half a step does on average.

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.

    Returns
    -------
    float
        Always finite. Lower is better.

    Examples
    --------
    >>> round(negative_log_likelihood([0, 1], [[0.5, 0.5], [0.5, 0.5]]), 4)
    0.6931
    """
    return _nll_of(*weighted(checked(y_true, y_proba), sample_weight))


def brier_score(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2.

    For one column it is the mean of (p - y)^2: from 0 to 1.

    From Brier, "Verification of Forecasts Expressed in Terms of Probability".

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.

    Returns
    -------
    float
        Lower is better.

    Examples
    --------
    >>> brier_score([0], [[0.5, 0.5]]), brier_score([0], [0.5])
    (0.5, 0.25)
    """
    return _brier_of(*weighted(checked(y_true, y_proba), sample_weight))


def _nll_of(labels: np.ndarray, proba: np.ndarray, weights: Weights = None) -> float:
    if proba.ndim == 1:
        likelihood = np.where(labels == 1, proba, 1 - proba.astype(np.float64))
    else:
        likelihood = proba[np.arange(len(proba)), labels].astype(np.float64)
    if not likelihood.all():
        written = proba if proba.ndim == 2 else np.minimum(proba, 1 - proba)
        likelihood = np.where(likelihood, likelihood, half_step(written) / math.e)
    losses = -np.log(np.maximum(likelihood, PROBABILITY_FLOOR))
    return abs(float(np.average(losses, weights=weights)))


def _brier_of(labels: np.ndarray, proba: np.ndarray, weights: Weights = None) -> float:
    if proba.ndim == 1:
        return float(np.average((proba.astype(np.float64) - labels) ** 2, weights=weights))

    def squared_errors(rows: slice) -> np.ndarray:
        error = proba[rows].astype(np.float64)
        error[np.arange(len(error)), labels[rows]] -= 1
        return np.einsum("nk,nk->n", error, error)

    errors = np.concatenate(map_blocks(squared_errors, row_blocks(*proba.shape)))
    return float(np.average(errors, weights=weights))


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


def summarize(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    sample_weight: ArrayLike | None = None,
) -> dict[str, float]:
    """The usual metrics in one call. One column is read as a sigmoid output.

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.
    n_bins : int, default=15
        The number of uniform bins for ece.

    Returns
    -------
    dict of str to float
        accuracy, nll, brier, ece, aece and amce.

    Examples
    --------
    >>> summarize([0, 1], [[0.75, 0.25], [0.75, 0.25]])["ece"]
    0.25
    """
    labels, proba, weights = weighted(checked(y_true, y_proba), sample_weight)
    happened, confidence = events(labels, proba)
    correct = happened if proba.ndim == 2 else happened == (confidence > 0.5)
    return {
        "accuracy": float(np.average(correct, weights=weights)),
        "nll": _nll_of(labels, proba, weights),
        "brier": _brier_of(labels, proba, weights),
        **_calibration_errors(happened, confidence, n_bins, weights),
    }


def summarize_confidence(
    correct: ArrayLike,
    confidence: ArrayLike,
    *,
    n_bins: int = 15,
    sample_weight: ArrayLike | None = None,
) -> dict[str, float]:
    """The usual metrics, from whether each prediction was right.

    Parameters
    ----------
    correct, confidence : arrays of shape (N,)
        As in `risk_coverage_curve`.
    n_bins, sample_weight : optional
        As in `summarize`.

    Returns
    -------
    dict of str to float
        accuracy, top_label_brier, ece, aece and amce.

    Examples
    --------
    >>> summarize_confidence([True, True], [0.25, 0.25])["accuracy"]
    1.0
    """
    right, values, weights = weighted(checked_outcomes(correct, confidence), sample_weight)
    return {
        "accuracy": float(np.average(right, weights=weights)),
        "top_label_brier": _brier_of(right, values, weights),
        **_calibration_errors(right, values, n_bins, weights),
    }


def summarize_labels(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    average: bool = True,
    n_bins: int = 15,
    sample_weight: ArrayLike | None = None,
) -> dict[str, Any]:
    """The usual metrics for a multi-label head, whose every column is a sigmoid.

    Parameters
    ----------
    y_true : array of shape (N, L)
        1 where a label applies, and 0 where it doesn't.
    y_proba : array of shape (N, L)
        Each label's probability.
    average : bool, default=True
        Give the mean over the labels. Otherwise each figure is an array of shape (L,).
    n_bins, sample_weight : optional
        As in `summarize`.

    Returns
    -------
    dict
        With the keys of `summarize`.

    Examples
    --------
    >>> summarize_labels([[1, 1], [0, 1]], [[0.5, 0.75], [0.5, 0.75]], average=False)["ece"]
    array([0.  , 0.25])
    """
    y_true, y_proba = matched(y_true, y_proba)
    proba = check_sigmoids(y_proba, "y_proba")
    labels = check_label_columns(y_true, proba.shape, "y_true")
    each = [
        summarize(*pair, n_bins=n_bins, sample_weight=sample_weight)
        for pair in zip(labels.T, proba.T)
    ]
    figures = {name: np.array([one[name] for one in each]) for name in each[0]}
    return {name: float(values.mean()) for name, values in figures.items()} if average else figures


def _calibration_errors(
    happened: np.ndarray, confidence: np.ndarray, n_bins: int, weights: Weights
) -> dict[str, float]:
    adaptive = curve_of(happened, confidence, weights, strategy="adaptive")
    return {
        "ece": curve_of(happened, confidence, weights, n_bins=n_bins).expected_error,
        "aece": adaptive.expected_error,
        "amce": adaptive.maximum_error,
    }
