"""How well a calibrated model does on a batch of images: with labels, a few, or none."""

from dataclasses import replace
from typing import Any

import numpy as np

from est_cert._base.class_names import class_indices
from est_cert._base.features import TINY
from est_cert._base.outputs import Outputs
from est_cert._keras._running.chunks import Images, is_data_set
from est_cert._keras._running.image_stream import ImageStream
from est_cert.calibration import AccuracyEstimate, Calibrator, ForeignDetector
from est_cert.model._answers import Answers
from est_cert.model._passes import score_new

_BY_CHANCE = 2.5  # standard errors; at one more, the signs count in full
_PER_FOREIGNNESS = 0.1  # the accuracy that may be lost for each standard deviation of it
_WITHOUT_FEATURES = 1.5  # the other sign then counts for more


class Estimates(Answers):
    """`CalibratedModel` describes the attributes."""

    class_shares_: np.ndarray | None

    def evaluate(
        self, x: Images, y: Any = None, *, sample_weight: Any = None, verbose: int | str = 0
    ) -> dict[str, float]:
        """Score the calibrated predictions on labelled images.

        Parameters
        ----------
        x : images, or the result of `observe`
        y, sample_weight, verbose : optional
            As in `fit`.

        Returns
        -------
        dict
            As from `est_cert.metrics.summarize`. The calibration errors are those of
            `predict_confidence`.
        """
        scored = score_new(self, x, y, weights=sample_weight, labelled=True, progress=bool(verbose))
        return self.calibrator_.evaluate(scored.clean, scored.labels, sample_weight=scored.weights)

    def estimate_accuracy(self, x: Images, y: Any = None) -> AccuracyEstimate:
        """The accuracy on images that have no labels, or only a few.

        Parameters
        ----------
        x : images, or the result of `observe`
        y : array of shape (N,), optional
            As in `adapted_to`, for any method. With it, the interval is valid under any shift.

        Returns
        -------
        AccuracyEstimate
            Under a shift, a method that can't allow for one gives a very wide 95% interval.
        """
        calibrator, (outputs, y) = self._fitted(), self._batch(x, y)
        estimate = calibrator.estimate_accuracy(outputs, y=y)
        if (shares := self.class_shares_) is None or outputs.partial_labels(y) is not None:
            return estimate
        return _widened(estimate, outputs, calibrator, shares, self.foreign_detector_)

    def estimate_confusion(self, x: Images, y: Any = None) -> np.ndarray:
        """The expected confusion matrix of images that have no labels, or only a few.

        Parameters
        ----------
        x, y : images and labels
            As in `estimate_accuracy`. Only a method that adapts allows for a shift.

        Returns
        -------
        array of shape (K, K)
            Counts, by true class (rows) and predicted class (columns).
        """
        calibrator, (outputs, y) = self._fitted(), self._batch(x, y)
        return calibrator.estimate_confusion(outputs, y=y)

    def _batch(self, x: Images, y: Any) -> tuple[Outputs, Any]:
        """The outputs on images that are judged as a whole, and any labels as numbers."""
        if y is not None and is_data_set(x) and not isinstance(x, ImageStream):
            raise ValueError(
                "x is a data set, which may reshuffle, so y might not line up with it. If its "
                "order is fixed, pass model.observe(x) in its place."
            )
        y = class_indices(y, self.class_names)
        return score_new(self, x, as_batch=True, foreignness=True).clean, y


def class_shares(calibrator: Calibrator, outputs: Outputs) -> np.ndarray:
    """(K,), of each predicted class; or (L,), of each label of a multi-label head."""
    if calibrator.stated_shares is not None:  # those are known, but not those of the answers
        proba = calibrator.predict_proba(outputs).mean(axis=0)
        return np.r_[1 - proba, proba] if outputs.is_sigmoid else proba
    predicted = calibrator.predict(outputs)
    if outputs.multi_label:
        return predicted.mean(axis=0)
    return np.bincount(predicted, minlength=outputs.n_classes) / len(predicted)


def _widened(
    estimate: AccuracyEstimate,
    outputs: Outputs,
    calibrator: Calibrator,
    shares: np.ndarray,
    detector: ForeignDetector | None,
) -> AccuracyEstimate:
    """For a shift that spares the confidence. Each sign is a change of accuracy, and its noise."""
    new, sizes = class_shares(calibrator, outputs), np.array([calibrator.n_rows_, len(outputs)])
    pooled = np.average([shares, new], axis=0, weights=sizes)
    spreads = np.sqrt(pooled * (1 - pooled) * np.sum(1 / sizes))
    # Every answer that went to another class may be a mistake. By chance, a class's share moves by
    # a half-normal amount; and the variance doubles, since what one class gains another loses.
    moved = max(0.0, np.sum(np.abs(new - shares) - np.sqrt(2 / np.pi) * spreads))
    noise = np.sqrt(2 * (1 - 2 / np.pi) * spreads @ spreads)
    signs = [np.array([moved, noise]) / (len(shares) if outputs.multi_label else 2)]
    if detector is None or outputs.foreignness is None:
        signs[0] *= _WITHOUT_FEATURES
    else:
        usual = detector.ordinary_
        move = abs(outputs.foreignness.mean() - usual.mean()) / (usual.std() + TINY)
        signs += [_PER_FOREIGNNESS * np.array([move, np.sqrt(1 / len(usual) + 1 / len(outputs))])]
    changes, noises = np.transpose(signs)
    reach = float(np.clip(np.max(changes / (noises + TINY)) - _BY_CHANCE, 0, 1) * changes.sum())
    return replace(
        estimate, low=max(0.0, estimate.low - reach), high=min(1.0, estimate.high + reach)
    )
