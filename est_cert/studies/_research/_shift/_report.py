"""The shift study's page: the paper's figures and tables, and those of the awkward batches."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from est_cert._base.plot_style import finish
from est_cert.report import Number, Picture, Report, Section, Table
from est_cert.studies._research._shift._analysis import HISTOGRAM_EDGES, N_BINS, STRESS_BINS
from est_cert.studies._research._shift._plan import STRESS
from est_cert.studies._study import (
    METHOD_NAMES,
    RECALIBRATION_NAMES,
    Record,
    by_severity,
    distinct,
    failure_notes,
    mean_cell,
    mean_of,
    means_table,
    select,
    style_of,
)

Paint = Callable[[Axes, Record], None]  # one method's panel
LEVELS = range(6)
_FIGURE_NAMES = {"ece": "ECE", "brier": "Top-label Brier score"}
_PANELS_PER_ROW = 4
_MAIN = ("none", "single_image", "multi_image", "shift_aware", "feature_aware")
_LEVEL_NAMES = ["Clean", *(f"Severity {level}" for level in LEVELS[1:])]
_PUBLISHED = Path(__file__).with_name("published.csv")
_ESTIMATORS = {
    "mean_confidence": "Mean confidence",
    "difference_of_confidences": "Difference of confidences",
    "thresholded_confidence": "Thresholded confidence",
    "multi_image": "Multi-image",
    "shift_aware": "Shift-aware",
}


def shift_report(results: Record) -> Report:
    summary: list[str | Table] = [
        f"Calibration under shift, at the size of the preset '{results['preset']}'.",
        *failure_notes(results["failures"]),
    ]
    sections = []
    for case in results["cases"]:
        settings, figures = case["settings"], case["figures"]
        methods = {name: found for name, found in figures.items() if name != STRESS}
        parts: list[Any] = [_describe(settings, case["sizes"]), *case["notes"]]
        if methods:
            summary.append(_overview(settings, _of_all(methods, "sets")))
            parts += [*_paper_pictures(settings, methods), *_paper_tables(settings, methods)]
        if STRESS in figures:
            parts += _stress_tables(settings["name"], figures[STRESS])
        sections.append(Section(settings["title"], parts))
    return Report("The shift study", summary, sections, results)


def _describe(settings: Record, sizes: dict[str, int]) -> str:
    text = f"Images: {', '.join(f'{size:,} {part}' for part, size in sizes.items())}. "
    if settings["network"]:
        text += f"{settings['recipe']['epochs']} epochs. "
    if settings["network"] and settings["compare"]:
        text += f"{settings['n_members']} ensemble members, and {settings['n_samples']} samples. "
    tested = [name for name in settings["corruptions"] if name != settings["surrogate"]]
    origin = "the published sets" if settings["published"] else "est_cert's own versions"
    return (
        f"{text}The surrogate is {settings['surrogate']}. The test corruptions ({origin}) are "
        f"{', '.join(tested)}. The shift-aware calibrator is always fitted without the tested "
        "corruption's whole family."
    )


def _titled(records: list[Record]) -> list[Record]:
    return [row | {"recalibration": RECALIBRATION_NAMES[row["recalibration"]]} for row in records]


def _of_all(methods: dict[str, Record], part: str) -> list[Record]:
    return _titled([row | {"method": METHOD_NAMES[m]} for m in methods for row in methods[m][part]])


def _overview(case: Record, sets: list[Record]) -> Table:
    records = [row | {"is_shifted": bool(row["severity"])} for row in sets]
    columns = {"Clean accuracy": mean_cell("accuracy", ".1%", is_shifted=False)}
    columns |= {"Shifted accuracy": mean_cell("accuracy", ".1%", is_shifted=True)}
    for name in distinct(sets, "recalibration"):
        columns[name] = mean_cell("ece", recalibration=name, is_shifted=True)
    caption = f"{case['title']}: mean ECE on corrupted images ({N_BINS} equal-count bins)"
    return means_table(f"{case['name']}_overview", caption, records, ["method"], columns)


def _paper_tables(case: Record, methods: dict[str, Record]) -> Iterator[Table]:
    name, sets = case["name"], _of_all(methods, "sets")
    for figure, title in _FIGURE_NAMES.items():
        levels = {label: mean_cell(figure, severity=at) for at, label in enumerate(_LEVEL_NAMES)}
        beside = _with_published(sets, case["dataset"], figure)
        caption = f"{title}, as a mean over the corruptions (the paper's tables 1 to 4)"
        by = ["method", "recalibration"]
        yield means_table(f"{name}_{figure}_by_severity", caption, beside, by, levels)
        if "vanilla" in methods:
            del levels["Clean"]
            corrupted = _titled([row for row in methods["vanilla"]["sets"] if row["severity"]])
            caption = f"{title} of the vanilla network (the paper's tables 5 and 6)"
            by = ["corruption", "recalibration"]
            yield means_table(f"{name}_{figure}_by_corruption", caption, corrupted, by, levels)
    if foreign := _of_all(methods, "foreign"):
        yield means_table(
            f"{name}_foreign",
            "Wholly foreign images. The methods that adapt see them as a batch of their own, apart "
            "from the clean test images, which makes their task easier.",
            foreign,
            ["dataset", "method", "recalibration"],
            {"Mean confidence": mean_cell("confidence"), "AUROC": mean_cell("auroc")}
            | {"FPR at 95% recall": mean_cell("false_positive_rate")},
        )


def _with_published(sets: list[Record], dataset: str, figure: str) -> Iterator[Record]:
    """Each record, and after it the paper's figure for the same method and severity."""
    published = pd.read_csv(_PUBLISHED, comment="#").to_dict("records")
    papers = {
        (METHOD_NAMES[row["method"]], RECALIBRATION_NAMES[row["recalibration"]]): row
        for row in select(published, dataset=dataset, figure=figure)
    }
    for row in sets:
        yield row
        if values := papers.get((row["method"], row["recalibration"])):
            title = f"{row['recalibration']} (paper, {dataset})"
            yield row | {"recalibration": title, figure: values[str(row["severity"])]}


