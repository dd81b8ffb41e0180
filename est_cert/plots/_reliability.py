"""Reliability diagrams."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from est_cert._base.plot_style import add_legend, axes_or_new, finish, series_style
from est_cert.metrics import ReliabilityCurve

_ERROR_NAMES = {"adaptive": "AECE"}


def reliability_diagram(
    curves: ReliabilityCurve | Mapping[str, ReliabilityCurve],
    *,
    ax: Axes | None = None,
    title: str | None = None,
) -> Axes:
    """Each bin's accuracy, with its 95% interval, against its confidence; and its count below.

    Points under the diagonal are overconfident. An empty bin is left blank.

    Parameters
    ----------
    curves : ReliabilityCurve or dict
        The result of `est_cert.metrics.reliability_curve`, or several by name.
    ax : matplotlib.axes.Axes or None, default=None
        Where to draw. None makes a new figure.
    title : str or None, default=None
        Shown above the plot.

    Returns
    -------
    matplotlib.axes.Axes
        The main axes. The counts are an inset of them.

    Examples
    --------
    >>> from est_cert.metrics import reliability_curve
    >>> reliability_diagram(reliability_curve([0, 1, 1], [0.2, 0.4, 0.9])).get_ylabel()
    'Accuracy'
    """
    named = curves if isinstance(curves, Mapping) else {"Model": curves}
    ax = axes_or_new(ax, 4.8, 5.6)
    counts_ax = ax.inset_axes((0, -0.27, 1, 0.22), sharex=ax)
    ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", linewidth=1)
    handles, labels = [], []
    for index, (name, curve) in enumerate(named.items()):
        style = series_style(index)
        handles += ax.plot(curve.confidence, curve.accuracy, markersize=4, linewidth=1.2, **style)
        ax.vlines(curve.confidence, *curve.accuracy_interval, color=style["color"], alpha=0.35)
        counts = np.where(curve.counts > 0, curve.counts, np.nan)
        counts_ax.stairs(counts, curve.edges, baseline=0.5, color=style["color"])
        error_name = _ERROR_NAMES.get(curve.strategy, "ECE")
        labels.append(f"{name} ({error_name} {curve.expected_error:.3f})")
    ax.set(xlim=(0, 1.01), ylim=(-0.01, 1.01))
    ax.tick_params(labelbottom=False)
    counts_ax.set_yscale("log")
    counts_ax.minorticks_off()
    counts_ax.set_ylim(bottom=0.5)
    finish(ax, ylabel="Accuracy", title=title)
    finish(counts_ax, "Confidence", "Rows")
    add_legend(ax, handles, labels, "upper left")
    return ax
