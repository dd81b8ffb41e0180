"""Learning, from simulated batches, what a batch's reading says about each of its rows.

Each regime of the class mix has an expert: a logistic model of whether a row is right, given
three views of it. These are its confidence as it is, after matching, and under a new class mix.
A gate weighs the experts, by whether the mix seems stable, skewed, or down to a few classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs, softmax
from est_cert._base.saving import Saved
from est_cert.calibration._base import MIN_BATCH
from est_cert.calibration._shift_aware._batch_reading import (
    MATCHED,
    ODDS_MARGIN,
    PLAIN,
    REMIXED,
    BatchReading,
    CleanReference,
    ExpectedBatch,
    log_odds,
    read_batch,
    reweighted_confidence,
)

_N_BATCHES, _MAX_BATCH_VALUES = 900, 2**19
_SMALLEST_BATCH, _LARGEST_BATCH = 50, 4000
REGIMES = ("stable", "skewed", "few_classes")
STABLE, SKEWED = 0, 1
REGIME_PRIOR = np.array([0.85, 0.10, 0.05])
# Below the first z-score a batch counts as clean, and above the second as wholly shifted.
_CLEAN_SCORE, _SHIFTED_SCORE = 3.0, 5.5
_OWN_VIEWS = [MATCHED, REMIXED, REMIXED]  # the view that follows from each regime
_ROWS_KEPT = 100
_RIDGE, _ROWS_PER_IMAGE, _NEWTON_STEPS = 3.0, 10, 30


@dataclass(frozen=True, eq=False)
class Trial:
    regime: int
    regime_features: np.ndarray
    terms: np.ndarray  # (N, F): what an expert weighs, for some of the batch's rows
    correct: np.ndarray  # (N,)


def simulate(
    shifted: list[Outputs], labels: np.ndarray, reference: CleanReference, expected: ExpectedBatch
) -> list[Trial]:
    rng, n_classes = np.random.default_rng(0), len(reference.mean_proba)
    largest = np.clip(_MAX_BATCH_VALUES // n_classes, 10 * _SMALLEST_BATCH, _LARGEST_BATCH)
    trials = []
    for outputs in shifted:
        rows = reference.describe(outputs.logits)
        proba = np.maximum(rows.proba, 1e-20).astype(np.float32)  # subnormal numbers are slow
        rows = replace(rows, logits=rows.logits.astype(np.float32), proba=proba)
        for regime in np.resize(range(len(REGIMES)), max(3, _N_BATCHES // len(shifted))):
            size = int(np.exp(rng.uniform(np.log(_SMALLEST_BATCH), np.log(largest))))
            chances = _class_chances(regime, reference.class_counts, rng)[labels]
            drawn = rng.choice(len(labels), size, p=chances / chances.sum())
            reading = read_batch(rows.take(drawn), reference, expected)
            kept = rows.take(drawn := drawn[:_ROWS_KEPT])
            views = reweighted_confidence(kept.proba, kept.top, reading.class_weights)
            by_view, by_class = log_odds(views) @ _view_terms(reading), _class_terms(reading)
            terms = np.column_stack([by_view, by_class[kept.top]])
            trials.append(Trial(regime, reading.regime_features, terms, kept.top == labels[drawn]))
    return trials


def _class_chances(regime: int, class_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n_classes = len(class_counts)
    if regime == STABLE:
        return np.ones(n_classes)
    if regime == SKEWED:
        return rng.permutation(np.geomspace(1, rng.uniform(0.03, 0.3), n_classes))
    present = rng.permutation(np.flatnonzero(class_counts))
    most = max(1, round(0.4 * len(present)))
    return np.isin(range(n_classes), present[: round(most ** rng.random())]).astype(float)


@dataclass(frozen=True, eq=False)
class RegimeGate(Saved):
    """A logistic model, which gives way to the prior for a batch unlike any that it has seen."""

    key = "shift_aware.gate"

    limits: np.ndarray  # (2, F): the range of each feature in the fit
    centre: np.ndarray  # (F,)
    weights: np.ndarray  # (F, regimes)
    intercepts: np.ndarray  # (regimes,)
    precision: np.ndarray  # (F, F): its quadratic form is below 1 for 99% of the fit's batches

    @classmethod
    def fit(cls, features: np.ndarray, regimes: np.ndarray) -> "RegimeGate":
        centre, spread = features.mean(axis=0), features.std(axis=0) + 1e-6
        standard = (features - centre) / spread
        model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(standard, regimes)
        precision = np.linalg.inv(np.cov(standard.T) + 0.01 * np.eye(len(centre)))
        usual = np.quantile(np.sum(standard @ precision * standard, axis=1), 0.99) + 1e-6
        return cls(
            limits=np.stack([features.min(axis=0), features.max(axis=0)]),
            centre=centre,
            weights=model.coef_.T / spread[:, None],
            intercepts=model.intercept_,
            precision=precision / np.outer(spread, spread) / usual,
        )

    def weigh(self, features: np.ndarray) -> np.ndarray:
        centred = np.clip(features, *self.limits) - self.centre
        posterior = softmax(centred @ self.weights + self.intercepts + np.log(REGIME_PRIOR))
        novelty = np.clip(centred @ self.precision @ centred - 1, 0, 1)
        return (1 - novelty) * posterior + novelty * REGIME_PRIOR


def shift_weight(z_score: float) -> float:
    return float(np.clip((z_score - _CLEAN_SCORE) / (_SHIFTED_SCORE - _CLEAN_SCORE), 0, 1))


@dataclass(frozen=True, eq=False)
class Adaptation(Saved):
    """A row's confidence is a weighted mean of its plain probability and each expert's."""

    key = "shift_aware.adaptation"

    class_weights: np.ndarray  # (K, views)
    offsets: np.ndarray  # (K, regimes), by predicted class
    slopes: np.ndarray  # (views, regimes), on the log-odds
    shares: np.ndarray  # (1 + regimes,), summing to 1
    distance: float

    def opinions(self, top: np.ndarray, views: np.ndarray) -> np.ndarray:
        experts = expit(self.offsets[top] + log_odds(views) @ self.slopes)
        return np.column_stack([views[:, PLAIN], experts])

    def confidence_graph(self, outputs: GraphOutputs, proba: Tensor) -> Tensor:
        ops, constant = outputs.ops, outputs.constant
        weighted = [proba * constant(weights) for weights in self.class_weights.T]
        views = [outputs.top(one) / outputs.row_sum(one) for one in weighted]
        bounded = ops.clip(ops.concatenate(views, axis=-1), ODDS_MARGIN, 1 - ODDS_MARGIN)
        experts = ops.sigmoid(
            ops.matmul(outputs.is_top, constant(self.offsets))
            + ops.matmul(ops.log(bounded / (1 - bounded)), constant(self.slopes))
        )
        opinions = ops.concatenate([views[PLAIN], experts], axis=-1)
        return outputs.row_sum(opinions * constant(self.shares))


@dataclass(frozen=True, eq=False)
class Experts(Saved):
    key = "shift_aware.experts"

    coefficients: np.ndarray  # (view terms + class terms, regimes)
    gate: RegimeGate

    @classmethod
    def fit(cls, trials: Sequence[Trial], n_images: int) -> "Experts":
        coefficients = [
            _fit_expert([trial for trial in trials if trial.regime == regime], regime, n_images)
            for regime in range(len(REGIMES))
        ]
        features = np.array([trial.regime_features for trial in trials])
        regimes = np.array([trial.regime for trial in trials])
        return cls(np.column_stack(coefficients), RegimeGate.fit(features, regimes))

    def adapt(
        self, reading: BatchReading, top: np.ndarray, views: np.ndarray, mix_is_known: bool
    ) -> Adaptation:
        if mix_is_known:
            weight = shift_weight(max(reading.shift_score, reading.mix_score))
            regimes = np.eye(len(REGIMES))[STABLE]
        else:
            weight = shift_weight(reading.shift_score)
            regimes = self.gate.weigh(reading.regime_features)
        if len(top) < MIN_BATCH:
            weight = 0.0
        view_terms = _view_terms(reading)
        by_view, by_class = np.split(self.coefficients, [view_terms.shape[1]])
        slopes, offsets = view_terms @ by_view, _class_terms(reading) @ by_class
        # If the fit's corruptions barely harm the network, the experts learn that shift is
        # harmless. So they may be surer than their own view only where no errors have piled up.
        ceilings = np.maximum(views.mean(axis=0)[_OWN_VIEWS], reading.accuracy_hint)
        offsets -= _excess_odds(offsets[top] + log_odds(views) @ slopes, ceilings)
        shares = np.r_[1 - weight, weight * regimes]
        return Adaptation(reading.class_weights, offsets, slopes, shares, reading.distance)


def _view_terms(reading: BatchReading) -> np.ndarray:
    """The combinations of a row's log-odds that an expert weighs: shape (views, terms)."""
    plain, matched, remixed = np.eye(3)[[PLAIN, MATCHED, REMIXED]]
    far = reading.distance
    by_reading = [far * plain, reading.fading * plain, far * (remixed - plain)]
    return np.column_stack([plain, matched - plain, remixed - plain, *by_reading])


