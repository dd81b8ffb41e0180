"""The gap between confidence and accuracy, as one number."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_count
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import checked, times, total_weight, uniform_bins, weighted, weights_of
from est_cert.metrics._reliability import reliability_curve


def expected_calibration_error(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    strategy: str = "uniform",
    sample_weight: ArrayLike | None = None,
) -> float:
    """ECE: the sum over bins of (count / N) abs(accuracy - mean confidence).

    Sampling noise alone keeps ECE above 0, so read it beside `ece_noise_floor`. From Naeini et al.,
    "Obtaining Well Calibrated Probabilities Using Bayesian Binning".

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    n_bins : int, default=15
        The number of confidence bins.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, or of equal count.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> round(expected_calibration_error([1, 1, 0], [[0.1, 0.9], [0.3, 0.7], [0.25, 0.75]]), 6)
    0.383333
    """
    return reliability_curve(
        y_true, y_proba, n_bins=n_bins, strategy=strategy, sample_weight=sample_weight
    ).expected_error


def maximum_calibration_error(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    strategy: str = "uniform",
    sample_weight: ArrayLike | None = None,
) -> float:
    """MCE: the largest abs(accuracy - mean confidence) of any bin that has rows.

    Parameters
    ----------
    y_true, y_proba, n_bins, strategy, sample_weight : arrays and options
        As in `expected_calibration_error`.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> maximum_calibration_error([0, 1], [0.25, 0.5])
    0.5
    """
    return reliability_curve(
        y_true, y_proba, n_bins=n_bins, strategy=strategy, sample_weight=sample_weight
    ).maximum_error


def adaptive_expected_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """AECE: ECE over Ding et al.'s adaptive bins. With ties it can depend on the row order.

    From "Revisiting the Evaluation of Uncertainty Estimation and Its Application to Explore Model
    Complexity-Uncertainty Trade-Off".

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> adaptive_expected_calibration_error([1, 0], [0.75, 0.75])
    0.25
    """
    curve = reliability_curve(y_true, y_proba, strategy="adaptive", sample_weight=sample_weight)
    return curve.expected_error


def adaptive_maximum_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """AMCE: MCE over Ding et al.'s adaptive bins. With ties it can depend on the row order.

    See `adaptive_expected_calibration_error` for the paper.

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> adaptive_maximum_calibration_error([1, 0], [0.75, 0.75])
    0.25
    """
    curve = reliability_curve(y_true, y_proba, strategy="adaptive", sample_weight=sample_weight)
    return curve.maximum_error


def smooth_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Smooth ECE: a Gaussian kernel replaces the bins, and is as wide as the error that it finds.

    From Błasiok and Nakkiran, "Smooth ECE: Principled Reliability Diagrams via Kernel Smoothing".
    ``reliability_curve(..., strategy="smooth")`` gives its diagram.

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> round(smooth_calibration_error([1, 0], [0.75, 0.75]), 6)
    0.25
    """
    curve = reliability_curve(y_true, y_proba, strategy="smooth", sample_weight=sample_weight)
    return curve.expected_error


def classwise_calibration_error(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    average: bool = True,
    sample_weight: ArrayLike | None = None,
) -> Any:
    """The ECE of each class's own probability, over all rows, averaged over the classes.

    Most probabilities are near 0 when there are many classes, so compare it only between models
    of the same classes. From Kull et al., "Beyond Temperature Scaling: Obtaining Well-Calibrated
    Multiclass Probabilities with Dirichlet Calibration".

    Parameters
    ----------
    y_true, y_proba, sample_weight : arrays of N rows
        As in `expected_calibration_error`, but one column is a sigmoid, which has two classes.
    n_bins : int, default=15
        The number of bins, of equal width.
    average : bool, default=True
        Give the mean. Otherwise give each class's error.

    Returns
    -------
    float, or array of shape (K,)
        From 0 to 1.

    Examples
    --------
    >>> classwise_calibration_error([0, 1], [[0.5, 0.25, 0.25]] * 2, average=False)
    array([0.  , 0.25, 0.25])
    """
    n_bins = check_count("n_bins", n_bins)
    labels, proba, weights = weighted(checked(y_true, y_proba), sample_weight)
    if proba.ndim == 1:
        proba = np.stack([1 - proba.astype(np.float64), proba], axis=1)
    n_rows, n_classes = proba.shape

    def tally(classes: np.ndarray, values: np.ndarray, amounts: np.ndarray | None) -> np.ndarray:
        cells = classes * n_bins + uniform_bins(values, n_bins)[0]
        return np.bincount(cells, amounts, n_classes * n_bins).reshape(-1, n_bins).astype(float)

    def expected(rows: slice) -> np.ndarray:
        block, own_weights = proba[rows], weights_of(rows, weights)
        # Nearly all lie in the lowest bin, which is cheaper to get as what the others leave.
        high = np.flatnonzero(block > 0.99 / n_bins)
        values, (row, column) = block.take(high).astype(np.float64), np.divmod(high, n_classes)
        sums = tally(column, values, times(values, weights_of(row, own_weights)))
        if own_weights is None:
            totals = np.einsum("nk->k", block, dtype=np.float64)
        else:
            totals = own_weights @ block
        sums[:, 0] += totals - sums.sum(axis=1)
        return sums

    blocks = row_blocks(n_rows, n_classes, max(2**17, 32 * n_classes * n_bins))
    observed = tally(labels, proba[np.arange(n_rows), labels].astype(np.float64), weights)
    gaps = observed - sum(map_blocks(expected, blocks))
    errors = np.abs(gaps).sum(axis=1) / total_weight(weights, n_rows)
    return float(errors.mean()) if average else errors
