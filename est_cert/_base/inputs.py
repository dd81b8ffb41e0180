"""Checks of labels, probabilities and logits. Each error names the cause and the first bad row.

Probabilities may have been rounded or quantised, and a 0 then means "under half a step".
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.blocks import map_blocks, row_blocks

# float64 gets float32's allowance: it usually holds the outputs of a float32 network.
_ROUNDING = {"float16": 4e-3, "bfloat16": 2e-2}
_SINGLE_ROUNDING = 1e-4
_MAX_TOTAL_WEIGHT = 1e15  # float64 still counts that in whole rows
_MULTI_LABEL_ADVICE = (
    "If these belong to several sigmoids (a multi-label head), treat each label alone: see "
    "PerLabel and summarize_labels."
)
SUM_TOLERANCE = 4e-3  # what storing a softmax in float16, or to three digits, does to its sum
_HALF_PRECISION_TOLERANCE = 2e-2  # and computing it in float16 or bfloat16
_COARSE_STEPS = (1e-2, 1 / 255, 1 / 256, 1e-3, 1e-4)  # decimals, and 8-bit outputs
COARSEST_STEP = 0.0125  # whole percentages, also in a row that was made to sum to 1 again


def as_numbers(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a PyTorch tensor
        values = values.detach().cpu()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a regular array; its rows differ in length.") from error
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ValueError(f"{name} must hold numbers; got dtype {array.dtype}.")
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array with one row for each example; got {values!r}.")
    if array.size == 0:
        raise ValueError(f"{name} has no rows; got shape {array.shape}.")
    return array


def _as_scores(values: ArrayLike, name: str) -> np.ndarray:
    """Shape (N, K), or (N,) for one column."""
    array = as_numbers(values, name)
    if array.ndim > 2:
        raise ValueError(f"{name} must have shape (N, K), (N, 1) or (N,); got {array.shape}.")
    return array[:, 0] if array.shape[1:] == (1,) else array


def _as_float(array: np.ndarray) -> np.ndarray:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)


def _first_row(bad: np.ndarray) -> int:
    return int(bad.reshape(len(bad), -1).any(axis=1).argmax())


def _require_finite(array: np.ndarray, name: str) -> None:
    bad = ~np.isfinite(array)
    if bad.any():
        row = _first_row(bad)
        what = "NaN" if np.isnan(array[row]).any() else "an infinite value"
        raise ValueError(f"{name} holds {what}, first in row {row}.")


def check_logits(values: ArrayLike, name: str) -> np.ndarray:
    logits = _as_float(_as_scores(values, name))
    blocks = row_blocks(len(logits), logits[0].size)
    if not all(map_blocks(lambda rows: np.isfinite(logits[rows]).all(), blocks)):
        _require_finite(logits, name)
    return logits


def check_probabilities(values: ArrayLike, name: str, *, logits_advice: str = "") -> np.ndarray:
    """Return float32 or float64 probabilities. Rounded ones stay as they were written."""
    given = _as_scores(values, name)
    proba = _within_0_and_1(given, name, logits_advice or "If these are logits, apply a softmax.")
    if proba.ndim == 1:
        return proba
    blocks = map_blocks(lambda rows: sums_to_one(proba[rows]), row_blocks(*proba.shape))
    if not (are_fine := np.concatenate(blocks)).all():
        row = are_fine.argmin()
        raise ValueError(
            f"Each row of {name} must sum to 1, but row {row} sums to {proba[row].sum():.6g}. "
            + _MULTI_LABEL_ADVICE  # logits would hardly all lie from 0 to 1
        )
    return proba / proba.sum(axis=1, keepdims=True) if given.dtype.name in _ROUNDING else proba


def _within_0_and_1(given: np.ndarray, name: str, advice: str) -> np.ndarray:
    """Copied only if a value is a rounding error outside."""
    proba, tolerance = _as_float(given), _ROUNDING.get(given.dtype.name, _SINGLE_ROUNDING)
    blocks = row_blocks(len(proba), proba[0].size)
    excess = np.max(map_blocks(lambda rows: (-proba[rows].min(), proba[rows].max() - 1), blocks))
    if excess <= tolerance:
        return np.clip(proba, 0, 1) if excess > 0 else proba
    _require_finite(proba, name)
    outside = (proba < -tolerance) | (proba > 1 + tolerance)
    if proba.ndim == 2 and proba.min() >= 0 and sums_to_one(proba / 100).all():
        advice = "They look like percentages: divide them by 100."
    raise ValueError(
        f"{name} must hold probabilities from 0 to 1, but row {_first_row(outside)} holds "
        f"{proba[outside][0]:.6g}. {advice}"
    )


def as_label_columns(values: ArrayLike, name: str) -> np.ndarray:
    array = as_numbers(values, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must have a column for each label; got shape {array.shape}.")
    return array


def check_sigmoids(values: ArrayLike, name: str, *, logits_advice: str = "") -> np.ndarray:
    """(N, L) probabilities of labels that don't exclude each other."""
    advice = logits_advice or "If these are logits, apply a sigmoid."
    return _within_0_and_1(as_label_columns(values, name), name, advice)


