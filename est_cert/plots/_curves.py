"""The curves that `est_cert.metrics` computes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from est_cert._base.plot_style import (
    add_legend,
    axes_or_new,
    finish,
    inches_from_bottom,
    series_style,
)
from est_cert.metrics import ReliabilityCurve, RiskCoverageCurve

_ERROR_NAMES = {"adaptive": "AECE", "smooth": "smooth ECE"}
_MIN_SUPPORT = 10  # the accuracy of fewer rows is mostly chance
_COUNTS_BOTTOM, _COUNTS_HEIGHT = -0.85, 0.7  # inches
_MIN_COVERAGE = 0.02  # below it, a single error swings the curve across the plot


def reliability_diagram(
    curves: ReliabilityCurve | Mapping[str, ReliabilityCurve],
    *,
    ax: Axes | None = None,
    title: str | None = None,
) -> Axes:
    """Each bin's accuracy, with its 95% interval, against its confidence; and its count below.

    Points under the diagonal are overconfident. An empty bin is left blank, and one of under ten
    rows is a faint mark off the line. A smooth curve is drawn where ten rows lie under its kernel.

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
    ax = axes_or_new(ax, 4.8, 6)
    counts_ax = ax.inset_axes(
        (0, _COUNTS_BOTTOM, 1, _COUNTS_HEIGHT), transform=inches_from_bottom(ax), sharex=ax
    )
    ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", linewidth=1)
    handles, labels = [], []
    for index, (name, curve) in enumerate(named.items()):
        handles.append(_draw(curve, ax, counts_ax, series_style(index)))
        error_name = _ERROR_NAMES.get(curve.strategy, "ECE")
        labels.append(f"{name} ({error_name} {curve.expected_error:.3f})")
    ax.set(xlim=(0, 1.01), ylim=(-0.01, 1.01))
    ax.tick_params(labelbottom=False)
    counts_ax.set_yscale("log")
    counts_ax.minorticks_off()
    counts_ax.set_ylim(bottom=0.5)
    finish(ax, ylabel="Accuracy", title=title)
    finish(counts_ax, "Confidence", "Rows")
    add_legend(ax, handles, labels, _COUNTS_BOTTOM)
    return ax


def _draw(curve: ReliabilityCurve, ax: Axes, counts_ax: Axes, style: dict[str, Any]) -> Line2D:
    colour, support = style["color"], curve.support
    is_solid = support >= min(_MIN_SUPPORT, support.max())
    accuracy, low, high = np.where(is_solid, [curve.accuracy, *curve.accuracy_interval], np.nan)
    counts = np.where(support >= 1, support, np.nan)
    counts_ax.stairs(counts, curve.edges, baseline=0.5, color=colour)
    if curve.strategy == "smooth":
        ax.fill_between(curve.confidence, low, high, color=colour, alpha=0.15, linewidth=0)
        return ax.plot(curve.confidence, accuracy, color=colour, linewidth=1.5)[0]
    (line,) = ax.plot(curve.confidence, accuracy, markersize=4, linewidth=1.2, **style)
    ax.vlines(curve.confidence, low, high, color=colour, alpha=0.35)
    thin = (curve.confidence[~is_solid], curve.accuracy[~is_solid])
    ax.plot(*thin, linestyle="none", markersize=3, fillstyle="none", alpha=0.45, **style)
    return line


def risk_coverage_plot(
    curves: RiskCoverageCurve | Mapping[str, RiskCoverageCurve],
    *,
    ax: Axes | None = None,
    title: str | None = None,
) -> Axes:
    """The error rate against the share answered, from `est_cert.metrics.risk_coverage_curve`.

    Parameters
    ----------
    curves : RiskCoverageCurve or dict
        One curve, or several by name. Coverages below 2% are not drawn.
    ax, title : optional
        As in `reliability_diagram`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from est_cert.metrics import risk_coverage_curve
    >>> risk_coverage_plot(risk_coverage_curve([1, 1, 0], [0.9, 0.8, 0.7])).get_xlabel()
    'Images answered'
    """
    named = curves if isinstance(curves, Mapping) else {"Model": curves}
    ax = axes_or_new(ax)
    handles = []
    for index, curve in enumerate(named.values()):
        shown = curve.coverage >= _MIN_COVERAGE
        handles += ax.plot(
            curve.coverage[shown], curve.risk[shown], markevery=[-1], **series_style(index)
        )
    ax.set(xlim=(0, 1.02), ylim=(0, None))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    finish(ax, "Images answered", "Errors among them", title)
    add_legend(ax, handles, [f"{name} (area {c.area:.3f})" for name, c in named.items()])
    return ax
