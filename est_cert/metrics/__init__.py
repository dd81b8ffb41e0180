"""Measures of how far a confidence can be believed. Arrays in, numbers out.

``y_proba`` of shape (N, K) is judged on its top label. Of shape (N,) or (N, 1) it is the
probability of one event, and ``y_true`` says whether that happened: a sigmoid output with its
labels, or a confidence with whether the prediction was right.

``y_true`` holds class indices of shape (N,) or (N, 1), booleans, or one-hot rows.
A ``sample_weight`` of 2 equals the row twice.
"""

from est_cert.metrics._abstention import (
    AbstentionThreshold,
    RiskCoverageCurve,
    abstention_threshold,
    foreign_auroc,
    foreign_false_positive_rate,
    risk_coverage_curve,
)
from est_cert.metrics._calibration_error import (
    adaptive_expected_calibration_error,
    adaptive_maximum_calibration_error,
    classwise_calibration_error,
    expected_calibration_error,
    maximum_calibration_error,
    smooth_calibration_error,
)
from est_cert.metrics._clinical import calibration_line, summarize_binary, summarize_sites
from est_cert.metrics._operating_point import OperatingPoint, operating_point
from est_cert.metrics._reliability import ReliabilityCurve, reliability_curve
from est_cert.metrics._sampling_noise import (
    Interval,
    bootstrap_interval,
    calibration_p_value,
    ece_noise_floor,
)
from est_cert.metrics._scores import (
    brier_score,
    mutual_information,
    negative_log_likelihood,
    predictive_entropy,
    summarize,
    summarize_confidence,
    summarize_labels,
)
from est_cert.metrics._suspects import suspect_labels

__all__ = [
    "AbstentionThreshold",
    "Interval",
    "OperatingPoint",
    "ReliabilityCurve",
    "RiskCoverageCurve",
    "abstention_threshold",
    "adaptive_expected_calibration_error",
    "adaptive_maximum_calibration_error",
    "bootstrap_interval",
    "brier_score",
    "calibration_line",
    "calibration_p_value",
    "classwise_calibration_error",
    "ece_noise_floor",
    "expected_calibration_error",
    "foreign_auroc",
    "foreign_false_positive_rate",
    "maximum_calibration_error",
    "mutual_information",
    "negative_log_likelihood",
    "operating_point",
    "predictive_entropy",
    "reliability_curve",
    "risk_coverage_curve",
    "smooth_calibration_error",
    "summarize",
    "summarize_binary",
    "summarize_confidence",
    "summarize_labels",
    "summarize_sites",
    "suspect_labels",
]
