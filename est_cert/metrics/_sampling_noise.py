"""How much of a metric is chance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count, check_fraction
from est_cert._base.events import checked
from est_cert._base.inputs import check_probabilities
from est_cert.metrics._reliability import BINNINGS


class Interval(NamedTuple):
    """An interval, which unpacks as a pair.

    Attributes
    ----------
    low, high : float
        Its ends.
    """

    low: float
    high: float


def central_interval(draws: ArrayLike, level: float = 0.95) -> Interval:
    low, high = np.quantile(np.asarray(draws), [(1 - level) / 2, (1 + level) / 2])
    return Interval(float(low), float(high))


def bootstrap_interval(
    metric: Callable[[np.ndarray, np.ndarray], float],
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    level: float = 0.95,
    n_resamples: int = 1000,
    seed: int | None = 0,
) -> Interval:
    """The percentile bootstrap interval of any ``metric(y_true, y_proba)``.

    Binned errors are biased upwards, and more so in a resample: their interval never reaches
    0, even for a perfect model. Compare them with `ece_noise_floor`.

    Parameters
    ----------
    metric : callable
        Gets each resample's labels and probabilities, and returns a number.
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    level : float, default=0.95
        The share of the resamples' values that the interval covers.
    n_resamples : int, default=1000
        At least 2.
    seed : int or None, default=0
        Repeats the draws; None gives new ones.

    Returns
    -------
    Interval
        The pair (low, high).

    Examples
    --------
    >>> from est_cert.metrics import brier_score
    >>> low, high = bootstrap_interval(brier_score, [0, 1] * 50, [0.2, 0.6] * 50)
    >>> low < 0.1 < high
    True
    """
    check_fraction("level", level)
    labels, proba = checked(y_true, y_proba)
    rng = np.random.default_rng(seed)
    resamples = (
        rng.integers(len(labels), size=len(labels))
        for _ in range(check_count("n_resamples", n_resamples, minimum=2))
    )
    return central_interval([metric(labels[rows], proba[rows]) for rows in resamples], level)


def ece_noise_floor(
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    strategy: str = "uniform",
    quantile: float | None = None,
    n_simulations: int = 200,
    seed: int | None = 0,
) -> float:
    """The ECE that a perfectly calibrated model with these confidences would score.

    Outcomes are drawn from the confidences themselves. The result is the mean ECE of those
    draws, or the given ``quantile``: an ECE above the 0.95 quantile is unlikely to be chance.

    Parameters
    ----------
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    n_bins : int, default=15
        The number of confidence bins.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, or of equal count.
    quantile : float or None, default=None
        From 0 to 1. None gives the mean.
    n_simulations : int, default=200
        How many times the outcomes are drawn.
    seed : int or None, default=0
        Repeats the draws; None gives new ones.

    Returns
    -------
    float
        On the scale of `expected_calibration_error`.

    Examples
    --------
    >>> round(ece_noise_floor(np.full(100, 0.5), n_simulations=5000), 2)
    0.04
    """
    check_choice("strategy", strategy, BINNINGS)
    proba = check_probabilities(y_proba, "y_proba")
    confidence = (proba if proba.ndim == 1 else proba.max(axis=1)).astype(np.float64)
    index, _ = BINNINGS[strategy](confidence, check_count("n_bins", n_bins))
    rng = np.random.default_rng(seed)
    errors = [
        np.abs(np.bincount(index, (rng.random(len(index)) < confidence) - confidence)).sum()
        for _ in range(check_count("n_simulations", n_simulations))
    ]
    if quantile is None:
        return float(np.mean(errors)) / len(index)
    return float(np.quantile(errors, check_fraction("quantile", quantile))) / len(index)
