"""What an unlabelled batch shows about the way in which the network fails on it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from est_cert._base.saving import Saved
from est_cert.calibration._shift_aware._class_matching import TINY, matching_weights, mix_weights
from est_cert.calibration._shift_aware._evidence import (
    N_SUMMARIES,
    CleanReference,
    Rows,
    z_score_of,
)

PLAIN, MATCHED, REMIXED = range(3)  # the columns of `BatchReading.class_weights`

_MOMENT_PRIOR_ROWS = 3
# Where chance alone can move more of the predictions than this, their counts prove nothing.
_MAX_CHANCE_PILE = 0.15


@dataclass(frozen=True, eq=False)
class ExpectedBatch(Saved):
    """A clean batch with the expected class mix. Each array has one entry for each class."""

    key = "shift_aware.expected_batch"
    saved_fields = (
        "mean_proba",
        "prior_weights",
        "predicted_shares",
        "logit_variance",
        "logit_skew",
        "accuracy",
    )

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


class RegimeFeatures(NamedTuple):
    """What tells a piling of errors from a changed class mix. Saved gates rely on this order."""

    # How far the images have moved, and how far the mean probabilities have
    log_distance: float
    log_deviation: float
    distance_by_deviation: float
    distance_squared: float
    deviation_squared: float
    chance_deviation: float
    surplus_unevenness: float
    matching_cost: float
    # Of the over-predicted classes. One that swallows errors has a raised logit and unsure rows.
    surplus_drift: float
    surplus_drift_per_distance: float
    surplus_range: float
    surplus_peak: float
    surplus_entropy: float
    # The mean residuals of a row's standard deviation, top logit and entropy
    mean_range: float
    mean_peak: float
    mean_entropy: float
    # The changes in the log-variance and the skew of each class's logit
    mean_spread: float
    spread_unevenness: float
    surplus_spread: float
    mean_skew: float
    skew_unevenness: float
    surplus_skew: float
    # Those weighted by mass, so that a few classes among a thousand still show
    spread_by_mass: float
    skew_by_mass: float


@dataclass(frozen=True, eq=False)
class BatchReading:
    shift_score: float  # z-score of a change in the images
    mix_score: float  # z-score of a change in the mean probabilities
    distance: float  # the size of the change in the images, on a logarithmic scale
    fading: float  # the share by which the logits must grow to regain their clean spread
    accuracy_hint: float  # the clean accuracy, less twice the share of predictions that piled up
    class_weights: np.ndarray  # (K, 3)
    class_features: np.ndarray  # (K, F): what the batch says about predictions of each class
    regime_features: RegimeFeatures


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
    deviation_from_clean = observed - clean_mean
    regime_features = RegimeFeatures(
        log_distance=log_distance,
        log_deviation=log_deviation,
        distance_by_deviation=log_distance * log_deviation,
        distance_squared=log_distance**2,
        deviation_squared=log_deviation**2,
        chance_deviation=math.sqrt(noise),
        surplus_unevenness=math.log(surplus.std() + 0.05),
        matching_cost=math.log(max(matching_cost, 0) + 0.003),
        surplus_drift=direction @ drift,
        surplus_drift_per_distance=direction @ drift / distance,
        **dict(
            zip(("surplus_range", "surplus_peak", "surplus_entropy"), direction @ class_summaries)
        ),
        **dict(zip(("mean_range", "mean_peak", "mean_entropy"), mean_summaries)),
        mean_spread=spread.mean(),
        spread_unevenness=math.log(spread.std() + 0.02),
        surplus_spread=direction @ spread,
        mean_skew=skew.mean(),
        skew_unevenness=math.log(skew.std() + 0.02),
        surplus_skew=direction @ skew,
        spread_by_mass=deviation_from_clean @ spread,
        skew_by_mass=deviation_from_clean @ skew,
    )
    class_features = [drift, class_summaries - mean_summaries, spread - spread.mean(), skew]
    return BatchReading(
        shift_score=shift_score,
        mix_score=z_score_of(deviation / noise, n_classes - 1),
        distance=math.log1p(distance),
        fading=float(np.clip(np.expm1(-spread.mean() / 2), -0.5, 3)),
        accuracy_hint=expected.accuracy - 2 * _pile(rows.top, expected, chance),
        class_weights=expected.prior_weights[:, None] * weights,
        class_features=np.column_stack(class_features),
        regime_features=regime_features,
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
