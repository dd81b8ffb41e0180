"""A classifier that was learnt on one batch, and then judges each image alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs, log_softmax, softmax
from est_cert._base.saving import Saved
from est_cert.calibration._feature_aware._neighbours import nearest
from est_cert.calibration._feature_aware._projection import Projection

_BLOCK_VALUES = 2**22
_TIE = 1e-6  # keeps a weight where all the neighbours are equally near


def bounded_logits(outputs: Outputs) -> np.ndarray:
    """The same from logits as from probabilities, and in an exported graph."""
    return np.maximum(log_softmax(outputs.logits), LOWEST_GRAPH_LOGIT).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Head(Saved):
    """A linear classifier of an image's point, and of its logits less their mean."""

    key, saved_fields = "feature_aware.head", ("say", "point_weights", "logit_weights", "offsets")

    say: float
    point_weights: np.ndarray  # (axes, K)
    logit_weights: np.ndarray  # (K,)
    offsets: np.ndarray  # (K,)

    def logits(self, points: Tensor, logits: Tensor, matmul: Callable = np.matmul) -> Tensor:
        return matmul(points, self.point_weights) + logits * self.logit_weights + self.offsets


@dataclass(frozen=True, eq=False)
class SecondOpinion(Saved):
    """What the heads make of an image, mixed with its neighbours' opinions."""

    key = "feature_aware.opinion"
    saved_fields = ("projection", "heads", "points", "opinions", "n_neighbours", "neighbours_share")

    projection: Projection
    heads: list[Head]
    points: np.ndarray  # (M, axes): a sample of the batch,
    opinions: np.ndarray  # (M, K): and what was concluded of it, in half precision
    n_neighbours: int  # the last one has no say, so that the result is continuous
    neighbours_share: float

    def proba(self, outputs: Outputs) -> np.ndarray:
        widest = max(*self.opinions.shape, *(view.shape[1] for view in outputs.features))
        result = np.empty(outputs.values.shape, np.float32)
        for rows in row_blocks(len(outputs), widest, _BLOCK_VALUES):
            result[rows] = self._of_block(outputs[rows])
        return result

    def _of_block(self, outputs: Outputs) -> np.ndarray:
        points, logits = self.projection(outputs.features), bounded_logits(outputs)
        logits -= logits.mean(axis=1, keepdims=True)
        own = sum(head.say * softmax(head.logits(points, logits)) for head in self.heads)
        indices, likeness = nearest(points @ self.points.T, self.n_neighbours)
        says = likeness - likeness.min(axis=1, keepdims=True) + _TIE
        around = np.einsum("nm,nmk->nk", says, self.opinions[indices].astype(np.float32))
        around /= around.sum(axis=1, keepdims=True)
        return (1 - self.neighbours_share) * own + self.neighbours_share * around

    def graph(self, outputs: GraphOutputs) -> Tensor:
        ops, constant, points = outputs.ops, outputs.constant, self.projection.graph(outputs)
        logits = ops.maximum(outputs.log_proba(), LOWEST_GRAPH_LOGIT)
        logits = logits - outputs.row_sum(logits) / outputs.n_classes
        own = sum(h.say * ops.softmax(h.logits(points, logits, ops.matmul)) for h in self.heads)
        likeness = ops.matmul(points, constant(self.points.T))
        last = ops.min(ops.top_k(likeness, self.n_neighbours)[0], axis=-1, keepdims=True)
        around = ops.matmul(ops.relu(likeness - last + _TIE), constant(self.opinions))
        around = around / outputs.row_sum(around)
        return (1 - self.neighbours_share) * own + self.neighbours_share * around
