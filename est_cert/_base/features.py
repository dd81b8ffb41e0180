"""Checks and small sums on a network's features, which are arrays of shape (N, D)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from est_cert._base.blocks import row_blocks
from est_cert._base.inputs import as_numbers

Features = ArrayLike | Sequence[ArrayLike]  # the network's own, then any witnesses'
Views = tuple[np.ndarray, ...]
TINY = 1e-12


def check_features(features: Features, n_rows: int | None = None) -> Views:
    is_several = isinstance(features, list | tuple) and features and np.ndim(features[0]) > 1
    views = tuple(as_numbers(one, "features") for one in (features if is_several else [features]))  # type: ignore[union-attr]
    for view in views:
        if view.ndim != 2 or len(view) != (n_rows or len(views[0])):
            raise ValueError(
                f"features must have shape ({n_rows or 'N'}, D), with a row for each image, or be "
                f"a list of such arrays; got shape {view.shape}."
            )
        for rows in row_blocks(*view.shape):
            if not (finite := np.isfinite(view[rows]).all(axis=1)).all():
                raise ValueError(
                    f"features holds NaN or infinity, first in row {rows.start + finite.argmin()}."
                )
    return views


def require_widths(views: Views, widths: Sequence[int]) -> None:
    if (found := [view.shape[1] for view in views]) != list(widths):
        raise ValueError(
            f"features must be {len(widths)} array(s) with {list(widths)} columns, as in the fit; "
            f"got {found}."
        )


def unit(rows: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows) + TINY)
    return rows / lengths[:, None]


def class_sums(rows: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    entries = np.ones(len(labels), rows.dtype), (labels, np.arange(len(labels)))
    return csr_array(entries, (n_classes, len(labels))) @ rows


def sample_rows(n_rows: int, limit: int, first: np.ndarray | None = None) -> np.ndarray:
    """At most ``limit`` row numbers, at random but always the same. ``first`` marks favourites."""
    order = np.random.default_rng(0).permutation(n_rows)
    if first is not None:
        order = order[np.argsort(~first[order], kind="stable")]
    return np.sort(order[:limit])
