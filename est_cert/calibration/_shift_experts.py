"""Learning, from simulated batches, how far to trust class matching.

A batch's class mix is in one of three regimes. Each has an expert: a logistic model of whether
a row is right, given its plain and matched log-odds. A gate weighs the regimes for a batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from est_cert._outputs import Outputs, softmax
from est_cert.calibration._accuracy import Z_95
from est_cert.calibration._base import ShiftKey
from est_cert.calibration._class_matching import BatchReading, log_odds, read_batch, top_probability
from est_cert.calibration._shift_evidence import CleanReference, Rows
from est_cert.corruptions._catalogue import NAMES, family_of

REGIMES = ("stable", "skewed", "few_classes")
STABLE, SKEWED, FEW_CLASSES = range(3)
REGIME_PRIOR = np.array([0.85, 0.10, 0.05])

_N_BATCHES, _MAX_BATCH_VALUES, _ROWS_KEPT = 900, 2**19, 100
_SMALLEST_BATCH, _LARGEST_BATCH = 50, 4000
# Below the first z-score a batch counts as clean, and above the second as wholly shifted.
_CLEAN_SCORE, _SHIFTED_SCORE = 2.5, 4.5
_MIN_BATCHES_PER_REGIME = 10
_RIDGE, _ROWS_PER_IMAGE, _NEWTON_STEPS = 3.0, 10, 30


def shift_weight(z_score: float) -> float:
    return float(np.clip((z_score - _CLEAN_SCORE) / (_SHIFTED_SCORE - _CLEAN_SCORE), 0, 1))


@dataclass(frozen=True, eq=False)
class Adaptation:
    """A row's confidence is a weighted mean of its plain probability and each expert's."""

    matching_weights: np.ndarray  # (K,)
    offsets: np.ndarray  # (K, regimes), by predicted class
    slopes: np.ndarray  # (2, regimes), on the plain and the matched log-odds
    shares: np.ndarray  # (1 + regimes,), summing to 1
    distance: float

    def opinions(self, top: np.ndarray, plain: np.ndarray, matched: np.ndarray) -> np.ndarray:
        return np.column_stack([plain, expit(self._expert_odds(top, plain, matched))])

    def capped(self, top: np.ndarray, plain: np.ndarray, matched: np.ndarray) -> "Adaptation":
        """With each expert's mean confidence on this batch no higher than the plain one.

        If the fit's corruptions barely harm the network, the experts learn that shift is
        harmless, and would grow surer on one that isn't.
        """
        odds, limit = self._expert_odds(top, plain, matched), plain.mean()
        drop = np.zeros(len(REGIMES))
        for _ in range(_NEWTON_STEPS):
            means = (confidence := expit(odds - drop)).mean(axis=0)
            if (excess := np.maximum(means - limit, 0)).max() < 1e-6:
                break
            drop += np.minimum(excess / (np.mean(confidence * (1 - confidence), axis=0) + 1e-12), 1)
        return replace(self, offsets=self.offsets - drop)

    def _expert_odds(self, top: np.ndarray, plain: np.ndarray, matched: np.ndarray) -> np.ndarray:
        odds = np.column_stack([log_odds(plain), log_odds(matched)])
        return self.offsets[top] + odds @ self.slopes

    def error_scale(self, opinions: np.ndarray) -> float:
        """Grows with the shift, and with the experts' disagreement about the accuracy."""
        means = opinions.mean(axis=0)
        return 0.05 * self.distance + float(
            np.sqrt(self.shares @ (means - self.shares @ means) ** 2)
        )


@dataclass(frozen=True, eq=False)
class Experts:
    coefficients: np.ndarray  # (row features, regimes)
    gate: np.ndarray  # (1 + regime features, regimes)
    gate_range: np.ndarray  # (2, regime features): what the simulation covered

    def adapt(self, reading: BatchReading, mix_is_known: bool) -> Adaptation:
        if mix_is_known:
            weight = shift_weight(max(reading.shift_score, reading.mix_score))
            regimes = np.eye(len(REGIMES))[STABLE]
        else:
            weight = shift_weight(reading.shift_score)
            features = np.r_[1, np.clip(reading.regime_features, *self.gate_range)]
            regimes = softmax(features @ self.gate + np.log(REGIME_PRIOR))
        plain, distant, matched = self.coefficients[:3]
        return Adaptation(
            matching_weights=reading.matching_weights,
            offsets=_class_design(reading) @ self.coefficients[3:],
            slopes=np.stack([plain + reading.distance * distant - matched, matched]),
            shares=np.r_[1 - weight, weight * regimes],
            distance=reading.distance,
        )


