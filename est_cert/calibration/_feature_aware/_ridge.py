"""Ridge regression that judges each row by a fit on the others."""

import numpy as np


class Ridge:
    """For rows of unit length, with a penalty of 1. One inverse serves any number of targets."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray | None = None) -> None:
        weighted = rows if weights is None else rows * weights[:, None]
        gram = (weighted.T @ rows).astype(np.float64) + np.eye(rows.shape[1])
        self.rows, self._solver = rows, np.linalg.inv(gram).astype(np.float32) @ weighted.T
        self._own_say = np.einsum("nd,dn->n", rows, self._solver)[:, None]

    def coefficients(self, targets: np.ndarray) -> np.ndarray:
        return self._solver @ targets

    def left_out(self, targets: np.ndarray) -> np.ndarray:
        fitted = self.rows @ self.coefficients(targets)
        return (fitted - self._own_say * targets) / (1 - self._own_say)


def one_hot(labels: np.ndarray, n_classes: int) -> np.ndarray:
    return (labels[:, None] == np.arange(n_classes)).astype(np.float32)


def centred(targets: np.ndarray) -> np.ndarray:
    return targets - targets.mean(axis=0)
