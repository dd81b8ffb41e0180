"""Bins of equal width and of equal count. Each is closed on the right, and the first holds 0."""

import numpy as np


def uniform_bins(values: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the edges."""
    edges = np.arange(n_bins + 1) / n_bins
    index = (values * n_bins).astype(np.intp)
    index -= values <= edges.take(index)  # a value on an edge belongs to the bin below
    return np.maximum(index, 0, out=index), edges


def quantile_bins(
    values: np.ndarray, n_bins: int, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the edges: 0, midway between neighbouring bins, and 1.

    Equal values share a bin, so there may be fewer than ``n_bins``. None is empty.
    """
    if weights is None:
        ordered = np.sort(values)
        last_ranks = np.arange(1, n_bins) * (len(ordered) - 1) // n_bins
    else:
        order = np.argsort(values)
        ordered, ends = values[order], weights[order].cumsum()
        last_ranks = np.searchsorted(ends, np.arange(1, n_bins) * (ends[-1] - 1) // n_bins, "right")
    cuts = np.unique(np.searchsorted(ordered, ordered[last_ranks], side="right"))
    cuts = cuts[cuts < len(ordered)]
    below, above = ordered[cuts - 1], ordered[cuts]
    midpoints = (below + above) / 2
    inner = np.where(midpoints < above, midpoints, below)  # adjacent floats have no midpoint
    return np.searchsorted(inner, values), np.concatenate([[0], inner, [1]])
