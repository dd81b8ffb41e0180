"""The curves that `est_cert.metrics` computes, and images and confidences under shift."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from est_cert._base.outputs import Outputs
from est_cert._base.pixels import check_value_range
from est_cert._base.plot_style import (
    COLOURS,
    add_legend,
    axes_or_new,
    figure_or_new,
    finish,
    inches_from_bottom,
    series_style,
)
from est_cert.calibration import SurrogateCalibration
from est_cert.corruptions import NAMES, corrupt
from est_cert.metrics import ReliabilityCurve, RiskCoverageCurve

_ERROR_NAMES = {"adaptive": "AECE", "smooth": "smooth ECE"}
_MIN_SUPPORT = 10  # the accuracy of fewer rows is mostly chance
_COUNTS_BOTTOM, _COUNTS_HEIGHT = -0.85, 0.7  # inches
_MIN_COVERAGE = 0.02  # below it, a single error swings the curve across the plot
_EDGES = np.linspace(0, 1, 21)
_PANELS_PER_ROW = 6
_NAMES_PER_ROW = 3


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
    counts_ax.yaxis.set_major_formatter("{x:,.0f}")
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
    calibrator: SurrogateCalibration, scores: ArrayLike, *, figure: Figure | None = None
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
