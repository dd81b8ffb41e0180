"""A classifier's checked outputs, in whichever form a calibrator needs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.arguments import option
from est_cert._base.blocks import map_blocks, row_blocks
from est_cert._base.class_names import class_indices, in_class_order
from est_cert._base.features import Features, check_features
from est_cert._base.inputs import (
    as_label_columns,
    as_numbers,
    check_label_columns,
    check_labels,
    check_logits,
    check_probabilities,
    check_sigmoids,
    sums_to_one,
)

# Just below every positive float32, so that an underflowed probability has a finite logit.
PROBABILITY_FLOOR = 1e-45
# Smaller doubts count as equal, so that float32 runtimes can tell all the others apart.
DOUBT_FLOOR = 1e-30
# The logarithm of the smallest probability that float32 runtimes don't flush to 0.
LOWEST_GRAPH_LOGIT = -87.0
# Fewer different logits could all lie from 0 to 1 by chance.
_TELLING_VALUES = 20


@dataclass(frozen=True, eq=False)
class Outputs:
    """A calibrator takes these wherever it takes ``scores``, with what else it `Needs`.

    A multi-label head has one sigmoid in each column. It has no ``top``, ``proba`` or ``doubt`` of
    its own: ask those of its `labels`.
    """

    values: np.ndarray  # (N, K); a sigmoid output is widened to two columns
    are_logits: bool
    given_shape: tuple[int, ...]
    pixel_statistics: np.ndarray | None = None  # (N, F)
    multi_label: bool = False
    features: tuple[np.ndarray, ...] = ()  # each (N, D): the network's own, then any witnesses'
    foreignness: np.ndarray | None = None  # (N,), where the features were too large to keep
    groups: np.ndarray | None = None  # (N,), in a fit: each row's patient or other unit

    @classmethod
    def read(
        cls, scores: "Scores", from_logits: bool, name: str = "scores", *, multi_label: bool = False
    ) -> "Outputs":
        if isinstance(scores, Outputs):
            return scores
        given = as_label_columns(scores, name) if multi_label else as_numbers(scores, name)
        if from_logits:
            values = check_logits(given, name)
        else:
            check = check_sigmoids if multi_label else check_probabilities
            values = check(given, name, logits_advice=logits_advice())
        if multi_label:
            values = values.reshape(given.shape)
        elif values.ndim == 1:
            values = values.astype(np.float64)
            values = np.stack([np.zeros_like(values) if from_logits else 1 - values, values], 1)
        elif not from_logits:
            values = unrounded(values)
        return cls(values, bool(from_logits), given.shape, multi_label=multi_label)

    @classmethod
    def of_user(
        cls, scores: "Scores", from_logits: bool, *, multi_label: bool = False
    ) -> "Outputs":
        """As `read`, where only the user's word says that they are logits."""
        outputs = cls.read(scores, from_logits, multi_label=multi_label)
        if from_logits and outputs is not scores and outputs.look_like_probabilities():
            raise ValueError(
                "The scores are read as logits, but look like probabilities: all lie from 0 to 1. "
                "A second softmax or sigmoid gives wrong results, so leave out "
                f"{option('from_logits', True)}."
            )
        return outputs

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Outputs":
        return self._combined([self], lambda parts: parts[0][rows])

    @staticmethod
    def joined(parts: Sequence["Outputs"]) -> "Outputs":
        return parts[0]._combined(parts, np.concatenate) if len(parts) > 1 else parts[0]

    def _combined(self, parts: Sequence["Outputs"], combine: Callable) -> "Outputs":
        columns = {
            name: combine([getattr(part, name) for part in parts])
            for name in ("values", "pixel_statistics", "foreignness", "groups")
            if getattr(self, name) is not None
        }
        return replace(
            self,
            **columns,
            given_shape=(len(columns["values"]), *self.given_shape[1:]),
            features=tuple(combine(views) for views in zip(*(part.features for part in parts))),
        )

    def with_features(self, features: Features | None) -> "Outputs":
        if features is None:
            return self
        return replace(self, features=check_features(features, len(self)))

    def labels(self) -> Iterator["Outputs"]:
        """Each sigmoid of a multi-label head."""
        for column in self.values.T:
            yield Outputs.read(column, self.are_logits)

    def checked_labels(self, y: ArrayLike, name: str = "y") -> np.ndarray:
        """Class indices (N,), or zeros and ones (N, L) for a multi-label head."""
        check = check_label_columns if self.multi_label else check_labels
        return check(y, self.values.shape, name)

    def partial_labels(
        self, y: ArrayLike | None, class_names: Sequence[str] | None = None
    ) -> np.ndarray | None:
        """As `checked_labels`, with -1 for a row that has none. None if there are none at all."""
        if y is None:
            return None
        given = as_numbers(_with_gaps_marked(y, class_names), "y")
        is_missing = (given == -1).reshape(len(given), -1).all(axis=1)
        filled = given.copy()
        filled[is_missing] = np.arange(given[0].size) == 1  # any valid label
        labels = self.checked_labels(filled)
        labels[is_missing] = -1
        return None if is_missing.all() else labels

    def require_classes(self, n_fitted: int) -> None:
        if self.n_classes != n_fitted:
            raise ValueError(
                f"scores of shape {self.given_shape} has {self.n_classes} classes, but the "
                f"calibrator was fitted on {n_fitted}."
            )

    def look_like_probabilities(self) -> bool:
        values = self.values[:1000, -1] if self.is_sigmoid else self.values[:1000]
        if values.min() < 0 or values.max() > 1 or len(np.unique(values)) < _TELLING_VALUES:
            return False
        return self.is_sigmoid or self.multi_label or bool(sums_to_one(values).all())

    def require_one_label(self) -> None:
        if self.multi_label:
            raise ValueError("This needs one class for each image, but the head is multi-label.")

    @property
    def n_classes(self) -> int:
        return int(self.values.shape[1])

    @property
    def is_sigmoid(self) -> bool:
        return self.given_shape[1:] in ((), (1,))

    @cached_property
    def top(self) -> np.ndarray:
        """The predicted class."""
        self.require_one_label()
        return self.values.argmax(axis=1)

    @cached_property
    def logits(self) -> np.ndarray:
        self.require_one_label()
        return self.values if self.are_logits else log_of(self.values)

    def proba(self, temperature: float = 1.0) -> np.ndarray:
        self.require_one_label()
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
        if self.multi_label:
            return proba
        if self.is_sigmoid:
            above_half = np.nextafter(dtype(0.5), dtype(1))
            positive = proba.reshape(len(proba), -1)[:, -1]
            kept = np.where(self.top, np.maximum(positive, above_half), np.minimum(positive, 0.5))
            return kept.reshape(self.given_shape)
        # Rounding can turn a near tie into an exact one.
        lost = np.flatnonzero(proba.argmax(axis=1) != self.top)
        proba[lost, self.top[lost]] = np.nextafter(proba[lost].max(axis=1), dtype(1))
        return proba

    def to_float32(self, proba: np.ndarray) -> np.ndarray:
        """Round a calibrator's `predict_proba` of these outputs, and keep the class it chose."""
        if self.is_sigmoid or self.multi_label:
            rounded, above_half = proba.astype(np.float32), np.nextafter(np.float32(0.5), 1)
            return np.where(proba > 0.5, np.maximum(rounded, above_half), rounded)
        return Outputs(proba, False, proba.shape).finish(proba, np.float32)


