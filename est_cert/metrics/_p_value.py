"""A test of calibration that needs no bins."""

import math

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import row_blocks
from est_cert._base.events import checked, events
from est_cert._base.rounding import half_step

# With fewer surprises expected, the running sum is too far from a Brownian motion.
_MIN_VARIANCE = 25
_N_SIMULATIONS = 999


def calibration_p_value(y_true: ArrayLike, y_proba: ArrayLike, *, seed: int | None = 0) -> float:
    """The chance that a perfectly calibrated model would stray at least as far as this one.

    With the rows in order of confidence, the statistic is the range of the running sum of
    (correct - confidence): Kuiper's, from Arrieta-Ibarra et al., "Metrics of Calibration for
    Probabilistic Predictions". The rows must be independent, so it takes no weights, and the
    calibrator must not have been fitted on them.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    seed : int or None, default=0
        For few or very sure rows the chance is simulated, and is then at least 0.001.

    Returns
    -------
    float
        A small value shows a fault, but not its size. A large one doesn't prove calibration.

    Examples
    --------
    >>> calibration_p_value([1] * 70 + [0] * 30, [0.9] * 100)
    0.001
    """
    happened, confidence = events(*checked(y_true, y_proba))
    levels, counts = np.unique(confidence, return_counts=True)
    hits = np.diff(np.searchsorted(np.sort(confidence[happened]), levels, "right"), prepend=0)
    # A rounded 0 or 1 stands for whichever value within half a step fits best.
    slack = half_step(np.minimum(levels, 1 - levels)) * np.isin(levels, (0, 1))
    levels = np.clip(hits / counts, levels - slack, levels + slack)
    expected = counts * levels
    observed, variance = _range_of(hits - expected), float(np.sum(expected * (1 - levels)))
    if variance >= _MIN_VARIANCE:
        return _brownian_tail(float(observed) / math.sqrt(variance))
    rng, n_as_far = np.random.default_rng(seed), 0
    for draws in row_blocks(_N_SIMULATIONS, len(levels)):
        simulated = rng.binomial(counts, levels, (draws.stop - draws.start, len(levels)))
        n_as_far += int(np.sum(_range_of(simulated - expected) >= observed - 1e-9))
    return (n_as_far + 1) / (_N_SIMULATIONS + 1)


def _range_of(steps: np.ndarray) -> np.ndarray:
    walk = steps.cumsum(axis=-1)
    return walk.max(axis=-1, initial=0) - walk.min(axis=-1, initial=0)


def _brownian_tail(spread: float) -> float:
    """The chance that a standard Brownian motion's range exceeds ``spread``: Feller's series."""
    if spread < 0.3:  # the series is slow here, and 1 to twenty digits
        return 1.0
    terms = ((-1) ** (k - 1) * k * math.erfc(k * spread / math.sqrt(2)) for k in range(1, 40))
    return min(1.0, 4 * math.fsum(terms))
