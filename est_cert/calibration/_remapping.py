"""The base of the calibrators that make new logits."""

import numpy as np

from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert.calibration._base import Calibrator


class RemappingCalibrator(Calibrator):
    """The result is the softmax of `_logits`, whose top class may differ from the network's."""

    keeps_class = False

    def _logits(self, outputs: Outputs) -> np.ndarray:
        raise NotImplementedError

    def _logits_graph(self, outputs: GraphOutputs) -> Tensor:
        raise NotImplementedError

    def _remapped(self, outputs: Outputs) -> Outputs:
        return Outputs(self._logits(outputs), True, outputs.given_shape)

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        return outputs.with_logits(self._logits_graph(outputs))

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return 1 - outputs.doubt()

    def _proba(self, outputs: Outputs) -> np.ndarray:
        return outputs.proba()

    def _confidence_graph(self, outputs: GraphOutputs) -> Tensor:
        return outputs.top(outputs.proba())

    def _proba_graph(self, outputs: GraphOutputs, confidence: Tensor) -> Tensor:
        return outputs.proba()