Scores = ArrayLike | Outputs


def logits_advice() -> str:
    return f"If these are logits, set {option('from_logits', True)}."


def _with_gaps_marked(y: ArrayLike, class_names: Sequence[str] | None) -> np.ndarray:
    """Labels as numbers, with -1 in place of None, NaN, pandas' NA and empty text."""
    import pandas as pd

    cells = np.asarray(in_class_order(y, class_names), dtype=object)
    is_known = ~pd.isna(cells)
    is_known[is_known] = (cells[is_known] != -1) & (cells[is_known] != "")
    marked = np.full(cells.shape, -1.0)
    marked[is_known] = class_indices(cells[is_known].tolist(), class_names)
    return marked


def unrounded(rows: np.ndarray) -> np.ndarray:
    """Make those rows sum to 1 again that rounding left off. One of zeros becomes even."""
    sums = np.einsum("nk->n", rows)[:, None]
    if rows.shape[1] == 1 or not (is_off := np.abs(sums - 1) > 1e-5).any():
        return rows
    is_off &= sums_to_one(rows)[:, None]
    rows = np.where(is_off & (sums == 0), 1 / rows.shape[1], rows)
    return rows / np.where(is_off & (sums > 0), sums, 1)


def log_of(proba: np.ndarray) -> np.ndarray:
    floored = np.maximum(proba, PROBABILITY_FLOOR, dtype=np.float64)
    return np.log(floored, out=floored)


def log_softmax(logits: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    result = (logits - logits.max(axis=1, keepdims=True)).astype(dtype, copy=False)
    result -= np.log(np.einsum("nk->n", np.exp(result)))[:, None]
    return result


def softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """In float64, along the last axis."""
    result = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    if temperature != 1:
        result /= temperature
    np.exp(result, out=result)
    result /= result.sum(axis=-1, keepdims=True)
    return result
