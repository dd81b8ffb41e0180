"""Temperature scaling, and Platt scaling, which adds an offset for two classes."""

import math
import warnings
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar

from est_cert._base.events import Labels, Weights
from est_cert._base.features import sample_rows
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.logistic import fit_line
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs, softmax
from est_cert.calibration._base import Calibrator, Shifted
from est_cert.calibration._temperature_solver import solve_temperature

_MAX_GUARD_VALUES = 2**21
_NEGLIGIBLE_HARM = 0.002


class SoftmaxCalibrator(Calibrator):
    """The result is the softmax of `_remapped`'s logits, at `_row_temperature`."""

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return 1 - outputs.doubt(self._row_temperature())

    def _proba(self, outputs: Outputs) -> np.ndarray:
        return outputs.proba(self._row_temperature())

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        return outputs.top(outputs.proba(self._row_temperature()))

    def _proba_graph(self, outputs: GraphOutputs, confidence: Tensor) -> Tensor:
        return outputs.proba(self._row_temperature())


class TemperatureScaling(SoftmaxCalibrator):
    """softmax(logits / T), with the one T that minimises NLL.

    From Guo et al., "On Calibration of Modern Neural Networks". Where that T would clearly
    worsen the Brier score, it is the one between it and 1 that is best for the Brier score.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits. Prefer them: a probability that was rounded to 0 has lost
        its logit, and only their typical one can be fitted.

    Attributes
    ----------
    temperature_ : float
        From 0.001 to 1,000. Above 1, the model was overconfident.

    Examples
    --------
    >>> scaling = TemperatureScaling().fit([0.99] * 100, [1] * 80 + [0] * 20)
    >>> round(scaling.temperature_, 4), scaling.predict_proba([0.99]).round(4)
    (3.3147, array([0.8]))
    """

    key, titles = "temperature", {"temperature": "Temperature"}
    saved_fields = ("temperature_",)

    @property
    def finding(self) -> str:
        """The temperature, in words."""
        return f"temperature {self.temperature_:.3f}"

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        self.temperature_ = fit_temperature(outputs, labels, weights)

    def _row_temperature(self) -> float:
        return self.temperature_


def fit_temperature(outputs: Outputs, labels: Labels, weights: Weights = None) -> float:
    temperature, problem = solve_temperature(outputs.logits, labels, weights)
    if problem:
        warnings.warn(
            f"These data cannot determine the temperature: {problem}. Using T = {temperature:.4g}.",
            stacklevel=4,
        )
    share = harmless_share(outputs, labels, weights, lambda some: some.logits / temperature)
    return temperature if share == 1 else 1 / (1 - share + share / temperature)


def harmless_share(
    outputs: Outputs, labels: Labels, weights: Weights, fitted: Callable[[Outputs], np.ndarray]
) -> float:
    """How far to go from the network's logits to the ``fitted`` ones: all the way, as a rule.

    A few wild rows can rule the NLL. If they make the Brier score clearly worse, stop at its best.
    """
    rows = sample_rows(len(outputs), _MAX_GUARD_VALUES // outputs.n_classes)
    values = np.maximum(outputs.values[rows], -1e30, dtype=np.float64)  # a mask may be far lower
    some = Outputs(values, outputs.are_logits, outputs.given_shape)
    counts, goal = np.ones(len(rows)) if weights is None else weights[rows], fitted(some)

    def losses(share: float) -> np.ndarray:
        errors = softmax((1 - share) * some.logits + share * goal)
        errors[np.arange(len(rows)), labels[rows]] -= 1
        return np.einsum("nk,nk->n", errors, errors)

    harms, n_rows = losses(1) - losses(0), counts.sum()
    harm = counts @ harms / n_rows
    chance = (2 * math.sqrt(counts @ (harms - harm) ** 2) + 1) / n_rows
    if harm <= chance + _NEGLIGIBLE_HARM:
        return 1.0
    warnings.warn(
        "A few rows give their true class an extremely low score, so the fit of least NLL would "
        "make the Brier score worse. It goes only as far as that improves. Check their labels.",
        stacklevel=5,
    )
    return float(minimize_scalar(lambda share: counts @ losses(share), bounds=(0, 1)).x)


class PlattScaling(SoftmaxCalibrator):
    """sigmoid(slope * logit + intercept), for a sigmoid or two classes. It may change the class.

    Unlike a temperature, it corrects a model that was trained on another class balance. From
    Platt, "Probabilistic Outputs for Support Vector Machines and Comparisons to Regularized
    Likelihood Methods", with his softened targets, which keep the slope finite.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    slope_, intercept_ : float

    Examples
    --------
    >>> platt = PlattScaling().fit([0.6] * 50 + [0.9] * 50, [0] * 60 + [1] * 40)
    >>> platt.predict([0.6, 0.9])
    array([0, 1])
    """

    key, titles = "platt", {"platt": "Platt"}
    saved_fields = ("slope_", "intercept_")
    keeps_class, _most_classes = False, 2

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
        if not self.suits(outputs):
            raise ValueError(
                f"Platt scaling is for a sigmoid or two classes, but there are "
                f"{outputs.n_classes}. Vector scaling ('vector') is its form for more."
            )
        if labels.min() == labels.max():
            warnings.warn(
                f"Every row is of class {labels[0]}, so this is only temperature scaling. "
                "Fit on rows of both classes.",
                stacklevel=3,
            )
            self.slope_, self.intercept_ = 1 / fit_temperature(outputs, labels, weights), 0.0
        else:
            n_negative, n_positive = np.bincount(labels, weights)
            targets = np.where(labels, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
            self.slope_, self.intercept_ = fit_line(_log_odds(outputs), targets, weights)
            share = harmless_share(outputs, labels, weights, lambda one: self._remapped(one).logits)
            self.slope_, self.intercept_ = 1 - share + share * self.slope_, share * self.intercept_

    def _remapped(self, outputs: Outputs) -> Outputs:
        odds = self.slope_ * _log_odds(outputs) + self.intercept_
        return Outputs(np.stack([np.zeros_like(odds), odds], axis=1), True, outputs.given_shape)

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        odds = outputs.logits[:, 1:2] - outputs.logits[:, 0:1]
        return outputs.with_logits(outputs.two_logits(self.slope_ * odds + self.intercept_))


def _log_odds(outputs: Outputs) -> np.ndarray:
    odds = np.subtract(outputs.logits[:, 1], outputs.logits[:, 0], dtype=np.float64)
    return odds if outputs.are_logits else np.clip(odds, LOWEST_GRAPH_LOGIT, -LOWEST_GRAPH_LOGIT)
