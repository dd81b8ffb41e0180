"""What an unlabelled batch shows: whether its images changed, and how the network fails on it.

Each row gives a few statistics of its logits. From these we subtract the linear function of its
probabilities that leaves a mean of zero within every true class of the clean data. So whatever
the class mix, the residuals of a clean batch average to zero, up to a known noise.

If its predictions lean towards some classes, either errors have piled into those, and they deserve
less confidence; or they have become frequent, and deserve more. Each reading gives class weights.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from est_cert._base.features import TINY, class_sums
from est_cert._base.outputs import softmax
from est_cert._base.saving import Saved

N_SUMMARIES = 3
# Each class's own logit is a statistic too, where there are rows enough to know its mean.
_MAX_CLASSES_FOR_LOGITS, _MIN_ROWS_PER_CLASS = 32, 20
_SHRINKAGE_ROWS = 20

PLAIN, MATCHED, REMIXED = range(3)  # the columns of `BatchReading.class_weights`

_MOMENT_PRIOR_ROWS = 3
# Where chance alone can move more of the predictions than this, their counts prove nothing.
_MAX_CHANCE_PILE = 0.15
ODDS_MARGIN = 1e-4  # log-odds stop here, where float32 still resolves them
_STEPS = 20
_PRIOR_ROWS = 5


@dataclass(frozen=True, eq=False)
class Rows:
    """What the batch methods need to know of each row."""

    logits: np.ndarray  # (N, K), temperature-scaled, with a mean of zero in each row
    proba: np.ndarray  # (N, K)
    top: np.ndarray  # (N,)
    residuals: np.ndarray  # (N, D)

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.logits[rows], self.proba[rows], self.top[rows], self.residuals[rows])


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
    design_effect: float = 1.0  # of the fit's groups, by which chance is larger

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
        noise = self.design_effect * np.tensordot(shares, self.covariances, 1)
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


@dataclass(frozen=True, eq=False)
class ExpectedBatch(Saved):
    """A clean batch with the expected class mix. Each array has one entry for each class."""

    key = "shift_aware.expected_batch"

    mean_proba: np.ndarray
    prior_weights: np.ndarray  # Bayes' rule, from the network's own class mix to this one
    predicted_shares: np.ndarray
    logit_variance: np.ndarray
    logit_skew: np.ndarray
    accuracy: float

    @classmethod
    def fit(
        cls, clean: Rows, labels: np.ndarray, frequencies: np.ndarray | None = None
    ) -> "ExpectedBatch":
        """``frequencies`` are the true ones of new batches, if they differ from the fit's."""
        n_rows, n_classes = clean.proba.shape
        shares, prior_weights = np.full(n_rows, 1 / n_rows), np.ones(n_classes)
        mean_proba = clean.proba.mean(axis=0)
        if frequencies is not None:
            shares = frequencies[labels] / np.bincount(labels)[labels]
            prior_weights = matching_weights(clean.proba, frequencies, shares)
            reweighted = clean.proba * prior_weights
            mean_proba = (shares / reweighted.sum(axis=1)) @ reweighted
        variance, third_moment = _moments(clean.logits, shares)
        variance += 1e-6
        return cls(
            mean_proba=np.maximum(mean_proba, TINY),
            prior_weights=prior_weights,
            predicted_shares=np.bincount(clean.top, shares, n_classes),
            logit_variance=variance,
            logit_skew=third_moment / variance**1.5,
            accuracy=float(shares @ (clean.top == labels)),
        )


@dataclass(frozen=True, eq=False)
class BatchReading:
    shift_score: float  # z-score of a change in the images
    mix_score: float  # z-score of a change in the mean probabilities
    distance: float  # the size of the change in the images, on a logarithmic scale
    fading: float  # the share by which the logits must grow to regain their clean spread
    accuracy_hint: float  # the clean accuracy, less twice the share of predictions that piled up
    class_weights: np.ndarray  # (K, 3)
    class_features: np.ndarray  # (K, F): what the batch says about predictions of each class
    regime_features: np.ndarray  # what tells piled errors from a new mix; saved gates fix the order


