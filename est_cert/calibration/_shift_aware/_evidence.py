"""Evidence that a batch's images have changed, which a change of class mix can't imitate.

Each row gives a few statistics of its logits. From these we subtract the linear function of its
probabilities that leaves a mean of zero within every true class of the clean data. So whatever
the class mix, the residuals of a clean batch average to zero, up to a known noise.
"""

import math
from dataclasses import dataclass

import numpy as np

from est_cert._base.features import class_sums
from est_cert._base.outputs import softmax
from est_cert._base.saving import Saved

N_SUMMARIES = 3
# Each class's own logit is a statistic too, where there are rows enough to know its mean.
_MAX_CLASSES_FOR_LOGITS, _MIN_ROWS_PER_CLASS = 32, 20
_SHRINKAGE_ROWS = 20


@dataclass(frozen=True, eq=False)
class Rows:
    """What the batch methods need to know of each row."""

    logits: np.ndarray  # (N, K), temperature-scaled, with a mean of zero in each row
    proba: np.ndarray  # (N, K)
    top: np.ndarray  # (N,)
    residuals: np.ndarray  # (N, D)

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.logits[rows], self.proba[rows], self.top[rows], self.residuals[rows])

    def in_float32(self) -> "Rows":
        proba = np.maximum(self.proba, 1e-20).astype(np.float32)  # subnormal numbers are slow
        return Rows(self.logits.astype(np.float32), proba, self.top, self.residuals)


@dataclass(frozen=True, eq=False)
class CleanReference(Saved):
    """How the clean rows look. Residuals are scaled to unit variance on them."""

    key = "shift_aware.reference"

    temperature: float
    offset: np.ndarray  # (D,)
    class_effects: np.ndarray  # (K, D)
    scale: np.ndarray  # (D,)
    covariances: np.ndarray  # (K, D, D), of the residuals within each class
    class_counts: np.ndarray  # (K,)
    mean_proba: np.ndarray  # (K,)
    responsiveness: float  # how much of a change in the class mix shows in the mean probabilities

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray, temperature: float) -> "CleanReference":
        n_rows, n_classes = logits.shape
        rows_per_class = n_rows / n_classes
        with_logits = n_classes <= _MAX_CLASSES_FOR_LOGITS and rows_per_class >= _MIN_ROWS_PER_CLASS
        _, proba, statistics = _statistics(logits, temperature, with_logits)
        offset = statistics.mean(axis=0)
        counts = np.bincount(labels, minlength=n_classes)

        # Ridge regression between class means; the penalty matters only when classes are tiny.
        confusion = class_sums(proba, labels, n_classes) / np.maximum(counts, 1)[:, None]
        penalty = _SHRINKAGE_ROWS / rows_per_class * np.eye(n_classes)
        effects = np.linalg.solve(
            confusion.T @ (counts[:, None] * confusion) + penalty,
            confusion.T @ class_sums(statistics - offset, labels, n_classes),
        )
        residuals = statistics - offset - proba @ effects
        scale = np.maximum(residuals.std(axis=0), 1e-6)
        residuals /= scale
        products = np.array([(own := residuals[labels == k]).T @ own for k in range(n_classes)])
        pooled = products.sum(axis=0) / n_rows
        covariances = products + _SHRINKAGE_ROWS * pooled
        covariances /= (counts + _SHRINKAGE_ROWS)[:, None, None]
        covariances += 1e-3 * np.eye(len(scale))  # some statistics can be functions of others
        usual = proba.mean(axis=0)
        gain = counts @ np.diag(confusion) / n_rows - usual @ usual
        responsiveness = float(np.clip(gain / max(1 - usual @ usual, 1e-9), 0.1, 1))
        return cls(temperature, offset, effects, scale, covariances, counts, usual, responsiveness)

    @property
    def has_class_logits(self) -> bool:
        return len(self.offset) > N_SUMMARIES

    def describe(self, logits: np.ndarray) -> Rows:
        centred, proba, statistics = _statistics(logits, self.temperature, self.has_class_logits)
        residuals = (statistics - self.offset - proba @ self.class_effects) / self.scale
        return Rows(centred, proba, logits.argmax(axis=1), residuals)

    def evidence(self, rows: Rows, mean_proba: np.ndarray) -> tuple[float, float]:
        """How surely the batch is shifted, as a z-score, and how far, in one row's deviations."""
        mean, n_rows = rows.residuals.mean(axis=0), len(rows.top)
        # The mix that a clean batch would have: mean probabilities understate a skew.
        mix = np.maximum(self.mean_proba + (mean_proba - self.mean_proba) / self.responsiveness, 0)
        mix /= mix.sum()
        # Chance in this batch, and in the clean rows that each class's mean was learnt from.
        shares = mix / n_rows + mix**2 / np.maximum(self.class_counts, 1)
        noise = np.tensordot(shares, self.covariances, 1)
        z_score = z_score_of(float(mean @ np.linalg.solve(noise, mean)) / len(mean), len(mean))
        pooled = np.tensordot(self.mean_proba, self.covariances, 1)
        squared = np.trace(np.linalg.solve(pooled, np.outer(mean, mean) - noise))
        return z_score, math.sqrt(max(squared, 0) + 0.01)

    def logit_drift(self, rows: Rows) -> np.ndarray:
        """How far each class's logit has risen beyond what the class mix explains: shape (K,)."""
        if not self.has_class_logits:
            return np.zeros(len(self.mean_proba))
        drift = (rows.residuals.mean(axis=0) * self.scale)[N_SUMMARIES:]
        return np.r_[-drift.sum(), drift] / self.scale[N_SUMMARIES:].mean()


def z_score_of(ratio: float, degrees: int) -> float:
    """Wilson and Hilferty's normal approximation, for a chi-squared statistic over its mean."""
    spread = 2 / (9 * degrees)
    return float((max(ratio, 0) ** (1 / 3) - 1 + spread) / math.sqrt(spread))


def _statistics(
    logits: np.ndarray, temperature: float, with_logits: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Centred, since a softmax ignores a constant; floored, since a mask may be -1e30.
    centred = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float64)
    centred = np.maximum(centred / temperature, -100)
    centred -= centred.mean(axis=1, keepdims=True)
    proba = softmax(centred)
    peak = centred.max(axis=1)
    entropy = peak - np.log(proba.max(axis=1)) - np.einsum("nk,nk->n", proba, centred)
    columns = [centred.std(axis=1), peak, entropy]
    return centred, proba, np.column_stack([*columns, centred[:, 1:]] if with_logits else columns)
