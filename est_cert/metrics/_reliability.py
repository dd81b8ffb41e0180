"""Accuracy against confidence, bin by bin."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import (
    Weights,
    checked,
    events,
    quantile_bins,
    times,
    uniform_bins,
    weighted,
    weights_of,
)

BINNINGS = {"uniform": uniform_bins, "quantile": quantile_bins}
_Z, _MIN_ROWS_LEFT, _MIN_GAP_TO_LOWEST = 1.645, 41, 0.05  # as published for the adaptive bins
_N_CELLS = 2048  # of the smooth curve
_MIN_WIDTH = 1e-3  # two cells
_BISECTIONS = 14  # of the width's logarithm, which leaves 0.04%
_FREQUENCIES = np.pi * np.arange(_N_CELLS + 1)


@dataclass(frozen=True, eq=False)
class ReliabilityCurve:
    """B bins, from low confidence to high. An empty bin has NaN confidence and accuracy.

    Attributes
    ----------
    confidence, accuracy : arrays of shape (B,)
        The mean of each in the bin.
    counts : array of shape (B,)
        The rows in the bin, or their weight.
    edges : array of shape (B + 1,)
    strategy : str
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    counts: np.ndarray
    edges: np.ndarray
    strategy: str

    @property
    def expected_error(self) -> float:
        """The mean of abs(accuracy - confidence), weighted by count: the ECE."""
        gaps = np.abs(self.accuracy - self.confidence)
        return float(np.nansum(gaps * self.counts) / self.counts.sum())

    @property
    def maximum_error(self) -> float:
        """The largest abs(accuracy - confidence) of any bin: the MCE."""
        return float(np.nanmax(np.abs(self.accuracy - self.confidence)))

    @property
    def support(self) -> np.ndarray:
        """How many rows each accuracy rests on: its count, or the rows under its kernel."""
        if self.strategy != "smooth":
            return self.counts
        # The size of a plain sample whose mean is as precise as the kernel's.
        span = min(1.0, 2 * math.sqrt(math.pi) * max(self.expected_error, _MIN_WIDTH))
        return np.minimum(self.counts * _N_CELLS * span, self.counts.sum())

    @property
    def accuracy_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and high ends of each bin's exact 95% interval, by Clopper and Pearson."""
        from scipy.special import betaincinv

        hits, misses = np.maximum(self.support, 1) * [self.accuracy, 1 - self.accuracy]
        low = np.where(hits == 0, 0, betaincinv(hits, misses + 1, 0.025))
        return low, np.where(misses == 0, 1, betaincinv(hits + 1, misses, 0.975))


def reliability_curve(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    strategy: str = "uniform",
    sample_weight: ArrayLike | None = None,
) -> ReliabilityCurve:
    """Bin the predictions by confidence. `est_cert.plots.reliability_diagram` draws the result.

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.
    n_bins : int, default=15
        Ignored by "adaptive" and "smooth".
    strategy : "uniform", "quantile", "adaptive" or "smooth", default="uniform"
        Bins of equal width; of equal count, with ties kept together; Ding et al.'s, which choose
        their own number; or the kernel of `smooth_calibration_error`, on a fine grid.

    Returns
    -------
    ReliabilityCurve
        The bins, from low confidence to high.

    Examples
    --------
    >>> reliability_curve([0, 1, 1], [0.2, 0.4, 0.9], n_bins=2).accuracy
    array([0.5, 1. ])
    """
    rows = weighted(events(*checked(y_true, y_proba)), sample_weight)
    return curve_of(*rows, n_bins=n_bins, strategy=strategy)


