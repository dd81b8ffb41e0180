"""Logistic regression on one score."""

import math

import numpy as np

from est_cert._base.events import Weights

_MAX_STEPS = 100
_TOLERANCE = 1e-10  # in nats for each row


def fit_line(odds: np.ndarray, targets: np.ndarray, weights: Weights = None) -> tuple[float, float]:
    """The slope and intercept, by Newton's method, halving any step that doesn't lower the loss."""
    shares = np.full(len(odds), 1 / len(odds)) if weights is None else weights / weights.sum()
    centre = shares @ odds
    spread = math.sqrt(shares @ (odds - centre) ** 2) if np.ptp(odds) else math.inf
    features = np.stack([(odds - centre) / spread, np.ones(len(odds))])
    weighted_features = features * shares
    aim = weighted_features @ targets

    def loss_and_proba(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line @ features
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return shares @ softplus - line @ aim, np.exp(logits - softplus)

    line = np.array([0, math.log(aim[1] / (1 - aim[1]))])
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
