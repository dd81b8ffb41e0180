"""Dating a change of source among recent batches, even if each is of one class."""

from collections.abc import Sequence

import numpy as np

from est_cert._base.features import unit

# Of evidence, which is a sum of the batches' log shift scores, each within 1 either way.
_TO_LEAVE, _TO_RETURN, _LEAST_STEP, _FAR = 0.25, 1.0, 0.5, 0.8
# How unlike the directions of one source's batches are: a floor, and more as their classes differ.
_FLOOR, _FLOOR_SPREAD, _SLOPE, _SLOPE_SPREAD = 0.2, 0.15, 0.5, 0.3
_PAIR_SPREAD, _BATCH_SPREAD = 0.12, 0.06
_STANDARD_ERRORS = 6.0  # so many, since the spreads above are rough


def first_of_new_source(
    evidence: Sequence[float],
    directions: Sequence[np.ndarray | None],
    class_counts: Sequence[np.ndarray],
) -> int:
    """The place of the first batch after a change, or 0 if all seem to be of one source.

    ``evidence`` is above 0 for a batch that has shifted from the calibration images.
    """
    if place := _crossing(np.array(evidence)):
        return place
    places = [place for place, one in enumerate(directions) if one is not None]
    if sum(evidence) <= 0 or len(places) < 2:  # unshifted batches have no direction but chance's
        return 0
    mixes = unit(np.array(class_counts, float)[places])
    turns = _turns(np.array([one for one in directions if one is not None]), mixes)
    return places[turns.argmax() + 1] if turns.max() > _STANDARD_ERRORS else 0


def _crossing(evidence: np.ndarray) -> int:
    """Where the batches leave the calibration images' source, or return to it."""
    n_before = np.arange(1, len(evidence))
    before = np.cumsum(evidence)[:-1]
    after = evidence.sum() - before
    leaves = (before < -_TO_LEAVE) & (after > _TO_LEAVE)
    # A slight shift often goes unseen in one batch, so a return from it takes more evidence.
    needed = np.where(before / n_before > _FAR, _TO_LEAVE, _TO_RETURN)
    returns = (before > _TO_LEAVE) & (after < -needed)
    is_found = (leaves | returns) & (abs(after / n_before[::-1] - before / n_before) > _LEAST_STEP)
    return int(n_before[np.argmax(abs(after - before) * is_found)]) if is_found.any() else 0


def _turns(directions: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """For each split, by how many standard errors the pairs across it are the more unlike.

    A source moves each class in a somewhat different direction, so new classes could pass for a
    new source. This is generalised least squares with that as a nuisance, of uncertain size.
    """
    first, second = np.triu_indices(n_batches := len(directions), 1)
    unlike, other_classes = (1 - (one @ one.T)[first, second] for one in (directions, mixes))
    members = np.eye(n_batches)[first] + np.eye(n_batches)[second]
    covariance = (
        _PAIR_SPREAD**2 * np.eye(len(first))
        + _BATCH_SPREAD**2 * members @ members.T
        + _FLOOR_SPREAD**2
        + _SLOPE_SPREAD**2 * np.outer(other_classes, other_classes)
    )
    splits = np.arange(1, n_batches)
    is_across = (first[:, None] < splits) & (splits <= second[:, None])
    weights = np.linalg.solve(covariance, is_across)
    return (
        (unlike - _FLOOR - _SLOPE * other_classes)
        @ weights
        / np.sqrt(np.sum(is_across * weights, 0))
    )
