"""Calibration of a multi-label head."""

import copy
import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from est_cert._base.arguments import check_choice
from est_cert._base.class_mix import Shares
from est_cert._base.events import Labels, Weights
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert.calibration._base import Calibrator, Shifted
from est_cert.calibration._registry import CALIBRATORS
from est_cert.calibration._temperature import TemperatureScaling


class PerLabel(Calibrator):
    """One calibrator for each sigmoid of a multi-label head.

    A label is predicted where its calibrated probability is above a half. Scores, labels and
    results all have shape (N, L). `evaluate` averages over the labels, and `estimate_accuracy` is
    of all the yeses and noes. A label that never or always occurs in the fit is left as it is.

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
    multi_label = True

    def __init__(self, method: str | Calibrator = "platt", *, from_logits: bool = False) -> None:
        self.method = method
        self.from_logits = from_logits

    @property
    def stated_shares(self) -> np.ndarray | None:
        """Each label's prevalence, as given to `for_class_mix`; or None."""
        mixes = [one.class_mix_ for one in self.calibrators_ if one.class_mix_]
        return np.array([mix.shares[1] for mix in mixes]) if mixes else None

    def for_class_mix(self, shares: Shares) -> Self:
        """A new calibrator for a place where the labels have these prevalences.

        Parameters
        ----------
        shares : array of shape (L,)

        Returns
        -------
        PerLabel
        """
        check_is_fitted(self, "n_classes_")
        if (given := np.asarray(shares)).shape != (self.n_classes_,):
            raise ValueError(f"Give a prevalence for each of the {self.n_classes_} labels.")
        mixed = copy.copy(self)
        mixed.calibrators_ = [
            one.for_class_mix(share) for one, share in zip(self.calibrators_, given)
        ]
        mixed.keeps_class, mixed.misfit_ = False, 0.0
        return mixed

    def _fit(self, outputs: Outputs, labels: Labels, weights: Weights, shifted: Shifted) -> None:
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
        template.set_params(from_logits=outputs.are_logits)
        is_constant = labels.min(axis=0) == labels.max(axis=0)
        if is_constant.any():
            warnings.warn(
                f"The labels in columns {np.flatnonzero(is_constant).tolist()} never occur in the "
                "held-out rows, or always do, so they are left uncalibrated.",
                stacklevel=3,
            )
        self.calibrators_ = [
            _unchanged(one, column, weights)
            if constant
            else clone(template).fit(one, column, sample_weight=weights, groups=outputs.groups)
            for one, column, constant in zip(outputs.labels(), labels.T, is_constant)
        ]
        self.keeps_class = all(one.keeps_class for one in self.calibrators_)

    def _misfit(self, outputs: Outputs, labels: Labels, weights: Weights) -> float:
        return float(np.mean([one.misfit_ for one in self.calibrators_]))

    def _believed(self, outputs: Outputs) -> tuple[np.ndarray, float]:
        each = [own._believed(own._read_new(one)) for own, one in self._pairs(outputs)]
        confidences, errors = zip(*each)
        return np.column_stack(confidences), float(np.mean(errors))

    def _classes(self, outputs: Outputs) -> np.ndarray:
        return np.column_stack([own.predict(one) for own, one in self._pairs(outputs)])

    def _proba(self, outputs: Outputs) -> np.ndarray:
        return np.column_stack([own.predict_proba(one) for own, one in self._pairs(outputs)])

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        return np.column_stack([own.predict_confidence(one) for own, one in self._pairs(outputs)])

    def _evaluate(self, outputs: Outputs, labels: Labels, weights: Weights) -> dict[str, float]:
        pairs = zip(self._pairs(outputs), labels.T)
        each = [own.evaluate(one, column, sample_weight=weights) for (own, one), column in pairs]
        return {name: float(np.mean([one[name] for one in each])) for name in each[0]}

    def _graph(self, outputs: GraphOutputs) -> tuple[Tensor, Tensor]:
        graphs = [own.to_graph(outputs.label(j)) for j, own in enumerate(self.calibrators_)]
        return (
            outputs.ops.concatenate([proba[:, 1:2] for proba, _ in graphs], axis=-1),
            outputs.ops.concatenate([confidence for _, confidence in graphs], axis=-1),
        )

    def _pairs(self, outputs: Outputs) -> Iterator[tuple[Calibrator, Outputs]]:
        return zip(self.calibrators_, outputs.labels())


def _unchanged(outputs: Outputs, labels: Labels, weights: Weights) -> Calibrator:
    identity = TemperatureScaling(from_logits=outputs.are_logits)
    identity.temperature_ = 1.0
    return identity._fitted_on(outputs, labels, weights)
