"""The usual metrics in one call, with the input checked and sorted once."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.events import Weights, checked, checked_outcomes, events, matched, weighted
from est_cert._base.inputs import check_label_columns, check_sigmoids
from est_cert.metrics._reliability import curve_of
from est_cert.metrics._scores import brier_of, nll_of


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
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    n_bins : int, default=15
        The number of uniform bins for ece.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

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
        "nll": nll_of(labels, proba, weights),
        "brier": brier_of(labels, proba, weights),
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
    correct : array of shape (N,)
        Whether each prediction was right.
    confidence : array of shape (N,)
        The stated chance that it was, from 0 to 1.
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
        "top_label_brier": brier_of(right, values, weights),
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
