"""Two readings of a batch whose predictions lean towards some classes, as class weights.

Either errors have piled into those classes, and they deserve less confidence; or those classes
have become frequent, and they deserve more.
"""

import numpy as np
from scipy.special import logit

from est_cert._base.features import TINY

ODDS_MARGIN = 1e-4  # log-odds stop here, where float32 still resolves them
_STEPS = 20
_PRIOR_ROWS = 5


def matching_weights(
    proba: np.ndarray, target: np.ndarray, row_shares: np.ndarray | None = None
) -> np.ndarray:
    """The weights under which the mean probabilities equal ``target``, by Sinkhorn's iteration.

    This is related to Lu et al., "Characterizing Out-of-Distribution Error via Optimal Transport".
    """
    weights = np.ones(len(target), proba.dtype)
    for _ in range(_STEPS):
        mass = _mass(proba, weights, row_shares)
        weights = _rescaled(target / np.maximum(mass, TINY), proba.dtype)
    return weights


def mix_weights(proba: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The weights of the likeliest new class mix, by expectation-maximisation.

    From Saerens et al., "Adjusting the Outputs of a Classifier to New a Priori Probabilities".
    """
    weights = np.ones(len(expected), proba.dtype)
    for _ in range(_STEPS):
        ratios = weights * _mass(proba, weights) / expected
        weights = _rescaled(ratios + _PRIOR_ROWS / len(proba), proba.dtype)
    return weights


def _mass(
    proba: np.ndarray, weights: np.ndarray, row_shares: np.ndarray | None = None
) -> np.ndarray:
    """Each class's mean probability after reweighting, per unit of its own weight."""
    if row_shares is None:
        return (1 / (proba @ weights)) @ proba / len(proba)
    return (row_shares / (proba @ weights)) @ proba


def _rescaled(weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.maximum(weights / weights.max(), TINY).astype(dtype)


def reweighted_confidence(proba: np.ndarray, top: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The probability of the original prediction, under each column of ``weights``."""
    own = proba[np.arange(len(top)), top, None]
    return np.minimum(own * weights[top] / (proba @ weights.astype(proba.dtype)), 1)


def log_odds(probability: np.ndarray) -> np.ndarray:
    return logit(np.clip(probability, ODDS_MARGIN, 1 - ODDS_MARGIN))
