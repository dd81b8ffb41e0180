"""What abstaining gains."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from est_cert._base.plot_style import add_legend, axes_or_new, finish, series_style
from est_cert.metrics import RiskCoverageCurve

_MIN_COVERAGE = 0.02  # below it, a single error swings the curve across the plot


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
    ax : matplotlib.axes.Axes or None, default=None
        Where to draw. None makes a new figure.
    title : str or None, default=None
        Shown above the plot.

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
