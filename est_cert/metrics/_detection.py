"""How well low confidence tells foreign images from familiar ones."""

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_fraction
from est_cert._base.events import checked_confidence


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
