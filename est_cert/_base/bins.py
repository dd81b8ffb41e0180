"""Bins of equal width and of equal count. Each is closed on the right, and the first holds 0."""

import numpy as np


def uniform_bins(values: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the edges."""
    edges = np.arange(n_bins + 1) / n_bins
    index = (values * n_bins).astype(np.intp)
    index -= values <= edges.take(index)  # a value on an edge belongs to the bin below
    return np.maximum(index, 0, out=index), edges


def quantile_bins(values: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the edges: 0, midway between neighbouring bins, and 1.

    Equal values share a bin, so there may be fewer than ``n_bins``. None is empty.
    """
    ordered = np.sort(values)
    last_ranks = np.arange(1, n_bins) * (len(ordered) - 1) // n_bins
    cuts = np.unique(np.searchsorted(ordered, ordered[last_ranks], side="right"))
    cuts = cuts[cuts < len(ordered)]
    below, above = ordered[cuts - 1], ordered[cuts]
    midpoints = (below + above) / 2
    inner = np.where(midpoints < above, midpoints, below)  # adjacent floats have no midpoint
    return np.searchsorted(inner, values), np.concatenate([[0], inner, [1]])
