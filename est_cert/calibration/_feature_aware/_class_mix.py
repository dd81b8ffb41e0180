"""A change of class mix alone, with the same kind of images.

From Alexandari et al., "Maximum Likelihood with Bias-Corrected Calibration is Hard-To-Beat at Label
Shift Adaptation".
"""

import numpy as np
from scipy.stats import chi2

from est_cert._base.features import TINY
from est_cert._base.outputs import softmax
from est_cert.calibration._feature_aware._reference import Reference
from est_cert.calibration._temperature_solver import solve_temperature

_FALSE_ALARMS, _ROWS_PER_CLASS = 0.001, 3
_N_TURNS, _BIAS_STEPS = 4, 30
_MOST_STEPS, _TOLERANCE = 300, 1e-4
_PRIOR_ROWS = 2.0  # of the old mix, so that no class is ruled out


def new_class_mix(
    reference: Reference, proba: np.ndarray, group_size: float
) -> tuple[float, np.ndarray] | None:
    """A power for tempered probabilities, and then a factor for each class.

    None unless the mix has plainly changed, and the fit had the rows to tell each class's bias.
    A group of rows is one piece of evidence.
    """
    shares, n_classes = reference.class_shares, proba.shape[1]
    if reference.logits is None or len(reference.labels) < _ROWS_PER_CLASS * n_classes:
        return None
    logits = reference.logits.astype(np.float32)
    old = softmax(logits)
    by_chance = np.vstack([old, proba]).var(axis=0) * (1 / len(old) + 1 / len(proba))
    squares = (proba.mean(axis=0) - old.mean(axis=0)) ** 2 / (by_chance + TINY)
    if squares.sum() * (1 - 1 / n_classes) / group_size <= chi2.isf(_FALSE_ALARMS, n_classes - 1):
        return None
    # A temperature leaves each class's bias, which would be taken for a change of the mix.
    power, unbiased, odds = 1.0, np.ones(n_classes), np.ones(n_classes)
    prior_rows = _PRIOR_ROWS * group_size
    for _ in range(_N_TURNS):
        best, problem = solve_temperature(power * logits + np.log(unbiased), reference.labels, None)
        if not problem:
            power, unbiased = power / best, unbiased ** (1 / best)
        old = softmax(logits, 1 / power)
        for _ in range(_BIAS_STEPS):
            unbiased *= shares / _mean_with(old, unbiased, shares, prior_rows)
    proba = proba**power
    for _ in range(_MOST_STEPS):
        odds, before = _mean_with(proba, unbiased * odds, shares, prior_rows) / shares, odds
        if np.abs(odds - before) @ shares < _TOLERANCE:
            break
    return float(power), (unbiased * odds).astype(np.float32)


def _mean_with(
    proba: np.ndarray, odds: np.ndarray, shares: np.ndarray, prior_rows: float
) -> np.ndarray:
    """The mean row, once each is multiplied by the odds and sums to 1 again."""
    totals = odds * ((1 / (proba @ odds)) @ proba)
    return (totals + prior_rows * shares) / (len(proba) + prior_rows)
