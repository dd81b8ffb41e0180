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
        total *= math.exp(sum(weight * signs[name] for name, weight in self.sharpness.items()))
        total += np.log(shares)
        return softmax(total, axis=-1)


GUESSES = {
    "mixed": Guess(
        evidence={"recentred": 1.07, "self_trained": 0.5},
        sharpness={
            "agreement": 0.22,
            "distortion": -0.2,
            "familiarity": 0.13,
            "unexplained": 0.17,
            "narrowness": -0.36,
        },
    ),
    "few classes": Guess(
        evidence={"as_seen": 1.28, "own": 0.25, "presence": 1.08, "self_trained": -0.19},
        sharpness={"familiarity": 0.18, "spread": 0.03},
    ),
    "one class": Guess(
        evidence={"likeness": 0.43, "mean_score": 0.51, "own": 0.32, "presence": 1.62},
        sharpness={"alignment": -0.77, "familiarity": 0.33},
    ),
}
# What each sign adds to the log odds of "few classes" and of "one class", against "mixed".
PLAUSIBILITY = {
    "constant": (-2.66, -1.51),
    "variety": (-0.58, -0.21),
    "sureness": (-0.45, -0.7),
    "unexplained": (-1.1, -1.27),
    "familiarity": (0.29, 1.19),
    "directions": (-1.4, 0.56),
    "smoothness": (0.76, -1.66),
    "alignment": (0.4, -1.07),
    "move": (0.92, 1.94),
    "distortion": (-0.09, -0.28),
    "recentring_harms": (3.0, 3.0),
    "recentring_mends": (-3.0, -3.0),
}


def says_of(signs: Mapping[str, float]) -> np.ndarray:
    """Each guess's chance."""
    log_odds = np.array([signs[name] for name in PLAUSIBILITY]) @ list(PLAUSIBILITY.values())
    return softmax([0, *log_odds])


def beliefs_of(
    evidence: Mapping[str, np.ndarray], signs: Mapping[str, float], shares: np.ndarray
) -> list[np.ndarray]:
    """Each guess's own, of shape (N, K)."""
    return [guess.beliefs(evidence, signs, shares) for guess in GUESSES.values()]


def says_after(says: np.ndarray, own: list[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """By Bayes's rule, from how well each guess foretold the labels. -1 stands for none."""
    rows = np.flatnonzero(labels >= 0)
    fits = np.array([np.log(one[rows, labels[rows]] + 1e-3).sum() for one in own])
    return softmax(np.log(says) + _LABELS_WORTH * fits)
