"""What every calibrator promises."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.events import Weights
from est_cert._base.files import PathLike
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.inputs import check_weights
from est_cert._base.outputs import Outputs, Scores
from est_cert._base.saving import Saved, is_registered, save
from est_cert._base.scored import Needs
from est_cert.calibration._accuracy import AccuracyEstimate, sampling_estimate
from est_cert.metrics import summarize, summarize_confidence

CONFIDENCE_MARGIN = 1e-12  # how far a confidence stays from 0 and 1
CHANCE_MARGIN = 1e-5  # how far, as a share of 1/K, a row's top entry stays above 1/K
_FLOAT32_MARGIN = 1e-7


class Calibrator(Saved, ClassifierMixin, BaseEstimator):
    """The calibrators' base: a scikit-learn classifier of scores, which treats each row alone.

    CONTRIBUTING.md shows how to add one.

    Attributes
    ----------
    key : str
        Its name in `CALIBRATORS`, on the command line and in saved files.
    titles : dict
        Its name in results.json and its title in reports; if it adapts, a second pair for that.
    adapts : bool
        Whether it has ``adapted_to``.
    keeps_class : bool
        Whether the predicted class is always the network's own.
    n_rows_, n_classes_ : int
        The size of the fit.
    misfit_ : float
        The accuracy less the mean confidence, on the rows of the fit.

    Examples
    --------
    >>> from est_cert.calibration import CALIBRATORS
    >>> CALIBRATORS["feature_aware"].adapts, CALIBRATORS["vector"].keeps_class
    (True, False)
    """

    titles: ClassVar[dict[str, str]]
    adapts: ClassVar[bool] = False
    keeps_class: ClassVar[bool] = True
    _multi_label: ClassVar[bool] = False
    from_logits: bool
    n_classes_: int

    @property
    def needs(self) -> Needs:
        """What it takes beside the scores. `CalibratedModel` and the audit provide that."""
        return Needs()

    @property
    def classes_(self) -> np.ndarray:
        """The class indices, from 0 to K - 1."""
        return np.arange(self.n_classes_)

    @classmethod
    def suits(cls, outputs: Outputs) -> bool:
        """Whether it can be fitted on this kind of head. The audit skips it otherwise.

        Parameters
        ----------
        outputs : the result of `CalibratedModel.observe`

        Returns
        -------
        bool
        """
        return outputs.multi_label == cls._multi_label

    def predict(self, scores: Scores) -> np.ndarray:
        """The predicted classes, which `predict_confidence` speaks of.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)

        Returns
        -------
        array of shape (N,)
        """
        return self._remapped(self._read_new(scores)).top.copy()

    def predict_confidence(self, scores: Scores) -> np.ndarray:
        """The chance that each predicted class is right.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)

        Returns
        -------
        array of shape (N,)
            Strictly between 0 and 1. Under heavy shift it can be below 1/K, which
            `predict_proba` can't express.
        """
        return self._bounded_confidence(self._remapped(self._read_new(scores)))

    def predict_proba(self, scores: Scores) -> np.ndarray:
        """Calibrated probabilities.

        Where a method gives only a confidence, the row is mixed with the uniform or the one-hot
        row until its top entry equals that confidence, stopping just above 1/K.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)

        Returns
        -------
        array of the same shape
        """
        outputs = self._remapped(self._read_new(scores))
        return outputs.finish(self._proba(outputs))

    def estimate_accuracy(self, scores: Scores) -> AccuracyEstimate:
        """The accuracy on unlabelled rows, which here is their mean confidence.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)

        Returns
        -------
        AccuracyEstimate
            Its interval assumes that the rows are like those of the fit.
        """
        return sampling_estimate(self.predict_confidence(scores), self.n_rows_, self.misfit_)

    def evaluate(
        self, scores: Scores, y: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> dict[str, float]:
        """Score the calibrated predictions on labelled rows.

        Parameters
        ----------
        scores : array of shape (N, K), (N, 1) or (N,)
        y : array of shape (N,), or one-hot
        sample_weight : array of shape (N,), optional

        Returns
        -------
        dict
            As from `est_cert.metrics.summarize`. The calibration errors are those of
            `predict_confidence`.
        """
        outputs, labels = self._read_labelled(scores, y)
        top, confidence = self.predict(outputs), self.predict_confidence(outputs)
        if outputs.is_sigmoid:  # judged, as in summarize, on the probability of class 1
            events = (labels == 1, np.where(top, confidence, 1 - confidence))
        else:
            events = (top == labels, confidence)
        figures = summarize(labels, self.predict_proba(outputs), sample_weight=sample_weight)
        errors = summarize_confidence(*events, sample_weight=sample_weight)
        return figures | {name: errors[name] for name in ("ece", "aece", "amce")}

    def save(self, path: PathLike) -> None:
        """Write one file, which `est_cert.load` opens without Keras.

        Parameters
        ----------
        path : path
            An old file there survives a failed write.
        """
        check_is_fitted(self, "n_classes_")
        save(path, self)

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
        self._require_own_graph()
        outputs = self._remapped_graph(outputs)
        limits = (_FLOAT32_MARGIN, 1 - _FLOAT32_MARGIN)
        confidence = outputs.ops.clip(self._confidence_graph(outputs), *limits)
        return self._proba_graph(outputs, confidence), confidence

    @property
    def _reads_features(self) -> bool:
        """Whether each row's confidence, as it stands, depends on that row's features."""
        return False

    def _require_own_graph(self) -> None:
        if not is_registered(self):  # it may differ from the class whose graph it inherits
            raise ValueError(f"{type(self).__name__} can't be exported: it is not est_cert's own.")

    def _remapped(self, outputs: Outputs) -> Outputs:
        """The outputs whose top class is the prediction. The hooks below get these."""
        return outputs

    def _remapped_graph(self, outputs: GraphOutputs) -> GraphOutputs:
        return outputs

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

    @classmethod
    def _fields(cls, is_fitted: bool) -> list[str]:
        """Of ``saved_fields``, those that end in an underscore exist only once it is fitted."""
        names = ("from_logits", "n_rows_", "n_classes_", "misfit_", *cls.saved_fields)
        return [name for name in names if is_fitted or not name.endswith("_")]

    def _state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields(hasattr(self, "n_classes_"))}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored = cls()
        for name in cls._fields("n_classes_" in state):
            setattr(restored, name, state[name])
        return restored

    def _read(self, scores: Scores) -> Outputs:
        outputs = Outputs.read(scores, self.from_logits, multi_label=self._multi_label)
        if outputs.multi_label != self._multi_label:
            raise ValueError(
                f"{type(self).__name__} doesn't suit this head: PerLabel is for several sigmoids "
                "(multi-label), and every other calibrator for a softmax or one sigmoid."
            )
        outputs.warn_if_probabilities()
        return outputs

    def _read_labelled(self, scores: Scores, y: ArrayLike) -> tuple[Outputs, np.ndarray]:
        outputs = self._read(scores)
        return outputs, outputs.checked_labels(y)

    def _read_weighted(
        self, scores: Scores, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[Outputs, np.ndarray, Weights]:
        """Rows that weigh nothing are left out."""
        outputs, labels = self._read_labelled(scores, y)
        weights = check_weights(sample_weight, len(labels))
        if weights is None or weights.all():
            return outputs, labels, weights
        kept = weights > 0
        return outputs[kept], labels[kept], weights[kept]

    def _fitted_on(self, outputs: Outputs, labels: np.ndarray, weights: Weights = None) -> Self:
        self.n_rows_, self.n_classes_ = len(outputs), outputs.n_classes
        self.misfit_ = self._misfit(outputs, labels, weights)
        return self

    def _misfit(self, outputs: Outputs, labels: np.ndarray, weights: Weights) -> float:
        def total(rows: slice) -> float:
            block = self._remapped(outputs[rows])
            gaps = (block.top == labels[rows]) - self._confidence(block)
            return float(gaps.sum() if weights is None else gaps @ weights[rows])

        totals = map_blocks(total, row_blocks(len(outputs), outputs.n_classes))
        return sum(totals) / float(len(labels) if weights is None else weights.sum())

    def _read_new(self, scores: Scores) -> Outputs:
        check_is_fitted(self, "n_classes_")
        outputs = self._read(scores)
        outputs.require_classes(self.n_classes_)
        return outputs
