"""A fitted calibrator's results on some scores."""

import numpy as np
from numpy.typing import ArrayLike

from est_cert.calibration._base import Calibrator
from est_cert.metrics import summarize
from est_cert.metrics._summary import calibration_errors


def calibrated_outputs(calibrator: Calibrator, scores: ArrayLike, dtype: type) -> np.ndarray:
    """``predict_proba`` in another dtype, whose rounding must not change the class either."""
    outputs = calibrator._read_new(scores)
    return outputs.finish(calibrator._proba(outputs), dtype)


def evaluate_calibrator(
    calibrator: Calibrator, scores: ArrayLike, y: ArrayLike
) -> dict[str, float]:
    """`summarize`, with the calibration errors taken from ``predict_confidence``."""
    outputs, labels = calibrator._read_labelled(scores, y)
    proba, confidence = calibrator.predict_proba(scores), calibrator.predict_confidence(scores)
    if outputs.is_sigmoid:  # judged, as in summarize, on the probability of class 1
        events = (labels == 1, np.where(outputs.top, confidence, 1 - confidence))
    else:
        events = (outputs.top == labels, confidence)
    return summarize(labels, proba) | calibration_errors(*events)
