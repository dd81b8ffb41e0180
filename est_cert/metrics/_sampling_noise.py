"""How much of a metric is chance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count, check_fraction
from est_cert._base.blocks import row_blocks
from est_cert._base.events import checked, events, in_columns
from est_cert._base.groups import check_groups, mean_size, worth_of
from est_cert._base.inputs import check_probabilities, half_step
from est_cert.metrics._reliability import BINNINGS

_FEW_MISTAKES = 10
# Where a metric is all noise, resampling adds 41% to it, so the resamples lie 3.4 times their bias
# above the truth. A value that is high by chance shows less of a bias, and needs more.
_BIAS_FACTOR = 5
# With fewer surprises expected, the running sum is too far from a Brownian motion.
_MIN_VARIANCE = 25
_N_SIMULATIONS = 999


class Interval(NamedTuple):
    """An interval, which unpacks as a pair.

    Attributes
    ----------
    low, high : float
        Its ends.
    """

    low: float
    high: float


def bootstrap_interval(
    metric: Callable[[np.ndarray, np.ndarray], float],
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    level: float = 0.95,
    n_resamples: int = 1000,
    seed: int | None = 0,
    groups: ArrayLike | None = None,
) -> Interval:
    """The bootstrap interval of any ``metric(y_true, y_proba)``. It always holds the metric itself.

    It is the percentile interval, widened where that fails. Noise biases a binned error upwards,
    so the low end is moved by the bias that the resamples show. And rows with hardly a mistake
    can't show how many others might have, so those are also resampled with one more.

    Parameters
    ----------
    metric : callable
        Gets each resample's labels and probabilities, and returns a number.
    y_true, y_proba : arrays of N rows
        As in `expected_calibration_error`.
    level : float, default=0.95
        How often it should hold the metric of all rows from this source.
    n_resamples : int, default=1000
        At least 2.
    seed : int or None, default=0
        Repeats the draws; None gives new ones.
    groups : array of shape (N,), optional
        Each row's patient or other unit. Whole groups are then drawn, and few widen the interval.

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
    rng, n_rows = np.random.default_rng(seed), len(labels)
    check_count("n_resamples", n_resamples, minimum=2)
    chances = in_columns(proba)
    mistakes = np.flatnonzero(chances.argmax(axis=1) != labels)
    tails = wider = np.array([1 - level, 1 + level]) / 2
    if (units := check_groups(groups, n_rows)) is not None:
        from scipy.special import ndtr, stdtrit

        mistakes, order, sizes = np.unique(units[mistakes]), units.argsort(), np.bincount(units)
        # Hesterberg's expanded percentiles, for as many groups as these are worth.
        freedom = max(worth_of(n_rows, units) - 1, 1)
        wider = ndtr(math.sqrt(1 + 1 / freedom) * stdtrit(freedom, tails))

    def draw(n_surprises: int) -> float:
        if units is None:
            rows = rng.integers(n_rows, size=n_rows)
        else:
            picked = rng.integers(len(sizes), size=len(sizes))
            counts = sizes[picked]
            offsets = np.repeat(sizes.cumsum()[picked] - counts.cumsum(), counts)
            rows, n_surprises = order[offsets + np.arange(len(offsets))], counts[:n_surprises].sum()
        drawn = labels[rows]
        drawn[:n_surprises] = chances[rows[:n_surprises]].argsort(axis=1)[:, -2]
        return metric(drawn, proba[rows])

    estimate = metric(labels, proba)
    draws = np.array([draw(0) for _ in range(n_resamples)])
    ends = [estimate, *np.quantile(draws, wider)]
    ends.append(ends[1] - _BIAS_FACTOR * max(draws.mean() - estimate, 0))
    if len(mistakes) < _FEW_MISTAKES:
        ends.extend(np.quantile([draw(rng.poisson()) for _ in range(n_resamples)], tails))
    low = max(min(ends), 0) if draws.min() >= 0 else min(ends)
    return Interval(float(low), float(max(ends)))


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
    y_proba, n_bins, strategy : array and options
        As in `expected_calibration_error`.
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


def calibration_p_value(
    y_true: ArrayLike, y_proba: ArrayLike, *, seed: int | None = 0, groups: ArrayLike | None = None
) -> float:
    """The chance that a perfectly calibrated model would stray at least as far as this one.

    With the rows in order of confidence, the statistic is the range of the running sum of
    (correct - confidence): Kuiper's, from Arrieta-Ibarra et al., "Metrics of Calibration for
    Probabilistic Predictions". The rows or groups must be independent, so it takes no weights, and
    the calibrator must not have been fitted on them.

    Parameters
    ----------
    y_true, y_proba : arrays of N rows
        As in `expected_calibration_error`.
    seed : int or None, default=0
        For few or very sure rows the chance is simulated, and is then at least 0.001.
    groups : array of shape (N,), optional
        Each row's patient or other unit. With many, the test allows for how alike a group's rows
        are. With few, it takes them to be as alike as they can be.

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
    units = check_groups(groups, len(happened))
    n_alike = mean_size(units)
    if variance >= _MIN_VARIANCE * n_alike:
        if units is not None:
            totals = np.bincount(units, happened - confidence - np.mean(happened - confidence))
            variance = max(variance, float(totals @ totals))
        return _brownian_tail(float(observed) / math.sqrt(variance))
    if n_alike > 1:  # as if each group were copies of one row
        n_groups = int(len(happened) / n_alike + 1e-9)
        merged = np.arange(len(happened)) * n_groups // len(happened)
        expected = levels = np.bincount(merged, levels.repeat(counts)) / np.bincount(merged)
        counts, observed = np.ones(n_groups, int), observed * n_groups / len(happened)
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
