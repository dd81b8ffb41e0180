"""A classifier that was learnt on one batch, and then judges each image alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.graph_outputs import GraphOutputs, Tensor
from est_cert._base.outputs import LOWEST_GRAPH_LOGIT, Outputs, log_softmax, softmax
from est_cert._base.saving import Saved
from est_cert.calibration._feature_aware._geometry import BLOCK_VALUES, nearest
from est_cert.calibration._feature_aware._projection import Projection

_TIE = 1e-6  # keeps a weight where all the neighbours are equally near
_SAME, _SAME_POWER = 1.001, 64.0  # how sharply an image is told from its neighbours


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
    """What the heads make of an image, mixed with its neighbours' opinions.

    An image of the batch gets what was concluded of it. A later one is left to temperature scaling
    as far as the batch lacked answers of its class: the batch may have been of other classes.
    """

    key = "feature_aware.opinion"

    projection: Projection
    heads: list[Head]
    points: np.ndarray  # (M, axes): a sample of the batch,
    opinions: np.ndarray  # (M, K): and what was concluded of it, in half precision
    n_neighbours: int  # the last one has no say, so that the result is continuous
    neighbours_share: float
    covered: np.ndarray | None  # (K,), from 0 to 1. None in format 2, which treats all images alike

    def proba(self, outputs: Outputs, plain: np.ndarray) -> np.ndarray:
        widest = max(*self.opinions.shape, *(view.shape[1] for view in outputs.features))
        blocks = row_blocks(len(outputs), widest, BLOCK_VALUES)
        return np.concatenate([self._of_block(outputs[rows], plain[rows]) for rows in blocks])

    def _of_block(self, outputs: Outputs, plain: np.ndarray) -> np.ndarray:
        points, logits = self.projection(outputs.features), bounded_logits(outputs)
        logits -= logits.mean(axis=1, keepdims=True)
        own = sum(head.say * softmax(head.logits(points, logits)) for head in self.heads)
        indices, likeness = nearest(points @ self.points.T, self.n_neighbours)
        says = self._says(likeness - likeness.min(axis=1, keepdims=True) + _TIE, likeness)
        around = np.einsum("nm,nmk->nk", says, self.opinions[indices].astype(np.float32))
        around /= around.sum(axis=1, keepdims=True)
        closest = np.clip(likeness.max(axis=1, keepdims=True), 0, 1)
        return self._mixed(own, around, plain, closest, lambda row: row[outputs.top, None])

    def graph(self, outputs: GraphOutputs, plain: Tensor) -> Tensor:
        ops, constant, points = outputs.ops, outputs.constant, self.projection.graph(outputs)
        logits = ops.maximum(outputs.log_proba(), LOWEST_GRAPH_LOGIT)
        logits = logits - outputs.row_sum(logits) / outputs.n_classes
        own = sum(h.say * ops.softmax(h.logits(points, logits, ops.matmul)) for h in self.heads)
        likeness = ops.matmul(points, constant(self.points.T))
        best = ops.top_k(likeness, self.n_neighbours)[0]
        says = self._says(ops.relu(likeness - ops.min(best, -1, keepdims=True) + _TIE), likeness)
        around = ops.matmul(says, constant(self.opinions))
        closest = ops.clip(ops.max(best, -1, keepdims=True), 0.0, 1.0)
        return self._mixed(
            own,
            around / outputs.row_sum(around),
            plain,
            closest,
            lambda row: outputs.row_sum(outputs.is_top * row),
        )

    def _says(self, leads: Tensor, likeness: Tensor) -> Tensor:
        return leads if self.covered is None else leads / (_SAME - likeness)

    def _mixed(
        self, own: Tensor, around: Tensor, plain: Tensor, closest: Tensor, of_top: Callable
    ) -> Tensor:
        later = own + self.neighbours_share * (around - own)
        if self.covered is None:
            return later
        later = of_top(self.covered) * (later - plain) + plain
        return closest**_SAME_POWER * (around - later) + later
