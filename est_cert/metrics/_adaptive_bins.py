"""Bins that are narrow where rows are dense.

From Ding et al., "Revisiting the Evaluation of Uncertainty Estimation and Its Application to
Explore Model Complexity-Uncertainty Trade-Off".
"""

import math
from bisect import bisect_left

import numpy as np

_Z = 1.645
_MIN_ROWS_LEFT = 41
_MIN_GAP_TO_LOWEST = 0.05


def adaptive_bin_sizes(descending: np.ndarray, ends: np.ndarray | None = None) -> np.ndarray:
    """The sizes of consecutive bins over confidences that are sorted from high to low.

    ``ends`` is the running total of any weights, up to a whole number. Sizes are then in weight.
    """
    n_rows = len(descending) if ends is None else round(ends[-1])

    def at(rank: int) -> float:
        return descending[rank if ends is None else ends.searchsorted(float(rank), "right")]

    def target_size(first: int, last: int) -> float:
        """The rows that a bin needs for its accuracy to be known to within its width."""
        width = float(at(first) - at(last))
        return 0.25 * (_Z / width) ** 2 if width > 1e-100 else math.inf

    def is_full(first: int, last: int) -> bool:
        return last - first + 1 > target_size(first, last)

    clear_of_lowest = int(np.count_nonzero(descending - descending[-1] > _MIN_GAP_TO_LOWEST))
    if ends is not None and clear_of_lowest:
        clear_of_lowest = round(ends[clear_of_lowest - 1])
    allowed_ends = range(max(0, min(n_rows - _MIN_ROWS_LEFT, clear_of_lowest)))
    starts = [0]
    while True:
        # A growing bin gains rows while its target falls, so the first full one can be bisected.
        end = bisect_left(allowed_ends, True, starts[-1], key=lambda j: is_full(starts[-1], j))
        if end >= len(allowed_ends):
            break
        starts.append(end + 1)
    sizes = np.diff([*starts, n_rows])

    shortfall = target_size(starts[-1], n_rows - 1) - sizes[-1]
    if len(sizes) > 1 and 0 < shortfall < math.inf:
        gift = math.floor(shortfall * sizes[-1] / n_rows)
        # The authors' program has no such guard, and then makes bins of negative size.
        if gift < sizes[:-1].min():
            sizes[:-1] -= gift
            sizes[-1] += gift * (len(sizes) - 1)
    return sizes
