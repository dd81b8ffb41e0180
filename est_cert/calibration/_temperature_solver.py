"""The temperature of least NLL, by safeguarded Newton steps on 1/T, in which NLL is convex."""

import math

import numpy as np

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import Weights, times, total_weight, weights_of

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-3, 1e3
_WARM_START_VALUES, _WARM_START_ROWS = 2**20, 500
_MAX_STEPS = 100
# Halley's correction makes each step's error the cube of the last, so this leaves about 1e-9.
_STEP_TOLERANCE = 1e-3


def solve_temperature(
    logits: np.ndarray, labels: np.ndarray, weights: Weights = None
) -> tuple[float, str | None]:
    """Return T and, if these data can't determine it, why not."""
    n_rows = len(logits)
    blocks = row_blocks(*logits.shape)
    peaks = np.concatenate(map_blocks(lambda rows: _row_maxima(logits[rows]), blocks))
    shortfalls = peaks - logits[np.arange(n_rows), labels].astype(np.float64)
    mean_shortfall = float(np.average(shortfalls, weights=weights))
    if mean_shortfall == 0:
        return _temperature_without_errors(logits, peaks, weights)

    start, stride = 1.0, min(logits.size // _WARM_START_VALUES, n_rows // _WARM_START_ROWS)
    if stride >= 4:
        some = slice(None, None, stride)
        start = _solve(logits[some], peaks[some], weights_of(some, weights), mean_shortfall, start)
    temperature = 1 / _solve(logits, peaks, weights, mean_shortfall, start)
    if temperature >= MAX_TEMPERATURE:
        return MAX_TEMPERATURE, _why_so_high(logits, labels, weights)
    if temperature <= MIN_TEMPERATURE:
        return MIN_TEMPERATURE, "the logits are so small that the best value is out of range"
    return temperature, None


def _why_so_high(logits: np.ndarray, labels: np.ndarray, weights: Weights) -> str:
    accuracy = np.average(logits.argmax(axis=1) == labels, weights=weights)
    chance = 1 / logits.shape[1]
    if accuracy <= chance + 3 * math.sqrt(chance * (1 - chance) / len(labels)):
        return "the scores do no better than chance, so check the labels and their order"
    return (
        f"the scores are {accuracy:.1%} accurate, but the best value is out of range, because the "
        "logits are huge or some rows give their true class an extremely low one"
    )


def _temperature_without_errors(
    logits: np.ndarray, peaks: np.ndarray, weights: Weights
) -> tuple[float, str]:
    """With no mistake, NLL falls for ever as T does. Stop where half a mistake is expected."""
    gaps = peaks[:, None] - logits
    smallest_gaps = np.where(gaps > 0, gaps, np.inf).min(axis=1)
    if np.isinf(smallest_gaps).all():
        return 1.0, "every row gives all classes the same score"
    finite = np.isfinite(smallest_gaps)
    typical_gap = _median(smallest_gaps[finite], weights_of(finite, weights))
    n_rows = total_weight(weights, len(logits))
    inverse = _solve(logits, peaks, weights, 0.5 * typical_gap / (n_rows + 1), 1.0)
    return min(1.0, 1 / inverse), "every prediction is correct, so more held-out rows are needed"


def _median(values: np.ndarray, weights: Weights) -> float:
    low, negated_high = (
        np.quantile(one, 0.5, weights=weights, method="inverted_cdf") for one in (values, -values)
    )
    return float(low - negated_high) / 2


def _row_maxima(block: np.ndarray) -> np.ndarray:
    # NumPy reduces a short last axis slowly.
    return block.T.copy().max(axis=0) if block.shape[1] < 32 else block.max(axis=1)


def _solve(
    logits: np.ndarray, peaks: np.ndarray, weights: Weights, mean_shortfall: float, inverse: float
) -> float:
    """Find where the softmax expects to fall as far short of each row's peak as the labels do."""
    lowest, highest = 1 / MAX_TEMPERATURE, 1 / MIN_TEMPERATURE
    too_low, too_high = 0.0, math.inf
    for _ in range(_MAX_STEPS):
        mean, curvature, skew = _cumulants(logits, peaks, weights, inverse)
        slope = mean + mean_shortfall
        if slope == 0:
            break
        too_low, too_high = (inverse, too_high) if slope < 0 else (too_low, inverse)
        if too_low >= highest or too_high <= lowest or too_high - too_low < 1e-9 * inverse:
            break
        step = -slope / curvature if curvature > 0 else -math.copysign(math.inf, slope)
        if curvature > 0 and abs(correction := step * skew / (2 * curvature)) < 0.9:
            step /= 1 + correction
        if abs(step) < _STEP_TOLERANCE * inverse:
            return min(max(inverse + step, lowest), highest)
        inverse = min(max(inverse + step, inverse / 4, lowest), inverse * 4, highest)
        if not too_low < inverse < too_high:
            inverse = math.sqrt(too_low * too_high)
    return inverse


def _cumulants(
    logits: np.ndarray, peaks: np.ndarray, weights: Weights, inverse: float
) -> list[float]:
    """Mean, variance and third cumulant of (logit - peak) under each row's softmax, averaged."""

    def sums(rows: slice) -> list[float]:
        gaps = logits[rows] - peaks[rows, None]
        gaps *= inverse
        # Further down, the terms become denormal and slow, and a masking -1e30 would overflow.
        np.maximum(gaps, -80, out=gaps)
        terms = np.exp(gaps)
        total = np.einsum("nk->n", terms).astype(np.float64)
        terms *= gaps
        first = np.einsum("nk->n", terms) / total
        terms *= gaps
        second = np.einsum("nk->n", terms) / total
        third = np.einsum("nk,nk->n", terms, gaps) / total
        variance = second - first**2
        cumulants = (first, variance, third - first * (2 * variance + second))
        return [times(one, weights_of(rows, weights)).sum() for one in cumulants]

    totals = np.sum(map_blocks(sums, row_blocks(*logits.shape)), axis=0)
    return (totals / total_weight(weights, len(logits)) / inverse ** np.arange(1, 4)).tolist()
