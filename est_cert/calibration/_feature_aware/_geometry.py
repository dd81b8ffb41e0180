"""Small sums on points of unit length: neighbours, and ridge regression."""

import numpy as np
from scipy.sparse import csr_array, diags_array

from est_cert._base.blocks import row_blocks

BATCH_ROWS = 4096  # the most of a batch that are learnt from, which bounds the time and the memory
BLOCK_VALUES = 2**22
_SPREADING_STEPS = 5


def nearest(likeness: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's ``count`` largest entries, and those entries, in no order."""
    indices = np.argpartition(likeness, -count, axis=1)[:, -count:].copy()
    return indices, np.take_along_axis(likeness, indices, axis=1)


def neighbour_graph(points: np.ndarray, count: int) -> csr_array:
    """Each row sums to 1."""
    n_rows, found, count = len(points), [], min(count, len(points))
    for rows in row_blocks(n_rows, n_rows, BLOCK_VALUES):
        likeness = points[rows] @ points.T
        np.fill_diagonal(likeness[:, rows], -np.inf)
        found.append(nearest(likeness, count))
    indices, likeness = (np.concatenate(part).ravel() for part in zip(*found))
    starts = count * np.arange(n_rows + 1)
    graph = csr_array((np.maximum(likeness, 1e-3) ** 2, indices, starts), (n_rows, n_rows))
    graph = graph + graph.T
    return csr_array(diags_array(1 / graph.sum(axis=1)) @ graph)


def shared(own: np.ndarray, graph: csr_array, share: float, labels: np.ndarray) -> np.ndarray:
    """Opinions once neighbours have had ``share`` of the say. ``labels`` is -1 where there is none.

    From Zhou et al., "Learning with Local and Global Consistency".
    """
    own[labels >= 0] = one_hot(labels[labels >= 0], own.shape[1])
    opinions, kept, passed_on = own, (1 - share) * own, share * graph
    for _ in range(_SPREADING_STEPS):
        opinions = passed_on @ opinions
        opinions += kept
    return opinions


class Ridge:
    """With a penalty of 1. One inverse serves any number of targets.

    Further rows X, whose targets Y never change, can be given by their sums: X'X and X'Y.
    """

    def __init__(
        self,
        rows: np.ndarray,
        weights: np.ndarray | None = None,
        fixed_gram: np.ndarray | float = 0.0,
        fixed_sums: np.ndarray | None = None,
    ) -> None:
        weighted = rows if weights is None else rows * weights[:, None]
        gram = (weighted.T @ rows).astype(np.float64) + fixed_gram + np.eye(rows.shape[1])
        inverse = np.linalg.inv(gram).astype(np.float32)
        self.rows, self._solver = rows, inverse @ weighted.T
        self._fixed = 0.0 if fixed_sums is None else inverse @ fixed_sums
        self._own_say = np.einsum("nd,dn->n", rows, self._solver)[:, None]

    def coefficients(self, targets: np.ndarray) -> np.ndarray:
        return self._solver @ targets + self._fixed

    def left_out(self, targets: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Each row's value in a fit on the others."""
        fitted = self.rows[rows] @ self.coefficients(targets)
        fitted -= self._own_say[rows] * targets[rows]
        fitted /= 1 - self._own_say[rows]
        return fitted


def one_hot(labels: np.ndarray, n_classes: int) -> np.ndarray:
    return (labels[:, None] == np.arange(n_classes)).astype(np.float32)


def centred(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(axis=0)


def level(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(axis=-1, keepdims=True)
