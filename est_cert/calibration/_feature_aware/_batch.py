"""The evidence in a shifted batch: opinions on its images and classes, and signs of its kind.

A shift moves each class's images, but mostly keeps them together, so neighbours share opinions.
"""

import math

import numpy as np
from scipy.special import entr, softmax

from est_cert._base.features import TINY, unit
from est_cert._base.outputs import Outputs
from est_cert.calibration._feature_aware._first_opinion import FirstOpinion, Shape
from est_cert.calibration._feature_aware._geometry import (
    Ridge,
    centred,
    level,
    neighbour_graph,
    one_hot,
    shared,
)
from est_cert.calibration._feature_aware._guesses import combined, says_after, says_of
from est_cert.calibration._feature_aware._projection import Projection, axis_count
from est_cert.calibration._feature_aware._second_opinion import Head, SecondOpinion, bounded_logits
from est_cert.calibration._feature_aware._shift_test import best_mix

_N_ROUNDS = 8
_SHARPNESS = 2.5  # logits for each standard deviation of a score
_NETWORK_SHARE = 0.3  # of the opinion that self-training starts from
_LABEL_WEIGHT = 5.0  # of a labelled image of the batch, in unlabelled ones
_REFERENCE_ROWS = 200  # the calibration images together count as at most this many
_START_ROWS = 3.0  # for each class, the starting opinion counts as this many images
_LEAST_ODDS = 0.01  # no one opinion rules a class out
_LEAST_DISTORTION, _SLIGHT = 0.01, 1.0
_TAUGHT = 0.6  # how much more self-training counts, once it has several labels of each class
_LARGE_MOVE, _STRANGE = 0.6, 0.55  # past these, a move that all images share tells no more
_HEAD_GAIN = 2.0  # which quarters the ridge's penalty
_COVERED = 0.3  # of a class's usual share: enough answers of it to speak for later ones
_ERRORS = {
    "constant": 0.03,
    "doubt": 0.1,
    "correction": 0.3,
    "few classes": 0.5,
    "weak features": 0.1,
}
# Each sign's usual value and spread. It is cut off at 2.5 spreads, so that none can run away.
_SIGN_SCALES = {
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
}


