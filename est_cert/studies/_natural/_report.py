"""The natural-shift study's page."""

from functools import partial

from matplotlib.figure import Figure

from est_cert._base.plot_style import add_legend, finish, series_style
from est_cert.report import Number, Picture, Report, Section, Table
from est_cert.studies._natural._protocol import COVERAGE, TITLES
from est_cert.studies._study import Record, distinct, mean_of, select

_FIGURES = {
    "ece": ("ECE", ".3f"),
    "top_label_brier": ("Top-label Brier", ".3f"),
    "accuracy_error": ("Accuracy error", ".1%"),
    "auroc": ("AUROC", ".3f"),
}
_GUARANTEES = {
    "shifted": ("Shift found", ".0%"),
    "covered": ("Interval holds the accuracy", ".0%"),
    "width": ("Its width", ".1%"),
    "set_coverage": ("Sets' coverage", ".1%"),
    "set_size": ("Their size", ".2f"),
}
_SHOWN = ("temperature", "shift_aware", "feature_aware", "witness")


def natural_report(records: list[Record], settings: Record, sizes: dict[str, int]) -> Report:
    shifted = [row for row in records if row["source"] != row["target"]]
    unshifted = [row for row in records if row["source"] == row["target"]]
    before, after = (mean_of(shifted, "ece", method=m) for m in ("temperature", "feature_aware"))
    opening = (
        f"Over {len(select(shifted, method='none'))} pairs of domains, the mean ECE is "
        f"{before:.3f} with temperature scaling, and {after:.3f} with feature-aware calibration."
    )
    caption = "Means over the pairs. ECE has 10 bins of equal count; only AUROC is better high."
    aims = f"Intervals aim at 95%, and prediction sets at {COVERAGE:.0%}."
    picture = Picture.draw("natural", "Each point is a pair.", (5.6, 5.2), partial(paint, shifted))
    sections = [
        Section("Confidence against accuracy", [picture]),
        Section("Intervals and sets", [_means("guarantees", aims, shifted, _GUARANTEES)]),
        Section("Without shift", [_means("unshifted", caption, unshifted, _FIGURES)]),
        Section("Each pair", [_pairs(shifted)]),
    ]
    results = {"job": "natural", "settings": settings, "sizes": sizes, "figures": records}
    summary: list[str | Table] = [opening, _means("shifted", caption, shifted, _FIGURES)]
    return Report("Calibration under natural shift", summary, sections, results)


def _means(name: str, caption: str, records: list[Record], figures: dict) -> Table:
    rows = []
    for method, title in TITLES.items():
        means = [
            Number(mean_of(records, key, method=method), one[1]) for key, one in figures.items()
        ]
        if any(str(mean) != "-" for mean in means):
            rows.append([title, *means])
    return Table(name, caption, ["Method", *(title for title, _ in figures.values())], rows)


def _pairs(records: list[Record]) -> Table:
    methods = [method for method in _SHOWN if method in distinct(records, "method")]
    rows = []
    for first in select(records, method="none"):
        pair = {key: first[key] for key in ("family", "source", "target")}
        errors = (Number(mean_of(records, "ece", method=m, **pair), ".3f") for m in methods)
        rows.append([*pair.values(), Number(first["accuracy"], ".1%"), *errors])
    header = ["Family", "Source", "Target", "Accuracy", *(TITLES[method] for method in methods)]
    return Table("pairs", "ECE", header, rows, n_label_columns=3)


def paint(records: list[Record], figure: Figure) -> None:
    ax = figure.subplots()
    handles, labels = ax.plot([0, 1], [0, 1], color="black", linewidth=1), ["Trustworthy"]
    for method, style in zip(_SHOWN, (0, 2, 1, 4)):
        if own := select(records, method=method):
            points = ([row[key] for row in own] for key in ("accuracy", "confidence"))
            handles += ax.plot(
                *points, linestyle="", markersize=5, alpha=0.85, **series_style(style)
            )
            labels.append(TITLES[method])
    ax.set(xlim=(0, 1), ylim=(0, 1))
    finish(ax, "True accuracy on the new source", "Mean confidence, without labels")
    add_legend(ax, handles, labels)
