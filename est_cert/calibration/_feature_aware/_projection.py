"""From features to a few axes, along which a batch's images differ most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.utils.extmath import randomized_svd

from est_cert._base.features import TINY, Views, unit
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.saving import Saved

_LONGEST = 2.0  # times the median length
_SPREAD_FLOOR = 0.3  # of the mean spread, so that a nearly dead feature isn't blown up


@dataclass(frozen=True, eq=False)
class Standardizer(Saved):
    """Takes out what a whole set of images has in common."""

    key, saved_fields = "feature_aware.standardizer", ("longest", "centre", "gain")

    longest: float  # a network's features can explode on a few strange images
    centre: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, view: np.ndarray) -> "Standardizer":
        longest = _LONGEST * float(np.median(_lengths(view)))
        view = _shortened(view, longest)
        spread = view.std(axis=0)
        return cls(longest, view.mean(axis=0), 1 / (spread + _SPREAD_FLOOR * spread.mean() + TINY))

    def __call__(self, view: np.ndarray) -> np.ndarray:
        return unit((_shortened(view, self.longest) - self.centre) * self.gain)

    def graph(self, outputs: GraphOutputs, view: Tensor) -> Tensor:
        view = view * outputs.ops.minimum(self.longest / outputs.length(view), 1.0)
        rows = (view - outputs.constant(self.centre)) * outputs.constant(self.gain)
        return rows / outputs.length(rows)


def axis_count(n_rows: int, n_classes: int) -> int:
    """64, or more for many classes, and fewer for few images."""
    return min(int(np.clip(2 * n_classes, 64, 256)), max(n_classes, n_rows // 5, 16))


def main_axes(rows: np.ndarray, n_axes: int, whitening: float = 0.5) -> np.ndarray:
    """Shape (D, at most n_axes). A ``whitening`` of 1 would give them all the same spread."""
    n_axes = min(n_axes, *rows.shape)
    _, spreads, axes = randomized_svd(rows, n_axes, n_iter=3, random_state=0)
    return axes.T * (spreads + 1e-3 * spreads[0] + TINY) ** -whitening


def _lengths(view: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nd,nd->n", view, view, dtype=np.float64) + TINY)


def _shortened(view: np.ndarray, longest: float) -> np.ndarray:
    factors = np.minimum(longest / _lengths(view), 1).astype(np.float32)
    return np.multiply(view, factors[:, None], dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Projection(Saved):
    """From all of an image's views to one point of unit length."""

    key, saved_fields = "feature_aware.projection", ("standardizers", "axes", "weights")

    standardizers: list[Standardizer]
    axes: list[np.ndarray]
    weights: np.ndarray

    @classmethod
    def fit(cls, views: Views, weights: np.ndarray, n_axes: int) -> "Projection":
        standardizers = [Standardizer.fit(view) for view in views]
        axes = [main_axes(own(view), n_axes) for own, view in zip(standardizers, views)]
        return cls(standardizers, axes, weights.astype(np.float32))

    def __call__(self, views: Views) -> np.ndarray:
        return self.of_standardized([own(view) for own, view in zip(self.standardizers, views)])

    def of_standardized(self, views: Sequence[np.ndarray]) -> np.ndarray:
        parts = zip(views, self.axes, self.weights)
        return unit(np.hstack([w * unit(np.float32(view) @ axes) for view, axes, w in parts]))

    def graph(self, outputs: GraphOutputs) -> Tensor:
        parts = []
        for view, own, axes, weight in zip(
            outputs.features, self.standardizers, self.axes, self.weights
        ):
            part = outputs.ops.matmul(own.graph(outputs, view), outputs.constant(axes))
            parts.append(part * float(weight) / outputs.length(part))
        points = outputs.ops.concatenate(parts, axis=-1)
        return points / outputs.length(points)
