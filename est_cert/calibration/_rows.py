"""How a calibrator judges each row, on arrays and in stock ops."""

import numpy as np

from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs

CONFIDENCE_MARGIN = 1e-12  # how far a confidence stays from 0 and 1
CHANCE_MARGIN = 1e-5  # how far, as a share of 1/K, a row's top entry stays above 1/K
_FLOAT32_MARGIN = 1e-7


class RowHooks:
    """Give `_confidence` and `_confidence_graph`, and the probabilities follow from those."""

    def _graph(self, outputs: GraphOutputs) -> tuple[Tensor, Tensor]:
        outputs = self._remapped_graph(outputs)
        limits = (_FLOAT32_MARGIN, 1 - _FLOAT32_MARGIN)
        confidence = outputs.ops.clip(self._confidence_graph(outputs), *limits)
        return self._proba_graph(outputs, confidence), confidence

    def _remapped(self, outputs: Outputs) -> Outputs:
        """The outputs whose top class is the prediction. The hooks below get these."""
        return outputs

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        return outputs

    def _classes(self, outputs: Outputs) -> np.ndarray:
        return outputs.top

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        raise NotImplementedError

    def _bounded_confidence(self, outputs: Outputs) -> np.ndarray:
        return np.clip(self._confidence(outputs), CONFIDENCE_MARGIN, 1 - CONFIDENCE_MARGIN)

    def _beliefs(self, outputs: Outputs) -> np.ndarray:
        """(N, K): each class's chance. Unlike in `predict_proba`, any class may lead."""
        proba, top_entries = self._proba(outputs), (np.arange(len(outputs)), outputs.top)
        confidence = self._bounded_confidence(outputs)
        proba[top_entries] = 0
        proba *= ((1 - confidence) / np.maximum(proba.sum(axis=1), 1e-300))[:, None]
        proba[top_entries] = confidence
        return proba

    def _row_temperature(self) -> float:
        """The temperature of the rows that `predict_proba` mixes."""
        return 1.0

    def _proba(self, outputs: Outputs) -> np.ndarray:
        proba, chance = outputs.proba(self._row_temperature()), 1 / outputs.n_classes
        top_entries = (np.arange(len(proba)), outputs.top)
        current = proba[top_entries]
        wanted = np.maximum(self._bounded_confidence(outputs), chance * (1 + CHANCE_MARGIN))
        lowering = wanted < current
        anchor = np.where(lowering, chance, 1.0)
        kept = (wanted - anchor) / (current - anchor)
        proba *= kept[:, None]
        proba += (lowering * (1 - kept) * chance)[:, None]
        proba[top_entries] = wanted
        return proba

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        raise ValueError(f"{type(self).__name__} can't be exported: it has no graph.")

    def _proba_graph(self, outputs: GraphOutputs, confidence: Tensor) -> Tensor:
        ops, chance = outputs.ops, 1 / outputs.n_classes
        proba = outputs.proba(self._row_temperature())
        current, wanted = outputs.top(proba), ops.maximum(confidence, chance * (1 + CHANCE_MARGIN))
        # A share of the way to the uniform row, or to the one-hot row; the other share is 0.
        down = ops.relu(current - wanted) / ops.maximum(current - chance, _FLOAT32_MARGIN)
        up = ops.relu(wanted - current) / ops.maximum(1 - current, _FLOAT32_MARGIN)
        return down * chance + (1 - down - up) * proba + up * outputs.is_top
