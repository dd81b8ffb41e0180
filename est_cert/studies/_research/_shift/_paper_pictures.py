"""The paper's figures, from our own results."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from est_cert._base.plot_style import finish
from est_cert.report import Picture
from est_cert.studies._recalibrations import RECALIBRATION_NAMES, style_of
from est_cert.studies._research._shift._comparison import HISTOGRAM_EDGES
from est_cert.studies._study import METHOD_NAMES, Record, distinct, mean_of, select

LEVELS = range(6)
FIGURE_NAMES = {"ece": "ECE", "brier": "Top-label Brier score"}
_PANELS_PER_ROW = 4
_MAIN = ("none", "single_image", "multi_image", "shift_aware", "feature_aware")


def paper_pictures(case: Record, methods: dict[str, Record]) -> Iterator[Picture]:
    def panels(name: str, caption: str, axis_names: tuple[str, str], paint: Any) -> Picture:
        return _panel_per_method(f"{case['name']}_{name}", caption, axis_names, methods, paint)

    first = next(iter(methods.values()))
    has_several = len(distinct(first["sets"], "corruption")) > 2
    for figure, label in FIGURE_NAMES.items():
        caption = f"{label}, as a mean over the corruptions (the paper's figures 1, 5 and 10)"
        yield panels(figure, caption, ("Severity", label), partial(_lines, figure))
        if has_several:
            caption = f"{label}: the spread over the corruptions (figures 4 and 6)"
            yield panels(f"{figure}_boxes", caption, ("Severity", label), partial(_boxes, figure))
    for dataset in distinct(first["foreign"], "dataset"):
        caption = f"Confidence on {dataset}, which is wholly foreign (figures 7 and 8)"
        axis_names = ("Confidence", "Share at or above it")
        yield panels(f"foreign_{dataset}", caption, axis_names, partial(_foreign, dataset))
    if first["surrogates"]:
        caption = (
            "The choice of surrogate (figure 9): the mean and range of ECE as each test corruption "
            "takes that role. Half of the test images calibrate, and the other half test."
        )
        yield panels("surrogates", caption, ("Severity", "ECE"), _surrogates)
    caption = "Uncalibrated ECE against the shift in mean confidence, for each set (figure 11)"
    yield panels("confidence_shift", caption, ("Shift in mean confidence", "ECE"), _correlation)


def _panel_per_method(
    name: str,
    caption: str,
    axis_names: tuple[str, str],
    methods: dict[str, Record],
    paint: Callable[[Axes, Record], None],
) -> Picture:
    n_panels = len(methods) + 1  # the last holds the legend
    n_rows, n_columns = -(-n_panels // _PANELS_PER_ROW), min(n_panels, _PANELS_PER_ROW)

    def paint_all(figure: Figure) -> None:
        axes = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).ravel()
        legend: dict[str, Any] = {}
        for index, (ax, (method, found)) in enumerate(zip(axes, methods.items())):
            paint(ax, found)
            y_name = "" if index % n_columns else axis_names[1]
            finish(ax, axis_names[0], y_name, METHOD_NAMES[method])
            handles, labels = ax.get_legend_handles_labels()
            legend.update(zip(labels, handles))
        axes[0].set_ylim(bottom=0)
        for ax in axes[len(methods) :]:
            ax.set_axis_off()
        if legend:
            axes[len(methods)].legend(legend.values(), legend, loc="center", frameon=False)

    return Picture.draw(name, caption, (2.5 * n_columns + 0.3, 2.5 * n_rows), paint_all)


def _by_severity(records: list[Record], figure: str, **wanted: str) -> list[float]:
    return [mean_of(records, figure, severity=level, **wanted) for level in LEVELS]


def _present(records: list[Record], names: tuple[str, ...] = _MAIN) -> list[str]:
    return [name for name in distinct(records, "recalibration") if name in names]


def _line(ax: Axes, x: Any, y: Any, name: str) -> None:
    ax.plot(x, y, markersize=3, linewidth=1.2, label=RECALIBRATION_NAMES[name], **style_of(name))


def _lines(figure: str, ax: Axes, found: Record) -> None:
    for name in _present(found["sets"], (*_MAIN, "histogram")):
        _line(ax, LEVELS, _by_severity(found["sets"], figure, recalibration=name), name)
    ax.set_xticks(LEVELS)


def _boxes(figure: str, ax: Axes, found: Record) -> None:
    for index, name in enumerate(_present(found["sets"])):
        colour = style_of(name)["color"]
        values = [
            [row[figure] for row in select(found["sets"], recalibration=name, severity=level)]
            for level in LEVELS[1:]
        ]
        ax.boxplot(
            values,
            positions=np.array(LEVELS[1:]) + 0.17 * (index - 2),
            widths=0.14,
            whis=(0, 100),
            showcaps=False,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": colour, "linewidth": 0},
            whiskerprops={"color": colour},
            medianprops={"color": "black"},
            label=RECALIBRATION_NAMES[name],
        )
    ax.set_xticks(LEVELS[1:])


def _foreign(dataset: str, ax: Axes, found: Record) -> None:
    for name in _present(found["foreign"]):
        (row,) = select(found["foreign"], dataset=dataset, recalibration=name)
        _line(ax, HISTOGRAM_EDGES, 1 - np.r_[0, np.cumsum(row["histogram"])], name)


def _surrogates(ax: Axes, found: Record) -> None:
    records = found["surrogates"]
    for name in _present(records):
        errors = np.array(
            [
                _by_severity(records, "ece", recalibration=name, surrogate=surrogate)
                for surrogate in distinct(records, "surrogate")
            ]
        )
        _line(ax, LEVELS, errors.mean(0), name)
        colour = style_of(name)["color"]
        ax.fill_between(LEVELS, errors.min(0), errors.max(0), color=colour, alpha=0.2, linewidth=0)
    ax.set_xticks(LEVELS)


def _correlation(ax: Axes, found: Record) -> None:
    sets = select(found["sets"], recalibration="none")
    shift = [abs(row["confidence"] - found["calibration_confidence"]) for row in sets]
    ax.scatter(shift, [row["ece"] for row in sets], s=9, color=style_of("none")["color"])
    if found["pearson_r"] is not None:
        ax.text(0.05, 0.92, f"r = {found['pearson_r']:.2f}", transform=ax.transAxes)
