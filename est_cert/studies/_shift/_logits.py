"""One method's logits on every set of a case, and the calibrators fitted to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from est_cert.calibration import SurrogateCalibration, TemperatureScaling
from est_cert.calibration._base import ShiftKey
from est_cert.metrics import brier_score, expected_calibration_error
from est_cert.model._shift_plan import SHIFT_AWARE_CORRUPTIONS, SHIFT_AWARE_SEVERITIES
from est_cert.studies._network_tasks import CLEAN, pooled_logits
from est_cert.studies._recalibrations import ShiftAwareFits
from est_cert.studies._tasks import Arrays

SEVERITIES = (1, 2, 3, 4, 5)
PIXELS = "pixels"  # in an input's name, in place of a network's number


class CaseLogits:
    def __init__(self, inputs: dict[str, Arrays], scale_first: bool = False) -> None:
        self.labels = inputs["labels"]
        members, self._statistics = defaultdict(list), {}
        for name, arrays in inputs.items():
            if name != "labels":
                part, corruption, source = name.split("/")
                if source == PIXELS:
                    self._statistics[part, corruption] = arrays["statistics"]
                else:
                    members[part, corruption].append(arrays["logits"])
        self._sets = {key: pooled_logits(logits) for key, logits in members.items()}
        if scale_first:
            temperature = self.temperature().temperature_
            self._sets = {key: logits / temperature for key, logits in self._sets.items()}

    @property
    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        return self.clean("calibration"), self.labels["calibration"]

    @property
    def can_fit_shift_aware(self) -> bool:
        return all(("calibration", name) in self._sets for name in SHIFT_AWARE_CORRUPTIONS)

    def clean(self, part: str) -> np.ndarray:
        return self._sets[part, CLEAN][0]

    def shifted(self, part: str, corruption: str) -> dict[ShiftKey, np.ndarray]:
        return _by_severity(corruption, self._sets[part, corruption])

    def statistics(self, part: str) -> dict[ShiftKey, np.ndarray]:
        """The pixel statistics of these images, clean and under each corruption."""
        return {
            key: rows
            for (own_part, corruption), stacked in self._statistics.items()
            if own_part == part
            for key, rows in _by_severity(corruption, stacked).items()
        }

    def test_sets(self, tested: Sequence[str]) -> Iterator[tuple[ShiftKey, np.ndarray]]:
        yield (CLEAN, 0), self.clean("test")
        for corruption in tested:
            yield from self.shifted("test", corruption).items()

    def temperature(self) -> TemperatureScaling:
        return TemperatureScaling(from_logits=True).fit(*self.held_out)

    def surrogate(self, corruption: str) -> SurrogateCalibration:
        shifted = self.shifted("calibration", corruption)
        return SurrogateCalibration(from_logits=True).fit(*self.held_out, shifted=shifted)

    @cached_property
    def shift_aware(self) -> ShiftAwareFits:
        shifted = {
            key: logits
            for name in SHIFT_AWARE_CORRUPTIONS
            for key, logits in self.shifted("calibration", name).items()
        }
        return ShiftAwareFits(*self.held_out, shifted, self.statistics("calibration"))


def _by_severity(corruption: str, stacked: np.ndarray) -> dict[ShiftKey, np.ndarray]:
    levels = next(
        one for one in ([0], SHIFT_AWARE_SEVERITIES, SEVERITIES) if len(one) == len(stacked)
    )
    return {(corruption, level): rows for level, rows in zip(levels, stacked)}


def judge(correct: np.ndarray, confidence: np.ndarray, n_bins: int) -> dict[str, float]:
    return {
        "accuracy": float(correct.mean()),
        "confidence": float(confidence.mean()),
        "ece": expected_calibration_error(correct, confidence, n_bins=n_bins, strategy="quantile"),
        "brier": brier_score(correct, confidence),
    }
