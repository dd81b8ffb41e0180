"""What speaks for each class in a shifted batch. In ``labels``, -1 stands for none."""

import math

import numpy as np
from scipy.special import softmax

from est_cert._base.features import TINY, class_sums, unit
from est_cert.calibration._feature_aware._batch import Batch
from est_cert.calibration._feature_aware._geometry import Ridge, centred, level, one_hot, shared

LEAST_ODDS = 0.01  # no one opinion rules a class out
_N_ROUNDS = 8
_SHARPNESS = 2.5  # logits for each standard deviation of a score
_NETWORK_SHARE = 0.3  # of the opinion that self-training starts from
_LABEL_WEIGHT = 5.0  # of a labelled image of the batch, in unlabelled ones
_REFERENCE_ROWS = 200  # the calibration images together count as at most this many
_START_ROWS = 3.0  # for each class, the starting opinion counts as this many images
_TAUGHT = 0.6  # how much more self-training counts, once it has several labels of each class
_NEIGHBOURS_RECENTRED, _NEIGHBOURS_AS_SEEN = 0.6, 0.7  # their share of an image's opinion


def evidence_of(batch: Batch, trained: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Log odds for each class, (K,), or for each image and class. See `self_trained` too."""
    first, shape, usual = batch.first, batch.shape, batch.first.usual
    n_labels = np.count_nonzero(labels >= 0)
    taught = 1 + _TAUGHT * n_labels / (n_labels + len(batch.shares))

    def odds(opinions: np.ndarray) -> np.ndarray:
        return np.log(opinions / batch.shares + LEAST_ODDS)

    def agreed(scores: np.ndarray, share: float) -> np.ndarray:
        return odds(shared(softmax(scores, axis=1), batch.graph, share, labels))

    restored = (batch.scores - shape.mean) * (usual.spread / shape.spread) + usual.mean
    # A class is there if its score varies between the batch's clusters. No move can fake that.
    variances = shape.shared_variances / usual.shared_variances
    evidence = {
        "self_trained": float(taught * first.skill) * odds(trained),
        "recentred": agreed(restored, _NEIGHBOURS_RECENTRED),
        "as_seen": agreed(batch.scores, _NEIGHBOURS_AS_SEEN),
        "own": batch.scores - np.log(batch.shares),
        "presence": first.skill * np.log(variances / variances.mean() + 0.1),
        "mean_score": shape.mean - usual.mean,
        "likeness": 10 * unit(first.centres) @ batch.middle,
    }
    return {name: np.asarray(values, np.float32) for name, values in evidence.items()}


def self_trained(batch: Batch, labels: np.ndarray) -> np.ndarray:
    """Refit a probe to the batch's own opinions, again and again, if its classes are mixed."""
    (n_rows, n_classes), shares = batch.logits.shape, batch.shares
    # Where a probe learnt little from the calibration images, it will from the batch too, and
    # the more so with many classes. The network's logits then have to do the work.
    worth = batch.reliance ** (4 * math.log10(n_classes))
    kept = _START_ROWS / (_START_ROWS + worth * n_rows / n_classes)
    share = batch.reliance**2 * (1 - _NETWORK_SHARE)
    start = share * _standardized(batch.probe()) + (1 - share) * _standardized(batch.logits)

    # The calibration images' part of the ridge's sums is the same in every round.
    old, old_weight = batch.old_points, min(1, _REFERENCE_ROWS / len(batch.old_points))
    old_sums = old_weight * class_sums(centred(old), batch.old_labels, n_classes).T
    weights = np.where(labels < 0, 1, _LABEL_WEIGHT).astype(np.float32)
    ridge = Ridge(batch.points, weights, old_weight * old.T @ old, old_sums)
    # The best of many wrong scores grows like the root of log K.
    sharpness = _SHARPNESS * math.sqrt(max(1, math.log10(n_classes)))
    usual = level(shares) / math.sqrt(np.mean(shares * (1 - shares)))

    def agreed(scores: np.ndarray, found: np.ndarray) -> np.ndarray:
        logits = sharpness * (scores + usual) + np.log(found / shares + LEAST_ODDS) / 2
        return shared(softmax(logits, axis=1), batch.graph, (1 - kept) / 2, labels)

    opinions = agreed(start, shares)
    for _ in range(_N_ROUNDS):
        found = opinions.mean(axis=0)
        opinions[labels >= 0] = one_hot(labels[labels >= 0], n_classes)
        # Left out, or each image would only confirm what was already thought of it.
        opinions = _standardized(level(ridge.left_out(opinions - found)))
        opinions = agreed((1 - kept) * opinions + kept * start, found)
    return opinions


def _standardized(scores: np.ndarray) -> np.ndarray:
    """A shift shrinks each class's score more than it mixes them up."""
    return centred(scores) / np.sqrt(scores.var(axis=0) + TINY)
