"""What can be told of a batch before anything is learnt from it."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert.calibration._base import MIN_BATCH
from est_cert.calibration._feature_aware._reference import Reference, class_spread

_ROWS_PER_CLASS = 3  # with fewer, a batch has no clusters to learn from
_LOPSIDED = 0.35  # of the classes that the fit's predictions were spread over
_ERROR_FLOOR, _ERROR_PER_DOUBT = 0.03, 0.4  # the 95% allowance for a second opinion's mistakes
_ERROR_OF_LOGITS = 0.4  # and for one that has only the network's logits to go on


@dataclass(frozen=True)
class Reading:
    shift_score: float
    ability: float  # how much of a second opinion the batch is large enough for, from 0 to 1
    reliance: float
    is_lopsided: bool
    is_tiny: bool

    @classmethod
    def of(cls, batch: Outputs, reference: Reference) -> "Reading":
        if len(batch) < MIN_BATCH:
            _warn(
                f"Adapting needs at least {MIN_BATCH} images, but got {len(batch)}, so this is "
                "plain temperature scaling."
            )
            return cls(0.0, 0.0, reference.reliance, False, True)
        score, wanted = reference.shift_score(batch), _ROWS_PER_CLASS * batch.n_classes
        is_lopsided = class_spread(batch.top) - 1 < _LOPSIDED * (reference.class_spread - 1)
        if score > 1 and len(batch) < wanted:
            _warn(
                f"These images have shifted, but {len(batch):,} are too few for "
                f"{batch.n_classes:,} classes, so their confidence is only partly corrected. "
                f"Adapt to {wanted:,} or more."
            )
        elif score > 1 and is_lopsided:
            _warn(
                "These images have shifted, and the network gives most of them the same few "
                "classes. That is taken for its failure. If they really are of so few classes, "
                "their confidence is too low: adapt to a mixed batch, or label some."
            )
        ability = min(1.0, len(batch) / wanted) ** 2
        return cls(score, ability, reference.reliance, is_lopsided, False)

    @property
    def gate(self) -> float:
        """From 0 to 1 as the score goes from 1 to 2; slowly at first, for false alarms."""
        return math.sin(math.pi / 2 * min(max(self.shift_score - 1, 0), 1)) ** 2

    def error(self, opinions: np.ndarray | None, change: float) -> float:
        """How far off the mean confidence may be, beyond chance, after adapting moved it so far."""
        if self.is_tiny:
            return 1.0
        doubt = 0 if opinions is None else 1 - opinions.max(axis=1).mean(dtype=np.float64)
        error = _ERROR_FLOOR + _ERROR_PER_DOUBT * doubt + (1 - self.ability)
        error += _ERROR_OF_LOGITS * (1 - self.reliance)
        if self.is_lopsided:  # then temperature scaling may be right after all
            error = max(error, abs(change))
        return float(error) if self.shift_score > 1 else 0.0


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)  # one place, so that Python doesn't repeat it
