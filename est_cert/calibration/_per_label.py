"""Calibration of a multi-label head."""

import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from est_cert._base.arguments import check_choice
from est_cert._base.events import Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs, Scores
from est_cert.calibration._accuracy import AccuracyEstimate, sampling_estimate
from est_cert.calibration._base import Calibrator
from est_cert.calibration._registry import CALIBRATORS
from est_cert.calibration._temperature import TemperatureScaling


class PerLabel(Calibrator):
    """One calibrator for each sigmoid of a multi-label head.

    A label is predicted where its calibrated probability is above a half.

    Parameters
    ----------
    method : a key of `CALIBRATORS`, or a calibrator, default="platt"
        Any that needs no corrupted images. Platt scaling suits rare labels, which need an offset;
        it may change the predictions, and "temperature" never does.
    from_logits : bool, default=False
        Whether the scores are logits rather than probabilities.

    Attributes
    ----------
    calibrators_ : list of Calibrator
        One for each label.

    Examples
    --------
    >>> scores, y = [[0.9, 0.8]] * 10, [[1, 1]] * 6 + [[1, 0]] * 2 + [[0, 0]] * 2
    >>> PerLabel("temperature").fit(scores, y).predict_proba([[0.9, 0.8]]).round(2)
    array([[0.8, 0.6]])
    """

    key, titles = "per_label", {"per_label": "Per label"}
    saved_fields = ("method", "calibrators_")
    keeps_class = False
    _multi_label = True

    def __init__(self, method: str | Calibrator = "platt", *, from_logits: bool = False) -> None:
        self.method = method
        self.from_logits = from_logits

    def fit(self, scores: Scores, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> Self:
        """Fit on held-out scores. A label that never or always occurs is left as it is.

        Parameters
        ----------
        scores : array of shape (N, L)
            The network's outputs.
        y : array of shape (N, L)
            1 where a label applies, and 0 where it doesn't.
        sample_weight : array of shape (N,), optional
            How many rows each row counts as.

        Returns
        -------
        self
        """
        outputs, labels, weights = self._read_weighted(scores, y, sample_weight)
        template = self._template().set_params(from_logits=outputs.are_logits)
        options = {} if weights is None else {"sample_weight": weights}
        is_constant = labels.min(axis=0) == labels.max(axis=0)
        if is_constant.any():
            warnings.warn(
                f"The labels in columns {np.flatnonzero(is_constant).tolist()} never occur in the "
                "held-out rows, or always do, so they are left uncalibrated.",
                stacklevel=2,
            )
        self.calibrators_ = [
            _unchanged(one, column, weights)
            if constant
            else clone(template).fit(one, column, **options)
            for one, column, constant in zip(outputs.labels(), labels.T, is_constant)
        ]
        return self._fitted_on(outputs, labels, weights)

    def _misfit(self, outputs: Outputs, labels: np.ndarray, weights: Weights) -> float:
        return float(np.mean([one.misfit_ for one in self.calibrators_]))

    def predict(self, scores: Scores) -> np.ndarray:
        """Which labels apply.

        Parameters
        ----------
        scores : array of shape (N, L)

        Returns
        -------
        zeros and ones of shape (N, L)
        """
        return np.column_stack([own.predict(one) for own, one in self._pairs(scores)])

    def predict_proba(self, scores: Scores) -> np.ndarray:
        """Each label's calibrated probability.

        Parameters
        ----------
        scores : array of shape (N, L)

        Returns
        -------
        array of shape (N, L)
        """
        return np.column_stack([own.predict_proba(one) for own, one in self._pairs(scores)])

    def predict_confidence(self, scores: Scores) -> np.ndarray:
        """The chance that each yes or no of `predict` is right.

        Parameters
        ----------
        scores : array of shape (N, L)

        Returns
        -------
        array of shape (N, L)
        """
        return np.column_stack([own.predict_confidence(one) for own, one in self._pairs(scores)])

    def estimate_accuracy(self, scores: Scores) -> AccuracyEstimate:
        """The share of all the yeses and noes that are right, without labels.

        Parameters
        ----------
        scores : array of shape (N, L)

        Returns
        -------
        AccuracyEstimate
            Its interval is wide enough even if a row's labels all go wrong together.
        """
        confidence = self.predict_confidence(scores).mean(axis=1)
        return sampling_estimate(confidence, self.n_rows_, self.misfit_)

    def evaluate(
        self, scores: Scores, y: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> dict[str, float]:
        """Score the calibrated predictions, averaged over the labels.

        Parameters
        ----------
        scores, y : arrays of shape (N, L)
        sample_weight : array of shape (N,), optional

        Returns
        -------
        dict
            As from `est_cert.metrics.summarize_labels`, which also gives each label's figures.
        """
        outputs, labels = self._read_labelled(scores, y)
        each = [
            own.evaluate(one, column, sample_weight=sample_weight)
            for (own, one), column in zip(self._pairs(outputs), labels.T)
        ]
        return {name: float(np.mean([one[name] for one in each])) for name in each[0]}

    def to_graph(self, outputs: GraphOutputs) -> tuple[Tensor, Tensor]:
        """Restate this calibrator in stock ops.

        Parameters
        ----------
        outputs : the network's symbolic outputs
            Their logits are each label's log-odds.

        Returns
        -------
        two tensors of shape (N, L)
            What `predict_proba` and `predict_confidence` give.
        """
        self._require_own_graph()
        graphs = [own.to_graph(outputs.label(j)) for j, own in enumerate(self.calibrators_)]
        return (
            outputs.ops.concatenate([proba[:, 1:2] for proba, _ in graphs], axis=-1),
            outputs.ops.concatenate([confidence for _, confidence in graphs], axis=-1),
        )

    def _template(self) -> Calibrator:
        if isinstance(self.method, Calibrator):
            template = clone(self.method)
        else:
            check_choice("method", self.method, CALIBRATORS)
            template = CALIBRATORS[self.method]()
        if template.adapts:
            raise ValueError(
                f"{type(template).__name__} needs one class for each image, so it can't calibrate "
                "a multi-label head. Use 'platt', 'temperature' or 'isotonic'."
            )
        return template

    def _pairs(self, scores: Scores) -> Iterator[tuple[Calibrator, Outputs]]:
        outputs = self._read_new(scores)
        return zip(self.calibrators_, outputs.labels())


def _unchanged(outputs: Outputs, labels: np.ndarray, weights: Weights) -> Calibrator:
    identity = TemperatureScaling(from_logits=outputs.are_logits)
    identity.temperature_ = 1.0
    return identity._fitted_on(outputs, labels, weights)
