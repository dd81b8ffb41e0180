"""Which images are near copies of each other, going by their features."""

import numpy as np
from scipy.stats import chi2

from est_cert._base.blocks import row_blocks
from est_cert._base.features import TINY, class_sums, unit

_SAME_SCENE = 0.25  # of the mean squared distance between two images of one class
_ROUNDING = 1e-8  # the same, between exact copies
_STRANGERS = 0.1  # that may pass for an image's copies
_SKETCH_WIDTH = 128  # random axes, which keep distances well enough to find near copies


def scenes_of(
    view: np.ndarray, labels: np.ndarray, n_directions: float | None = None
) -> np.ndarray:
    """(N,): a number from 0 for each image, which near copies share, as a video's frames are.

    Where images vary in few directions, strangers lie close by chance, so copies must be closer.
    """
    sketch = np.random.default_rng(0).standard_normal((view.shape[1], _SKETCH_WIDTH), np.float32)
    rows = (unit(np.asarray(view, np.float32)) @ sketch).astype(np.float64)
    counts = np.bincount(labels)
    residuals = rows - class_sums(rows, labels, len(counts))[labels] / counts[labels, None]
    nearness = _SAME_SCENE
    if n_directions is not None:
        by_chance = chi2.ppf(_STRANGERS / counts.max(), n_directions) / n_directions
        nearness = min(nearness, max(by_chance, _ROUNDING))
    reach = nearness * 2 * np.vdot(residuals, residuals) / len(rows) + TINY
    squares, firsts = np.einsum("nd,nd->n", rows, rows), np.full(len(rows), -1)
    for block in row_blocks(len(rows), len(rows)):
        is_near = squares[block, None] + squares - 2 * rows[block] @ rows.T <= reach
        for row, near in enumerate(is_near, block.start):
            if firsts[row] < 0:
                firsts[near & (firsts < 0)] = row
    return np.unique(firsts, return_inverse=True)[1]
