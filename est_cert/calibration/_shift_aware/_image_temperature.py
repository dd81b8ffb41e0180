"""The shift-aware method for a lone image: the more unusual its pixels, the hotter its logits.

One row of logits can't show that its image is degraded, but the pixels can. "Unusual" is a
distance from the clean images, in any direction, so it carries over to unseen corruptions.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import Saved

_USUAL_SHARE = 0.8  # of the clean images, which keep their confidence exactly
_RAMP = 1.5  # the log of the squared distance rises by this much from usual to wholly unusual
_MAX_STRENGTH = 10.0
_MAX_CLEAN_COST = 0.01  # the most that the mean confidence on clean images may fall
_RIDGE = 1e-4
_MAX_VALUES_PER_SET, _MIN_ROWS_PER_SET = 2**14, 100  # one number needs few rows


@dataclass(frozen=True, eq=False)
class ImageTemperature(Saved):
    """Each image's logits are divided by 1 + ``strength`` * unusualness."""

    key = "shift_aware.image_temperature"

    centre: np.ndarray  # (F,)
    whitening: np.ndarray  # (F, F): it gives the usual images a length of at most 1
    strength: float

    @classmethod
    def fit(
        cls, temperature: float, clean: Outputs, labels: np.ndarray, shifted: Collection[Outputs]
    ) -> "ImageTemperature":
        """Minimise the top-label Brier score on ``shifted``. Every set has pixel statistics."""
        assert clean.pixel_statistics is not None
        centre, whitening, clean_distances = _fit_distance(clean.pixel_statistics)

        def confidence(logits: np.ndarray, unusualness: np.ndarray, strength: float) -> np.ndarray:
            softened = logits / (1 + strength * unusualness[:, None])
            return softmax(softened, temperature).max(axis=1)

        step = min(clean.values.size // _MAX_VALUES_PER_SET, len(labels) // _MIN_ROWS_PER_SET) or 1
        parts = []
        for index, whole in enumerate(shifted):
            outputs = whole[rows := slice(index % step, None, step)]
            distances = _squared_length(np, (outputs.pixel_statistics - centre) @ whitening)
            parts.append((outputs.logits, _ramp(np, distances), outputs.top == labels[rows]))
        logits, unusualness, correct = map(np.concatenate, zip(*parts))
        strength = minimize_scalar(
            lambda strength: np.mean((confidence(logits, unusualness, strength) - correct) ** 2),
            bounds=(0, _MAX_STRENGTH),
            options={"xatol": 1e-3},
        ).x

        def clean_mean(strength: float) -> float:
            return float(confidence(clean.logits, _ramp(np, clean_distances), strength).mean())

        if clean_mean(strength) < (lowest := clean_mean(0) - _MAX_CLEAN_COST):
            strength = brentq(lambda tried: clean_mean(tried) - lowest, 0, strength, xtol=1e-3)
        return cls(centre, whitening, float(strength))

    def temperatures(self, statistics: Any, ops: Any = np) -> Any:
        """Shape (N,). ``ops`` is ``numpy`` or ``keras.ops``."""
        whitened = ops.matmul(statistics - self.centre, self.whitening)
        return 1 + self.strength * _ramp(ops, _squared_length(ops, whitened))

    def soften(self, outputs: Outputs) -> Outputs:
        """An image whose statistics are NaN, since its size is not the fit's, stays as it is."""
        temperatures = np.nan_to_num(self.temperatures(outputs.pixel_statistics), nan=1)
        logits = outputs.logits / temperatures.astype(np.float64)[:, None]
        return Outputs(logits, True, outputs.given_shape)


def _fit_distance(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mahalanobis's distance, and each row's own, squared, as if it had been left out."""
    (n_rows, n_columns), centre = statistics.shape, statistics.mean(axis=0, dtype=np.float64)
    centred = statistics - centre
    scatter = centred.T @ centred + n_rows * _RIDGE * np.eye(n_columns)
    whitening = np.linalg.cholesky(np.linalg.inv(scatter))
    # New images lie further out than those of the fit do, much further if these are few.
    leverage = _squared_length(np, centred @ whitening)
    distances = leverage / np.maximum(1 - 1 / n_rows - leverage, 1e-6)
    usual = max(float(np.quantile(distances, _USUAL_SHARE)), 1e-12)
    return centre.astype(np.float32), (whitening / usual**0.5).astype(np.float32), distances / usual


def _squared_length(ops: Any, rows: Any) -> Any:
    return ops.sum(rows * rows, axis=1)


def _ramp(ops: Any, squared_distances: Any) -> Any:
    return ops.minimum(ops.log(ops.maximum(squared_distances, 1.0)) / _RAMP, 1.0)
