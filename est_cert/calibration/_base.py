"""What every calibrator promises."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from est_cert._inputs import check_labels
from est_cert._outputs import Outputs
from est_cert.calibration._accuracy import AccuracyEstimate, sampling_estimate

CONFIDENCE_MARGIN = 1e-12  # how far a confidence stays from 0 and 1
CHANCE_MARGIN = 1e-5  # how far, as a share of 1/K, a row's top entry stays above 1/K

ShiftKey = tuple[str, float]
Shifted = Mapping[ShiftKey, ArrayLike]


class Calibrator(BaseEstimator):
    """The calibrators' base. They never change the predicted class, and treat each row alone."""

    from_logits: bool
    n_classes_: int

    def predict_confidence(self, scores: ArrayLike) -> np.ndarray:
        """The chance that each predicted class is right: shape (N,), strictly between 0 and 1.

        Under heavy shift it can be below 1/K, which `predict_proba` can't express.
        """
        return self._bounded_confidence(self._read_new(scores))

    def predict_proba(self, scores: ArrayLike) -> np.ndarray:
        """Calibrated probabilities, in the shape of ``scores``.

        Where a method gives only a confidence, the row is mixed with the uniform or the one-hot
        row until its top entry equals that confidence, stopping just above 1/K.
        """
        outputs = self._read_new(scores)
        return outputs.finish(self._proba(outputs))

    def estimate_accuracy(self, scores: ArrayLike) -> AccuracyEstimate:
        """The accuracy on unlabelled rows, with a 95% interval.

        This is the mean confidence. Its interval assumes that the rows are like those of the
        fit; `ShiftAwareCalibration` gives one that allows for shift.
        """
        return sampling_estimate(self.predict_confidence(scores), self.n_rows_)

    def _confidence(self, outputs: Outputs) -> np.ndarray:
        raise NotImplementedError

    def _bounded_confidence(self, outputs: Outputs) -> np.ndarray:
        return np.clip(self._confidence(outputs), CONFIDENCE_MARGIN, 1 - CONFIDENCE_MARGIN)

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

    def _saved_fields(self) -> dict[str, Any]:
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        return {"parameters": self.get_params(), "fitted": fitted}

    @classmethod
    def _from_saved_fields(cls, parameters: dict[str, Any], fitted: dict[str, Any]) -> Self:
        restored = cls(**parameters)
        restored.__dict__.update({key: value for key, value in fitted.items() if key.endswith("_")})
        return restored

    def _read_labelled(self, scores: ArrayLike, y: ArrayLike) -> tuple[Outputs, np.ndarray]:
        outputs = Outputs.read(scores, self.from_logits)
        return outputs, check_labels(y, outputs.values.shape, "y")

    def _fitted_on(self, outputs: Outputs) -> Self:
        self.n_rows_, self.n_classes_ = len(outputs), outputs.n_classes
        return self

    def _read_new(self, scores: ArrayLike) -> Outputs:
        check_is_fitted(self, "n_classes_")
        outputs = Outputs.read(scores, self.from_logits)
        if outputs.n_classes != self.n_classes_:
            raise ValueError(
                f"scores of shape {outputs.given_shape} has {outputs.n_classes} classes, but the "
                f"calibrator was fitted on {self.n_classes_}."
            )
        return outputs


class ShiftCalibrator(Calibrator):
    """A calibrator that learns from shifted copies of its rows, and can adapt to a batch."""

    def adapted_to(self, scores: ArrayLike) -> Self:
        """A new calibrator for this unlabelled batch. It always starts from the fitted state."""
        raise NotImplementedError

    def estimate_accuracy(self, scores: ArrayLike) -> AccuracyEstimate:
        """The mean confidence after adapting to these rows, with a 95% interval."""
        return Calibrator.estimate_accuracy(self.adapted_to(scores), scores)

    def _read_shifted(self, shifted: Shifted, clean: Outputs) -> dict[ShiftKey, Outputs]:
        if not isinstance(shifted, Mapping) or not shifted:
            raise ValueError(
                "shifted must map (corruption name, severity) to the outputs on the corrupted "
                "images, and have at least one entry."
            )
        sets: dict[Any, Outputs] = {}
        for key, scores in shifted.items():
            is_pair = isinstance(key, tuple) and len(key) == 2
            if not (is_pair and isinstance(key[0], str) and isinstance(key[1], Real)):
                raise ValueError(
                    f"Keys of shifted must be (corruption name, severity); got {key!r}."
                )
            outputs = Outputs.read(scores, self.from_logits, f"shifted[{key!r}]")
            if outputs.values.shape != clean.values.shape:
                raise ValueError(
                    f"shifted[{key!r}] has shape {outputs.given_shape}, but scores has "
                    f"{clean.given_shape}. They must be outputs on the same images, row for row."
                )
            sets[key] = outputs
        return sets
