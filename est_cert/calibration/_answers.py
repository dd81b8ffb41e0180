"""What every calibrator says of each row."""

import numpy as np

from est_cert._base.features import Features
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Scores
from est_cert._base.saving import is_registered
from est_cert.calibration._decisions import Decisions
from est_cert.calibration._hooks import CONFIDENCE_MARGIN


class Answers(Decisions):
    """`Calibrator` describes the attributes."""

    def predict(self, scores: Scores, *, features: Features | None = None) -> np.ndarray:
        """The predicted classes, which `predict_confidence` speaks of.

        Parameters
        ----------
        scores : array
        features : array, or a list of them

        Returns
        -------
        array of shape (N,)
        """
        read = self._read_new if self.keeps_class else self._read_rows
        outputs = self._remapped(read(scores, features))
        return self._in_mix(outputs).top if self.class_mix_ else self._classes(outputs).copy()

    def predict_confidence(self, scores: Scores, *, features: Features | None = None) -> np.ndarray:
        """The chance that each predicted class is right.

        Parameters
        ----------
        scores : array
        features : array, or a list of them

        Returns
        -------
        array of shape (N,)
            Strictly between 0 and 1. Under heavy shift it can be below 1/K, which
            `predict_proba` can't express.
        """
        outputs = self._remapped(self._read_rows(scores, features))
        if self.class_mix_:
            return 1 - np.maximum(self._in_mix(outputs).doubt(), CONFIDENCE_MARGIN)
        return self._bounded_confidence(outputs)

    def predict_proba(self, scores: Scores, *, features: Features | None = None) -> np.ndarray:
        """Calibrated probabilities.

        Where a method gives only a confidence, the row is mixed with the uniform or the one-hot
        row until its top entry equals that confidence, stopping just above 1/K.

        Parameters
        ----------
        scores : array
        features : array, or a list of them

        Returns
        -------
        array of the same shape as ``scores``
        """
        outputs = self._remapped(self._read_rows(scores, features))
        if self.class_mix_:
            return (mixed := self._in_mix(outputs)).finish(mixed.proba())
        return outputs.finish(self._proba(outputs))

    def predict_top_k_confidence(self, scores: Scores) -> np.ndarray:
        """The chance that the true class is among the calibrator's ``top_k`` highest.

        Parameters
        ----------
        scores : array

        Returns
        -------
        array of shape (N,)
        """
        self.require("gives_top_k")
        return self._top_k_confidence(self._read_new(scores))

    def to_graph(self, outputs: GraphOutputs) -> tuple[Tensor, Tensor]:
        """Restate this calibrator in stock ops. `CalibratedModel.to_keras` calls this.

        Parameters
        ----------
        outputs : the network's symbolic outputs

        Returns
        -------
        tensors of shapes (N, K) and (N, 1)
            What `predict_proba` and `predict_confidence` give.
        """
        if not is_registered(self):  # it may differ from the class whose graph it inherits
            raise ValueError(f"{type(self).__name__} can't be exported: it is not est_cert's own.")
        proba, confidence = self._graph(self.zeros_.fill_graph(outputs) if self.zeros_ else outputs)
        if self.class_mix_:
            proba = self.class_mix_.graph(outputs, proba)
            confidence = outputs.ops.minimum(outputs.ops.max(proba, -1, keepdims=True), 1 - 1e-7)
        return proba, confidence
