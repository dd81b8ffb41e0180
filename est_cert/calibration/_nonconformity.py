"""The two halves of split conformal prediction: the scores, and the threshold on them."""

import math
from itertools import product

import numpy as np

from est_cert._base.outputs import Outputs

SCORES = ("lac", "aps", "raps")
# The draws go round once as the doubt changes by 1%, and hardly move with a network's rounding.
_TURNS = 100

RankPenalty = tuple[int, float]  # RAPS's free ranks, and its cost of each later one
NO_PENALTY: RankPenalty = (1, 0.0)
UNTUNED_PENALTY: RankPenalty = (1, 0.1)
_FREE_RANKS, _COSTS = (1, 2, 3, 5, 8, 13, 21), (0.001, 0.01, 0.1, 0.3, 1.0)
_TUNED_COVERAGE = 0.9


def nonconformity(outputs: Outputs, score: str, penalty: RankPenalty, seed: int) -> np.ndarray:
    """(N, K): how badly each class fits each row. A set holds the classes up to a threshold."""
    proba = outputs.proba()
    if score == "lac":
        return np.subtract(1, proba, out=proba)
    order, mass = _ranked_mass(proba, seed)
    scores = np.empty(proba.size)
    scores[order] = mass + _rank_costs(penalty, outputs.n_classes)
    return scores.reshape(proba.shape)


def best_penalty(outputs: Outputs, labels: np.ndarray, seed: int) -> RankPenalty:
    """The one whose sets are smallest on these rows, which must then not set the threshold."""
    order, mass = _ranked_mass(outputs.proba(), seed)
    true_ranks = (order % outputs.n_classes == labels[:, None]).argmax(axis=1)
    true_mass = mass[np.arange(len(labels)), true_ranks]

    def total_size(penalty: RankPenalty) -> int:
        costs = _rank_costs(penalty, outputs.n_classes)
        limit = threshold(np.sort(true_mass + costs[true_ranks]), _TUNED_COVERAGE)
        return int(np.count_nonzero(mass <= limit - costs))

    free_ranks = [one for one in _FREE_RANKS if one < outputs.n_classes]
    return min(product(free_ranks, _COSTS), key=total_size)


def _ranked_mass(proba: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices from likely to unlikely, and the mass up to a drawn point inside each class."""
    order = np.argsort(-proba, axis=1) + proba.shape[1] * np.arange(len(proba))[:, None]
    descending = proba.take(order)
    return order, descending.cumsum(axis=1) - _draws(descending, seed) * descending


def _rank_costs(penalty: RankPenalty, n_classes: int) -> np.ndarray:
    n_free, cost = penalty
    return cost * np.maximum(np.arange(1, n_classes + 1) - n_free, 0)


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