class Batch:
    """What is the same with and without labels. ``signs`` are standardised."""

    def __init__(self, outputs: Outputs, first: FirstOpinion, temperature: float) -> None:
        self._first, reference, usual = first, first.reference, first.usual
        n_rows, n_classes = outputs.values.shape
        self.shares, self._top, self._temperature = reference.class_shares, outputs.top, temperature
        self._logits = level(bounded_logits(outputs))
        n_axes = axis_count(n_rows, n_classes)
        self._projection = Projection.fit(outputs.features, reference.trust, n_axes)
        self._points = self._projection(outputs.features)
        self._n_neighbours = int(np.clip(n_rows // (2 * n_classes), 3, 10))
        self._graph = neighbour_graph(self._points, self._n_neighbours)
        self._old_points = self._projection.of_standardized(reference.views)
        self._old_targets = centred(one_hot(reference.labels, n_classes))
        self._probe = self._points @ level(Ridge(self._old_points).coefficients(self._old_targets))

        unmoved = first.points(outputs.features)
        self._scores = first.scores(unmoved, self._logits / temperature)
        self._shape = shape = Shape.of(self._scores, self._graph)
        self._middle = unmoved.mean(axis=0)
        rest = self._middle - best_mix(first.centres, self._middle) @ first.centres
        plain, chance = softmax(self._scores, axis=1), self.shares @ self.shares
        tempered = self._logits / temperature
        as_seen, recentred = (
            math.log(first.distortion(logits) + _LEAST_DISTORTION)
            for logits in (tempered, centred(tempered) + first.mean_logits)
        )
        signs = {
            "distortion": as_seen,
            "recentring_harms": max(recentred - as_seen - _SLIGHT, 0),
            "recentring_mends": max(as_seen - recentred - _SLIGHT, 0),
            "variety": min(entr(plain.mean(axis=0)).sum() - entr(self.shares).sum(), 0.1),
            "sureness": (plain.max(axis=1).mean() - chance) / (1 - chance),
            "unexplained": min(np.linalg.norm(rest), _LARGE_MOVE),  # by any class mix
            "familiarity": max(first.familiarity(unmoved), _STRANGE),
            "directions": math.log(shape.n_directions / usual.n_directions),
            "smoothness": shape.smoothness - usual.smoothness,
            "spread": math.log(shape.shared_variances.sum() / usual.shared_variances.sum()),
            # How far the batch's own main axes are those that tell the classes apart.
            "alignment": math.log(self._probe.var(axis=0).sum() / (1 - chance) + TINY) / 2,
            "move": math.log((shape.mean - usual.mean).std() / shape.spread + TINY),
        }
        self.signs = {"constant": 1.0} | {
            name: float(np.clip((signs[name] - centre) / spread, -2.5, 2.5))
            for name, (centre, spread) in _SIGN_SCALES.items()
        }

    def opinion(self, labels: np.ndarray | None = None) -> tuple[SecondOpinion, float]:
        """And how far off its mean confidence may be, beyond chance, in 95% of batches."""
        says, rows = says_of(self.signs), np.arange(len(self._top))
        beliefs, own = combined(
            self.evidence(np.full(len(rows), -1)), self.signs, self.shares, says
        )
        if labels is not None:
            says = says_after(says, own, labels)
            beliefs, own = combined(self.evidence(labels), self.signs, self.shares, says)
        plain = softmax(self._logits / self._temperature, axis=1).max(axis=1)
        worries = {
            "constant": 1,
            "doubt": 1 - beliefs.max(axis=1).mean(),
            "correction": abs(np.mean(beliefs[rows, self._top] - plain)),
            "few classes": 1 - says[0],
            "weak features": 1 - self._first.skill,
        }
        return self._lasting(beliefs), float(sum(_ERRORS[k] * one for k, one in worries.items()))

    def _lasting(self, beliefs: np.ndarray) -> SecondOpinion:
        """These beliefs, with a linear head that carries them over to later images."""
        logs, gain = level(np.log(beliefs + _LEAST_ODDS * self.shares)), 0.5 / self._temperature
        rest = logs - gain * self._logits
        weights = Ridge(_HEAD_GAIN * centred(self._points)).coefficients(centred(rest)) * _HEAD_GAIN
        offsets = rest.mean(axis=0) - self._points.mean(axis=0) @ weights
        head = Head(1.0, weights, np.full_like(offsets, gain), offsets)
        found = np.bincount(self._top, minlength=len(self.shares)) / len(self._top)
        found = np.minimum(found, beliefs.mean(axis=0))
        covered = np.minimum(found / (_COVERED * self.shares), 1).astype(np.float32)
        opinions, count = beliefs.astype(np.float16), self._n_neighbours + 2
        return SecondOpinion(self._projection, [head], self._points, opinions, count, 0.3, covered)

    def evidence(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Log odds for each class, (K,), or for each image and class. -1 stands for no label."""
        first, shape, usual = self._first, self._shape, self._first.usual
        restored = (self._scores - shape.mean) * (usual.spread / shape.spread) + usual.mean
        # A class is there if its score varies between the batch's clusters. No move can fake that.
        variances = shape.shared_variances / usual.shared_variances
        presence = np.log(variances / variances.mean() + 0.1)

        n_labels = np.count_nonzero(labels >= 0)
        taught = 1 + _TAUGHT * n_labels / (n_labels + len(self.shares))

        def odds(opinions: np.ndarray) -> np.ndarray:
            return np.log(opinions / self.shares + _LEAST_ODDS)

        evidence = {
            "self_trained": taught * first.skill * odds(self._self_trained(labels)),
            "recentred": odds(shared(softmax(restored, axis=1), self._graph, 0.6, labels)),
            "as_seen": odds(shared(softmax(self._scores, axis=1), self._graph, 0.7, labels)),
            "own": self._scores - np.log(self.shares),
            "own_recentred": restored - np.log(self.shares),
            "presence": first.skill * presence,
            "mean_score": shape.mean - usual.mean,
            "likeness": 10 * unit(first.centres) @ self._middle,
        }
        return {name: np.asarray(values, np.float32) for name, values in evidence.items()}

    def _self_trained(self, labels: np.ndarray) -> np.ndarray:
        """Refit a probe to the batch's own opinions, again and again, if its classes are mixed."""
        (n_rows, n_classes), reliance = self._logits.shape, self._first.reference.reliance
        # Where a probe learnt little from the calibration images, it will from the batch too, and
        # the more so with many classes. The network's logits then have to do the work.
        worth = reliance ** (4 * math.log10(n_classes))
        kept = _START_ROWS / (_START_ROWS + worth * n_rows / n_classes)
        share = reliance**2 * (1 - _NETWORK_SHARE)
        start = share * _standardized(self._probe) + (1 - share) * _standardized(self._logits)

        old_weights = np.full(n_old := len(self._old_points), min(1, _REFERENCE_ROWS / n_old))
        weights = np.concatenate([np.where(labels < 0, 1, _LABEL_WEIGHT), old_weights])
        ridge = Ridge(np.vstack([self._points, self._old_points]), weights.astype(np.float32))
        # The best of many wrong scores grows like the root of log K.
        sharpness = _SHARPNESS * math.sqrt(max(1, math.log10(n_classes)))
        usual = level(self.shares) / math.sqrt(np.mean(self.shares * (1 - self.shares)))

        def agreed(scores: np.ndarray, found: np.ndarray) -> np.ndarray:
            logits = sharpness * (scores + usual) + np.log(found / self.shares + _LEAST_ODDS) / 2
            return shared(softmax(logits, axis=1), self._graph, (1 - kept) / 2, labels)

        opinions = agreed(start, self.shares)
        for _ in range(_N_ROUNDS):
            found = opinions.mean(axis=0)
            opinions[labels >= 0] = one_hot(labels[labels >= 0], n_classes)
            # Left out, or each image would only confirm what was already thought of it.
            scores = ridge.left_out(np.vstack([opinions - found, self._old_targets]))[:n_rows]
            opinions = agreed((1 - kept) * _standardized(level(scores)) + kept * start, found)
        return opinions


def _standardized(scores: np.ndarray) -> np.ndarray:
    """A shift shrinks each class's score more than it mixes them up."""
    return centred(scores) / np.sqrt(scores.var(axis=0) + TINY)
