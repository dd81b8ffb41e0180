"""Each fitted calibrator, restated in stock ``keras.ops``.

Bins are found by counting edges, since ``searchsorted`` survives neither LiteRT nor ONNX.
Every tensor keeps two axes: (N, K) or (N, 1).
"""

from functools import singledispatch
from typing import Any

import numpy as np
from keras import KerasTensor, layers, ops

from est_cert._outputs import DOUBT_FLOOR
from est_cert.calibration import (
    CALIBRATORS,
    Calibrator,
    HistogramBinning,
    IsotonicCalibration,
    ShiftAwareCalibration,
    SurrogateCalibration,
    TemperatureScaling,
)
from est_cert.calibration._base import CHANCE_MARGIN
from est_cert.calibration._batch_reading import PLAIN
from est_cert.calibration._class_matching import ODDS_MARGIN

_FLOAT32_MARGIN = 1e-7


class _Scores:
    def __init__(self, logits: KerasTensor) -> None:
        self.logits, self.n_classes = logits, logits.shape[-1]
        # The first of the largest. Keras's argmax uses bit operations, which ONNX lacks.
        self.is_top = _is_largest(_is_largest(logits) * _constant(np.arange(self.n_classes, 0, -1)))
        self._proba: dict[float, KerasTensor] = {}

    def proba(self, temperature: float = 1.0) -> KerasTensor:
        if temperature not in self._proba:
            name = f"temperature_{len(self._proba)}" if self._proba else "temperature"
            scaled = layers.Rescaling(1 / temperature, name=name, dtype="float32")(self.logits)
            self._proba[temperature] = ops.softmax(scaled)
        return self._proba[temperature]

    def top(self, values: KerasTensor) -> KerasTensor:
        return _row_sum(values * self.is_top)

    def doubt(self) -> KerasTensor:
        return ops.maximum(_row_sum(self.proba() * (1 - self.is_top)), DOUBT_FLOOR)


def calibrate_tensor(
    calibrator: Calibrator, logits: KerasTensor
) -> tuple[KerasTensor, KerasTensor]:
    """``predict_proba`` and ``predict_confidence``."""
    if type(calibrator) not in CALIBRATORS.values():
        raise ValueError(
            f"{type(calibrator).__name__} can't be exported: it is not est_cert's own."
        )
    scores = _Scores(logits)
    confidence = ops.clip(_confidence(calibrator, scores), _FLOAT32_MARGIN, 1 - _FLOAT32_MARGIN)
    if isinstance(calibrator, TemperatureScaling):
        return scores.proba(calibrator.temperature_), confidence
    proba, chance = scores.proba(calibrator._row_temperature()), 1 / scores.n_classes
    wanted = ops.maximum(confidence, chance * (1 + CHANCE_MARGIN))
    current = scores.top(proba)
    # A share of the way to the uniform row, or to the one-hot row; the other share is 0.
    down = ops.relu(current - wanted) / ops.maximum(current - chance, _FLOAT32_MARGIN)
    up = ops.relu(wanted - current) / ops.maximum(1 - current, _FLOAT32_MARGIN)
    return (1 - down - up) * proba + down * chance + up * scores.is_top, confidence


def _is_largest(values: KerasTensor) -> KerasTensor:
    return ops.cast(ops.equal(values, ops.max(values, axis=-1, keepdims=True)), "float32")


def _row_sum(values: KerasTensor) -> KerasTensor:
    return ops.sum(values, axis=-1, keepdims=True)


def _constant(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32)


def _look_up(doubt: KerasTensor, edges: np.ndarray, table: np.ndarray) -> KerasTensor:
    """The row of ``table`` for each doubt's bin. There is one row more than there are edges."""
    above = ops.cast(ops.greater(doubt, _constant([*edges, 2])), "int32")  # 2: never an empty list
    return ops.take(_constant(table).reshape(len(table), -1), ops.sum(above, axis=-1), axis=0)


@singledispatch
def _confidence(calibrator: TemperatureScaling, scores: _Scores) -> KerasTensor:
    return scores.top(scores.proba(calibrator.temperature_))


@_confidence.register
def _(calibrator: HistogramBinning, scores: _Scores) -> KerasTensor:
    histogram = calibrator.histogram_
    return _look_up(scores.doubt(), histogram.edges[1:-1], histogram.accuracy)


@_confidence.register
def _(calibrator: IsotonicCalibration, scores: _Scores) -> KerasTensor:
    x, y = calibrator.doubts_, calibrator.confidences_
    # Each segment as (start, width, first value, rise), with a flat one at either end.
    segments = np.column_stack(
        [np.r_[0, x], np.r_[1, np.diff(x), 1], np.r_[y[0], y], np.r_[0, np.diff(y), 0]]
    )
    doubt = scores.doubt()
    found = _look_up(doubt, x, segments)
    along = (doubt - found[:, 0:1]) / ops.maximum(found[:, 1:2], DOUBT_FLOOR)
    return found[:, 2:3] + ops.clip(along, 0, 1) * found[:, 3:4]


@_confidence.register
def _(calibrator: SurrogateCalibration, scores: _Scores) -> KerasTensor:
    active = calibrator._active_sets()
    histograms = [calibrator.histograms_[j] for j in active]
    # Between the edges of all the sets together, every density and accuracy is constant.
    upper_edges = np.unique(np.concatenate([histogram.edges[1:] for histogram in histograms]))
    weights = np.column_stack([h.density[h.bin_of(upper_edges)] for h in histograms])
    weights /= weights.sum(axis=1, keepdims=True)
    if not calibrator.temperatures_:
        accuracies = np.column_stack([h.accuracy[h.bin_of(upper_edges)] for h in histograms])
        return _look_up(scores.doubt(), upper_edges[:-1], (weights * accuracies).sum(axis=1))
    tempered = [scores.top(scores.proba(calibrator.temperatures_[j])) for j in active]
    found = _look_up(scores.doubt(), upper_edges[:-1], weights)
    return _row_sum(found * ops.concatenate(tempered, axis=-1))


@_confidence.register
def _(calibrator: ShiftAwareCalibration, scores: _Scores) -> KerasTensor:
    proba, adaptation = scores.proba(calibrator.temperature_), calibrator.adaptation_
    if adaptation is None:
        return scores.top(proba)
    weighted = [proba * _constant(weights) for weights in adaptation.class_weights.T]
    views = [scores.top(one) / _row_sum(one) for one in weighted]
    bounded = ops.clip(ops.concatenate(views, axis=-1), ODDS_MARGIN, 1 - ODDS_MARGIN)
    experts = ops.sigmoid(
        ops.matmul(scores.is_top, _constant(adaptation.offsets))
        + ops.matmul(ops.log(bounded / (1 - bounded)), _constant(adaptation.slopes))
    )
    opinions = ops.concatenate([views[PLAIN], experts], axis=-1)
    return _row_sum(opinions * _constant(adaptation.shares))
