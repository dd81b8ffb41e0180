"""Accuracy, estimated without labels or with a few."""

import math
from dataclasses import InitVar, dataclass, replace

import numpy as np
from scipy.optimize import brentq

from est_cert._base.events import Weights
from est_cert._base.groups import Z_95, accuracy_reach
from est_cert._base.saving import Saved

USABLE_WIDTH = 0.2  # a wider interval settles few decisions
_KOLMOGOROV_99 = 1.63
_NEGLIGIBLE_DISTANCE = 0.01
_ERROR_PER_DISTANCE = 1.5
_ERROR_PER_MOVE = 0.15  # Bayes' rule is no better than the calibration at rare scores
_UNSEEN_MISTAKES = 4  # about as many as rows without one can hide, at 97.5%
_BELIEFS_WORTH = 10  # in labels, for each predicted class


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
    _most_labels: InitVar[float] = math.inf  # that it may ask for; no field, so it stays a triple

    def __post_init__(self, _most_labels: float) -> None:
        vars(self)["_most_labels"] = _most_labels

    @property
    def labels_needed(self) -> int:
        """About how many labels would narrow it to 20 points; 0 if it is, or rests on labels."""
        if self.high - self.low <= USABLE_WIDTH:
            return 0
        nearest_half = min(max(0.5, self.low), self.high)  # what labels alone need, at the worst
        needed = nearest_half * (1 - nearest_half) * (2 * Z_95 / USABLE_WIDTH) ** 2
        return math.ceil(min(needed, vars(self)["_most_labels"]))

    def __float__(self) -> float:
        return self.accuracy

    def __str__(self) -> str:
        return f"{self.accuracy:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True, eq=False)
class DoubtProfile(Saved):
    """How the doubts of the fit were spread, against which a batch's can show a shift."""

    key = "doubt_profile"

    edges: np.ndarray
    shares: np.ndarray  # of the rows, up to each edge
    n_rows: float  # that the weighted rows are worth
    by_class: np.ndarray | None = None  # each true class's rows up to each edge, and in all

    @classmethod
    def fit(cls, doubt: np.ndarray, labels: np.ndarray, weights: Weights, k: int) -> "DoubtProfile":
        counts = np.ones(len(doubt)) if weights is None else weights
        quantiles = np.quantile(doubt, np.linspace(0, 1, 21), weights=counts, method="inverted_cdf")
        # On either side of each, so that a runtime's rounding doesn't move a tie across it.
        edges = np.unique(np.outer(quantiles, [0.999, 1.001]))
        n_rows = counts.sum() ** 2 / (counts @ counts)
        by_class = np.zeros((k, len(edges) + 1))
        np.add.at(by_class, (labels, np.searchsorted(edges, doubt)), counts)
        return cls(edges, _shares_up_to(edges, doubt, counts), n_rows, by_class.cumsum(axis=1))

    def at(self, mix: np.ndarray) -> "DoubtProfile":
        """For this class mix, which is then no sign of a shift."""
        assert self.by_class is not None
        sizes = np.maximum(self.by_class[:, -1], 1)
        totals = mix / sizes @ self.by_class + 1e-12
        return replace(self, shares=totals[:-1] / totals[-1], n_rows=1 / np.sum(mix**2 / sizes))

    def error(self, doubt: np.ndarray, group_size: float) -> float:
        """How far off the mean confidence may be, beyond chance. Under a shift, a rule of thumb."""
        distance = np.abs(_shares_up_to(self.edges, doubt) - self.shares).max()
        by_chance = _KOLMOGOROV_99 * math.sqrt(1 / self.n_rows + 1 / len(doubt))
        if distance <= by_chance + _NEGLIGIBLE_DISTANCE:
            return _UNSEEN_MISTAKES * group_size / self.n_rows
        return USABLE_WIDTH + _ERROR_PER_DISTANCE * float(distance)


def _shares_up_to(edges: np.ndarray, values: np.ndarray, weights: Weights = None) -> np.ndarray:
    totals = np.bincount(np.searchsorted(edges, values), weights, len(edges) + 1).cumsum()
    return totals[:-1] / totals[-1]


