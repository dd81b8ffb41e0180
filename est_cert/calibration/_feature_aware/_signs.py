"""Numbers that tell what kind of batch this is, and how badly it has shifted."""

import math

import numpy as np
from scipy.special import entr, softmax

from est_cert._base.features import TINY
from est_cert.calibration._feature_aware._batch import Batch
from est_cert.calibration._feature_aware._shift_test import best_mix

_LEAST_DISTORTION = 0.01
_SLIGHT = 1.0  # a smaller change of the log distortion may be chance
_LARGE_MOVE, _STRANGE = 0.6, 0.55  # past these, a move that all images share tells no more
_NARROW, _BROAD = 16, 28  # directions. Small networks have 8 to 18, and pretrained ones up to 100
_CUT_OFF = 2.5  # spreads, so that no sign can run away
# Each sign's usual value, and its spread.
_SCALES = {
    "distortion": (-2.2, 1.1),
    "recentring_harms": (0.0, 0.8),
    "recentring_mends": (0.0, 0.8),
    "variety": (-0.3, 0.4),
    "sureness": (0.65, 0.2),
    "unexplained": (0.35, 0.15),
    "familiarity": (0.8, 0.2),
    "directions": (-0.2, 0.4),
    "smoothness": (-0.15, 0.18),
    "spread": (-1.0, 0.8),
    "alignment": (-0.55, 0.3),
    "move": (-0.55, 0.7),
    "agreement": (0.7, 0.25),
    "narrowness": (0.0, 1.0),
}


def signs_of(batch: Batch, trained: np.ndarray) -> dict[str, float]:
    """Each in spreads from its usual value. ``trained`` holds the self-trained opinions."""
    first, shape, usual = batch.first, batch.shape, batch.first.usual
    rest = batch.middle - best_mix(first.centres, batch.middle) @ first.centres
    plain, chance = softmax(batch.scores, axis=1), batch.shares @ batch.shares
    as_seen, recentred = (
        math.log(first.distortion(batch.logits + move) + _LEAST_DISTORTION)
        for move in (0, batch.recentring())
    )
    agreed = np.mean(trained.argmax(axis=1) == (batch.logits + batch.recentring()).argmax(axis=1))
    signs = {
        "distortion": as_seen,
        "recentring_harms": max(recentred - as_seen - _SLIGHT, 0),
        "recentring_mends": max(as_seen - recentred - _SLIGHT, 0),
        "variety": min(entr(plain.mean(axis=0)).sum() - entr(batch.shares).sum(), 0.1),
        "sureness": (plain.max(axis=1).mean() - chance) / (1 - chance),
        "unexplained": min(np.linalg.norm(rest), _LARGE_MOVE),  # by any class mix
        "familiarity": max(batch.familiarity, _STRANGE),
        "directions": math.log(shape.n_directions / usual.n_directions),
        "smoothness": shape.smoothness - usual.smoothness,
        "spread": math.log(shape.shared_variances.sum() / usual.shared_variances.sum()),
        # How far the batch's own main axes are those that tell the classes apart.
        "alignment": math.log(batch.probe().var(axis=0).sum() / (1 - chance) + TINY) / 2,
        "move": math.log((shape.mean - usual.mean).std() / shape.spread + TINY),
        "agreement": (agreed - chance) / (1 - chance),
        # Where a class's images vary in few directions, neighbours share their mistakes too.
        "narrowness": np.interp(first.breadth, (_NARROW, _BROAD), (1, 0)),
    }
    return {"constant": 1.0} | {
        name: float(np.clip((signs[name] - centre) / spread, -_CUT_OFF, _CUT_OFF))
        for name, (centre, spread) in _SCALES.items()
    }
