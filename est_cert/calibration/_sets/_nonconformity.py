"""The two halves of split conformal prediction: the scores, and the threshold on them."""

import math
from itertools import product

import numpy as np

from est_cert._base.outputs import Outputs

SCORES = ("lac", "aps", "raps")
# The draws go round once as the doubt changes by 1%, and hardly move with a network's rounding.
_TURNS = 100
_LEAST = 1e-280  # stands for a probability of 0, so that such classes still have an order
_TIE_BREAK = 1e-12

RankPenalty = tuple[int, float]  # RAPS's free ranks, and its cost of each later one
NO_PENALTY: RankPenalty = (1, 0.0)
UNTUNED_PENALTY: RankPenalty = (1, 0.1)
_FREE_RANKS, _COSTS = (1, 2, 3, 5, 8, 13, 21), (0.001, 0.01, 0.1, 0.3, 1.0)
_TUNED_COVERAGE = 0.9


def nonconformity(
    outputs: Outputs, score: str, penalty: RankPenalty, seed: int, as_in_format_2: bool = False
) -> np.ndarray:
    """(N, K): how badly each class fits each row. A set holds the classes up to a threshold.

    These are the papers' scores less 1. Near 1, rounding would tie all the unlikely classes of a
    confident network, and a set that needs one of them would get them all.
    """
    proba = outputs.proba()
    if score == "lac" and as_in_format_2:
        return 1 - proba
    if score == "lac":
        return np.maximum(proba, _LEAST) * (_TIE_BREAK * np.arange(outputs.n_classes) - 1)
    order, ranked = _ranked_scores(outputs, proba, seed)
    scores = np.empty(proba.shape)
    scores.ravel()[order] = ranked + _rank_costs(penalty, outputs.n_classes)
    if as_in_format_2:
        return scores + 1
    # Or else the draw would empty some sets, and only those of the surest rows.
    scores[np.arange(len(scores)), outputs.top] = -1
    return scores


def best_penalty(outputs: Outputs, labels: np.ndarray, seed: int) -> RankPenalty:
    """The one whose sets are smallest on these rows, which must then not set the threshold."""
    order, ranked = _ranked_scores(outputs, outputs.proba(), seed)
    ranked[:, 0] = -1
    true_ranks = (order % outputs.n_classes == labels[:, None]).argmax(axis=1)
    true_scores = ranked[np.arange(len(labels)), true_ranks]

    def total_size(penalty: RankPenalty) -> int:
        costs = _rank_costs(penalty, outputs.n_classes)
        limit = threshold(np.sort(true_scores + costs[true_ranks]), _TUNED_COVERAGE)
        return int(np.count_nonzero(ranked + costs <= limit))

    free_ranks = [one for one in _FREE_RANKS if one < outputs.n_classes]
    return min(product(free_ranks, _COSTS), key=total_size)


def _ranked_scores(outputs: Outputs, proba: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices from likely to unlikely, and minus the mass beyond a drawn point in each."""
    order = np.argsort(-outputs.values, axis=1) + proba.shape[1] * np.arange(len(proba))[:, None]
    descending = proba.take(order)
    draws = _draws(descending, seed)
    np.maximum(descending, _LEAST, out=descending)
    return order, (1 - draws) * descending - descending[:, ::-1].cumsum(axis=1)[:, ::-1]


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
