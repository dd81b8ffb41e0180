"""What a batch has taught: how far to move from temperature scaling, and towards what."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert.calibration._feature_aware._second_opinion import SecondOpinion

_MAX_LOG_ODDS = 8.0


@dataclass(frozen=True, eq=False)
class Adaptation(Saved):
    key = "feature_aware.adaptation"
    saved_fields = ("opinion", "share", "network_odds", "labels_odds")

    opinion: SecondOpinion | None = None
    share: float = 0.0  # of the confidence, which is the second opinion's
    network_odds: float = 1.0
    labels_odds: float = 1.0  # a last correction, from the batch's labels

    def beliefs(
        self, outputs: Outputs, plain: np.ndarray, expert: np.ndarray | None = None
    ) -> np.ndarray:
        """(N, K): each class's chance, from temperature scaling's and any corruption expert's."""
        if self.opinion is not None:
            second = _favoured(self.opinion.proba(outputs), outputs.top, self.network_odds)
            plain = (1 - self.share) * plain + self.share * second
        plain = plain if expert is None else (plain + expert) / 2
        return _favoured(plain, outputs.top, self.labels_odds)

    def confidence_graph(
        self, outputs: GraphOutputs, plain: Tensor, expert: Tensor = None
    ) -> Tensor:
        if self.opinion is not None:
            second = _with_odds(outputs.top(self.opinion.graph(outputs)), self.network_odds)
            plain = (1 - self.share) * plain + self.share * second
        plain = plain if expert is None else (plain + expert) / 2
        return _with_odds(plain, self.labels_odds)

    def with_mean(self, confidence: np.ndarray, wanted: float) -> "Adaptation":
        """Corrected, so that this confidence of its own would have the wanted mean."""

        def excess(log_odds: float) -> float:
            return float(_with_odds(confidence, np.exp(log_odds)).mean() - wanted)

        if excess(-_MAX_LOG_ODDS) * excess(_MAX_LOG_ODDS) > 0:
            return replace(self, labels_odds=float(np.exp(-np.sign(excess(0)) * _MAX_LOG_ODDS)))
        root = brentq(excess, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return replace(self, labels_odds=float(np.exp(root)))


def _with_odds(chance: Tensor, factor: float) -> Tensor:
    return chance * factor / (1 + chance * (factor - 1))


def _favoured(proba: np.ndarray, top: np.ndarray, factor: float) -> np.ndarray:
    if factor != 1:
        proba[np.arange(len(top)), top] *= factor
        proba /= proba.sum(axis=1, keepdims=True)
    return proba
