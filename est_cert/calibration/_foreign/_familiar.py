"""A summary of ordinary images' features, and how far a new image is from it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils.extmath import randomized_svd

from est_cert._base.blocks import row_blocks
from est_cert._base.features import TINY, class_sums, unit
from est_cert._base.saving import Saved

_N_AXES = 32  # along which the classes vary most, and distances count less
_SHRINKAGE = 1.0  # the mean variance is added to each axis's
_FEWEST_IN_A_CENTRE = 3  # the mean of fewer would be little else than one image's embedding
_N_NEIGHBOURS = 3
_MIXED = 0.4  # of the other classes, beside the commonest
_SAME_SCENE = 0.25  # of the mean squared distance between two images of one class
_SKETCH_WIDTH = 128  # random axes, which keep distances well enough to find near copies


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


def scenes_of(view: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N,): a number from 0 for each image, which near copies share, as a video's frames are."""
    sketch = np.random.default_rng(0).standard_normal((view.shape[1], _SKETCH_WIDTH), np.float32)
    rows = (unit(np.asarray(view, np.float32)) @ sketch).astype(np.float64)
    counts = np.bincount(labels)
    residuals = rows - class_sums(rows, labels, len(counts))[labels] / counts[labels, None]
    reach = _SAME_SCENE * 2 * np.vdot(residuals, residuals) / len(rows) + TINY
    squares, firsts = np.einsum("nd,nd->n", rows, rows), np.full(len(rows), -1)
    for block in row_blocks(len(rows), len(rows)):
        is_near = squares[block, None] + squares - 2 * rows[block] @ rows.T <= reach
        for row, near in enumerate(is_near, block.start):
            if firsts[row] < 0:
                firsts[near & (firsts < 0)] = row
    return np.unique(firsts, return_inverse=True)[1]


def _whitened(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return rows - (rows @ axes) @ axes.T
