"""Accuracy, estimated without labels or with a few."""

import math
from dataclasses import dataclass

import numpy as np

Z_95 = 1.96
USABLE_WIDTH = 0.2  # a wider interval settles few decisions


@dataclass(frozen=True)
class AccuracyEstimate:
    """An estimated accuracy. ``float`` gives the number, and ``str`` a summary.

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

    @property
    def labels_needed(self) -> int:
        """About how many labelled images would narrow the interval to 20 points; 0 if it is."""
        if self.high - self.low <= USABLE_WIDTH:
            return 0
        nearest_half = min(max(0.5, self.low), self.high)  # what labels alone need, at the worst
        return math.ceil(nearest_half * (1 - nearest_half) * (2 * Z_95 / USABLE_WIDTH) ** 2)

    def __float__(self) -> float:
        return self.accuracy

    def __str__(self) -> str:
        text = f"{self.accuracy:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"
        if not self.labels_needed:
            return text
        return (
            f"{text}, which is too wide to settle much: at most {self.labels_needed} labelled "
            f"images would bring it within {USABLE_WIDTH * 50:g} points either way"
        )


def sampling_estimate(
    confidence: np.ndarray, n_fitted_rows: int, misfit: float, model_error: float = 0.0
) -> AccuracyEstimate:
    """The mean confidence, allowing for chance in these rows and in those of the fit.

    ``misfit`` is the accuracy less the mean confidence, on the rows of the fit. More rows don't
    shrink it, so the interval stretches to that side. ``model_error`` is a further 95% allowance,
    for what the calibrator gets wrong under shift.
    """
    mean, n_rows = float(confidence.mean()), len(confidence)
    variance = float(np.mean(confidence * (1 - confidence))) * (1 / n_rows + 1 / n_fitted_rows)
    # Half a row more, because an observed accuracy moves in whole rows.
    reach = math.hypot(Z_95 * math.sqrt(variance), model_error) + 0.5 / n_rows
    low, high = sorted((mean, mean + misfit))
    return AccuracyEstimate(mean, max(0.0, low - reach), min(1.0, high + reach))


def labelled_estimate(
    confidence: np.ndarray, of_labelled: np.ndarray, correct: np.ndarray
) -> AccuracyEstimate:
    """The mean confidence, corrected by its error on some rows that were labelled at random.

    From Angelopoulos et al., "Prediction-Powered Inference". The interval is valid however poor the
    confidence is, and narrow if it is good. As in their "PPI++", a poor one is given less weight.
    """
    n_labelled, deviations = len(correct), of_labelled - of_labelled.mean()
    # Drawn towards 1, since a few labels say little about the best weight.
    weight = float(np.clip((deviations @ correct + 1) / (deviations @ deviations + 1), 0, 1))
    errors = correct - weight * of_labelled
    mean = float(np.clip(weight * confidence.mean() + errors.mean(), 0, 1))
    # As in Wilson's interval, a few labels without a surprise don't rule surprises out.
    squares = n_labelled * errors.var() + Z_95**2 / 4
    variance = squares / max(1, n_labelled - 1) / n_labelled
    reach = Z_95 * math.sqrt(variance + weight**2 * confidence.var() / len(confidence))
    return AccuracyEstimate(mean, max(0.0, mean - reach), min(1.0, mean + reach))
