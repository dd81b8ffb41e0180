"""One method's logits on every set of a case, and the calibrators fitted to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from est_cert.calibration import ShiftAwareCalibration, SurrogateCalibration, TemperatureScaling
from est_cert.calibration._base import ShiftKey
from est_cert.corruptions import family_of
from est_cert.metrics import brier_score, expected_calibration_error
from est_cert.model._shift_plan import SHIFT_AWARE_CORRUPTIONS, SHIFT_AWARE_SEVERITIES
from est_cert.studies._network_tasks import CLEAN, pooled_logits
from est_cert.studies._tasks import Arrays

SEVERITIES = (1, 2, 3, 4, 5)


class CaseLogits:
    def __init__(self, inputs: dict[str, Arrays], scale_first: bool = False) -> None:
        self.labels = inputs["labels"]
        members = defaultdict(list)
        for name, arrays in inputs.items():
            if name != "labels":
                part, corruption, _ = name.split("/")
                members[part, corruption].append(arrays["logits"])
        self._sets = {key: pooled_logits(logits) for key, logits in members.items()}
        self._shift_aware: dict[Any, ShiftAwareCalibration] = {}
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
        logits = self._sets[part, corruption]
        levels = SEVERITIES if len(logits) == len(SEVERITIES) else SHIFT_AWARE_SEVERITIES
        return {(corruption, level): one for level, one in zip(levels, logits)}

    def test_sets(self, tested: Sequence[str]) -> Iterator[tuple[ShiftKey, np.ndarray]]:
        yield (CLEAN, 0), self.clean("test")
        for corruption in tested:
            yield from self.shifted("test", corruption).items()

    def temperature(self) -> TemperatureScaling:
        return TemperatureScaling(from_logits=True).fit(*self.held_out)

    def surrogate(self, corruption: str) -> SurrogateCalibration:
        shifted = self.shifted("calibration", corruption)
        return SurrogateCalibration(from_logits=True).fit(*self.held_out, shifted=shifted)

    def shift_aware(self, tested: str, class_mix: str = "unknown") -> ShiftAwareCalibration:
        """Fitted without the whole family of the corruption that it will be tested on."""
        left_out = None if tested == CLEAN else family_of(tested)
        if (left_out, class_mix) not in self._shift_aware:
            shifted = {
                key: logits
                for name in SHIFT_AWARE_CORRUPTIONS
                if family_of(name) != left_out
                for key, logits in self.shifted("calibration", name).items()
                if key[1] in SHIFT_AWARE_SEVERITIES
            }
            unfitted = ShiftAwareCalibration(class_mix=class_mix, from_logits=True)
            self._shift_aware[left_out, class_mix] = unfitted.fit(*self.held_out, shifted=shifted)
        return self._shift_aware[left_out, class_mix]


def judge(correct: np.ndarray, confidence: np.ndarray, n_bins: int) -> dict[str, float]:
    return {
        "accuracy": float(correct.mean()),
        "confidence": float(confidence.mean()),
        "ece": expected_calibration_error(correct, confidence, n_bins=n_bins, strategy="quantile"),
        "brier": brier_score(correct, confidence),
    }
