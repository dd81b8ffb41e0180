"""The network's logits mixed with a linear probe's, and how they look on the calibration images."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.sparse import csr_array
from scipy.special import entr, log_softmax

from est_cert._base.features import TINY, Views, class_sums, sample_rows, unit
from est_cert.calibration._feature_aware._geometry import (
    BATCH_ROWS,
    Ridge,
    centred,
    level,
    nearest,
    neighbour_graph,
    one_hot,
)
from est_cert.calibration._feature_aware._projection import axis_count, main_axes
from est_cert.calibration._feature_aware._shift_test import directions

if TYPE_CHECKING:
    from est_cert.calibration._feature_aware._reference import Reference

_PROBE_AXES, _PROBE_GAIN = 256, 1.4  # the gain halves the ridge's penalty
_FULL_SKILL = 0.6  # of the labels' entropy, which the probe explains
_ROWS_FOR_MEANS, _N_NEAREST, _N_NEIGHBOURS = 512, 3, 5


@dataclass(frozen=True)
class Shape:
    """How a set's scores vary. What neighbours share of that comes from classes, not from noise."""

    mean: np.ndarray  # (K,)
    spread: float
    shared_variances: np.ndarray  # (K,)
    n_directions: float  # in which the shared part varies
    smoothness: float  # how well neighbours' scores foretell an image's own

    @classmethod
    def of(cls, scores: np.ndarray, graph: csr_array) -> "Shape":
        own = centred(scores)
        around, total = graph @ own, float(np.vdot(own, own)) + TINY
        covariance = (around.T @ around).astype(np.float64) / len(own)
        covariance += TINY * np.eye(len(covariance))
        n_directions = covariance.trace() ** 2 / np.vdot(covariance, covariance)
        spread, smoothness = (total / own.size) ** 0.5, float(np.vdot(own, around)) / total
        return cls(scores.mean(axis=0), spread, covariance.diagonal(), n_directions, smoothness)


class FirstOpinion:
    """It looks at each image alone, and knows nothing of a shift."""

    def __init__(self, reference: "Reference") -> None:
        self._reference, labels, shares = reference, reference.labels, reference.class_shares
        self._points = points = self._joined(reference.views)
        self.centres = _class_means(points, labels, len(shares))[0]
        self.breadth = directions(points - self.centres[labels])

        # The usual shape comes from no more rows than a batch's, so that the two compare.
        rows = sample_rows(len(labels), BATCH_ROWS)
        self._weights, self._offsets, probe, loss = _probe(points, labels, shares, rows)
        self.skill = float(np.clip((1 - loss / entr(shares).sum()) / _FULL_SKILL, 0, 1))

        # The network and each array of features get one vote, and a weak probe less.
        self._network_share = 1 / (1 + reference.reliance**2 * float(reference.trust.sum()))
        logits = level(probe if reference.logits is None else reference.logits.astype(np.float32))
        self.mean_logits, (self._profiles, self._counts) = logits.mean(axis=0), _profiles(logits)
        points, logits = points[rows], logits if reference.logits is None else logits[rows]
        self._variance = logits.var(axis=0).sum() + TINY
        self._noise = (logits - self._profiles[logits.argmax(axis=1)]).var(axis=0).sum()
        compact = unit(points @ main_axes(points, axis_count(*logits.shape)))
        self.usual = Shape.of(self._mixed(logits, probe), neighbour_graph(compact, _N_NEIGHBOURS))
        self._usual_nearness = max(self._nearness(points, skipped=1), 0.01)

    def points(self, views: Views) -> np.ndarray:
        """Unit rows, in the calibration images' own terms."""
        tests = self._reference.shift_tests
        return self._joined(tuple(test.standardizer(view) for test, view in zip(tests, views)))

    def scores(self, points: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return self._mixed(logits, points @ self._weights + self._offsets)

    def familiarity(self, points: np.ndarray) -> float:
        """How near these are to calibration images, as a share of how near those are to others."""
        return self._nearness(points) / self._usual_nearness

    def distortion(self, logits: np.ndarray) -> float:
        """How far the mean logits of each predicted class are from usual, beyond chance."""
        profiles, counts = _profiles(logits)
        by_chance = self._noise * (1 / np.maximum(counts, 1) + 1 / np.maximum(self._counts, 1))
        squares = np.square(profiles - self._profiles).sum(axis=1) - by_chance
        return max(float(squares @ counts / len(logits) / self._variance), 0)

    def _joined(self, views: Views) -> np.ndarray:
        trust = self._reference.trust.astype(np.float32)
        return unit(np.hstack([weight * view for weight, view in zip(trust, views) if weight]))

    def _mixed(self, logits: np.ndarray, probe: np.ndarray) -> np.ndarray:
        return level(probe + self._network_share * (logits - probe))

    def _nearness(self, points: np.ndarray, skipped: int = 0) -> float:
        likeness = points[sample_rows(len(points), _ROWS_FOR_MEANS)] @ self._points.T
        found = np.sort(nearest(likeness, min(_N_NEAREST + skipped, len(self._points)))[1])
        return float(found[:, :_N_NEAREST].mean())


def _probe(
    points: np.ndarray, labels: np.ndarray, shares: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """A ridge probe's weights and offsets, then its logits and NLL on ``rows``, each left out."""
    n_axes, width = max(_PROBE_AXES, len(shares)), points.shape[1]
    axes = main_axes(points, n_axes, 0) if n_axes < width else np.eye(width, dtype=np.float32)
    axes *= _PROBE_GAIN
    ridge, targets = Ridge(points @ axes), one_hot(labels, len(shares)) - shares
    left_out = ridge.left_out(targets, rows) + shares
    gain, loss = _best_gain(left_out, labels[rows])
    return gain * axes @ ridge.coefficients(targets), gain * shares, gain * left_out, loss


def _class_means(rows: np.ndarray, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """And how many rows each class has."""
    counts = np.bincount(labels, minlength=count)
    divisors = np.maximum(counts, 1).astype(np.float32)
    return class_sums(rows, labels, count) / divisors[:, None], counts


def _profiles(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _class_means(logits, logits.argmax(axis=1), logits.shape[1])


def _best_gain(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The factor with the least NLL, and that NLL. Doubting one label keeps the factor finite."""
    rows = sample_rows(len(labels), 2 * _ROWS_FOR_MEANS)
    scores, labels, doubt = scores[rows], labels[rows], 1 / (len(rows) + 2)

    def loss(log_gain: float) -> float:
        logs = log_softmax(np.exp(log_gain) * scores, axis=1)
        return -(1 - doubt) * logs[np.arange(len(rows)), labels].mean() - doubt * logs.mean()

    best = minimize_scalar(loss, bounds=(-4, 6), options={"xatol": 0.01})
    return float(np.exp(best.x)), float(best.fun)
