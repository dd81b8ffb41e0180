"""What a batch has taught: how far to move from temperature scaling, and towards what."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert.calibration._base import Calibrator
from est_cert.calibration._feature_aware._second_opinion import SecondOpinion
from est_cert.calibration._known_rows import KnownRows

_MAX_LOG_ODDS = 8.0


@dataclass(frozen=True, eq=False)
class Adaptation(Saved):
    key = "feature_aware.adaptation"

    opinion: SecondOpinion | None = None
    share: float = 0.0  # of the belief, which is the second opinion's
    network_odds: float = 1.0  # in that opinion, for the network's answer
    labels_odds: float = 1.0  # a last correction, from the batch's labels
    class_mix: tuple[float, np.ndarray] | None = None  # see `new_class_mix`
    known: KnownRows | None = None

    def beliefs(self, outputs: Outputs, plain: np.ndarray, expert: Calibrator | None) -> np.ndarray:
        """(N, K): each class's chance, from temperature scaling's and any corruption expert's."""
        second = self.opinion and self.opinion.proba(outputs, plain)
        third = expert and expert._beliefs(outputs)
        is_top = outputs.top[:, None] == np.arange(outputs.n_classes)
        beliefs = self._mixed(plain, second, third, is_top, lambda rows: rows.sum(1, keepdims=True))
        return self.known.beliefs(outputs, beliefs) if self.known else beliefs

    def graph(self, outputs: GraphOutputs, plain: Tensor, expert: Calibrator | None) -> Tensor:
        second, third = self.opinion and self.opinion.graph(outputs, plain), None
        if expert is not None:  # as in its `_beliefs`
            top, rest = expert._confidence_graph(outputs), plain * (1 - outputs.is_top)
            third = top * outputs.is_top + (1 - top) / (outputs.row_sum(rest) + 1e-30) * rest
        beliefs = self._mixed(plain, second, third, outputs.is_top, outputs.row_sum)
        return self.known.graph(outputs, beliefs) if self.known else beliefs

    def _mixed(
        self, beliefs: Tensor, second: Tensor, third: Tensor, is_top: Tensor, row_sum: Callable
    ) -> Tensor:
        def with_odds(rows: Tensor, odds: Tensor) -> Tensor:
            rows = rows * odds
            return 1 / row_sum(rows) * rows

        if self.class_mix is not None:
            beliefs = with_odds(beliefs ** self.class_mix[0], self.class_mix[1])
        if second is not None:
            second = with_odds(second, 1 + (self.network_odds - 1) * is_top)
            beliefs = beliefs + self.share * (second - beliefs)
        beliefs = beliefs if third is None else (beliefs + third) / 2
        return with_odds(beliefs, 1 + (self.labels_odds - 1) * is_top)

    def with_mean(self, confidence: np.ndarray, wanted: float) -> "Adaptation":
        """Corrected, so that this confidence of its own would have the wanted mean."""

        def excess(log_odds: float) -> float:
            favoured = confidence * np.exp(log_odds)
            return float(np.mean(favoured / (favoured + 1 - confidence)) - wanted)

        if excess(-_MAX_LOG_ODDS) * excess(_MAX_LOG_ODDS) > 0:
            return replace(self, labels_odds=float(np.exp(-np.sign(excess(0)) * _MAX_LOG_ODDS)))
        root = brentq(excess, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return replace(self, labels_odds=float(np.exp(root)))
