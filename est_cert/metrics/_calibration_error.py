"""The gap between confidence and accuracy, as one number."""

from numpy.typing import ArrayLike

from est_cert.metrics._reliability import reliability_curve


def expected_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, n_bins: int = 15, strategy: str = "uniform"
) -> float:
    """ECE: the sum over bins of (count / N) abs(accuracy - mean confidence).

    ``strategy`` is "uniform" (bins of equal width) or "quantile" (of equal count). Sampling
    noise alone keeps ECE above 0, so read it beside `ece_noise_floor`.

    >>> round(expected_calibration_error([1, 1, 0], [[0.1, 0.9], [0.3, 0.7], [0.25, 0.75]]), 6)
    0.383333
    """
    return reliability_curve(y_true, y_proba, n_bins=n_bins, strategy=strategy).expected_error


def maximum_calibration_error(
    y_true: ArrayLike, y_proba: ArrayLike, *, n_bins: int = 15, strategy: str = "uniform"
) -> float:
    """MCE: the largest abs(accuracy - mean confidence) of any bin that has rows."""
    return reliability_curve(y_true, y_proba, n_bins=n_bins, strategy=strategy).maximum_error


def adaptive_expected_calibration_error(y_true: ArrayLike, y_proba: ArrayLike) -> float:
    """AECE: ECE over Ding et al.'s adaptive bins. With ties it can depend on the row order."""
    return reliability_curve(y_true, y_proba, strategy="adaptive").expected_error


def adaptive_maximum_calibration_error(y_true: ArrayLike, y_proba: ArrayLike) -> float:
    """AMCE: MCE over Ding et al.'s adaptive bins. With ties it can depend on the row order."""
    return reliability_curve(y_true, y_proba, strategy="adaptive").maximum_error
