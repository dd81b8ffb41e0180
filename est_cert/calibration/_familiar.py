"""The features of ordinary images, and how far a new image is from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from est_cert._base.features import TINY, class_sums, unit
from est_cert._base.saving import Saved

_N_AXES = 64  # along which the classes vary most, and distances count less
_SHRINKAGE = 1.0  # the mean variance is added to each axis's
_N_NEIGHBOURS = 3


@dataclass(frozen=True, eq=False)
class Familiar(Saved):
    key, saved_fields = "foreign_detector.familiar", ("axes", "mean", "centres", "points")

    axes: np.ndarray  # (D, A), scaled so that taking out the part along them whitens a row
    mean: np.ndarray  # (D,)
    centres: np.ndarray  # (classes seen, D), about the mean, and whitened
    points: np.ndarray  # (M, D), likewise, of unit length, in half precision

    @classmethod
    def fit(cls, view: np.ndarray, labels: np.ndarray) -> "Familiar":
        rows = unit(np.asarray(view, np.float32))
        _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
        centres = class_sums(rows, labels, len(counts)) / counts[:, None].astype(np.float32)
        residuals = rows - centres[labels]
        spreads, axes = _leading_axes(residuals)
        floor = _SHRINKAGE * np.vdot(residuals, residuals) / rows.shape[1] + TINY
        axes = axes.T * np.sqrt(1 - np.sqrt(floor / (spreads**2 + floor)))
        mean = rows.mean(axis=0)
        points = unit(_whitened(rows - mean, axes)).astype(np.float16)
        return cls(axes, mean, _whitened(centres - mean, axes), points)

    @cached_property
    def _targets(self) -> np.ndarray:
        """Whitening is symmetric, so it is done once to these, and never to the new rows."""
        whitened = _whitened(np.vstack([self.centres, self.points]), self.axes)
        return np.vstack([self.axes.T, whitened]).astype(np.float32)

    def signs(self, view: np.ndarray) -> np.ndarray:
        """(N, 2): the squared distance to the nearest class, and minus the neighbours' cosine."""
        rows = unit(np.asarray(view, np.float32))
        rows -= self.mean
        ends = np.cumsum([self.axes.shape[1], len(self.centres)])
        along, with_centres, with_points = np.split(rows @ self._targets.T, ends, axis=1)
        taken_out = np.square(along) @ (2 - np.square(self.axes).sum(axis=0))
        squares = np.maximum(np.einsum("nd,nd->n", rows, rows) - taken_out, TINY)
        nearest = (np.square(self.centres).sum(axis=1) - 2 * with_centres).min(axis=1)
        count = min(_N_NEIGHBOURS, len(self.points))
        closest = np.partition(with_points, -count, axis=1)[:, -count:].mean(axis=1)
        return np.column_stack([squares + nearest, -closest / np.sqrt(squares)])


def _leading_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Singular values and right vectors, by Halko et al.'s random sketch with one power step.

    scikit-learn's takes turns between NumPy's and SciPy's BLAS, whose threads then compete.
    """
    is_wide = len(rows) < rows.shape[1]
    tall = rows.T if is_wide else rows
    start = np.random.RandomState(0).normal(size=(tall.shape[1], min(_N_AXES, *rows.shape) + 10))
    basis = np.linalg.qr(tall @ (tall.T @ (tall @ start.astype(np.float32))))[0]
    right, spreads, left = np.linalg.svd(tall.T @ basis, full_matrices=False)
    return spreads[:_N_AXES], (left @ basis.T if is_wide else right.T)[:_N_AXES]


def _whitened(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return rows - (rows @ axes) @ axes.T
