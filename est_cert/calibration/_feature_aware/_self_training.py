"""Learning a second opinion from a batch's own clusters.

A shift moves each class's images, but mostly keeps them together. So a first opinion, from the
calibration images and the network, is passed between neighbours and refitted on the batch itself.
"""

import math

import numpy as np
from scipy.sparse import csr_array, diags_array

from est_cert._base.blocks import row_blocks
from est_cert._base.features import TINY
from est_cert._base.outputs import Outputs, softmax
from est_cert.calibration._feature_aware._neighbours import nearest
from est_cert.calibration._feature_aware._projection import Projection
from est_cert.calibration._feature_aware._reference import Reference, axis_count
from est_cert.calibration._feature_aware._ridge import Ridge, centred, one_hot
from est_cert.calibration._feature_aware._second_opinion import Head, SecondOpinion, bounded_logits
from est_cert.calibration._feature_aware._settings import Settings

_LABEL_WEIGHT = 5.0  # of a labelled image of the batch, in unlabelled ones
_REFERENCE_ROWS = 200  # the calibration images together count as at most this many
_FIRST_OPINION_ROWS = 3.0  # for each class, the first opinion counts as this many images
_NETWORK_ROWS = 2.0  # a class with this many calibration images is left half to the network
_RAREST = 0.01  # of an even share
_SPREADING_STEPS = 6
_BLOCK_VALUES = 2**22


