"""Platt scaling."""

import math
import warnings

import numpy as np

from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs
from est_cert.calibration._base import Shifted
from est_cert.calibration._temperature import SoftmaxCalibrator, fit_temperature, harmless_share

_MAX_STEPS = 100
_TOLERANCE = 1e-10  # in nats for each row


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
            self.slope_, self.intercept_ = _fit_line(_log_odds(outputs), labels, weights)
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


def _fit_line(odds: np.ndarray, labels: Labels, weights: Weights) -> tuple[float, float]:
    """Newton's method, halving any step that doesn't lower the loss."""
    n_negative, n_positive = np.bincount(labels, weights)
    targets = np.where(labels, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    shares = (np.ones(len(odds)) if weights is None else weights) / (n_negative + n_positive)
    centre = shares @ odds
    spread = math.sqrt(shares @ (odds - centre) ** 2) if np.ptp(odds) else math.inf
    features = np.stack([(odds - centre) / spread, np.ones(len(odds))])
    weighted_features = features * shares
    aim = weighted_features @ targets

    def loss_and_proba(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line @ features
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return shares @ softplus - line @ aim, np.exp(logits - softplus)

    line = np.array([0, math.log((n_positive + 1) / (n_negative + 1))])
    loss, proba = loss_and_proba(line)
    for _ in range(_MAX_STEPS):
        gradient = weighted_features @ proba - aim
        curvature = (weighted_features * (proba * (1 - proba))) @ features.T
        step = np.linalg.solve(curvature + 1e-14 * np.eye(2), gradient)
        while step @ gradient > _TOLERANCE and (tried := loss_and_proba(line - step))[0] > loss:
            step /= 2
        line -= step
        if step @ gradient <= _TOLERANCE:
            break
        loss, proba = tried
    slope = float(line[0] / spread)
    return slope, float(line[1] - slope * centre)
