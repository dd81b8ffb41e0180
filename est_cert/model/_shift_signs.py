"""Signs of a shift that leaves the confidence as it was, which the accuracy's interval heeds."""

from dataclasses import dataclass, replace

import numpy as np

from est_cert._base.features import TINY
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved
from est_cert.calibration import AccuracyEstimate, Calibrator, ForeignDetector

_BY_CHANCE = 2.5  # standard errors; at one more, the signs count in full
_PER_FOREIGNNESS = 0.1  # the accuracy that may be lost for each standard deviation of it
_WITHOUT_FEATURES = 1.5  # the other sign then counts for more


@dataclass(frozen=True, eq=False)
class ShiftSigns(Saved):
    """How some rows' predicted classes were spread. It holds nothing of one row."""

    key, saved_fields = "shift_signs", ("n_rows", "shares")

    n_rows: int
    shares: (
        np.ndarray
    )  # (K,), of each predicted class; or (L,), of each label of a multi-label head

    @classmethod
    def of(cls, calibrator: Calibrator, outputs: Outputs) -> "ShiftSigns":
        predicted, n_rows = calibrator.predict(outputs), len(outputs)
        if outputs.multi_label:
            return cls(n_rows, predicted.mean(axis=0))
        return cls(n_rows, np.bincount(predicted, minlength=outputs.n_classes) / n_rows)

    def widened(
        self,
        estimate: AccuracyEstimate,
        calibrator: Calibrator,
        outputs: Outputs,
        detector: ForeignDetector | None,
    ) -> AccuracyEstimate:
        """Each sign is a change of accuracy that the mean confidence may have missed."""
        new = ShiftSigns.of(calibrator, outputs)
        signs, weight = [self._moved(new, outputs.multi_label)], _WITHOUT_FEATURES
        if detector is not None and outputs.foreignness is not None:
            usual, weight = detector.ordinary_, 1
            move = abs(outputs.foreignness.mean() - usual.mean()) / (usual.std() + TINY)
            noise = np.sqrt(1 / len(usual) + 1 / new.n_rows)
            signs.append((_PER_FOREIGNNESS * move, _PER_FOREIGNNESS * noise))
        changes, noises = np.transpose(signs)
        certainty = np.clip(np.max(changes / (noises + TINY)) - _BY_CHANCE, 0, 1)
        reach = float(certainty * weight * changes.sum())
        low, high = estimate.low - reach, estimate.high + reach
        return replace(estimate, low=max(0.0, low), high=min(1.0, high))

    def _moved(self, new: "ShiftSigns", is_multi_label: bool) -> tuple[float, float]:
        """The share of answers that went to other classes, beyond chance; and its standard error.

        All of them may be mistakes. By chance, each class's share moves by a half-normal amount.
        """
        pooled = np.average([self.shares, new.shares], axis=0, weights=[self.n_rows, new.n_rows])
        spreads = np.sqrt(pooled * (1 - pooled) * (1 / self.n_rows + 1 / new.n_rows))
        excess = np.sum(np.abs(new.shares - self.shares) - np.sqrt(2 / np.pi) * spreads)
        # Twice the variance, since what one class gains another loses.
        noise = np.sqrt(2 * (1 - 2 / np.pi) * spreads @ spreads)
        per_answer = len(pooled) if is_multi_label else 2
        return max(0.0, excess) / per_answer, noise / per_answer
