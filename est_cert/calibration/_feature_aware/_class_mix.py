"""A change of class mix alone, with the same kind of images.

From Alexandari et al., "Maximum Likelihood with Bias-Corrected Calibration is Hard-To-Beat at Label
Shift Adaptation".
"""

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2

from est_cert._base.features import TINY
from est_cert.calibration._feature_aware._reference import Reference

_FALSE_ALARMS = 0.001
_MOST_STEPS, _TOLERANCE = 300, 1e-4
_PRIOR_ROWS = 2.0  # of the old mix, so that no class is ruled out


def class_odds(reference: Reference, proba: np.ndarray) -> np.ndarray | None:
    """A factor for each class's tempered probability. None unless the mix has plainly changed."""
    if reference.logits is None:
        return None
    old, shares = softmax(reference.logits.astype(np.float32), axis=1), reference.class_shares
    gaps, n_classes = proba.mean(axis=0) - old.mean(axis=0), len(shares)
    by_chance = np.vstack([old, proba]).var(axis=0) * (1 / len(old) + 1 / len(proba))
    statistic = np.sum(gaps**2 / (by_chance + TINY)) * (1 - 1 / n_classes)
    if statistic <= chi2.isf(_FALSE_ALARMS, n_classes - 1):
        return None
    # A temperature leaves each class's bias, which would be taken for a change of the mix.
    unbiased = odds = np.ones(n_classes)
    for _ in range(_MOST_STEPS):
        unbiased = unbiased * (step := shares / _mean_with(old, unbiased, shares))
        if np.abs(step - 1).max() < _TOLERANCE:
            break
    for _ in range(_MOST_STEPS):
        odds, before = _mean_with(proba, unbiased * odds, shares) / shares, odds
        if np.abs(odds - before) @ shares < _TOLERANCE:
            break
    return (unbiased * odds).astype(np.float32)


def _mean_with(proba: np.ndarray, odds: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The mean row, once each is multiplied by the odds and sums to 1 again."""
    totals = odds * ((1 / (proba @ odds)) @ proba)
    return (totals + _PRIOR_ROWS * shares) / (len(proba) + _PRIOR_ROWS)
