"""Pairs of (did it happen, its stated probability), which every calibration metric judges, and
their bins. Each bin is closed on the right, and the first holds 0.
"""

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.class_names import class_indices, column_names, in_class_order, positive_class
from est_cert._base.inputs import check_labels, check_probabilities, check_weights

Pair = tuple[np.ndarray, np.ndarray]
Labels = np.ndarray  # checked: class indices, or a 0 or 1 for each label
Weights = np.ndarray | None  # None counts every row once


def matched(y_true: ArrayLike, y_proba: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    """Where the probabilities are a DataFrame, labels meet its columns by name."""
    if names := column_names(y_proba := in_class_order(y_proba, None)):
        return class_indices(y_true, names, "y_true"), y_proba
    return in_class_order(y_true, None), y_proba


def checked(y_true: ArrayLike, y_proba: ArrayLike) -> Pair:
    y_true, y_proba = matched(y_true, y_proba)
    proba = check_probabilities(y_proba, "y_proba")
    return check_labels(y_true, proba.shape, "y_true"), proba


def in_columns(proba: np.ndarray) -> np.ndarray:
    """A sigmoid gets a column for each of its two classes."""
    if proba.size > len(proba):
        return proba
    return np.column_stack([1 - proba.astype(np.float64), proba])


def against_the_rest(
    y_true: ArrayLike, y_proba: ArrayLike, positive: int | str
) -> tuple[np.ndarray, np.ndarray, int]:
    """Which rows are of this class, their probabilities of it in float64, and its number."""
    labels, proba = checked(y_true, y_proba)
    proba = in_columns(proba)
    positive = positive_class(positive, proba.shape[1], column_names(in_class_order(y_proba, None)))
    scores, is_positive = proba[:, positive].astype(np.float64), labels == positive
    if is_positive.all() or not is_positive.any():
        raise ValueError(
            f"This needs rows of the positive class and of others, but there are "
            f"{is_positive.sum():,} positives in {len(labels):,} rows."
        )
    return is_positive, scores, positive


def weighted(pair: Pair, sample_weight: ArrayLike | None) -> tuple[np.ndarray, np.ndarray, Weights]:
    """The pair and its checked weights, less the rows that weigh nothing."""
    weights = check_weights(sample_weight, len(pair[0]))
    if weights is None or weights.all():
        return *pair, weights
    kept = weights > 0
    return pair[0][kept], pair[1][kept], weights[kept]


def total_weight(weights: Weights, n_rows: int) -> float:
    return n_rows if weights is None else float(weights.sum())


def times(values: np.ndarray, weights: Weights) -> np.ndarray:
    return values if weights is None else values * weights


def weights_of(rows: slice | np.ndarray, weights: Weights) -> Weights:
    return None if weights is None else weights[rows]


def checked_confidence(values: ArrayLike, name: str = "confidence") -> np.ndarray:
    confidence = check_probabilities(values, name, logits_advice="Is it a percentage, or a logit?")
    if confidence.ndim != 1:
        raise ValueError(f"{name} must have one value for each row; got shape {confidence.shape}.")
    return confidence.astype(np.float64, copy=False)


def checked_outcomes(correct: ArrayLike, confidence: ArrayLike) -> Pair:
    values = checked_confidence(confidence)
    return check_labels(correct, values.shape, "correct") == 1, values


def events(labels: np.ndarray, proba: np.ndarray) -> Pair:
    """From checked input to boolean outcomes and float64 probabilities."""
    if proba.ndim == 1:
        return labels == 1, proba.astype(np.float64, copy=False)
    correct, confidence = np.empty(len(proba), bool), np.empty(len(proba))

    def read_top_label(rows: slice) -> None:
        block = proba[rows]
        top = block.argmax(axis=1)
        correct[rows] = top == labels[rows]
        confidence[rows] = block.take(top + np.arange(0, block.size, block.shape[1]))

    map_blocks(read_top_label, row_blocks(*proba.shape))
    return correct, confidence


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


def near_chance(accuracy: float, n_classes: int) -> bool:
    """Within a tenth of the way from chance to 100%."""
    return bool(accuracy <= 1 / n_classes + 0.1 * (1 - 1 / n_classes))
