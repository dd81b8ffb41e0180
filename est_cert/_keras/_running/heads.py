"""What kind of scores a model gives, judged by them where its graph doesn't show it."""

import numpy as np

from est_cert._base.arguments import option
from est_cert._base.inputs import check_probabilities, sums_to_one
from est_cert._keras._graph.logits import Head

_NAME = "the model's output"
_ENOUGH_VALUES = 24  # fewer logits could all lie from 0 to 1 by chance


def head_of_scores(scores: np.ndarray) -> Head:
    """What scores of shape (N, K) look like."""
    if not (scores.min() >= -1e-4 and scores.max() <= 1 + 1e-4):
        return "open"
    if scores.shape[1] == 1:
        return "sigmoid"
    return "softmax" if sums_to_one(scores).all() else "sigmoids"


def checked_probabilities(scores: np.ndarray) -> np.ndarray:
    """A model's outputs as probabilities, or an error that says what they are instead."""
    if head_of_scores(scores) == "sigmoids":
        raise ValueError(
            "The model's outputs lie from 0 to 1 but don't sum to 1, so they look like "
            f"{scores.shape[1]} separate sigmoids, as in a multi-label model. If it is one, set "
            f"{option('multi_label', True)}, and give each image a 0 or 1 for each label. The "
            "sampling methods can't take one."
        )
    advice = f"If it gives logits, set {option('from_logits', True)}."
    return check_probabilities(scores, _NAME, logits_advice=advice)


def check_claimed_logits(scores: np.ndarray) -> None:
    """Catch an activation that no graph shows. A second one would distort every confidence."""
    head = head_of_scores(scores)
    if head == "open" or scores.size < _ENOUGH_VALUES:
        return
    found = f"{option('from_logits', True)} is set, but the model's outputs all lie from 0 to 1"
    if head == "softmax":
        raise ValueError(f"{found} and sum to 1, so they are probabilities. Leave it out.")
    # The logits of a few like images may lie in that range, but not all over it.
    if np.ptp(scores) > 0.5 and len(np.unique(scores)) >= _ENOUGH_VALUES:
        raise ValueError(f"{found}, so they are a sigmoid's probabilities. Leave it out.")