def read_batch(rows: Rows, reference: CleanReference, expected: ExpectedBatch) -> BatchReading:
    (n_rows, n_classes), clean_mean = rows.proba.shape, expected.mean_proba
    shift_score, distance = reference.evidence(rows, rows.proba.mean(axis=0, dtype=np.float64))
    proba = rows.proba * expected.prior_weights.astype(rows.proba.dtype)
    proba /= proba.sum(axis=1, keepdims=True)

    # Match only the part of the deviation that chance doesn't explain (James-Stein shrinkage).
    observed = proba.mean(axis=0, dtype=np.float64)
    deviation = float(np.sum((observed - clean_mean) ** 2 / clean_mean)) + TINY
    row_variance = np.einsum("nk,nk->k", proba, proba) @ (1 / clean_mean) / n_rows - deviation - 1
    chance = 1 / n_rows + 1 / reference.class_counts.sum()
    noise = chance * max(row_variance, 0.5)
    target = clean_mean + min(1, noise / deviation) * (observed - clean_mean)
    matched = matching_weights(proba, target)
    weights = np.column_stack([np.ones(n_classes), matched, mix_weights(proba, clean_mean)])

    summaries = rows.residuals[:, :N_SUMMARIES]
    mean_summaries = summaries.mean(axis=0)
    class_summaries = proba.T @ summaries.astype(proba.dtype) / (n_rows * observed + 3)[:, None]
    drift = reference.logit_drift(rows)
    spread, skew = _changes_of_shape(rows.logits, expected)
    surplus = np.log((observed + (0.02 + 1 / n_rows) / n_classes) / clean_mean)
    surplus -= surplus.mean()
    direction = surplus / (np.linalg.norm(surplus) + TINY)
    matching_cost = target @ np.log(matched) - np.log(proba @ matched).mean()
    log_distance = math.log(distance)
    log_deviation = math.log(max(deviation - noise, 0) + 0.003) / 2
    regime_features = [
        # How far the images have moved, and how far the mean probabilities have
        [log_distance, log_deviation, log_distance * log_deviation],
        [log_distance**2, log_deviation**2, math.sqrt(noise)],
        [math.log(surplus.std() + 0.05), math.log(max(matching_cost, 0) + 0.003)],
        # Of the over-predicted classes: one that swallows errors has a high logit and unsure rows
        [direction @ drift, direction @ drift / distance, *direction @ class_summaries],
        # The mean residuals of a row's standard deviation, top logit and entropy
        mean_summaries,
        # The changes in the log-variance and the skew of each class's logit
        [spread.mean(), math.log(spread.std() + 0.02), direction @ spread],
        [skew.mean(), math.log(skew.std() + 0.02), direction @ skew],
        # Those weighted by mass, so that a few classes among a thousand still show
        np.array([spread, skew]) @ (observed - clean_mean),
    ]
    class_features = [drift, class_summaries - mean_summaries, spread - spread.mean(), skew]
    return BatchReading(
        shift_score=shift_score,
        mix_score=z_score_of(deviation / noise, n_classes - 1),
        distance=math.log1p(distance),
        fading=float(np.clip(np.expm1(-spread.mean() / 2), -0.5, 3)),
        accuracy_hint=expected.accuracy - 2 * _pile(rows.top, expected, chance),
        class_weights=expected.prior_weights[:, None] * weights,
        class_features=np.column_stack(class_features),
        regime_features=np.hstack(regime_features),
    )


def _changes_of_shape(logits: np.ndarray, expected: ExpectedBatch) -> tuple[np.ndarray, np.ndarray]:
    """The change in the log-variance and in the skew of each class's logit.

    Both follow the class's true frequency, and neither moves when a shift only raises the logit.
    """
    variance, third_moment = _moments(logits, np.full(len(logits), 1 / len(logits), logits.dtype))
    trust = len(logits) / (len(logits) + _MOMENT_PRIOR_ROWS)
    variance = trust * variance + (1 - trust) * expected.logit_variance
    skew = third_moment / variance**1.5
    return np.log(variance / expected.logit_variance), trust * (skew - expected.logit_skew)


def _moments(values: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The second and third central moments of each column."""
    centred = values - shares @ values
    squares = centred * centred
    return shares @ squares, shares @ (squares * centred)


def _pile(top: np.ndarray, expected: ExpectedBatch, chance: float) -> float:
    """The share of predictions that lie in over-predicted classes, beyond what chance gives."""
    shares = expected.predicted_shares
    moved = np.abs(np.bincount(top, minlength=len(shares)) / len(top) - shares).sum() / 2
    by_chance = np.sqrt(np.abs(shares * (1 - shares)) * chance / (2 * math.pi)).sum()
    return float(max(moved - min(by_chance, _MAX_CHANCE_PILE), 0))


def matching_weights(
    proba: np.ndarray, target: np.ndarray, row_shares: np.ndarray | None = None
) -> np.ndarray:
    """The weights under which the mean probabilities equal ``target``, by Sinkhorn's iteration.

    This is related to Lu et al., "Characterizing Out-of-Distribution Error via Optimal Transport".
    """
    weights = np.ones(len(target), proba.dtype)
    for _ in range(_STEPS):
        mass = _mass(proba, weights, row_shares)
        weights = _rescaled(target / np.maximum(mass, TINY), proba.dtype)
    return weights


def mix_weights(proba: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The weights of the likeliest new class mix, by expectation-maximisation.

    From Saerens et al., "Adjusting the Outputs of a Classifier to New a Priori Probabilities".
    """
    weights = np.ones(len(expected), proba.dtype)
    for _ in range(_STEPS):
        ratios = weights * _mass(proba, weights, None) / expected
        weights = _rescaled(ratios + _PRIOR_ROWS / len(proba), proba.dtype)
    return weights


def _mass(proba: np.ndarray, weights: np.ndarray, row_shares: np.ndarray | None) -> np.ndarray:
    """Each class's mean probability after reweighting, per unit of its own weight."""
    return ((1 / len(proba) if row_shares is None else row_shares) / (proba @ weights)) @ proba


def _rescaled(weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.maximum(weights / weights.max(), TINY).astype(dtype)


def reweighted_confidence(proba: np.ndarray, top: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The probability of the original prediction, under each column of ``weights``."""
    own = proba[np.arange(len(top)), top, None]
    return np.minimum(own * weights[top] / (proba @ weights.astype(proba.dtype)), 1)


def log_odds(probability: np.ndarray) -> np.ndarray:
    return logit(np.clip(probability, ODDS_MARGIN, 1 - ODDS_MARGIN))
