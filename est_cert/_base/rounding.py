"""Probabilities that were rounded or quantised, in which a 0 means "under half a step"."""

import numpy as np

SUM_TOLERANCE = 4e-3  # what storing a softmax in float16, or to three digits, does to its sum
_HALF_PRECISION_TOLERANCE = 2e-2  # and computing it in float16 or bfloat16
_COARSE_STEPS = (1e-2, 1 / 255, 1 / 256, 1e-3, 1e-4)  # decimals, and 8-bit outputs
COARSEST_STEP = 0.0125  # whole percentages, also in a row that was made to sum to 1 again


def sums_to_one(rows: np.ndarray) -> np.ndarray:
    """For each row of shape (K,), whether it does, or whether its rounding explains the rest."""
    excess = np.einsum("nk->n", rows, dtype=np.float64) - 1
    explained = np.abs(excess) <= SUM_TOLERANCE
    if explained.all():
        return explained
    is_half_precision = ~(rows.astype(np.float32).view(np.uint32) & 0x1FFF).any(axis=1)
    explained |= is_half_precision & (np.abs(excess) <= _HALF_PRECISION_TOLERANCE)
    for step in _COARSE_STEPS:
        left = rows[~explained] / step
        is_on_grid = (np.abs(left - left.round()) < 2e-3).all(axis=1)
        # Any entry may have been rounded down, but a 0 was not rounded up.
        n_rounded = np.where(excess[~explained] > 0, np.count_nonzero(left, axis=1), rows.shape[1])
        is_near = np.abs(excess[~explained]) <= n_rounded * step / 2 + SUM_TOLERANCE
        explained[~explained] = is_on_grid & is_near
    return explained


def smallest_positive(proba: np.ndarray) -> float:
    """The step of the rounding, if there are zeros. This also holds for floats that underflow."""
    return float(proba.min(where=proba > 0, initial=1))


def half_step(proba: np.ndarray) -> float:
    """The most that a 0 among these can stand for. 0 if nothing shows that they were rounded."""
    step = smallest_positive(proba)
    return step / 2 if step <= COARSEST_STEP else 0.0
