"""The two halves of split conformal prediction: the scores, and the threshold on them."""

import math

import numpy as np

from est_cert._base.outputs import Outputs

SCORES = ("lac", "aps", "raps")
# RAPS's cost of each rank after the first. It is fixed: tuning it would use up held-out rows.
_RANK_PENALTY = 0.1
# The draws go round once as the doubt changes by 1%, and hardly move with a network's rounding.
_TURNS = 100


def nonconformity(outputs: Outputs, score: str, seed: int) -> np.ndarray:
    """(N, K): how badly each class fits each row. A set holds the classes up to a threshold."""
    proba = outputs.proba()
    if score == "lac":
        return np.subtract(1, proba, out=proba)
    n_rows, n_classes = proba.shape
    order = np.argsort(-proba, axis=1) + n_classes * np.arange(n_rows)[:, None]
    descending = proba.take(order)
    ranked = descending.cumsum(axis=1) - _draws(descending, seed) * descending
    if score == "raps":
        ranked += _RANK_PENALTY * np.arange(n_classes)
    scores = np.empty(proba.size)
    scores[order] = ranked
    return scores.reshape(proba.shape)


def _draws(descending: np.ndarray, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each row, evenly spread, and a function of that row alone."""
    doubt = np.maximum(descending[:, 1:].sum(axis=1, keepdims=True), 1e-300)
    return (_TURNS * np.log(doubt) + np.random.default_rng(seed).random()) % 1


def rows_needed(coverage: float) -> int:
    return max(1, math.ceil(coverage / (1 - coverage) * (1 - 1e-12)))


def threshold(ascending: np.ndarray, coverage: float) -> float:
    """What a new row's score stays within, with at least this chance. Infinite for too few rows."""
    rank = math.ceil((len(ascending) + 1) * coverage * (1 - 1e-14))
    return float(ascending[rank - 1]) if rank <= len(ascending) else math.inf
