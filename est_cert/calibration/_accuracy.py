"""Accuracy, estimated without labels."""

import math
from dataclasses import dataclass

import numpy as np

Z_95 = 1.96


@dataclass(frozen=True)
class AccuracyEstimate:
    """An accuracy estimated without labels. ``float`` gives the number, and ``str`` a summary.

    Attributes
    ----------
    accuracy : float
        From 0 to 1.
    low, high : float
        The ends of its 95% interval.
    """

    accuracy: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.accuracy

    def __str__(self) -> str:
        return f"{self.accuracy:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


def sampling_estimate(
    confidence: np.ndarray, n_fitted_rows: int, model_error: float = 0.0
) -> AccuracyEstimate:
    """The mean confidence, allowing for chance in these rows and in those of the fit.

    ``model_error`` is a further 95% allowance, for what the calibrator gets wrong.
    """
    mean, n_rows = float(confidence.mean()), len(confidence)
    variance = float(np.mean(confidence * (1 - confidence))) * (1 / n_rows + 1 / n_fitted_rows)
    # Half a row more, because an observed accuracy moves in whole rows.
    reach = math.hypot(Z_95 * math.sqrt(variance), model_error) + 0.5 / n_rows
    return AccuracyEstimate(mean, max(0.0, mean - reach), min(1.0, mean + reach))
