"""The look that all plots share. Users' text is drawn as it is, never as mathematics."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation, Transform, blended_transform_factory

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#D55E00", "#0072B2", "#E69F00", "#CC79A7", "#009E73", "#56B4E9", "#777777")
MARKERS = "os^Dv<>"
# In inches: the room for ticks and an axis label, and for a legend's key and one small letter.
_AXIS_HEIGHT, _KEY_WIDTH, _LETTER_WIDTH = 0.45, 0.55, 0.065


def series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def figure_or_new(figure: Figure | None, width: float, height: float) -> Figure:
    if figure is None:
        import matplotlib.pyplot as plt

        figure = plt.figure()
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def axes_or_new(ax: Axes | None, width: float = 5, height: float = 4) -> Axes:
    return figure_or_new(None, width, height).subplots() if ax is None else ax


def finish(ax: Axes, xlabel: str = "", ylabel: str = "", title: str | None = None) -> None:
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    if title:
        ax.set_title(title, parse_math=False, fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)


def inches_from_bottom(ax: Axes) -> Transform:
    """x is a share of the width. y is in inches, so that the layout can reserve it exactly."""
    shares: Any = ax.transAxes
    inches = ax.figure.dpi_scale_trans + ScaledTranslation(0, 0, shares)
    return blended_transform_factory(shares, inches)


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], bottom: float = 0) -> None:
    """Under the axis, where it covers no curve. ``bottom`` is that axis's height, in inches."""
    column_width = _KEY_WIDTH + _LETTER_WIDTH * max(map(len, labels), default=0)
    legend = ax.legend(
        handles,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, bottom - _AXIS_HEIGHT),
        bbox_transform=inches_from_bottom(ax),
        ncols=max(1, int(ax.bbox.width / ax.figure.dpi / column_width)),
        frameon=False,
        fontsize="small",
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
