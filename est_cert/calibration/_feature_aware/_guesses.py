"""Three guesses at a batch's classes, and how each weighs the evidence.

A mean that has moved may be the shift, or the batch's one class. No single reading is safe, so the
belief is a mix of all three. scripts/fit_feature_aware.py gives the numbers.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

_LABELS_WORTH = 0.3  # of a label's log likelihood, since one guess's mistakes go together


@dataclass(frozen=True)
class Guess:
    evidence: Mapping[str, float]  # the weight of each kind of evidence
    sharpness: Mapping[str, float]  # from the signs, the logarithm of a factor on that sum

    def beliefs(
        self, evidence: Mapping[str, np.ndarray], signs: Mapping[str, float], shares: np.ndarray
    ) -> np.ndarray:
        total = sum(weight * evidence[name] for name, weight in self.evidence.items())
        factor = math.exp(sum(weight * signs[name] for name, weight in self.sharpness.items()))
        return softmax(factor * total + np.log(shares), axis=-1)


GUESSES = {
    "mixed": Guess(
        evidence={"own_recentred": 0.08, "recentred": 0.76, "self_trained": 0.46},
        sharpness={"familiarity": 0.21, "smoothness": 0.05},
    ),
    "few classes": Guess(
        evidence={"as_seen": 1.32, "own": 0.17, "presence": 1.05, "self_trained": -0.19},
        sharpness={"familiarity": 0.16, "spread": 0.03},
    ),
    "one class": Guess(
        evidence={"likeness": 0.43, "mean_score": 0.52, "own": 0.27, "presence": 1.6},
        sharpness={"alignment": -0.75, "familiarity": 0.32},
    ),
}
# What each sign adds to the log odds of "few classes" and of "one class", against "mixed".
PLAUSIBILITY = {
    "constant": (-2.89, -1.56),
    "variety": (-0.58, -0.22),
    "sureness": (-0.49, -0.74),
    "unexplained": (-1.19, -1.31),
    "familiarity": (0.25, 1.19),
    "directions": (-1.42, 0.58),
    "smoothness": (0.84, -1.62),
    "alignment": (0.41, -1.09),
    "move": (0.96, 2.02),
    "distortion": (-0.0, -0.16),
    "recentring_harms": (3.0, 3.0),
    "recentring_mends": (-3.0, -3.0),
}


def says_of(signs: Mapping[str, float]) -> np.ndarray:
    """Each guess's chance."""
    log_odds = np.array([signs[name] for name in PLAUSIBILITY]) @ list(PLAUSIBILITY.values())
    return softmax([0, *log_odds])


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
