"""Images as they degrade, and the confidence in them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from est_cert._base.outputs import Outputs
from est_cert._base.pixels import check_value_range
from est_cert._base.plot_style import (
    COLOURS,
    add_legend,
    axes_or_new,
    figure_or_new,
    finish,
    series_style,
)
from est_cert.corruptions import NAMES, corrupt

if TYPE_CHECKING:
    from est_cert.calibration import SurrogateCalibration

_EDGES = np.linspace(0, 1, 21)
_PANELS_PER_ROW = 6
_NAMES_PER_ROW = 3


def confidence_under_shift(
    accuracy: Sequence[float],
    confidence: Mapping[str, Sequence[float]],
    *,
    severities: Sequence[float] | None = None,
    ax: Axes | None = None,
    title: str | None = None,
) -> Axes:
    """Accuracy, and each method's mean confidence, by severity (default 0, 1, 2, ...).

    A trustworthy method's line follows the black one.

    Parameters
    ----------
    accuracy : sequence of float
        One value for each severity.
    confidence : dict of str to sequence of float
        Each method's mean confidence at those severities.
    severities : sequence of float or None, default=None
        None means 0, 1, 2, ...
    ax, title : optional
        As in `reliability_diagram`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> confidence_under_shift([0.9, 0.6], {"Temperature": [0.9, 0.8]}).get_xlabel()
    'Severity'
    """
    levels = list(range(len(accuracy)) if severities is None else severities)
    ax = axes_or_new(ax, 6, 4)
    handles = ax.plot(levels, accuracy, color="black", linewidth=3)
    for index, values in enumerate(confidence.values()):
        handles += ax.plot(levels, values, markersize=4, linewidth=1.3, **series_style(index))
    ax.set_xticks(levels)
    finish(ax, "Severity", "Accuracy and mean confidence", title)
    add_legend(ax, handles, ["True accuracy", *confidence])
    return ax


def confidence_histograms(
    calibrator: "SurrogateCalibration", scores: ArrayLike, *, figure: Figure | None = None
) -> Figure:
    """The top probabilities of each surrogate calibration set, beside those of a test batch.

    This is figure 3 of "Uncertainty for Deep Image Classifiers on Out-of-Distribution Data".
    Dashed lines are means, and the title of the set that the batch would choose says so.

    Parameters
    ----------
    calibrator : SurrogateCalibration
        Already fitted.
    scores : array of shape (N, K), (N, 1) or (N,)
        The outputs on the test batch.
    figure : matplotlib.figure.Figure or None, default=None
        Where to draw. None makes a new one.

    Returns
    -------
    matplotlib.figure.Figure
        With a panel for each calibration set.

    Examples
    --------
    >>> from est_cert.calibration import SurrogateCalibration
    >>> shifted = {("fog", 5): [0.6, 0.4]}
    >>> surrogate = SurrogateCalibration().fit([0.9, 0.8], [1, 1], shifted=shifted)
    >>> len(confidence_histograms(surrogate, [0.7, 0.6]).axes)
    2
    """
    chosen = calibrator.adapted_to(scores).chosen_set_
    batch = 1 - Outputs.read(scores, calibrator.from_logits).doubt()
    batch_shares = np.histogram(batch, _EDGES)[0] / len(batch)
    n_sets = len(calibrator.sets_)
    n_rows, n_columns = -(-n_sets // _PANELS_PER_ROW), min(n_sets, _PANELS_PER_ROW)
    figure = figure_or_new(figure, 2.1 * n_columns + 0.5, 2.4 * n_rows + 0.4)
    axes = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).ravel()
    sets = zip(calibrator.sets_, calibrator.histograms_, calibrator.mean_confidences_)
    for ax, (key, histogram, mean) in zip(axes, sets):
        above = np.interp(1 - _EDGES, histogram.edges, np.r_[0, histogram.shares.cumsum()])
        handles = [
            ax.stairs(-np.diff(above), _EDGES, fill=True, color=COLOURS[1], alpha=0.55),
            ax.stairs(batch_shares, _EDGES, color=COLOURS[0], linewidth=1.5),
        ]
        for value, colour in ((mean, COLOURS[1]), (batch.mean(), COLOURS[0])):
            ax.axvline(value, color=colour, linestyle="--", linewidth=1)
        name = "clean" if ax is axes[0] else f"+ {key[0]} {key[1]:g}"
        finish(ax, "Top probability", title=f"{name} (chosen)" if key == chosen else name)
    for ax in axes[n_sets:]:
        ax.set_axis_off()
    axes[0].set_ylabel("Share of rows")
    add_legend(axes[-n_columns], handles, ["Calibration set", "Test batch"])
    return figure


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
    value_range, seed : optional
        As in `est_cert.corruptions.corrupt`, but the seed is 0 by default.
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
