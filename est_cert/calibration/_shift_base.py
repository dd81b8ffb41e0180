"""What `_feature_aware` imports until it uses the base's hooks."""

from collections.abc import Mapping

from est_cert._base.outputs import Scores
from est_cert._base.scored import ShiftKey
from est_cert.calibration._base import MIN_BATCH, Calibrator

__all__ = ["MIN_BATCH", "ShiftCalibrator", "Shifted"]
Shifted = Mapping[ShiftKey, Scores]


class ShiftCalibrator(Calibrator):
    adapts, detects_shift, learns_from_labels, takes_weights = True, True, True, False
