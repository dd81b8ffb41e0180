"""Ways from a batch of scores to confidences, under the names that reports give them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from est_cert._outputs import Outputs
from est_cert.calibration._base import ShiftCalibrator
from est_cert.plots._style import series_style

Confidence = Callable[[np.ndarray], np.ndarray]

RECALIBRATION_NAMES = {
    "none": "Uncalibrated",
    "temperature": "Temperature",
    "histogram": "Top-1 binning",
    "isotonic": "Isotonic",
    "single_image": "Single-image",
    "multi_image": "Multi-image",
    "multi_image_100": "Multi-image, from 100",
    "shift_aware": "Shift-aware",
    "shift_aware_stable": "Shift-aware, stable mix",
}


def style_of(name: str) -> dict[str, Any]:
    """The same colour and marker in every picture."""
    order = ("none", "temperature", "single_image", "multi_image", "shift_aware", "histogram")
    return series_style(order.index(name))


def top_probability(scores: np.ndarray, from_logits: bool = True) -> np.ndarray:
    return 1 - Outputs.read(scores, from_logits).doubt()


def adapting(calibrator: ShiftCalibrator, n_rows: int | None = None) -> Confidence:
    """Adapts to each batch, or to its first ``n_rows``, before it judges that batch."""
    return lambda scores: calibrator.adapted_to(scores[:n_rows]).predict_confidence(scores)
