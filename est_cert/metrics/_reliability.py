"""Accuracy against confidence, bin by bin."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.bins import quantile_bins, uniform_bins
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import Weights, checked, events, times, weighted, weights_of
from est_cert.metrics._adaptive_bins import adaptive_bin_sizes
from est_cert.metrics._smoothing import N_CELLS, rows_under_kernel, smoothed

_Z_95 = 1.959963984540054
BINNINGS = {"uniform": uniform_bins, "quantile": quantile_bins}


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
        if self.strategy == "smooth":
            return rows_under_kernel(self.counts, self.expected_error)
        return self.counts

    @property
    def accuracy_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and high ends of each bin's 95% Wilson interval."""
        n, p = np.maximum(self.support, 1), self.accuracy
        centre = n * p + _Z_95**2 / 2
        reach = _Z_95 * np.sqrt(n * p * (1 - p) + _Z_95**2 / 4)
        scale = n + _Z_95**2
        return np.clip((centre - reach) / scale, 0, p), np.clip((centre + reach) / scale, p, 1)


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
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    n_bins : int, default=15
        Ignored by "adaptive" and "smooth".
    strategy : "uniform", "quantile", "adaptive" or "smooth", default="uniform"
        Bins of equal width; of equal count, with ties kept together; Ding et al.'s, which choose
        their own number; or the kernel of `smooth_calibration_error`, on a fine grid.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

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
            index, edges = uniform_bins(values, N_CELLS if strategy == "smooth" else n_bins)
        size = len(edges) - 1
        outcomes = np.bincount(2 * index + happened[rows], own_weights, 2 * size).reshape(-1, 2).T
        return np.vstack([outcomes, np.bincount(index, times(values, own_weights), size)]), edges

    # Uniform edges don't depend on the rows, so those can be counted in blocks.
    blocks = [slice(None)] if strategy == "quantile" else row_blocks(len(confidence), 4)
    tallies, (edges, *_) = zip(*map_blocks(tally, blocks))
    misses, hits, total_confidence = np.sum(tallies, axis=0)
    counts = misses + hits
    if strategy == "smooth":
        counts, hits, total_confidence = smoothed(counts, hits, total_confidence)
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
    if weights is None:
        sizes = adaptive_bin_sizes(descending)
        starts = np.cumsum(sizes) - sizes
        sums = [np.add.reduceat(one, starts, dtype=np.float64) for one in (descending, outcomes)]
        firsts, lasts = starts[1:], starts[1:] - 1
    else:  # a bin may end inside a heavy row, as it may between that row's copies
        weights = weights[order] * (round(weights.sum()) / weights.sum())
        ends = weights.cumsum()
        sizes = adaptive_bin_sizes(descending, ends)
        cuts = np.r_[0, sizes.cumsum()]
        sums = [
            np.diff(np.interp(cuts, np.r_[0, ends], np.r_[0, np.cumsum(one * weights)]))
            for one in (descending, outcomes)
        ]
        firsts, lasts = (ends.searchsorted(cuts[1:-1] - back, "right") for back in (0, 1))
    mean_confidence, accuracy = np.clip(sums / sizes, 0, 1)
    inner_edges = (descending[firsts] + descending[lasts]) / 2
    edges = np.concatenate([descending[:1], inner_edges, descending[-1:]])
    return ReliabilityCurve(
        mean_confidence[::-1], accuracy[::-1], sizes[::-1], edges[::-1], "adaptive"
    )