def curve_of(
    happened: np.ndarray,
    confidence: np.ndarray,
    weights: Weights = None,
    *,
    n_bins: int = 15,
    strategy: str = "uniform",
) -> ReliabilityCurve:
    check_choice("strategy", strategy, (*BINNINGS, "adaptive", "smooth"))
    n_bins = check_count("n_bins", n_bins)
    if strategy == "adaptive":
        return _adaptive_curve(happened, confidence, weights)

    def tally(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        values, own_weights = confidence[rows], weights_of(rows, weights)
        if strategy == "quantile":
            index, edges = quantile_bins(values, n_bins, own_weights)
        else:
            index, edges = uniform_bins(values, _N_CELLS if strategy == "smooth" else n_bins)
        size = len(edges) - 1
        outcomes = np.bincount(2 * index + happened[rows], own_weights, 2 * size).reshape(-1, 2).T
        return np.vstack([outcomes, np.bincount(index, times(values, own_weights), size)]), edges

    # Uniform edges don't depend on the rows, so those can be counted in blocks.
    blocks = [slice(None)] if strategy == "quantile" else row_blocks(len(confidence), 4)
    tallies, (edges, *_) = zip(*map_blocks(tally, blocks))
    misses, hits, total_confidence = np.sum(tallies, axis=0)
    counts = misses + hits
    if strategy == "smooth":
        counts, hits, total_confidence = _smoothed(counts, hits, total_confidence)
    elif weights is None:
        counts = counts.astype(np.intp)
    with np.errstate(invalid="ignore"):
        return ReliabilityCurve(total_confidence / counts, hits / counts, counts, edges, strategy)


def _adaptive_curve(
    happened: np.ndarray, confidence: np.ndarray, weights: Weights
) -> ReliabilityCurve:
    # Ties keep their input order, as in the authors' program.
    order = np.argsort(-confidence, kind="stable")
    descending, outcomes = confidence[order], happened[order]
    if weights is not None:  # a bin may end inside a heavy row, as it may between that row's copies
        weights = weights[order] * (round(weights.sum()) / weights.sum())
    ends = np.arange(1.0, len(order) + 1) if weights is None else weights.cumsum()
    sizes = _adaptive_sizes(descending, ends)
    cuts = np.r_[0, sizes.cumsum()]
    sums = [
        np.diff(np.interp(cuts, np.r_[0, ends], np.r_[0, np.cumsum(times(one, weights))]))
        for one in (descending, outcomes)
    ]
    firsts, lasts = (ends.searchsorted(cuts[1:-1] - back, "right") for back in (0, 1))
    mean_confidence, accuracy = np.clip(sums / sizes, 0, 1)
    inner_edges = (descending[firsts] + descending[lasts]) / 2
    edges = np.concatenate([descending[:1], inner_edges, descending[-1:]])
    return ReliabilityCurve(
        mean_confidence[::-1], accuracy[::-1], sizes[::-1], edges[::-1], "adaptive"
    )


def _adaptive_sizes(descending: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Ding et al.'s bins, narrow where rows are dense, over confidences from high to low.

    ``ends`` is the running total of the weights, up to a whole number. Sizes are in weight.
    """
    n_rows = round(ends[-1])

    def at(rank: int) -> float:
        return descending[ends.searchsorted(float(rank), "right")]

    def target_size(first: int, last: int) -> float:
        """The rows that a bin needs for its accuracy to be known to within its width."""
        width = float(at(first) - at(last))
        return 0.25 * (_Z / width) ** 2 if width > 1e-100 else math.inf

    def is_full(first: int, last: int) -> bool:
        return last - first + 1 > target_size(first, last)

    clear_of_lowest = int(np.count_nonzero(descending - descending[-1] > _MIN_GAP_TO_LOWEST))
    if clear_of_lowest:
        clear_of_lowest = round(ends[clear_of_lowest - 1])
    allowed_ends = range(max(0, min(n_rows - _MIN_ROWS_LEFT, clear_of_lowest)))
    starts = [0]
    while True:
        # A growing bin gains rows while its target falls, so the first full one can be bisected.
        end = bisect_left(allowed_ends, True, starts[-1], key=lambda j: is_full(starts[-1], j))
        if end >= len(allowed_ends):
            break
        starts.append(end + 1)
    sizes = np.diff([*starts, n_rows])

    shortfall = target_size(starts[-1], n_rows - 1) - sizes[-1]
    if len(sizes) > 1 and 0 < shortfall < math.inf:
        gift = math.floor(shortfall * sizes[-1] / n_rows)
        # The authors' program has no such guard, and then makes bins of negative size.
        if gift < sizes[:-1].min():
            sizes[:-1] -= gift
            sizes[-1] += gift * (len(sizes) - 1)
    return sizes


def _smoothed(counts: np.ndarray, hits: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Spread these sums by a Gaussian, reflected at 0 and 1, whose width is the error left."""
    sums = np.array([counts, hits, confidence])
    # A mirror image makes the transform's circular convolution a reflected one.
    spectra = np.fft.rfft(np.hstack([sums, sums[:, ::-1]]))
    gaps = (spectra[1] - spectra[2]) / counts.sum()
    narrow, wide = _MIN_WIDTH, 1.0
    for _ in range(_BISECTIONS):
        width = math.sqrt(narrow * wide)
        is_too_narrow = np.abs(_blurred(gaps, width)).sum() > width
        narrow, wide = (width, wide) if is_too_narrow else (narrow, width)
    sums = _blurred(spectra, wide)
    # Far from every row, only the transform's rounding is left.
    return np.where(sums[0] > 1e-11 * sums[0].max(), np.clip(sums, 0, np.abs(sums[0])), 0)


def _blurred(spectra: np.ndarray, width: float) -> np.ndarray:
    damping = np.exp(np.maximum(-0.5 * (_FREQUENCIES * width) ** 2, -100))
    return np.fft.irfft(spectra * damping)[..., :_N_CELLS]
