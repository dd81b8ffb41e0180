"""The look that all plots share. Users' text is drawn as it is, never as mathematics."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#D55E00", "#0072B2", "#E69F00", "#CC79A7", "#009E73", "#56B4E9", "#777777")
MARKERS = "os^Dv<>"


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


def add_legend(
    ax: Axes, handles: Sequence[Any], labels: Sequence[str], where: str = "best"
) -> None:
    look: Any = {"loc": where, "edgecolor": "none", "framealpha": 0.85, "fontsize": "small"}
    legend = ax.legend(handles, labels, **look)
    for text in legend.get_texts():
        text.set_parse_math(False)
