"""Three guesses at a batch's classes, and how each weighs the evidence.

A mean that has moved may be the shift, or the batch's one class. No single reading is safe, so the
belief is a mix of all three. scripts/fit_feature_aware.py gives the numbers.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

_LABELS_WORTH = 0.3  # of a label's log likelihood, since one guess's mistakes go together


@dataclass(frozen=True)
class Guess:
    evidence: Mapping[str, float]  # the weight of each kind of evidence
    sharpness: Mapping[str, float]  # from the signs, the logarithm of a factor on that sum
    plausibility: Mapping[str, float]  # from the signs, the guess's own log odds
    bias: float = 0.0

    def beliefs(
        self, evidence: Mapping[str, np.ndarray], signs: Mapping[str, float], shares: np.ndarray
    ) -> np.ndarray:
        total = sum(weight * evidence[name] for name, weight in self.evidence.items())
        factor = float(np.exp(_weighed(self.sharpness, signs)))
        return softmax(factor * total + np.log(shares), axis=-1)


GUESSES = {
    "mixed": Guess(
        evidence={"self_trained": 0.43, "recentred": 0.96},
        sharpness={"smoothness": 0.11, "familiarity": 0.08},
        plausibility={},
    ),
    "few classes": Guess(
        evidence={"as_seen": 1.04, "presence": 1.3, "self_trained": 0.12},
        sharpness={"spread": 0.11, "familiarity": 0.1},
        plausibility={
            "variety": -0.14,
            "sureness": -0.27,
            "unexplained": -1.13,
            "familiarity": 0.15,
            "directions": -1.40,
            "smoothness": 1.01,
            "alignment": -0.28,
            "move": 1.16,
        },
        bias=-1.51,
    ),
    "one class": Guess(
        evidence={"mean_score": 0.56, "likeness": 0.73, "presence": 1.83},
        sharpness={"familiarity": 0.07, "alignment": -0.15},
        plausibility={
            "variety": -1.11,
            "sureness": -1.14,
            "unexplained": -1.20,
            "familiarity": 0.72,
            "directions": 0.11,
            "smoothness": -1.64,
            "alignment": -0.70,
            "move": 0.96,
        },
        bias=-1.93,
    ),
}


def says_of(signs: Mapping[str, float]) -> np.ndarray:
    """Each guess's chance."""
    return softmax([one.bias + _weighed(one.plausibility, signs) for one in GUESSES.values()])


def combined(
    evidence: Mapping[str, np.ndarray],
    signs: Mapping[str, float],
    shares: np.ndarray,
    says: np.ndarray,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The mixed belief, (N, K), and each guess's own."""
    shape = evidence["as_seen"].shape
    own = [np.broadcast_to(one.beliefs(evidence, signs, shares), shape) for one in GUESSES.values()]
    return sum(float(say) * one for say, one in zip(says, own)), own  # type: ignore[return-value]


def says_after(says: np.ndarray, own: list[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """By Bayes's rule, from how well each guess foretold the labels. -1 stands for none."""
    rows = np.flatnonzero(labels >= 0)
    fits = np.array([np.log(one[rows, labels[rows]] + 1e-3).sum() for one in own])
    return softmax(np.log(says) + _LABELS_WORTH * fits)


def _weighed(weights: Mapping[str, float], signs: Mapping[str, float]) -> float:
    return sum(weight * signs[name] for name, weight in weights.items())
