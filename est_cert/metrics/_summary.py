"""The usual metrics in one call, with the input checked and sorted once."""

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.events import checked, checked_outcomes, events
from est_cert.metrics._reliability import curve_of
from est_cert.metrics._scores import brier_of, nll_of


def summarize(y_true: ArrayLike, y_proba: ArrayLike, *, n_bins: int = 15) -> dict[str, float]:
    """The usual metrics in one call. One column is read as a sigmoid output.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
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
    labels, proba = checked(y_true, y_proba)
    happened, confidence = events(labels, proba)
    correct = happened if proba.ndim == 2 else happened == (confidence > 0.5)
    return {
        "accuracy": float(correct.mean()),
        "nll": nll_of(labels, proba),
        "brier": brier_of(labels, proba),
        **calibration_errors(happened, confidence, n_bins),
    }


def summarize_confidence(
    correct: ArrayLike, confidence: ArrayLike, *, n_bins: int = 15
) -> dict[str, float]:
    """The usual metrics, from whether each prediction was right.

    Parameters
    ----------
    correct : array of shape (N,)
        Whether each prediction was right.
    confidence : array of shape (N,)
        The stated chance that it was, from 0 to 1.
    n_bins : int, default=15
        The number of uniform bins for ece.

    Returns
    -------
    dict of str to float
        accuracy, top_label_brier, ece, aece and amce.

    Examples
    --------
    >>> summarize_confidence([True, True], [0.25, 0.25])["accuracy"]
    1.0
    """
    right, values = checked_outcomes(correct, confidence)
    return {
        "accuracy": float(right.mean()),
        "top_label_brier": brier_of(right, values),
        **calibration_errors(right, values, n_bins),
    }


def calibration_errors(
    happened: np.ndarray, confidence: np.ndarray, n_bins: int = 15
) -> dict[str, float]:
    adaptive = curve_of(happened, confidence, strategy="adaptive")
    return {
        "ece": curve_of(happened, confidence, n_bins=n_bins).expected_error,
        "aece": adaptive.expected_error,
        "amce": adaptive.maximum_error,
    }
