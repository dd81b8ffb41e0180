"""Accuracy against confidence, bin by bin."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.bins import quantile_bins, uniform_bins
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import checked, events
from est_cert.metrics._adaptive_bins import adaptive_bin_sizes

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
    def accuracy_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and high ends of each bin's 95% Wilson interval."""
        n, p = np.maximum(self.counts, 1), self.accuracy
        centre = n * p + _Z_95**2 / 2
        reach = _Z_95 * np.sqrt(n * p * (1 - p) + _Z_95**2 / 4)
        scale = n + _Z_95**2
        return np.clip((centre - reach) / scale, 0, p), np.clip((centre + reach) / scale, p, 1)


def reliability_curve(
    y_true: ArrayLike, y_proba: ArrayLike, *, n_bins: int = 15, strategy: str = "uniform"
) -> ReliabilityCurve:
    """Bin the predictions by confidence. `est_cert.plots.reliability_diagram` draws the result.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    n_bins : int, default=15
        Ignored by "adaptive".
    strategy : "uniform", "quantile" or "adaptive", default="uniform"
        Bins of equal width; of equal count, with ties kept together; or Ding et al.'s, which choose
        their own number.

    Returns
    -------
    ReliabilityCurve
        The bins, from low confidence to high.

    Examples
    --------
    >>> reliability_curve([0, 1, 1], [0.2, 0.4, 0.9], n_bins=2).accuracy
    array([0.5, 1. ])
    """
    return curve_of(*events(*checked(y_true, y_proba)), n_bins=n_bins, strategy=strategy)


def curve_of(
    happened: np.ndarray, confidence: np.ndarray, *, n_bins: int = 15, strategy: str = "uniform"
) -> ReliabilityCurve:
    check_choice("strategy", strategy, (*BINNINGS, "adaptive"))
    n_bins = check_count("n_bins", n_bins)
    if strategy == "adaptive":
        return _adaptive_curve(happened, confidence)

    def tally(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        index, edges = BINNINGS[strategy](confidence[rows], n_bins)
        size = len(edges) - 1
        outcomes = np.bincount(2 * index + happened[rows], minlength=2 * size).reshape(-1, 2).T
        return np.vstack([outcomes, np.bincount(index, confidence[rows], size)]), edges

    # Uniform edges don't depend on the rows, so those can be counted in blocks.
    blocks = row_blocks(len(confidence), 4) if strategy == "uniform" else [slice(None)]
    tallies, (edges, *_) = zip(*map_blocks(tally, blocks))
    misses, hits, total_confidence = np.sum(tallies, axis=0)
    counts = (misses + hits).astype(np.intp)
    with np.errstate(invalid="ignore"):
        return ReliabilityCurve(total_confidence / counts, hits / counts, counts, edges, strategy)


def _adaptive_curve(happened: np.ndarray, confidence: np.ndarray) -> ReliabilityCurve:
    # Ties keep their input order, as in the authors' program.
    order = np.argsort(-confidence, kind="stable")
    descending = confidence[order]
    sizes = adaptive_bin_sizes(descending)
    starts = np.cumsum(sizes) - sizes
    mean_confidence, accuracy = (
        np.add.reduceat(values, starts, dtype=np.float64) / sizes
        for values in (descending, happened[order])
    )
    inner_edges = (descending[starts[1:]] + descending[starts[1:] - 1]) / 2
    edges = np.concatenate([descending[:1], inner_edges, descending[-1:]])
    return ReliabilityCurve(
        mean_confidence[::-1], accuracy[::-1], sizes[::-1], edges[::-1], "adaptive"
    )
