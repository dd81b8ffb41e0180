"""Whether acting on a binary model does more good than harm."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from est_cert._base.arguments import check_fraction
from est_cert._base.events import against_the_rest
from est_cert._base.plot_style import COLOURS, add_legend, axes_or_new, finish

_STEPS = np.arange(1, 200) / 200
_MOST_PREVALENCES = 20  # for a rare class, all that matters happens at low thresholds


def decision_curve_plot(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    prevalence: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The net benefit of flagging class 1 from each threshold t, beside flagging all or none.

    That is (true alarms - false alarms * t / (1 - t)) / N, from Vickers and Elkin, "Decision Curve
    Analysis". The model helps where its curve is the highest.

    Parameters
    ----------
    y_true, y_proba : arrays of N rows
        As in `est_cert.metrics.operating_point`.
    prevalence : float, optional
        Weighs the rows to this share of class 1. The probabilities are taken as they are, so pass
        those of `Calibrator.for_class_mix`.
    ax : matplotlib.axes.Axes, optional
        Where to draw. None makes a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> decision_curve_plot([0, 1, 1], [0.2, 0.4, 0.9]).get_ylabel()
    'Net benefit'
    """
    is_positive, scores, _ = against_the_rest(y_true, y_proba, 1)
    share = is_positive.mean() if prevalence is None else check_fraction("prevalence", prevalence)
    highest = min(1.0, _MOST_PREVALENCES * float(share))
    thresholds = highest * _STEPS
    found, false = (
        1 - np.searchsorted(np.sort(scores[rows]), thresholds) / rows.sum()
        for rows in (is_positive, ~is_positive)
    )
    harm, ax = (1 - share) * thresholds / (1 - thresholds), axes_or_new(ax)
    handles = ax.plot(thresholds, share * found - harm * false, color=COLOURS[0], zorder=3)
    handles += ax.plot(thresholds, share - harm, color=COLOURS[1], linestyle="--", linewidth=1)
    handles += ax.plot([0, 1], [0, 0], color="0.4", linestyle=":", linewidth=1.2)
    ax.set(xlim=(0, highest), ylim=(-0.15 * share, 1.05 * share))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    finish(ax, "Threshold probability", "Net benefit")
    add_legend(ax, handles, ["Model", "Flag all", "Flag none"])
    return ax
