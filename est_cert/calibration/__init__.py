"""Calibrators: scikit-learn classifiers of a classifier's outputs. Nothing here imports Keras.

``scores`` has shape (N, K), or (N,) or (N, 1) for a sigmoid output. It holds probabilities,
or logits if the calibrator was made with ``from_logits=True``. Fit on held-out rows.
"""

from est_cert.calibration._accuracy import AccuracyEstimate
from est_cert.calibration._base import Calibrator
from est_cert.calibration._dirichlet import DirichletCalibration, VectorScaling
from est_cert.calibration._feature_aware._calibrator import FeatureAwareCalibration
from est_cert.calibration._foreign import ForeignDetector
from est_cert.calibration._histogram import (
    HistogramBinning,
    IsotonicCalibration,
    SurrogateCalibration,
)
from est_cert.calibration._per_label import PerLabel
from est_cert.calibration._registry import CALIBRATORS
from est_cert.calibration._sets import ConformalSets
from est_cert.calibration._shift_aware._calibrator import ShiftAwareCalibration
from est_cert.calibration._temperature import PlattScaling, TemperatureScaling

__all__ = [
    "CALIBRATORS",
    "AccuracyEstimate",
    "Calibrator",
    "ConformalSets",
    "DirichletCalibration",
    "FeatureAwareCalibration",
    "ForeignDetector",
    "HistogramBinning",
    "IsotonicCalibration",
    "PerLabel",
    "PlattScaling",
    "ShiftAwareCalibration",
    "SurrogateCalibration",
    "TemperatureScaling",
    "VectorScaling",
]