def check_label_columns(values: ArrayLike, scores_shape: tuple[int, ...], name: str) -> np.ndarray:
    """(N, L) zeros and ones: whether each label applies to each row."""
    labels = as_numbers(values, name)
    if labels.shape != scores_shape:
        raise ValueError(
            f"A head of several sigmoids is multi-label, so {name} must hold a 0 or 1 for each row "
            f"and label, in shape {scores_shape}; got {labels.shape}."
            + " If each image has one class, give those one-hot."
            * (labels.ndim == 1)
        )
    if (bad := (labels != 0) & (labels != 1)).any():
        raise ValueError(
            f"{name} must hold only 0 and 1, but row {_first_row(bad)} holds {labels[bad][0]}."
        )
    return labels.astype(np.intp)


def check_weights(values: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """How many rows each row counts as.

    Weights that average under 1, such as shares, are scaled up: bins and penalties depend on the
    number of rows, and would otherwise take a large set for a handful.
    """
    if values is None:
        return None
    weights = _as_scores(values, "sample_weight").astype(np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have one value for each of the {n_rows} rows; "
            f"got shape {weights.shape}."
        )
    _require_finite(weights, "sample_weight")
    if (negative := weights < 0).any():
        raise ValueError(f"sample_weight is negative in row {_first_row(negative)}.")
    if not 0 < (total := weights.sum()) <= _MAX_TOTAL_WEIGHT:
        raise ValueError(
            f"sample_weight must sum to more than 0 and at most {_MAX_TOTAL_WEIGHT:g}; "
            f"got {total:g}."
        )
    return weights / min(1.0, total / np.count_nonzero(weights))


def check_labels(values: ArrayLike, scores_shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return class indices of shape (N,), from indices, booleans or one-hot rows."""
    labels = _as_scores(values, name)
    n_rows, n_classes = scores_shape[0], max((2, *scores_shape[1:]))
    if len(labels) != n_rows:
        raise ValueError(
            f"{name} and the predictions differ in length: {len(labels)} and {n_rows} rows."
        )
    if labels.dtype.kind not in "biu":
        labels = _as_float(labels)
        _require_finite(labels, name)
    if labels.ndim == 2:
        return _from_one_hot(labels, n_classes, name)
    if labels.dtype.kind == "f" and (fractional := labels % 1 != 0).any():
        row = _first_row(fractional)
        raise ValueError(
            f"{name} must hold whole class numbers, but row {row} holds {labels[row]:.6g}. "
            "Are the labels and the predictions swapped?"
        )
    lowest, highest = int(labels.min()), int(labels.max())
    if lowest < 0 or highest >= n_classes:
        row = _first_row((labels < 0) | (labels >= n_classes))
        from_one = lowest >= 1 and highest == n_classes
        raise ValueError(
            f"{name} must hold labels from 0 to {n_classes - 1} for {n_classes} classes, but row "
            f"{row} holds {int(labels[row])}."
            + (" If they are numbered from 1, subtract 1." if from_one else "")
            + (" If -1 means not labelled, leave those rows out." if lowest == -1 else "")
        )
    return labels.astype(np.intp, copy=False)


def _from_one_hot(labels: np.ndarray, n_classes: int, name: str) -> np.ndarray:
    if labels.shape[1] != n_classes:
        raise ValueError(
            f"{name} has {labels.shape[1]} one-hot columns, but there are {n_classes} classes."
        )
    bad = (np.count_nonzero(labels, axis=1) != 1) | (labels.max(axis=1) != 1)
    if bad.any():
        raise ValueError(
            f"{name} has several columns, so it must be one-hot, but row {_first_row(bad)} is not. "
            f"Are the labels and the predictions swapped? {_MULTI_LABEL_ADVICE}"
        )
    return labels.argmax(axis=1)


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
