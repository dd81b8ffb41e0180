"""The gap between confidence and accuracy, as one number."""

from numpy.typing import ArrayLike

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
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> adaptive_expected_calibration_error([1, 0], [0.75, 0.75])
    0.25
    """
    return reliability_curve(
        y_true, y_proba, strategy="adaptive", sample_weight=sample_weight
    ).expected_error


def adaptive_maximum_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """AMCE: MCE over Ding et al.'s adaptive bins. With ties it can depend on the row order.

    See `adaptive_expected_calibration_error` for the paper.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> adaptive_maximum_calibration_error([1, 0], [0.75, 0.75])
    0.25
    """
    return reliability_curve(
        y_true, y_proba, strategy="adaptive", sample_weight=sample_weight
    ).maximum_error


def smooth_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Smooth ECE: a Gaussian kernel replaces the bins, and is as wide as the error that it finds.

    From Błasiok and Nakkiran, "Smooth ECE: Principled Reliability Diagrams via Kernel Smoothing".
    ``reliability_curve(..., strategy="smooth")`` gives its diagram.

    Parameters
    ----------
    y_true : array of shape (N,) or (N, 1), or one-hot
        Class indices or booleans.
    y_proba : array of shape (N, K), (N, 1) or (N,)
        Class probabilities. One column is the probability of one event.
    sample_weight : array of shape (N,), optional
        How many rows each row counts as.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> round(smooth_calibration_error([1, 0], [0.75, 0.75]), 6)
    0.25
    """
    return reliability_curve(
        y_true, y_proba, strategy="smooth", sample_weight=sample_weight
    ).expected_error
