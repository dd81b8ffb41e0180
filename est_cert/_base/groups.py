"""Rows that belong together, such as one patient's images, and bounds on a rate among them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from est_cert._base.features import TINY, class_sums

Groups = np.ndarray | None  # each row's group, numbered from 0. None makes each row its own.
Z_95 = 1.96
_ALL = slice(None)


def numbered_groups(values: ArrayLike, n_rows: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place among the distinct values, and those values."""
    import pandas as pd

    if np.shape(values) not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must have one value for each of the {n_rows} rows; got shape "
            f"{np.shape(values)}."
        )
    codes, distinct = pd.factorize(cells := np.asarray(values, object).ravel())
    if (is_missing := np.append(distinct == "", True)[codes]).any():  # NaN and None have code -1
        raise ValueError(f"{name} has no value in row {is_missing.argmax()}.")
    if len(distinct) < 2:
        raise ValueError(f"{name} holds only one value, {cells[0]!r}, but needs at least two.")
    return codes, distinct


def check_groups(groups: ArrayLike | None, n_rows: int) -> Groups:
    return None if groups is None else numbered_groups(groups, n_rows, "groups")[0]


def groups_of(rows: slice | np.ndarray, groups: Groups) -> Groups:
    return None if groups is None else groups[rows]


def sizes_of(groups: np.ndarray) -> np.ndarray:
    """The size of each row's group."""
    return np.bincount(groups)[groups]


def mean_size(groups: Groups) -> float:
    """The size of the average row's group."""
    return 1.0 if groups is None else float(sizes_of(groups).mean())


def worth_of(n_rows: int, groups: Groups) -> float:
    """How many independent rows these are worth, if each group's rows are alike."""
    return float(n_rows / mean_size(groups))


def design_effect(residuals: np.ndarray, groups: Groups, n_classes: int) -> float:
    """By what factor the groups raise the variance of these rows' mean, as in Kish's surveys.

    ``residuals`` (N, D) are about their classes' means, each of which has used up one group.
    """
    if groups is None:
        return 1.0
    distinct, groups = np.unique(groups, return_inverse=True)
    sums = class_sums(residuals, groups, len(distinct))
    between, within = (
        np.vdot(one, one) * len(one) / max(len(one) - n_classes, 1) for one in (sums, residuals)
    )
    return max(1.0, float(between / (within + TINY)))


def accuracy_reach(
    confidence: np.ndarray, group_size: float, error: float, n_fitted_rows: float = math.inf
) -> float:
    """Half of a 95% interval for these rows' accuracy, if a group's may all go wrong together.

    It allows for chance in them and in the rows of any fit, and for a further 95% ``error``.
    """
    step = min(group_size / len(confidence), 1)  # in which an accuracy moves; half is added
    variance = float(np.mean(confidence * (1 - confidence))) * (step + group_size / n_fitted_rows)
    return math.hypot(Z_95 * math.sqrt(variance), error) + step / 2


def sums_of(hits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(5, G): from each group's hits and rows, the terms whose sums `rate_bounds` takes."""
    return np.stack([hits, sizes, hits * hits, hits * sizes, sizes * sizes]).astype(np.float64)


def tally(happened: np.ndarray, groups: Groups) -> np.ndarray:
    if groups is None:
        hits, rows = happened.sum(), len(happened)
        return np.array([hits, rows, hits, hits, rows], np.float64)
    return sums_of(np.bincount(groups, happened), np.bincount(groups)).sum(axis=1)


def rate_bounds(sums: np.ndarray, miss_chance: float) -> tuple[np.ndarray, np.ndarray]:
    """The rate among rows is below the first, or above the second, with that chance each."""
    hits, rows, hits_squared, products, rows_squared = sums
    misses_squared = rows_squared - 2 * products + hits_squared
    of_misses = (rows - hits, rows, misses_squared, rows_squared - products, rows_squared)
    return 1 - _upper_bound(np.array(of_misses), miss_chance), _upper_bound(sums, miss_chance)


def highest_rate(
    happened: np.ndarray, groups: Groups, miss_chance: float, rows: slice | np.ndarray = _ALL
) -> float:
    """An upper bound for a promise about some rows, whether each row or each group weighs alike."""
    if groups is None:
        return float(_upper_bound(tally(happened[rows], None), miss_chance))
    sizes = np.maximum(np.bincount(groups), 1)
    hits, counts = (np.bincount(groups[rows], one, len(sizes)) for one in (happened[rows], None))
    both = [sums_of(hits / scale, counts / scale).sum(axis=1) for scale in (1, sizes)]
    return float(max(_upper_bound(sums, miss_chance, counts.sum()) for sums in both))


def _upper_bound(sums: np.ndarray, miss_chance: float, n_rows: int | None = None) -> np.ndarray:
    """Clopper and Pearson's exact bound, if each row is a group or equal groups are all alike.

    That bound adds one hit. As in Fay and Feuer, "Confidence Intervals for Directly Standardized
    Rates", this adds a whole group of hits, and fits a beta distribution to the groups' spread.
    """
    from scipy.special import betaincinv

    hits, rows, hits_squared, products, rows_squared = sums
    added = rows_squared / rows
    rate = (hits + added) / (rows + added)
    spread = hits_squared - 2 * rate * products + rate**2 * rows_squared + (added * (1 - rate)) ** 2
    worth = rate * (1 - rate) * (rows + added) ** 2 / np.maximum(spread, 1e-12)
    worth = np.minimum(worth, (n_rows or rows) + 1)  # never more than independent rows
    return np.where(hits < rows, betaincinv(rate * worth, (1 - rate) * worth, 1 - miss_chance), 1.0)
