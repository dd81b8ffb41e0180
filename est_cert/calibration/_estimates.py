"""How well a calibrator does on a batch: with labels, a few, or none."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score

from est_cert._base.class_names import class_indices
from est_cert._base.events import Weights
from est_cert._base.features import Features
from est_cert._base.inputs import check_weights
from est_cert._base.outputs import Outputs, Scores
from est_cert.calibration._accuracy import (
    AccuracyEstimate,
    error_of_own_mix,
    expected_confusion,
    labelled_estimate,
    sampling_estimate,
)
from est_cert.calibration._answers import Answers
from est_cert.metrics import summarize, summarize_confidence


class Estimates(Answers):
    """`Calibrator` describes the attributes."""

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

    def _estimate(self, outputs: Outputs, labels: np.ndarray | None) -> AccuracyEstimate:
        return self._judge(outputs, labels, self._adapted(outputs) if self.adapts else self)

    def _judge(self, outputs: Outputs, labels: np.ndarray | None, judge: Self) -> AccuracyEstimate:
        confidence, error = judge._believed(outputs)
        # Means of rows, since the labels of a multi-label head may all go wrong together.
        confidence = confidence.reshape(len(outputs), -1).mean(axis=1)
        if labels is None:
            # For a stated mix, the few rows of its common classes count for most of the fit.
            worth = self.profile_.n_rows if self.class_mix_ and self.profile_ else self.n_rows_
            return sampling_estimate(confidence, worth, self.misfit_, error, self.group_size_)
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
            return confidence, error + error_of_own_mix(
                beliefs, move, self.n_rows_, self.group_size_
            )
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
