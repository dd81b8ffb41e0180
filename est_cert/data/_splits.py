"""Splits that keep each group's rows together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_count
from est_cert._base.groups import numbered_groups


def split_groups(
    groups: ArrayLike, sizes: Sequence[int], *, y: ArrayLike | None = None, seed: int = 0
) -> list[np.ndarray]:
    """Split rows at random, so that no patient or other group is in two parts.

    Parameters
    ----------
    groups : array of shape (N,)
    sizes : list of int
        The rows wanted in each part. It gets the nearest that whole groups allow, and at least one
        group. Rows beyond their sum are left out.
    y : array of shape (N,), optional
        Classes to spread evenly over the parts. A group counts under its rarest one.
    seed : int, default=0

    Returns
    -------
    list of arrays
        Each part's row numbers, shuffled.

    Examples
    --------
    >>> [sorted(rows.tolist()) for rows in split_groups(["ann", "bo", "ann", "bo"], [2, 2])]
    [[0, 2], [1, 3]]
    """
    codes, names = numbered_groups(groups, n_rows := len(np.asarray(groups)), "groups")
    ends = np.cumsum([check_count("Each size", size) for size in sizes])
    if ends[-1] > n_rows or len(ends) > len(names):
        raise ValueError(
            f"{n_rows:,} rows in {len(names):,} groups are too few for parts of {list(sizes)} rows."
        )
    if y is not None and np.shape(y) != (n_rows,):
        raise ValueError(f"y must have one class for each of the {n_rows} rows; got {np.shape(y)}.")
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    classes = np.zeros(n_rows, int) if y is None else np.unique(y, return_inverse=True)[1]
    rarity = np.bincount(classes).argsort().argsort()[classes]
    kinds = pd.Series(rarity).groupby(codes).min().sample(frac=1, random_state=rng)
    # Each kind is spread evenly from 0 to 1, so that every stretch has its share.
    places = (kinds.groupby(kinds).cumcount() + rng.random(len(kinds))) / kinds.map(
        kinds.value_counts()
    )
    order = places.sort_values().index.to_numpy()
    counts, steps = np.bincount(codes)[order], np.arange(1, len(ends) + 1)
    cuts = np.searchsorted(counts.cumsum() - counts / 2, ends, "right")
    cuts = steps + np.maximum.accumulate(np.clip(cuts - steps, 0, len(names) - len(ends)))
    rows = rng.permutation(n_rows)
    parts = np.searchsorted(cuts, order.argsort()[codes[rows]], "right")
    return [rows[parts == part] for part in range(len(ends))]
