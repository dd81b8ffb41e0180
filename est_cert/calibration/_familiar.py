"""The features of ordinary images, and how far a new image is from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.utils.extmath import randomized_svd

from est_cert._base.features import TINY, class_sums, unit
from est_cert._base.saving import Saved
from est_cert.calibration._neighbours import nearest

_N_AXES = 64  # along which the classes vary most, and distances count less
_SHRINKAGE = 1.0  # the mean variance is added to each axis's
_N_NEIGHBOURS = 3


@dataclass(frozen=True, eq=False)
class Familiar(Saved):
    key, saved_fields = "foreign_detector.familiar", ("axes", "mean", "centres", "points")

    axes: np.ndarray  # (D, A), scaled so that taking out the part along them whitens a row
    mean: np.ndarray  # (D,), whitened, as the next two are
    centres: np.ndarray  # (classes seen, D), about the mean
    points: np.ndarray  # (M, D), about the mean, of unit length, in half precision

    @classmethod
    def fit(cls, view: np.ndarray, labels: np.ndarray) -> "Familiar":
        rows = unit(view.astype(np.float32))
        _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
        centres = class_sums(rows, labels, len(counts)) / counts[:, None].astype(np.float32)
        residuals = rows - centres[labels]
        n_axes = min(_N_AXES, *rows.shape)
        _, spreads, axes = randomized_svd(residuals, n_axes, n_iter=1, random_state=0)
        floor = _SHRINKAGE * np.square(residuals).sum() / rows.shape[1] + TINY
        axes = axes.T * np.sqrt(1 - np.sqrt(floor / (spreads**2 + floor)))
        rows, centres = _whitened(rows, axes), _whitened(centres, axes)
        mean = rows.mean(axis=0)
        return cls(axes, mean, centres - mean, unit(rows - mean).astype(np.float16))

    @cached_property
    def _points(self) -> np.ndarray:
        return self.points.astype(np.float32)

    def signs(self, view: np.ndarray) -> np.ndarray:
        """(N, 2): the squared distance to the nearest class, and minus the neighbours' cosine."""
        rows = _whitened(unit(view.astype(np.float32)), self.axes) - self.mean
        squares = np.square(self.centres).sum(axis=1) - 2 * rows @ self.centres.T
        distances = squares.min(axis=1) + np.einsum("nd,nd->n", rows, rows)
        count = min(_N_NEIGHBOURS, len(self.points))
        cosines = nearest(unit(rows) @ self._points.T, count)[1].mean(axis=1)
        return np.column_stack([distances, -cosines])


def _whitened(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return rows - (rows @ axes) @ axes.T
