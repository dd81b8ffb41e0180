"""Knowing again the images that the user labelled, so that each gets its own label."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import Outputs
from est_cert._base.saving import Saved

_N_AXES = 16
# Of the batch's spread: far above what another batch size or runtime changes by rounding.
_SAME_IMAGE = 0.003


@dataclass(frozen=True, eq=False)
class KnownRows(Saved):
    """Rows are known by their features, so a result still depends on its own row alone."""

    key = "known_rows"

    marks: np.ndarray  # (M, 16): the network's features of each, along random axes
    labels: np.ndarray  # (M,)
    reach: float

    @classmethod
    def of(cls, outputs: Outputs, labels: np.ndarray) -> "KnownRows":
        """``labels`` is -1 for the rows that have none."""
        marks = _marks(outputs)
        spread = np.median(np.linalg.norm(marks - np.median(marks, axis=0), axis=1))
        return cls(marks[labels >= 0], labels[labels >= 0], float(_SAME_IMAGE * spread))

    def beliefs(self, outputs: Outputs, others: np.ndarray) -> np.ndarray:
        """(N, K): certainty for a known row, and its row of ``others`` for any other."""
        votes = (cdist(_marks(outputs), self.marks) <= self.reach) @ self._one_hot(others.shape[1])
        counts = votes.sum(axis=1, keepdims=True)  # copies of an image may have different labels
        return np.where(counts > 0, votes / np.maximum(counts, 1), others)

    def graph(self, outputs: GraphOutputs, others: Tensor) -> Tensor:
        """As `beliefs`, in stock ops."""
        ops, view = outputs.ops, outputs.features[0]
        marks = ops.matmul(view, outputs.constant(_axes(view.shape[1])))
        gaps = ops.expand_dims(marks, 1) - outputs.constant(self.marks[None])
        is_same = ops.cast(ops.sum(gaps * gaps, axis=-1) <= self.reach**2, "float32")
        votes = ops.matmul(is_same, outputs.constant(self._one_hot(outputs.n_classes)))
        counts = ops.sum(votes, axis=-1, keepdims=True)
        return votes / ops.maximum(counts, 1.0) + ops.relu(1 - counts) * others

    def _one_hot(self, n_classes: int) -> np.ndarray:
        return (self.labels[:, None] == np.arange(n_classes)).astype(np.float64)


def _marks(outputs: Outputs) -> np.ndarray:
    return outputs.features[0] @ _axes(outputs.features[0].shape[1])


def _axes(width: int) -> np.ndarray:
    """They are not saved: NumPy promises that RandomState's numbers never change."""
    return np.random.RandomState(0).normal(size=(width, _N_AXES)).astype(np.float32)
