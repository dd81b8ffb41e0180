"""Ways from a batch of scores to confidences, under the names that reports give them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from est_cert._outputs import Outputs
from est_cert.calibration import ShiftAwareCalibration
from est_cert.calibration._base import ShiftCalibrator, ShiftKey
from est_cert.corruptions import NAMES, family_of
from est_cert.model._image_temperature import ImageTemperature
from est_cert.model._shift_plan import SHIFT_AWARE_SEVERITIES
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
    "shift_aware_single": "Shift-aware (one image)",
    "shift_aware": "Shift-aware",
    "shift_aware_stable": "Shift-aware (stable mix)",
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


@dataclass
class ShiftAwareFits:
    """The shift-aware method, fitted without the family of each corruption that it is tested on.

    The family's other members would make the test easy. Each fit is made once.
    """

    scores: np.ndarray
    labels: np.ndarray
    shifted: Mapping[ShiftKey, np.ndarray]
    statistics: Mapping[ShiftKey, np.ndarray]
    from_logits: bool = True
    _calibrators: dict[Any, ShiftAwareCalibration] = field(default_factory=dict)
    _softenings: dict[str | None, ImageTemperature] = field(default_factory=dict)

    def calibrator(self, tested: str, class_mix: str = "unknown") -> ShiftAwareCalibration:
        if (key := (_family(tested), class_mix)) not in self._calibrators:
            unfitted = ShiftAwareCalibration(class_mix=class_mix, from_logits=self.from_logits)
            shifted = self._unrelated_to(tested)
            self._calibrators[key] = unfitted.fit(self.scores, self.labels, shifted=shifted)
        return self._calibrators[key]

    def lone_images(self, tested: str, scores: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """The confidence that a `CalibratedModel` gives until it is adapted."""
        calibrator = self.calibrator(tested)
        if (family := _family(tested)) not in self._softenings:
            self._softenings[family] = ImageTemperature.fit(
                calibrator, self.scores, self.labels, self._unrelated_to(tested), self.statistics
            )
        softened = self._softenings[family].soften(scores, statistics, self.from_logits)
        return calibrator.predict_confidence(softened)

    def _unrelated_to(self, tested: str) -> Mapping[ShiftKey, np.ndarray]:
        unrelated = {
            (name, severity): scores
            for (name, severity), scores in self.shifted.items()
            if severity in SHIFT_AWARE_SEVERITIES and family_of(name) != _family(tested)
        }
        return unrelated or self.shifted  # an audit may test every other family too


def _family(tested: str) -> str | None:
    """None for images that we did not corrupt."""
    return family_of(tested) if tested in NAMES else None