@dataclass(frozen=True, eq=False)
class Trial:
    """One simulated batch, with a sample of its rows."""

    family: str
    regime: int
    reading: BatchReading
    top: np.ndarray
    plain: np.ndarray
    matched: np.ndarray
    correct: np.ndarray

    def design(self) -> np.ndarray:
        top, plain, matched = (v[:_ROWS_KEPT] for v in (self.top, self.plain, self.matched))
        odds = log_odds(plain)
        by_row = [odds, self.reading.distance * odds, log_odds(matched) - odds]
        return np.column_stack([*by_row, _class_design(self.reading)[top]])


def _class_design(reading: BatchReading) -> np.ndarray:
    ones = np.ones(len(reading.class_features))
    return np.column_stack([ones, reading.distance * ones, reading.class_features])


def simulate(
    shifted: Mapping[ShiftKey, Outputs], labels: np.ndarray, reference: CleanReference
) -> list[Trial]:
    """Batches of many sizes and class mixes, drawn from each shifted set."""
    rng, n_classes = np.random.default_rng(0), len(reference.mean_proba)
    largest = np.clip(_MAX_BATCH_VALUES // n_classes, 10 * _SMALLEST_BATCH, _LARGEST_BATCH)
    trials = []
    for (name, _), outputs in shifted.items():
        rows = reference.describe(outputs.logits)
        rows = Rows(np.maximum(rows.proba, 1e-20).astype(np.float32), rows.top, rows.residuals)
        family = family_of(name) if name in NAMES else name
        for regime in np.resize(range(len(REGIMES)), max(3, _N_BATCHES // len(shifted))):
            size = int(np.exp(rng.uniform(np.log(_SMALLEST_BATCH), np.log(largest))))
            chances = _class_chances(regime, reference.class_counts, rng)[labels]
            drawn = rng.choice(len(labels), size, p=chances / chances.sum())
            batch = rows.take(drawn)
            reading = read_batch(batch, reference)
            plain = batch.proba.max(axis=1).astype(np.float64)
            matched = top_probability(batch.proba, batch.top, reading.matching_weights)
            correct = batch.top == labels[drawn]
            trials.append(Trial(family, regime, reading, batch.top, plain, matched, correct))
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


def fit_experts(trials: Sequence[Trial], n_images: int) -> Experts:
    """Fit on the batches that count as shifted, since the others never reach the experts."""
    detected = [trial for trial in trials if shift_weight(trial.reading.shift_score) > 0]
    counts = np.bincount([trial.regime for trial in detected], minlength=len(REGIMES))
    usable = detected if counts.min() >= _MIN_BATCHES_PER_REGIME else trials
    coefficients = [
        _fit_expert([trial for trial in usable if trial.regime == regime], regime, n_images)
        for regime in range(len(REGIMES))
    ]
    features = np.array([trial.reading.regime_features for trial in usable])
    centre, spread = features.mean(axis=0), features.std(axis=0) + 1e-6
    gate = LogisticRegression(class_weight="balanced", max_iter=1000)
    gate.fit((features - centre) / spread, [trial.regime for trial in usable])
    weights = gate.coef_.T / spread[:, None]
    return Experts(
        np.column_stack(coefficients),
        np.vstack([gate.intercept_ - centre @ weights, weights]),
        np.stack([features.min(axis=0), features.max(axis=0)]),
    )


def _fit_expert(trials: Sequence[Trial], regime: int, n_images: int) -> np.ndarray:
    """Logistic regression, shrunk towards plain matching (stable) or no change (the others).

    scikit-learn can shrink only towards zero, which here would mean a confidence of one half.
    """
    design = np.vstack([trial.design() for trial in trials])
    correct = np.concatenate([trial.correct[:_ROWS_KEPT] for trial in trials])
    default = np.zeros(design.shape[1])
    default[0], default[2] = 1, regime == STABLE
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


def interval_factor(trials: Sequence[Trial], n_images: int, mix_is_known: bool) -> float:
    """What multiple of `Adaptation.error_scale` covers 95% of the accuracy estimates' errors.

    Each family of corruptions is judged by experts that never saw it.
    """
    ratios, weights = [], []
    for family in dict.fromkeys(trial.family for trial in trials):
        experts = fit_experts([t for t in trials if t.family != family] or trials, n_images)
        for trial in trials:
            if trial.family != family or (mix_is_known and trial.regime != STABLE):
                continue
            rows = (trial.top, trial.plain, trial.matched)
            adaptation = experts.adapt(trial.reading, mix_is_known).capped(*rows)
            opinions = adaptation.opinions(*rows)
            confidence = opinions @ adaptation.shares
            chance = Z_95**2 * np.mean(confidence * (1 - confidence)) / len(confidence)
            excess = np.sqrt(max((confidence.mean() - trial.correct.mean()) ** 2 - chance, 0))
            ratios.append(excess / adaptation.error_scale(opinions))
            weights.append(REGIME_PRIOR[trial.regime])
    return float(np.quantile(ratios, 0.95, weights=np.array(weights), method="inverted_cdf"))
