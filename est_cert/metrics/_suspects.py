"""The labels that a model's predictions speak against."""

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.events import checked, in_columns


def suspect_labels(y_true: ArrayLike, y_proba: ArrayLike) -> np.ndarray:
    """A queue for review: the rows whose label is not the model's answer.

    They are ranked by the probability of the given label.

    Parameters
    ----------
    y_true, y_proba : arrays of N rows
        The given labels, and a probability for each class or for class 1. A network that was
        trained on these rows has learnt their wrong labels too.

    Returns
    -------
    array of row numbers
        The likeliest to be mislabelled first. Later ones are mostly the model's own mistakes.

    Examples
    --------
    >>> suspect_labels([0, 0, 1, 0, 1], [0.1, 0.6, 0.9, 0.99, 0.8])
    array([3, 1])
    """
    labels, proba = checked(y_true, y_proba)
    proba = in_columns(proba)
    chances = proba[np.arange(len(labels)), labels]
    rows = np.flatnonzero(chances < proba.max(axis=1))
    return rows[np.argsort(chances[rows], kind="stable")]
