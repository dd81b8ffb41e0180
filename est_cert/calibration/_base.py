"""The calls that every calibrator takes. What each one supplies for them is in _hooks.py."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score

from est_cert._base.class_names import class_indices, column_names, in_class_order, names_in
from est_cert._base.events import Weights
from est_cert._base.features import Features
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.inputs import check_weights
from est_cert._base.outputs import Outputs, Scores
from est_cert._base.saving import is_registered
from est_cert._base.scored import ShiftKey
from est_cert.calibration._accuracy import (
    AccuracyEstimate,
    error_of_own_mix,
    expected_confusion,
    labelled_estimate,
    sampling_estimate,
)
from est_cert.calibration._decisions import Decisions
from est_cert.calibration._hooks import CONFIDENCE_MARGIN, OPTIONAL_FIELDS
from est_cert.calibration._hooks import Shifted as Shifted
from est_cert.calibration._zeros import Zeros
from est_cert.metrics import summarize, summarize_confidence

MIN_BATCH = 10  # with fewer, one odd image would pass for a shift


class Calibrator(Decisions, ClassifierMixin, BaseEstimator):
    """The calibrators' base: a scikit-learn classifier of scores, which treats each row alone.

    All take the same calls. Each declares what it supports, and is refused the rest by `require`.
    CONTRIBUTING.md shows how to add one.

    ``scores`` has shape (N, K), (N, 1) or (N,). ``features`` is an array of shape (N, D), which
    holds what the network's last layer takes; or a list of such arrays: the network's own first,
    then the embeddings of any witnesses.

    Parameters
    ----------
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    key : str
        Its name in `CALIBRATORS`, on the command line and in saved files.
    titles : dict
        Its name in results.json and its title in reports; if it adapts, a second pair for that.
    adapts, learns_from_labels, reclassifies : bool
        Whether it supports `adapted_to`; with ``y``; and with ``reclassify=True``.
    detects_shift : bool
        Whether adapting sets `is_shifted_`, and `estimate_accuracy` allows for a shift.
    takes_weights, gives_top_k : bool
        Whether it supports ``sample_weight`` in `fit`; and `predict_top_k_confidence`.
    multi_label : bool
        Whether it is for several sigmoids, rather than for a softmax or one sigmoid.
    keeps_class : bool
        Whether the predicted class is always the network's own. Reclassifying, or a stated class
        mix, turns it off.
    n_rows_, n_classes_ : int
        The size of the fit.
    misfit_ : float
        The accuracy less the mean confidence, on the rows of the fit.
    class_names_ : list of str, or None
        From a DataFrame's columns, or text labels. Later tables and labels are matched to them, and
        results are in their order.
    shift_score_, shift_direction_ : float and array, or None
        Once adapted, if it `detects_shift`: how clearly the batch has moved; and, if it takes
        features, which way. The direction is not saved.
    conformal_sets_ : ConformalSets, or None
        What ``est-cert calibrate`` keeps with a calibrator of scores.
    class_mix_ : object or None
        After `for_class_mix`; its ``shares`` are the stated ones.
    operating_point_ : OperatingPoint, or None
        From `with_operating_point`. Its threshold is on the network's own probability.

    Examples
    --------
    >>> from est_cert.calibration import CALIBRATORS
    >>> CALIBRATORS["feature_aware"].adapts, CALIBRATORS["vector"].keeps_class
    (True, False)
    """

    shift_score_: float | None = None
    shift_direction_: np.ndarray | None = None

    def __init__(self, *, from_logits: bool = False) -> None:
        self.from_logits = from_logits

    @property
    def classes_(self) -> np.ndarray:
        """The class indices, from 0 to K - 1."""
        return np.arange(self.n_classes_)

    def fit(
        self,
        scores: Scores,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        features: Features | None = None,
        shifted: Mapping[ShiftKey, Scores] | None = None,
    ) -> Self:
        """Fit on the network's outputs for images that it was not trained on.

        Parameters
        ----------
        scores : array
        y : array of shape (N,), or one-hot
            The true classes.
        sample_weight : array of shape (N,), optional
            How many rows each row counts as.
        features : array, or a list of them
        shifted : dict, optional
            Maps (corruption name, severity) to the scores of the corrupted images, row for row.

        Returns
        -------
        self
        """
        scores = in_class_order(scores, None)
        outputs, names = self._read(scores, features), column_names(scores) or names_in(y)
        if names and len(names) != outputs.n_classes:
            raise ValueError(
                f"y names {len(names)} classes, but scores has {outputs.n_classes}. "
                "Number the labels, or give the scores as a DataFrame with a named column for each."
            )
        labels = outputs.checked_labels(class_indices(y, names))
        weights = check_weights(sample_weight, len(outputs))
        corrupted = self._read_shifted(shifted, outputs, names)
        if self.takes_features:
            self._require_features(outputs)
        if weights is not None and np.ptp(weights):
            self.require("takes_weights")
            if not (kept := weights > 0).all():
                outputs, labels, weights = outputs[kept], labels[kept], weights[kept]
        for name in OPTIONAL_FIELDS:
            self.__dict__.pop(name, None)
        self.class_names_ = names
        if not (outputs.are_logits or outputs.multi_label):
            self.zeros_ = Zeros.fit(outputs, labels, weights)
            outputs = self.zeros_.fill(outputs)
            corrupted = {key: self.zeros_.fill(one) for key, one in corrupted.items()}
        self._fit(outputs, labels, weights if self.takes_weights else None, corrupted)
        return self._fitted_on(outputs, labels, weights)

    def adapted_to(
        self,
        scores: Scores,
        *,
        features: Features | None = None,
        y: ArrayLike | None = None,
        reclassify: bool = False,
    ) -> Self:
        """A new calibrator for this batch, and for later images from its source.

        Parameters
        ----------
        scores : array
        features : array, or a list of them
        y : array of shape (N,), optional
            The classes of some rows that were picked at random, and -1 for the others.
        reclassify : bool
            Let `predict_proba` be the adapted belief, and its top class the answer.

        Returns
        -------
        Calibrator
            It always starts from the fitted state. The original is left as it was. A stated class
            mix stays unless the batch has shifted or has labels; then the batch's own is read.
            A threshold flags the same rows as before, but after a shift it promises nothing.
        """
        self.require("adapts")
        if reclassify:
            self.require("reclassifies")
        outputs = self._read_new(scores, features, self.takes_features)
        if (labels := outputs.partial_labels(y, self.class_names_)) is not None:
            self.require("learns_from_labels")
        if self.detects_shift and len(outputs) < MIN_BATCH:
            warnings.warn(
                f"Adapting needs at least {MIN_BATCH} images, but got {len(outputs)}, so this is "
                "plain temperature scaling.",
                stacklevel=2,
            )
        adapted = self._adapted(outputs, labels, bool(reclassify))
        if self.class_mix_:
            if not self.detects_shift:
                raise ValueError(f"The method {self.key!r} can't adapt with a stated class mix.")
            if labels is None and not adapted.is_shifted_:
                kept = copy.copy(self)
                kept.shift_score_, kept.shift_direction_ = (
                    adapted.shift_score_,
                    adapted.shift_direction_,
                )
                return kept
            warnings.warn("The batch's own class mix replaces the stated one.", stacklevel=2)
            adapted.class_mix_, adapted.keeps_class = None, True
        if self.reclassifies:
            adapted.keeps_class = not reclassify
        adapted.balance_ = None  # it was measured on the fit's probabilities
        if self.operating_point_ and adapted.is_shifted_ is not False:
            warnings.warn(
                "The flag's threshold was set on images of the old source, and promises nothing "
                "for these. Set it again, on labelled new ones.",
                stacklevel=2,
            )
            adapted.operating_point_ = replace(self.operating_point_, level=0.0)
        return adapted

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

    def estimate_accuracy(
        self, scores: Scores, *, features: Features | None = None, y: ArrayLike | None = None
    ) -> AccuracyEstimate:
        """The accuracy on rows that have no labels, or only a few. One that adapts does so first.

        Parameters
        ----------
        scores : array
        features : array, or a list of them
        y : array of shape (N,), optional
            As in `adapted_to`, but every calibrator takes it.

        Returns
        -------
        AccuracyEstimate
            With labels, its interval is valid under any shift. Without, it widens if the scores
            show a shift; one that `detects_shift` also corrects for that. A stated class mix
            decides the answers, but they are judged at the mix that the batch shows.
        """
        outputs = self._read_new(scores, features, self.takes_features)
        labels = outputs.partial_labels(y, self.class_names_)
        if self.class_mix_:
            return self._judge(outputs, labels, self)
        return self._estimate(outputs, labels)

    def estimate_confusion(
        self, scores: Scores, *, features: Features | None = None, y: ArrayLike | None = None
    ) -> np.ndarray:
        """The expected confusion matrix of rows that have no labels, or only a few.

        One that adapts does so first. Any other takes its probabilities at face value, at the
        batch's own class mix if one was stated.

        Parameters
        ----------
        scores, features, y : arrays
            As in `estimate_accuracy`, which the diagonal agrees with.

        Returns
        -------
        array of shape (K, K)
            Counts, by true class (rows) and predicted class (columns). The diagonal over the rows'
            sums is each class's recall, and over the columns' sums its precision.
        """
        outputs, judge = self._read_new(scores, features, self.takes_features), self
        outputs.require_one_label()
        labels = outputs.partial_labels(y, self.class_names_)
        if self.adapts and not self.class_mix_:
            judge = self._adapted(outputs, labels if self.learns_from_labels else None)
            judge.keeps_class = self.keeps_class
        accuracy = None if labels is None else self.estimate_accuracy(outputs, y=labels).accuracy
        beliefs = (self._unstated(outputs) if self.class_mix_ else judge)._final_beliefs(outputs)
        return expected_confusion(beliefs, judge.predict(outputs), labels, accuracy)

    def evaluate(
        self,
        scores: Scores,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        features: Features | None = None,
    ) -> dict[str, float]:
        """Score the calibrated predictions on labelled rows.

        Parameters
        ----------
        scores, y, sample_weight, features : arrays of N rows
            As in `fit`.

        Returns
        -------
        dict
            As from `est_cert.metrics.summarize`. The calibration errors are those of
            `predict_confidence`.
        """
        outputs = self._read_rows(scores, features)
        labels = outputs.checked_labels(class_indices(y, self.class_names_))
        weights = check_weights(sample_weight, len(outputs))
        return self._evaluate(outputs, labels, weights)

    def score(self, X: Scores, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy, as in scikit-learn, but with the labels checked as `evaluate` checks them.

        Parameters
        ----------
        X : array
            The scores.
        y : array of shape (N,), or one-hot
        sample_weight : array of shape (N,), optional

        Returns
        -------
        float
        """
        labels = self._read_new(X).checked_labels(class_indices(y, self.class_names_))
        return accuracy_score(labels, self.predict(X), sample_weight=sample_weight)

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

    def _estimate(self, outputs: Outputs, labels: np.ndarray | None) -> AccuracyEstimate:
        return self._judge(outputs, labels, self._adapted(outputs) if self.adapts else self)

    def _judge(self, outputs: Outputs, labels: np.ndarray | None, judge: Self) -> AccuracyEstimate:
        confidence, error = judge._believed(outputs)
        # Means of rows, since the labels of a multi-label head may all go wrong together.
        confidence = confidence.reshape(len(outputs), -1).mean(axis=1)
        if labels is None:
            # For a stated mix, the few rows of its common classes count for most of the fit.
            worth = self.profile_.n_rows if self.class_mix_ and self.profile_ else self.n_rows_
            return sampling_estimate(confidence, worth, self.misfit_, error)
        is_known = labels.reshape(len(labels), -1)[:, 0] >= 0
        correct = (judge.predict(outputs) == labels).reshape(len(labels), -1).mean(axis=1)
        return labelled_estimate(confidence, confidence[is_known], correct[is_known])

    def _believed(self, outputs: Outputs) -> tuple[np.ndarray, float]:
        """The chance that each answer in this batch is right, and how far off their mean may be."""
        stated = self.predict_confidence(outputs)
        if not self.class_mix_:
            return stated, self._model_error(outputs)
        beliefs = (judge := self._unstated(outputs))._final_beliefs(outputs)
        confidence = beliefs[np.arange(len(outputs)), self.predict(outputs)]
        if self.detects_shift:
            own = self._estimate(outputs, None)
            error = max(own.high - own.accuracy, own.accuracy - own.low)
        else:
            error = self._model_error(outputs)
        move = abs(float(np.mean(confidence - stated)))
        if judge.class_mix_:
            return confidence, error + error_of_own_mix(beliefs, move, self.n_rows_)
        # Adapting may take an uneven mix for a part of the shift, and the stated one still be true.
        return confidence, error + move / 2

    def _evaluate(self, outputs: Outputs, labels: np.ndarray, weights: Weights) -> dict[str, float]:
        top, confidence = self.predict(outputs), self.predict_confidence(outputs)
        if outputs.is_sigmoid:  # judged, as in summarize, on the probability of class 1
            events = (labels == 1, np.where(top, confidence, 1 - confidence))
        else:
            events = (top == labels, confidence)
        figures = summarize(labels, self.predict_proba(outputs), sample_weight=weights)
        errors = summarize_confidence(*events, sample_weight=weights)
        return figures | {name: errors[name] for name in ("ece", "aece", "amce")}