class Batch:
    """The batch's points and their neighbours, which are the same with and without labels."""

    def __init__(self, outputs: Outputs, reference: Reference, settings: Settings) -> None:
        self._reference, self._settings = reference, settings
        n_rows, self._n_classes = outputs.values.shape
        self._projection = Projection.fit(
            outputs.features,
            reference.trust,
            axis_count(n_rows, self._n_classes, settings),
            settings.whitening,
        )
        self._points = self._projection(outputs.features)
        self._old_points = self._projection.of_standardized(reference.views)
        self._class_shares = reference.class_shares(self._n_classes)
        self._old_targets = centred(one_hot(reference.labels, self._n_classes))
        self._probe = _level(Ridge(self._old_points).coefficients(self._old_targets))
        self._logits = _level(bounded_logits(outputs))
        self._n_neighbours = int(np.clip(n_rows // (2 * self._n_classes), 2, settings.n_neighbours))
        # Where a probe learnt little from the calibration images, it will from the batch too, and
        # the more so with many classes. The network's logits then have to do the work.
        worth = reference.reliance ** (4 * math.log10(self._n_classes))
        rows_per_class = worth * n_rows / self._n_classes
        self._kept = _FIRST_OPINION_ROWS / (_FIRST_OPINION_ROWS + rows_per_class)
        self._neighbours_share = settings.neighbours_share * (1 - self._kept)
        self._graph = _neighbour_graph(self._points, self._n_neighbours)

    def learn(self, labels: np.ndarray | None = None) -> SecondOpinion:
        """``labels`` is -1 where there is none.

        A class that is seldom predicted may be rare in this batch, or lost to the shift. Nothing
        settles which, so the opinion is the mean of one that is learnt under each guess.
        """
        settings, n_old = self._settings, len(self._old_points)
        labels = np.full(len(self._points), -1) if labels is None else labels
        old_weights = np.full(n_old, min(1, _REFERENCE_ROWS / n_old))
        weights = np.concatenate([np.where(labels < 0, 1, _LABEL_WEIGHT), old_weights])
        ridge = Ridge(np.vstack([self._points, self._old_points]), weights.astype(np.float32))
        says = {True: settings.free_share, False: 1 - settings.free_share}
        learnt = [self._self_trained(ridge, labels, is_free, say) for is_free, say in says.items()]
        return SecondOpinion(
            self._projection,
            [head for head, _ in learnt],
            self._points,
            np.sum([head.say * opinions for head, opinions in learnt], axis=0).astype(np.float16),
            self._n_neighbours + 2,  # beside an image itself, and the one that has no say
            self._neighbours_share,
        )

    def _self_trained(
        self, ridge: Ridge, labels: np.ndarray, is_free: bool, say: float
    ) -> tuple[Head, np.ndarray]:
        points, logits, settings, kept = self._points, self._logits, self._settings, self._kept
        counts = np.bincount(self._reference.labels, minlength=self._n_classes)
        share = np.maximum(settings.network_share, _NETWORK_ROWS / (_NETWORK_ROWS + counts))
        share = 1 - self._reference.reliance**2 * (1 - share)
        first_weights = (1 - share) * _gains(points @ self._probe, is_free) * self._probe
        logit_weights = share * _gains(logits, is_free)
        first = centred(points @ first_weights + logits * logit_weights)

        offsets = usual = self._sharp(self._prior())
        opinions = self._agreed(self._sharp(first) + offsets, labels)
        for _ in range(settings.n_rounds):
            targets = np.vstack([centred(opinions), self._old_targets])
            # Left out, or each image would only confirm what was already thought of it.
            scores = _level(ridge.left_out(targets)[: len(points)])
            scores = (1 - kept) * centred(scores) * _gains(scores, is_free) + kept * first
            found = (opinions.mean(axis=0) + _RAREST / self._n_classes) / self._class_shares
            offsets = usual + (1 if is_free else 0.5) * np.log(found, dtype=np.float32)
            opinions = self._agreed(self._sharp(scores) + offsets, labels)

        last_weights = _level(ridge.coefficients(targets))
        last_weights *= _gains(points @ last_weights, is_free)
        point_weights = self._sharp((1 - kept) * last_weights + kept * first_weights)
        logit_weights = self._sharp(kept * logit_weights)
        mean = points.mean(axis=0) @ point_weights + logits.mean(axis=0) * logit_weights
        return Head(say, point_weights, logit_weights, offsets - mean), opinions

    def _prior(self) -> np.ndarray:
        """The mean of each class's score, were the scores perfect and the class mix as before."""
        shares = self._class_shares
        return (shares - shares.mean()) / math.sqrt(np.mean(shares * (1 - shares)))

    def _sharp(self, scores: np.ndarray) -> np.ndarray:
        # The best of many wrong scores grows like the root of log K.
        growth = math.sqrt(max(1, math.log10(self._n_classes)))
        return (self._settings.sharpness * growth * scores).astype(np.float32)

    def _agreed(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Label spreading, after Zhou et al., "Learning with Local and Global Consistency"."""
        own, share = softmax(logits), self._neighbours_share
        known = one_hot(labels[labels >= 0], self._n_classes)
        own[labels >= 0] = known
        opinions = own = own.astype(np.float32)
        for _ in range(_SPREADING_STEPS):
            opinions = share * (self._graph @ opinions) + (1 - share) * own
        opinions[labels >= 0] = known
        return opinions


def _gains(scores: np.ndarray, is_free: bool) -> np.ndarray:
    """Bring the scores to a spread of 1: a shift shrinks them more than it mixes them up.

    An absent class's score hardly varies, so with a free class mix all get the same gain.
    """
    variances = scores.var(axis=0) + TINY
    return (np.full_like(variances, variances.mean()) if is_free else variances) ** -0.5


def _level(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(axis=1, keepdims=True)


def _neighbour_graph(points: np.ndarray, count: int) -> csr_array:
    """Each row sums to 1."""
    n_rows, found = len(points), []
    for rows in row_blocks(n_rows, n_rows, _BLOCK_VALUES):
        likeness = points[rows] @ points.T
        np.fill_diagonal(likeness[:, rows], -np.inf)
        found.append(nearest(likeness, count))
    indices, likeness = (np.concatenate(part).ravel() for part in zip(*found))
    starts = count * np.arange(n_rows + 1)
    graph = csr_array((np.maximum(likeness, 1e-3) ** 2, indices, starts), (n_rows, n_rows))
    graph = graph + graph.T
    return csr_array(diags_array(1 / graph.sum(axis=1)) @ graph)
