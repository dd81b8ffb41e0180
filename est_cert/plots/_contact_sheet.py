"""One image under every corruption."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from est_cert._base.pixels import check_value_range
from est_cert._base.plot_style import figure_or_new
from est_cert.corruptions import NAMES, corrupt

_NAMES_PER_ROW = 3


def contact_sheet(
    image: ArrayLike,
    *,
    names: Sequence[str] = NAMES,
    severities: Sequence[float] = (0, 1, 3, 5),
    value_range: Sequence[float] | None = None,
    seed: int = 0,
    figure: Figure | None = None,
) -> Figure:
    """A strip for each corruption, with ``image`` at each severity from left to right.

    Parameters
    ----------
    image : array of shape (H, W), (H, W, 1) or (H, W, 3)
        At least 8 px on each side.
    names : sequence of str
        Corruptions; by default all of `est_cert.corruptions.NAMES`.
    severities : sequence of float, default=(0, 1, 3, 5)
        Each from 0 to 5.
    value_range : (black, white) or None, default=None
        Needed unless the pixels are uint8.
    seed : int, default=0
        For the random corruptions.
    figure : matplotlib.figure.Figure or None, default=None
        Where to draw. None makes a new one.

    Returns
    -------
    matplotlib.figure.Figure
        The figure drawn on.

    Examples
    --------
    >>> contact_sheet(np.zeros((8, 8), np.uint8), names=["fog"]).savefig("fog.png")
    """
    batch = np.asarray(image)[None]
    low, high = check_value_range(batch, value_range)
    strips = [
        np.hstack(
            [corrupt(batch, name, s, value_range=(low, high), seed=seed)[0] for s in severities]
        )
        for name in names
    ]
    n_rows, n_columns = -(-len(names) // _NAMES_PER_ROW), min(len(names), _NAMES_PER_ROW)
    height, width = strips[0].shape[:2]
    figure = figure_or_new(figure, 4.2 * n_columns, (4.2 * height / width + 0.3) * n_rows + 0.3)
    axes = figure.subplots(n_rows, n_columns, squeeze=False).ravel()
    for ax in axes:
        ax.set_axis_off()
    for ax, name, strip in zip(axes, names, strips):
        unit = np.clip((strip.squeeze().astype(float) - low) / (high - low), 0, 1)
        ax.imshow(unit, cmap="gray", vmin=0, vmax=1)
        ax.set_title(name, fontsize="medium")
    figure.suptitle(f"Severities {', '.join(f'{s:g}' for s in severities)}", fontsize="medium")
    return figure
