"""Answering only when confident: the errors and the foreign images that a threshold keeps out."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_fraction
from est_cert._base.events import checked_confidence, checked_outcomes
from est_cert._base.groups import check_groups, highest_rate

_CANDIDATE_COVERAGES = np.arange(1, 21) / 20


@dataclass(frozen=True, eq=False)
class RiskCoverageCurve:
    """What happens if only rows with confidence >= threshold are answered.

    Attributes
    ----------
    thresholds : array
        Each distinct confidence, from high to low.
    coverage, risk : arrays
        The share of rows answered, and the error rate among those.
    area : float
        AURC: the mean risk over all N coverages, with tied rows in random order. Lower is better.
    """

    thresholds: np.ndarray
    coverage: np.ndarray
    risk: np.ndarray
    area: float


@dataclass(frozen=True)
class AbstentionThreshold:
    """Answer when confidence >= ``threshold``.

    Attributes
    ----------
    threshold : float
        Infinite if none could be certified; the coverage is then 0, and both errors are NaN.
    coverage, error : float
        The share answered and the error rate among those, as seen on the given rows.
    error_bound : float
        The certified limit for new rows.
    """

    threshold: float
    coverage: float
    error: float
    error_bound: float


def _tally(correct: ArrayLike, confidence: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct confidences from high to low, and the rows and errors at or above each."""
    right, values = checked_outcomes(correct, confidence)
    distinct, group = np.unique(-values, return_inverse=True)
    return -distinct, np.bincount(group).cumsum(), np.bincount(group, ~right).cumsum()


def risk_coverage_curve(correct: ArrayLike, confidence: ArrayLike) -> RiskCoverageCurve:
    """The error rate against the share of rows answered.

    Parameters
    ----------
    correct : array of shape (N,)
        Whether each prediction was right.
    confidence : array of shape (N,)
        The stated chance that it was, from 0 to 1.

    Returns
    -------
    RiskCoverageCurve
        One point for each distinct confidence.

    Examples
    --------
    >>> risk_coverage_curve([1, 1, 0, 0], [0.9, 0.8, 0.7, 0.7]).risk
    array([0. , 0. , 0.5])
    """
    thresholds, answered, errors = _tally(correct, confidence)
    ranks = np.arange(1, answered[-1] + 1)
    area = np.mean(np.interp(ranks, np.r_[0, answered], np.r_[0, errors]) / ranks)
    return RiskCoverageCurve(thresholds, answered / answered[-1], errors / answered, float(area))


def abstention_threshold(
    correct: ArrayLike,
    confidence: ArrayLike,
    *,
    max_error: float,
    level: float = 0.95,
    groups: ArrayLike | None = None,
) -> AbstentionThreshold:
    """The lowest threshold whose error rate is at most ``max_error``, with probability ``level``.

    It tries 20 coverages, each with an exact binomial bound at (1 - level) / 20, after Geifman
    and El-Yaniv, "Selective Classification for Deep Neural Networks". Pass rows that neither the
    network nor the calibrator was fitted on. The bound holds for new rows from the same source,
    and not under shift.

    Parameters
    ----------
    correct, confidence : arrays of shape (N,)
        As in `risk_coverage_curve`.
    max_error : float
        The highest acceptable error rate among the answered rows.
    level : float, default=0.95
        The probability with which the bound holds.
    groups : array of shape (N,), optional
        As in `operating_point`.

    Returns
    -------
    AbstentionThreshold
        Its threshold is infinite if none could be certified.

    Examples
    --------
    >>> confidence = np.linspace(0.5, 1, 1000)
    >>> abstention_threshold(confidence > 0.6, confidence, max_error=0.05).coverage
    0.8
    """
    check_fraction("max_error", max_error)
    miss_chance = (1 - check_fraction("level", level)) / len(_CANDIDATE_COVERAGES)
    thresholds, answered, errors = _tally(correct, confidence)
    right, values = checked_outcomes(correct, confidence)
    coverage, units = answered / answered[-1], check_groups(groups, len(right))
    for i in np.searchsorted(coverage, _CANDIDATE_COVERAGES)[::-1]:
        bound = highest_rate(~right, units, miss_chance, values >= thresholds[i])
        if bound <= max_error:
            figures = (thresholds[i], coverage[i], errors[i] / answered[i], bound)
            return AbstentionThreshold(*map(float, figures))
    return AbstentionThreshold(math.inf, 0.0, math.nan, math.nan)


def foreign_auroc(familiar: ArrayLike, foreign: ArrayLike) -> float:
    """The chance that a familiar image gets more confidence than a foreign one. Ties count half.

    Parameters
    ----------
    familiar, foreign : arrays of shapes (N,) and (M,)
        The confidence on images like the training ones, and on images of no known class.

    Returns
    -------
    float
        The area under the ROC curve: 0.5 is chance, and 1 is perfect.

    Examples
    --------
    >>> foreign_auroc([0.9, 0.6], [0.7, 0.1])
    0.75
    """
    known = checked_confidence(familiar, "familiar")
    unknown = np.sort(checked_confidence(foreign, "foreign"))
    below = np.searchsorted(unknown, known, "left") + np.searchsorted(unknown, known, "right")
    return float(below.mean() / (2 * len(unknown)))


def foreign_false_positive_rate(
    familiar: ArrayLike, foreign: ArrayLike, *, recall: float = 0.95
) -> float:
    """The share of foreign images that pass the threshold which keeps ``recall`` of the familiar.

    Parameters
    ----------
    familiar, foreign : arrays of shapes (N,) and (M,)
        The confidence on images like the training ones, and on images of no known class.
    recall : float, default=0.95
        The share of familiar images to keep.

    Returns
    -------
    float
        From 0 to 1. Lower is better.

    Examples
    --------
    >>> foreign_false_positive_rate([0.9, 0.6], [0.7, 0.1])
    0.5
    """
    descending = -np.sort(-checked_confidence(familiar, "familiar"))
    kept = np.arange(1, len(descending) + 1) / len(descending)
    threshold = descending[np.searchsorted(kept, check_fraction("recall", recall))]
    return float(np.mean(checked_confidence(foreign, "foreign") >= threshold))
