"""Nearest neighbours."""

import numpy as np


def nearest(likeness: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's ``count`` largest entries, and those entries, in no order."""
    indices = np.argpartition(likeness, -count, axis=1)[:, -count:]
    return indices, np.take_along_axis(likeness, indices, axis=1)
