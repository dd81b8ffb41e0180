"""Finding images that belong to no class, by their distance from a summary of ordinary ones."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.validation import check_is_fitted

from est_cert._base.arguments import check_fraction
from est_cert._base.blocks import row_blocks
from est_cert._base.features import (
    TINY,
    Features,
    Views,
    check_features,
    class_sums,
    require_widths,
    sample_rows,
    unit,
)
from est_cert._base.inputs import as_numbers, check_labels
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved, SavedEstimator
from est_cert.calibration._scenes import scenes_of
from est_cert.calibration._sets import rows_needed, threshold

_N_FOLDS = 5
_MIN_SAMPLE, _MAX_SAMPLE, _SAMPLE_PER_CLASS = 2048, 10_000, 10
_BLOCK_VALUES = 2**22
_FEWEST_TO_ADAPT = 10
_NEW_SOURCE = 0.75  # a batch is from one if half of it is stranger than this share of the fit

_N_AXES = 32  # along which the classes vary most, and distances count less
_SHRINKAGE = 1.0  # the mean variance is added to each axis's
_FEWEST_IN_A_CENTRE = 3  # the mean of fewer would be little else than one image's embedding
_N_NEIGHBOURS = 3
_MIXED = 0.4  # of the other classes, beside the commonest


class ForeignDetector(SavedEstimator, BaseEstimator):
    """Flags images whose features are unlike those of every class.

    It adds two standardised signs, in features of unit length: the Mahalanobis distance to the
    nearest class (Lee et al., "A Simple Unified Framework for Detecting Out-of-Distribution Samples
    and Adversarial Attacks"), and the angle to the nearest class. Through `CalibratedModel` it adds
    a third, which helps: how little the top logit stands out. It keeps class means and a few axes,
    and no image's features. Images from a new camera look foreign too, until it is adapted to them.

    Parameters
    ----------
    false_alarms : float, default=0.05
        The share of ordinary images that is flagged, at most. It is set by cross-validation, which
        keeps near copies together, and needs 1 / false_alarms images.

    Attributes
    ----------
    threshold_ : float
        `is_foreign` is `foreignness` above this.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(2, size=200)
    >>> detector = ForeignDetector().fit(9 * np.eye(2, 8)[y] + rng.normal(size=(200, 8)), y)
    >>> detector.is_foreign(9 * np.eye(8)[[0, 5]])
    array([False,  True])
    """

    key = "foreign_detector"
    saved_fields = (
        "false_alarms",
        *("familiar_", "centre_", "weights_", "ordinary_", "reads_logits_"),
        *("adapted_", "moved_"),
    )

    def __init__(self, *, false_alarms: float = 0.05) -> None:
        self.false_alarms = false_alarms

    @property
    def threshold_(self) -> float:
        """See the class's attributes."""
        ordinary = self.ordinary_ if self.adapted_ is None else self.adapted_
        limit = threshold(ordinary, 1 - check_fraction("false_alarms", self.false_alarms))
        if math.isinf(limit):
            raise ValueError(
                f"To flag only {100 * self.false_alarms:g}% of ordinary images, the fit needs "
                f"{rows_needed(1 - self.false_alarms):,} of them, but had {len(self.ordinary_):,}."
            )
        return limit

    def fit(self, features: Features | Outputs, y: ArrayLike) -> Self:
        """Fit on held-out images of the known classes.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them
            What the network's last layer takes, and then any witnesses' embeddings.
        y : array of shape (N,), or one-hot
            The true classes.

        Returns
        -------
        self
        """
        check_fraction("false_alarms", self.false_alarms)
        self.reads_logits_ = isinstance(features, Outputs)
        views, margins = self._read(features)
        given = as_numbers(y, "y")
        n_classes = given.shape[1] if given[0].size > 1 else int(given.max()) + 1
        labels = check_labels(given, (len(views[0]), n_classes), "y")
        if len(labels) < _N_FOLDS:
            raise ValueError(f"The fit needs at least {_N_FOLDS} images; got {len(labels)}.")
        rows = sample_rows(len(labels), self.sample_size(n_classes))
        views, labels = tuple(view[rows] for view in views), labels[rows]
        # A frame that is held out would look ordinary beside others of its own scene.
        scenes = scenes_of(views[0], labels)
        if (n_scenes := scenes.max() + 1) < _N_FOLDS:
            scenes, n_scenes = np.arange(len(rows)), len(rows)
        folds = np.random.default_rng(0).permutation(n_scenes)[scenes] % _N_FOLDS
        signs = np.empty((len(rows), 2 * len(views)))
        for held in (folds == fold for fold in range(_N_FOLDS)):
            fits = [Familiar.fit(view[~held], labels[~held]) for view in views]
            signs[held] = np.hstack([fit.signs(view[held]) for fit, view in zip(fits, views)])
        signs = np.hstack([signs, margins[rows]])
        self.centre_, self.weights_ = signs.mean(axis=0), 1 / (signs.std(axis=0) + TINY)
        self.weights_[: 2 * len(views)] /= 2 * len(views)  # the logits have half of the say
        # One score for each scene, since its other frames add no certainty to the threshold.
        n_kept = max(n_scenes, min(len(rows), rows_needed(1 - self.false_alarms)))
        kept = ((np.arange(n_kept) + 0.5) * len(rows) / n_kept).astype(int)
        self.ordinary_ = np.sort((signs - self.centre_) @ self.weights_)[kept]
        self.adapted_: np.ndarray | None = None  # in place of ordinary_, after adapted_to
        self.moved_: list[Familiar] | None = None  # and in place of familiar_
        self.familiar_ = [Familiar.fit(view, labels) for view in views]
        return self

    def adapted_to(self, features: Features | Outputs) -> Self:
        """A new detector for this batch's source: the classes and the threshold move with it.

        Most of the batch must be of known classes. The rest may be foreign: the threshold follows
        the batch's more ordinary half, where that is far below its strangest images.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them

        Returns
        -------
        ForeignDetector
            The original is left as it was.
        """
        adapted, own = copy.copy(self), self.ordinary_
        adapted.adapted_ = adapted.moved_ = None
        if len(found := adapted.foreignness(features)) < _FEWEST_TO_ADAPT:
            return adapted
        views = self._read(features)[0]
        if views and np.median(found) > np.quantile(own, _NEW_SOURCE):
            rows = sample_rows(len(found), _MIN_SAMPLE)
            adapted.moved_ = [one.moved_to(view[rows]) for one, view in zip(self.familiar_, views)]
            found = adapted.foreignness(features)
        (low, middle), (own_low, own_middle) = (np.quantile(s, [0.1, 0.5]) for s in (found, own))
        stretch = max(1, (middle - low) / (own_middle - own_low + TINY))
        seen = np.interp(_levels(own), _levels(found), np.sort(found), right=np.inf)
        adapted.adapted_ = np.maximum(own, np.minimum(middle + stretch * (own - own_middle), seen))
        return adapted

    def foreignness(self, features: Features | Outputs) -> np.ndarray:
        """How strange each image is. Ordinary ones score about 0.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them

        Returns
        -------
        array of shape (N,)
            Higher is stranger.
        """
        check_is_fitted(self, "familiar_")
        seen = features if isinstance(features, Outputs) else None
        if seen and not seen.features and seen.foreignness is not None:
            return seen.foreignness  # scored as the images passed, so that their features could go
        views, margins = self._read(features)
        require_widths(views, [len(one.axes) for one in self.familiar_])
        widest = max(max(one._targets.shape) for one in self.familiar_)

        def signs(rows: slice) -> np.ndarray:
            pairs = zip(self.moved_ or self.familiar_, views)
            return np.hstack([one.signs(view[rows]) for one, view in pairs])

        found = np.vstack([signs(rows) for rows in row_blocks(len(margins), widest, _BLOCK_VALUES)])
        return (np.hstack([found, margins]) - self.centre_) @ self.weights_

    def is_foreign(self, features: Features | Outputs) -> np.ndarray:
        """Whether each image seems to belong to no class.

        Parameters
        ----------
        features : array of shape (N, D), or a list of them

        Returns
        -------
        booleans of shape (N,)
        """
        return self.foreignness(features) > self.threshold_

    def sample_size(self, n_classes: int) -> int:
        """The most rows that a fit looks at, which bounds its time and memory.

        Parameters
        ----------
        n_classes : int

        Returns
        -------
        int
        """
        size = min(max(_SAMPLE_PER_CLASS * n_classes, _MIN_SAMPLE), _MAX_SAMPLE)
        return max(size, math.ceil(20 / self.false_alarms))

    def _read(self, features: Features | Outputs) -> tuple[Views, np.ndarray]:
        """The views, and a column for the logits' sign if the fit had one."""
        if not isinstance(features, Outputs):
            if self.reads_logits_:
                raise ValueError("This detector was fitted through CalibratedModel; ask that.")
            views = check_features(features)
            return views, np.empty((len(views[0]), 0))
        logits = features.logits
        margins = logits.mean(axis=1, dtype=np.float64) - logits.max(axis=1)
        return features.features, margins[:, None][:, : self.reads_logits_]


def _levels(ascending: np.ndarray) -> np.ndarray:
    """The chance that a new score is below each of these."""
    return np.arange(1, len(ascending) + 1) / (len(ascending) + 1)


@dataclass(frozen=True, eq=False)
class Familiar(Saved):
    key = "foreign_detector.familiar"

    axes: np.ndarray  # (D, A), scaled so that taking out the part along them whitens a row
    mean: np.ndarray  # (D,)
    centres: np.ndarray  # (C, D), of the classes, about the mean, and whitened
    points: np.ndarray | None = None  # (M, D): files of format 2 measure angles to these images

    @classmethod
    def fit(cls, view: np.ndarray, labels: np.ndarray) -> "Familiar":
        rows = unit(np.asarray(view, np.float32))
        mean = rows.mean(axis=0)
        rows -= mean
        is_rare = np.bincount(labels)[labels] < _FEWEST_IN_A_CENTRE
        classes, labels, counts = np.unique(
            np.where(is_rare, -1, labels), return_inverse=True, return_counts=True
        )
        centres = class_sums(rows, labels, len(counts)) / counts[:, None].astype(np.float32)
        centres[classes == -1] = 0  # the rare classes share the mean of all
        rows -= centres[labels]
        _, spreads, axes = randomized_svd(rows, min(_N_AXES, *rows.shape), n_iter=2, random_state=0)
        floor = _SHRINKAGE * np.vdot(rows, rows) / rows.shape[1] + TINY
        axes = axes.T * np.sqrt(1 - np.sqrt(floor / (spreads**2 + floor)))
        return cls(axes.astype(np.float16), mean, _whitened(centres, axes).astype(np.float16))

    def moved_to(self, view: np.ndarray) -> "Familiar":
        """With every class moved as these images are from their nearest ones, if they are a mix.

        The move of a few classes would say little about the others.
        """
        centres, axes = self.centres.astype(np.float32), self.axes.astype(np.float32)
        rows = _whitened(unit(np.asarray(view, np.float32)) - self.mean, axes)
        nearest = pairwise_distances_argmin(rows, centres)
        n_classes = len(rows) ** 2 / np.square(np.bincount(nearest)).sum()  # were they as common
        if n_classes - 1 < _MIXED * (len(centres) - 1):
            return self
        return replace(self, centres=centres + np.median(rows - centres[nearest], axis=0))

    @cached_property
    def _targets(self) -> np.ndarray:
        """Whitening is symmetric, so it is done once to these, and never to the new rows."""
        axes, centres = self.axes.astype(np.float32), self.centres.astype(np.float32)
        points = unit(centres) if self.points is None else self.points
        return np.vstack([axes.T, _whitened(np.vstack([centres, points]), axes)])

    def signs(self, view: np.ndarray) -> np.ndarray:
        """(N, 2): the squared distance to the nearest class, and minus the largest cosine."""
        rows = unit(np.asarray(view, np.float32))
        rows -= self.mean
        ends = np.cumsum([self.axes.shape[1], len(self.centres)])
        along, with_centres, with_points = np.split(rows @ self._targets.T, ends, axis=1)
        taken_out = np.square(along) @ (2 - np.square(self.axes, dtype=np.float32).sum(axis=0))
        squares = np.maximum(np.einsum("nd,nd->n", rows, rows) - taken_out, TINY)
        nearest = np.square(self.centres, dtype=np.float32).sum(axis=1) - 2 * with_centres
        count = 1 if self.points is None else _N_NEIGHBOURS
        closest = np.partition(with_points, -count, axis=1)[:, -count:].mean(axis=1)
        return np.column_stack([squares + nearest.min(axis=1), -closest / np.sqrt(squares)])


def _whitened(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return rows - (rows @ axes) @ axes.T
