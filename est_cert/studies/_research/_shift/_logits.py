"""One method's logits on every set of a case, and the calibrators fitted to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert._base.scored import Scored, ShiftKey
from est_cert.calibration import ShiftAwareCalibration, TemperatureScaling
from est_cert.metrics import brier_score, expected_calibration_error
from est_cert.studies._recalibrations import Recalibrations
from est_cert.studies._research._engine._tasks import Arrays
from est_cert.studies._research._network_tasks import CLEAN, pooled_logits

SEVERITIES = (1, 2, 3, 4, 5)
SHIFT_AWARE = ShiftAwareCalibration().needs
PIXELS = "pixels"  # in an input's name, in place of a network's number


class CaseLogits:
    def __init__(self, inputs: dict[str, Arrays], scale_first: bool = False) -> None:
        self.labels = inputs["labels"]
        members, self._statistics, self._features = defaultdict(list), {}, {}
        for name, arrays in inputs.items():
            if name != "labels":
                part, corruption, source = name.split("/")
                if source == PIXELS:
                    self._statistics[part, corruption] = arrays["statistics"]
                else:
                    members[part, corruption].append(arrays["logits"])
                if source == "0":  # an ensemble's features are its first member's
                    self._features[part, corruption] = arrays["features"]
        self._sets = {key: pooled_logits(logits) for key, logits in members.items()}
        if scale_first:
            scaling = TemperatureScaling(from_logits=True)
            scaling.fit(self.clean("calibration"), self.labels["calibration"])
            self._sets = {key: logits / scaling.temperature_ for key, logits in self._sets.items()}

    def clean(self, part: str) -> Outputs:
        return self.shifted(part, CLEAN)[CLEAN, 0]

    def shifted(self, part: str, corruption: str) -> dict[ShiftKey, Outputs]:
        stacked = self._sets[part, corruption]
        statistics = self._statistics.get((part, corruption), [None] * len(stacked))
        views = [(view,) if view.size else () for view in self._features[part, corruption]]
        levels = next(
            one for one in ([0], SHIFT_AWARE.severities, SEVERITIES) if len(one) == len(stacked)
        )
        return {
            (corruption, level): Outputs(logits, True, logits.shape, described, features=own)
            for level, logits, described, own in zip(levels, stacked, statistics, views)
        }

    def test_sets(self, tested: Sequence[str]) -> Iterator[tuple[ShiftKey, Outputs]]:
        for corruption in (CLEAN, *tested):
            yield from self.shifted("test", corruption).items()

    def recalibrations(self, surrogate: str) -> Recalibrations:
        """Shift-aware can be fitted only if all its corruptions were predicted."""
        is_whole = all(("calibration", name) in self._sets for name in SHIFT_AWARE.corruptions)
        learnt = {"shift_aware": SHIFT_AWARE.corruptions * is_whole, "surrogate": (surrogate,)}
        shifted = {
            key: outputs
            for name in chain(*learnt.values())
            for key, outputs in self.shifted("calibration", name).items()
        }
        held_out = Scored(self.clean("calibration"), self.labels["calibration"], shifted)
        return Recalibrations(held_out, learnt)


def judge(correct: np.ndarray, confidence: np.ndarray, n_bins: int) -> dict[str, float]:
    return {
        "accuracy": float(correct.mean()),
        "confidence": float(confidence.mean()),
        "ece": expected_calibration_error(correct, confidence, n_bins=n_bins, strategy="quantile"),
        "brier": brier_score(correct, confidence),
    }
