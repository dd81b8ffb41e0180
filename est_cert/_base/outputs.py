"""A classifier's checked outputs, in whichever form a calibrator needs them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.inputs import as_numbers, check_logits, check_probabilities
from est_cert._base.options import option

# Just below every positive float32, so that an underflowed probability has a finite logit.
PROBABILITY_FLOOR = 1e-45
# Smaller doubts count as equal, so that float32 runtimes can tell all the others apart.
DOUBT_FLOOR = 1e-30


@dataclass(frozen=True, eq=False)
class Outputs:
    """A calibrator takes these wherever it takes ``scores``, with what else it `Needs`."""

    values: np.ndarray  # (N, K); a sigmoid output is widened to two columns
    are_logits: bool
    given_shape: tuple[int, ...]
    pixel_statistics: np.ndarray | None = None  # (N, F)

    @classmethod
    def read(cls, scores: "Scores", from_logits: bool, name: str = "scores") -> "Outputs":
        if isinstance(scores, Outputs):
            return scores
        given = as_numbers(scores, name)
        if from_logits:
            values = check_logits(given, name)
        else:
            values = check_probabilities(given, name, logits_advice=logits_advice())
        if values.ndim == 1:
            values = values.astype(np.float64)
            values = np.stack([np.zeros_like(values) if from_logits else 1 - values, values], 1)
        return cls(values, bool(from_logits), given.shape)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Outputs":
        values, statistics = self.values[rows], self.pixel_statistics
        return replace(
            self,
            values=values,
            given_shape=(len(values), *self.given_shape[1:]),
            pixel_statistics=None if statistics is None else statistics[rows],
        )

    @property
    def n_classes(self) -> int:
        return int(self.values.shape[1])

    @property
    def is_sigmoid(self) -> bool:
        return self.given_shape[1:] in ((), (1,))

    @cached_property
    def top(self) -> np.ndarray:
        """The predicted class."""
        return self.values.argmax(axis=1)

    @cached_property
    def logits(self) -> np.ndarray:
        return self.values if self.are_logits else log_of(self.values)

    def proba(self, temperature: float = 1.0) -> np.ndarray:
        if temperature == 1 and not self.are_logits:
            return self.values / self.values.sum(axis=1, keepdims=True, dtype=np.float64)
        return softmax(self.logits, temperature)

    def doubt(self, temperature: float = 1.0) -> np.ndarray:
        """One minus the top probability, exact also where that probability rounds to 1."""

        def doubt_of(rows: slice) -> np.ndarray:
            if temperature == 1 and not self.are_logits:
                proba = self.values[rows].astype(np.float64)
            else:
                proba = softmax(logits[rows], temperature)
            top_entries = (np.arange(len(proba)), top[rows])
            rest = 1 - proba[top_entries]
            proba[top_entries] = 0
            # Subtract where that is accurate, so that equal top probabilities stay tied.
            return np.where(rest > 1e-3, rest, proba.sum(axis=1))

        logits, top = self.logits, self.top
        doubts = map_blocks(doubt_of, row_blocks(*self.values.shape))
        return np.maximum(np.concatenate(doubts), DOUBT_FLOOR)

    def finish(self, proba: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        """Return (N, K) probabilities in the input's shape, with the predicted class kept."""
        proba = proba.astype(dtype, copy=False)
        if self.is_sigmoid:
            above_half = np.nextafter(dtype(0.5), dtype(1))
            positive = proba.reshape(len(proba), -1)[:, -1]
            kept = np.where(self.top, np.maximum(positive, above_half), np.minimum(positive, 0.5))
            return kept.reshape(self.given_shape)
        # Rounding can turn a near tie into an exact one.
        lost = np.flatnonzero(proba.argmax(axis=1) != self.top)
        proba[lost, self.top[lost]] = np.nextafter(proba[lost].max(axis=1), dtype(1))
        return proba


Scores = ArrayLike | Outputs


def logits_advice() -> str:
    return f"If these are logits, set {option('from_logits', True)}."


def unrounded(rows: np.ndarray) -> np.ndarray:
    """Make rows sum to 1 again where a half-precision softmax left them a little off."""
    sums = np.einsum("nk->n", rows)[:, None]
    return rows / sums if rows.shape[1] > 1 and 1e-5 < np.abs(sums - 1).max() < 0.02 else rows


def log_of(proba: np.ndarray) -> np.ndarray:
    floored = np.maximum(proba, PROBABILITY_FLOOR, dtype=np.float64)
    return np.log(floored, out=floored)


def softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """In float64, along the last axis."""
    result = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    if temperature != 1:
        result /= temperature
    np.exp(result, out=result)
    result /= result.sum(axis=-1, keepdims=True)
    return result
