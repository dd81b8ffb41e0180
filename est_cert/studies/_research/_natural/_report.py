"""The field test's page."""

from functools import partial

from matplotlib.figure import Figure

from est_cert._base.plot_style import add_legend, finish, series_style
from est_cert.report import Picture, Report, Section, Table
from est_cert.studies._research._natural._pairs import WHOLE, Sizes
from est_cert.studies._research._natural._protocol import (
    COVERAGE,
    HARM,
    MAIN,
    TITLES,
    means_by_kind,
)
from est_cert.studies._study import Record, mean_cell, mean_of, means_table, select, table_of

_ERRORS = {"ECE": "ece:.3f", "Top-label Brier": "top_label_brier:.3f"}
_ERRORS |= {"Accuracy error": "accuracy_error:.1%", "AUROC": "auroc:.3f"}
_PROMISES = {"Interval holds": "covered:.0%", "Its width": "width:.1%"}
_PROMISES |= {"Sets hold": "set_coverage:.1%", "Their size": "set_size:.2f"}
_PROMISES |= {"Network right": "accuracy:.1%", "Reclassified": "reclassified:.1%"}
_ON_EVERY_KIND = ("temperature", "thresholded", "cott", "pseudocal_features", "feature_aware")
_PLOTTED = {"temperature": 0, "cott": 2, "feature_aware": 1, "witness": 4}  # with their styles


def natural_report(records: list[Record], settings: Record, sizes: Sizes) -> Report:
    means, whole = (
        means_by_kind(records).reset_index().to_dict("records"),
        select(records, kind=WHOLE),
    )
    before, after = (mean_of(means, "ece", method=method, kind=WHOLE) for method in MAIN)
    summary: list[str | Table] = [
        f"On {len(select(whole, method='temperature'))} whole domains from a new source, the ECE "
        f"is {before:.3f} with temperature scaling, and {after:.3f} with feature-aware "
        "calibration. Each family counts alike."
    ]
    for key, title in (("ece", "ECE"), ("top_label_brier", "Top-label Brier")):
        columns = {TITLES[one]: mean_cell(key, ".3f", method=one) for one in _ON_EVERY_KIND}
        summary.append(means_table(key, title, means, ["kind"], columns))
    aims = (
        f"Feature-aware. A batch is harmed if its accuracy is misjudged by {100 * HARM:g} points "
        f"more than with temperature scaling. Intervals aim at 95%, and sets at {COVERAGE:.0%}."
    )
    safety = {"Kind": "kind", "Harmed": "harmed:.0%", "Shift found": "shifted:.0%"} | _PROMISES
    summary.append(table_of("promises", aims, select(means, method="feature_aware"), safety))
    methods: list[Record] = [
        row | {"method": title}
        for method, title in TITLES.items()
        for row in select(means, method=method, kind=WHOLE)
    ]
    adapted, named = [row for row in methods if row["width"] > 0], {"Method": "method"}
    on_whole: list[Table | Picture] = [
        table_of("methods", "Only AUROC is better high.", methods, named | _ERRORS),
        table_of("guarantees", "Intervals, sets and classes", adapted, named | _PROMISES),
        Picture.draw("natural", "Each point is a pair.", (5.6, 5.2), partial(_paint, whole)),
    ]
    columns = {"Accuracy": mean_cell("accuracy", ".1%", method="temperature")}
    columns |= {TITLES[one]: mean_cell("ece", ".3f", method=one) for one in _ON_EVERY_KIND}
    pairs = means_table("pairs", "ECE", whole, ["family", "source", "target"], columns)
    sections = [Section("Every method, on whole domains", on_whole), Section("Each pair", [pairs])]
    results = {"job": "natural", "settings": settings, "sizes": sizes._asdict(), "figures": records}
    return Report("The field test", summary, sections, results)


def _paint(records: list[Record], figure: Figure) -> None:
    ax = figure.subplots()
    handles, labels = ax.plot([0, 1], [0, 1], color="black", linewidth=1), ["Trustworthy"]
    for method, style in _PLOTTED.items():
        if own := select(records, method=method):
            points = ([row[key] for row in own] for key in ("accuracy", "confidence"))
            handles += ax.plot(
                *points, linestyle="", markersize=5, alpha=0.85, **series_style(style)
            )
            labels.append(TITLES[method])
    ax.set(xlim=(0, 1), ylim=(0, 1))
    finish(ax, "True accuracy on the new source", "Mean confidence, without labels")
    add_legend(ax, handles, labels)
