"""Reading a batch: which classes the network over-predicts, and what that says about each row.

Under shift, errors pile into a few classes. Reweighting the classes until the batch's mean
probabilities equal the expected frequencies (Sinkhorn's iteration) takes confidence away from
just those. This is related to Lu et al., "Characterizing Out-of-Distribution Error via Optimal
Transport".
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from est_cert.calibration._shift_evidence import N_SUMMARIES, CleanReference, Rows, z_score_of

ODDS_MARGIN = 1e-4  # log-odds stop here, where float32 still resolves them
_SINKHORN_STEPS = 20
_MAX_DISTANCE = 2.0
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class BatchReading:
    shift_score: float  # z-score of a change in the images
    mix_score: float  # z-score of a change in the mean probabilities
    distance: float  # the size of the change in the images
    matching_weights: np.ndarray  # (K,)
    class_features: np.ndarray  # (K, F): what the batch says about predictions of each class
    regime_features: np.ndarray  # what tells a piling of errors from a changed class mix


def read_batch(
    rows: Rows, reference: CleanReference, frequencies: np.ndarray | None = None
) -> BatchReading:
    """``frequencies`` are the batch's true ones, if they are known to differ from the fit's."""
    proba, (n_rows, n_classes) = rows.proba, rows.proba.shape
    shift_score, distance = reference.evidence(rows, proba.mean(axis=0, dtype=np.float64))
    expected = np.maximum(reference.mean_proba if frequencies is None else frequencies, _TINY)
    prior = prior_weights(reference, frequencies)
    if frequencies is not None:
        proba = proba * prior / (proba @ prior)[:, None]

    # Match only the part of the deviation that chance doesn't explain (James-Stein shrinkage).
    observed = proba.mean(axis=0, dtype=np.float64)
    deviation = float(np.sum((observed - expected) ** 2 / expected)) + _TINY
    row_variance = np.einsum("nk,nk->k", proba, proba) @ (1 / expected) / n_rows - deviation - 1
    noise = (1 / n_rows + 1 / reference.class_counts.sum()) * max(row_variance, 0.5)
    target = expected + min(1, noise / deviation) * (observed - expected)
    weights = np.ones(n_classes, proba.dtype)
    for _ in range(_SINKHORN_STEPS):
        mass = (1 / (proba @ weights)) @ proba / n_rows
        weights = target / np.maximum(mass, _TINY)
        weights = np.maximum(weights / weights.max(), _TINY).astype(proba.dtype)

    summaries = rows.residuals[:, :N_SUMMARIES]
    mean_summaries = summaries.mean(axis=0)
    class_summaries = proba.T @ summaries.astype(proba.dtype) / (n_rows * observed + 3)[:, None]
    drift = reference.logit_drift(rows)
    surplus = np.log((observed + (0.02 + 1 / n_rows) / n_classes) / expected)
    surplus -= surplus.mean()
    direction = surplus / (np.linalg.norm(surplus) + _TINY)
    matching_cost = target @ np.log(weights) - np.log(proba @ weights).mean()
    log_distance = math.log(distance)
    log_deviation = math.log(max(deviation - noise, 0) + 0.003) / 2
    regime_features = [
        *(log_distance, log_deviation, log_distance * log_deviation),
        *(log_distance**2, log_deviation**2, math.sqrt(noise)),
        *(math.log(surplus.std() + 0.05), math.log(max(matching_cost, 0) + 0.003)),
        # A class that swallows errors has a raised logit and unsure rows; a frequent one hasn't.
        *(direction @ drift, direction @ drift / distance, *(direction @ class_summaries)),
        *mean_summaries,
    ]
    return BatchReading(
        shift_score=shift_score,
        mix_score=z_score_of(deviation / noise, n_classes - 1),
        distance=min(distance, _MAX_DISTANCE),
        matching_weights=prior * weights,
        class_features=np.column_stack([drift, class_summaries - mean_summaries]),
        regime_features=np.array(regime_features),
    )


def prior_weights(reference: CleanReference, frequencies: np.ndarray | None) -> np.ndarray:
    """Bayes' rule for known new class frequencies."""
    if frequencies is None:
        return np.ones(len(reference.mean_proba))
    ratios = frequencies / np.maximum(reference.mean_proba, _TINY)
    return np.maximum(ratios / ratios.max(), _TINY)


def top_probability(proba: np.ndarray, top: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The probability of the original prediction, once the classes are reweighted."""
    return proba[np.arange(len(top)), top] * weights[top] / (proba @ weights.astype(proba.dtype))


def log_odds(probability: np.ndarray) -> np.ndarray:
    return logit(np.clip(probability, ODDS_MARGIN, 1 - ODDS_MARGIN))