def _class_terms(reading: BatchReading) -> np.ndarray:
    shared = np.tile([1, reading.distance, reading.fading], (len(reading.class_features), 1))
    return np.column_stack([shared, reading.class_features])


def _excess_odds(odds: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
    """What to take from each column of log-odds, for its mean confidence to meet its ceiling."""
    drop = np.zeros(len(ceilings))
    for _ in range(_NEWTON_STEPS):
        means = (confidence := expit(odds - drop)).mean(axis=0)
        if (excess := np.maximum(means - ceilings, 0)).max() < 1e-6:
            break
        drop += np.minimum(excess / (np.mean(confidence * (1 - confidence), axis=0) + 1e-12), 1)
    return drop


def _fit_expert(trials: Sequence[Trial], regime: int, n_images: int) -> np.ndarray:
    """Logistic regression, shrunk towards plain matching (stable) or no change (the others).

    scikit-learn can shrink only towards zero, which here would mean a confidence of one half.
    """
    design = np.vstack([trial.terms for trial in trials])
    correct = np.concatenate([trial.correct for trial in trials])
    default = np.zeros(design.shape[1])
    default[:2] = 1, regime == STABLE
    # The rows repeat the same few images, so they count for no more than those can tell.
    ridge = _RIDGE * max(1, len(design) / (_ROWS_PER_IMAGE * n_images)) * np.eye(len(default))
    coefficients = default.copy()
    for _ in range(_NEWTON_STEPS):
        fitted = expit(design @ coefficients)
        gradient = design.T @ (fitted - correct) + ridge @ (coefficients - default)
        step = np.linalg.solve((design.T * (fitted * (1 - fitted))) @ design + ridge, gradient)
        reach = float(np.sqrt(np.mean((design @ step) ** 2)))
        coefficients -= step / max(1, reach)  # a full step can overshoot far from the optimum
        if reach < 1e-4:
            break
    return coefficients