def sampling_estimate(
    confidence: np.ndarray,
    n_fitted_rows: float,
    misfit: float,
    model_error: float,
    group_size: float,
) -> AccuracyEstimate:
    """The mean confidence, allowing for chance in these rows and in those of the fit.

    ``misfit`` is the accuracy less the mean confidence, on the rows of the fit. More rows don't
    shrink it, so the interval stretches to that side. ``model_error`` is a further 95% allowance,
    for what the calibrator gets wrong under shift.
    """
    mean, n_rows = float(confidence.mean()), len(confidence)
    reach = accuracy_reach(confidence, group_size, model_error, n_fitted_rows)
    low, high = sorted((mean, mean + misfit))
    return AccuracyEstimate(mean, max(0.0, low - reach), min(1.0, high + reach), n_rows)


def error_of_own_mix(
    beliefs: np.ndarray, move: float, n_fitted_rows: int, group_size: float
) -> float:
    """How far off the mean confidence may be, if it moved so far for a mix that was read from it.

    The more the classes overlap, the more each error in the beliefs feeds back through their mean.
    """
    overlap, shares = np.mean(np.sum(beliefs * (1 - beliefs), axis=1)), beliefs.mean(axis=0)
    variance = overlap / 2 * group_size * (1 / len(beliefs) + 1 / n_fitted_rows)
    feedback = overlap / max(1 - shares @ shares - overlap, 1e-9)
    return Z_95 * math.sqrt(feedback * variance) + _ERROR_PER_MOVE * move


def labelled_estimate(
    confidence: np.ndarray, of_labelled: np.ndarray, correct: np.ndarray
) -> AccuracyEstimate:
    """The mean confidence, corrected by its error on some of its rows, labelled at random.

    From Angelopoulos et al., "Prediction-Powered Inference". The interval is valid however poor the
    confidence is, and narrow if it is good. As in their "PPI++", a poor one is given less weight.
    """
    n_rows, n_labelled = len(confidence), len(correct)
    deviations, correct = of_labelled - of_labelled.mean(), correct.astype(np.float64)
    # Drawn towards 1, since a few labels say little about the best weight.
    weight = float(np.clip((deviations @ correct + 1) / (deviations @ deviations + 1), 0, 1))
    errors = correct - correct.mean() - weight * deviations
    variance = float(errors @ errors) / max(1, n_labelled - 1)
    mean = correct.mean() + weight * (confidence.mean() - of_labelled.mean())

    def reach(outcome: np.ndarray, sign: int) -> float:
        """As in Wilson's interval, the variance is that at its end, where outcomes have turned."""
        growth = 1 - 2 * sign * float(errors @ outcome) / max(outcome.sum(), 1)
        scale = n_labelled / Z_95**2 + 1
        reach = (growth + math.sqrt(growth**2 + 4 * scale * variance)) / (2 * scale)
        return reach + 0.25 / n_labelled  # which fills the dips in Wilson's coverage

    # Only the rows without a label are in doubt.
    limits = correct.sum() / n_rows, (correct.sum() + n_rows - n_labelled) / n_rows
    mean = np.clip(mean, *limits)
    low, high = np.clip([mean - reach(correct, 1), mean + reach(1 - correct, -1)], *limits)
    return AccuracyEstimate(float(mean), float(low), float(high), 0)


def expected_confusion(
    beliefs: np.ndarray, predicted: np.ndarray, labels: np.ndarray | None, accuracy: float | None
) -> np.ndarray:
    """True class by predicted. Labelled rows count as they are, and correct the others' beliefs."""
    identity = np.eye(n_classes := beliefs.shape[1])

    def total(values: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        return np.stack([np.bincount(predicted[rows], one, n_classes) for one in values.T])

    if labels is None or accuracy is None:
        return total(beliefs, slice(None))
    known = labels >= 0
    seen, rest = total(identity[labels[known]], known), total(beliefs[~known], ~known)
    n_rest, errors = rest.sum(axis=0), seen - total(beliefs[known], known)
    rest = np.maximum(rest + errors * n_rest / (seen.sum(axis=0) + _BELIEFS_WORTH), 1e-9)

    def with_odds(log_odds: float) -> np.ndarray:
        tilted = rest * np.exp(log_odds * identity)
        return seen + tilted / tilted.sum(axis=0) * n_rest

    # All the labels together say more about the diagonal than each column's few do.
    wanted = np.clip(accuracy * len(labels), *(with_odds(end).trace() for end in (-40, 40)))
    return with_odds(brentq(lambda log_odds: with_odds(log_odds).trace() - wanted, -40, 40))
