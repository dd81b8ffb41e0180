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
        evidence={"own_recentred": 0.09, "recentred": 0.81, "self_trained": 0.44},
        sharpness={"familiarity": 0.24, "smoothness": 0.04},
    ),
    "few classes": Guess(
        evidence={"as_seen": 1.22, "own": 0.2, "presence": 1.09, "self_trained": -0.15},
        sharpness={"familiarity": 0.23, "spread": 0.06},
    ),
    "one class": Guess(
        evidence={"own": 0.0, "likeness": 0.75, "mean_score": 0.74, "presence": 1.49},
        sharpness={"alignment": -0.35, "familiarity": 0.22},
    ),
}
# What each sign adds to the log odds of "few classes" and of "one class", against "mixed".
PLAUSIBILITY = {
    "constant": (-1.56, -1.67),
    "variety": (-0.51, -0.31),
    "sureness": (-0.43, -0.63),
    "unexplained": (-1.08, -1.27),
    "familiarity": (0.26, 0.66),
    "directions": (-1.3, 0.26),
    "smoothness": (0.76, -1.13),
    "alignment": (-0.04, -0.6),
    "move": (0.95, 1.68),
    "distortion": (-0.12, -0.09),
    "recentring_harms": (2.98, 3.18),
    "recentring_mends": (-1.46, -0.05),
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