def _stress_tables(name: str, found: Record) -> Iterator[Table]:
    def by_batch(title: str, caption: str, part: str, columns: Record) -> Table:
        records = sorted(found[part], key=lambda row: row["images"] != "shifted")
        return means_table(f"{name}_{title}", caption, records, ["images", "batch"], columns)

    for figure, title in _FIGURE_NAMES.items():
        columns = {"Accuracy": mean_cell("accuracy", ".1%")}
        for way in distinct(found["batches"], "recalibration"):
            columns[RECALIBRATION_NAMES[way]] = mean_cell(figure, recalibration=way)
        bins = f" with {STRESS_BINS} equal-count bins" * (figure == "ece")
        caption = (
            f"{title}{bins}, as a mean over the sets. Small batches are pooled. The stable mix is "
            "a false promise where the classes are skewed or few."
        )
        yield by_batch(f"{figure}_by_batch", caption, "batches", columns)
    columns = {title: mean_cell(key, ".1%") for key, title in _ESTIMATORS.items()}
    columns["Shift-aware interval covers"] = mean_cell("coverage", ".0%")
    columns["Its width"] = mean_cell("width", ".1%")
    caption = "Accuracy estimated without labels: the mean absolute error"
    yield by_batch("accuracy_estimates", caption, "accuracy", columns)
    yield means_table(
        f"{name}_abstention",
        f"Abstention, with a threshold certified for {found['max_error']:.0%} error on other clean "
        "images. The bound does not hold under shift.",
        _titled(found["abstention"]),
        ["severity", "recalibration"],
        {"Answered": mean_cell("answered", ".0%"), "Errors among them": _errors_among_answered}
        | {"Risk-coverage area": mean_cell("area")},
    )


def _errors_among_answered(records: list[Record]) -> Number:
    answered = mean_of(records, "answered")
    return Number(mean_of(records, "answered_wrongly") / answered if answered else None, ".1%")


def _paper_pictures(case: Record, methods: dict[str, Record]) -> Iterator[Picture]:
    """The paper's figures, from our own results."""
    panels = partial(_panel_per_method, case["name"], methods)
    first = next(iter(methods.values()))
    has_several = len(distinct(first["sets"], "corruption")) > 2
    for figure, label in _FIGURE_NAMES.items():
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
    case: str, methods: Record, name: str, caption: str, axis_names: tuple[str, str], paint: Paint
) -> Picture:
    n_panels = len(methods) + 1  # the last holds the legend
    n_rows, n_columns = -(-n_panels // _PANELS_PER_ROW), min(n_panels, _PANELS_PER_ROW)
    size = 2.5 * n_columns + 0.3, 2.5 * n_rows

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

    return Picture.draw(f"{case}_{name}", caption, size, paint_all)


def _present(records: list[Record], names: tuple[str, ...] = _MAIN) -> list[str]:
    return [name for name in distinct(records, "recalibration") if name in names]


def _line(ax: Axes, x: Any, y: Any, name: str) -> None:
    ax.plot(x, y, markersize=3, linewidth=1.2, label=RECALIBRATION_NAMES[name], **style_of(name))


def _lines(figure: str, ax: Axes, found: Record) -> None:
    for name in _present(found["sets"], (*_MAIN, "histogram")):
        _line(ax, LEVELS, by_severity(found["sets"], figure, recalibration=name), name)
    ax.set_xticks(LEVELS)


def _boxes(figure: str, ax: Axes, found: Record) -> None:
    for index, name in enumerate(_present(found["sets"])):
        colour = style_of(name)["color"]
        own = select(found["sets"], recalibration=name)
        ax.boxplot(
            [[row[figure] for row in select(own, severity=level)] for level in LEVELS[1:]],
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
        own, each = select(records, recalibration=name), distinct(records, "surrogate")
        errors = np.array([by_severity(own, "ece", surrogate=one) for one in each])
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
