"""The field test's page."""

from collections.abc import Mapping, Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from est_cert._base.plot_style import add_legend, finish, series_style
from est_cert.report import Number, Picture, Report, Section, Table
from est_cert.studies._natural._pairs import WHOLE, Sizes
from est_cert.studies._natural._protocol import COVERAGE, HARM, MAIN, TITLES, means_by_kind
from est_cert.studies._study import Record, distinct, select

_FIGURES = {
    "ece": ("ECE", ".3f"),
    "top_label_brier": ("Top-label Brier", ".3f"),
    "accuracy_error": ("Accuracy error", ".1%"),
    "auroc": ("AUROC", ".3f"),
    "harmed": ("Harmed", ".0%"),
    "shifted": ("Shift found", ".0%"),
    "covered": ("Interval holds", ".0%"),
    "width": ("Its width", ".1%"),
    "set_coverage": ("Sets hold", ".1%"),
    "set_size": ("Their size", ".2f"),
    "accuracy": ("Network right", ".1%"),
    "reclassified": ("Reclassified right", ".1%"),
}
_ERRORS, _PROMISES = list(_FIGURES)[:4], list(_FIGURES)[4:]
_ON_EVERY_KIND = ("temperature", "thresholded", "cott", "pseudocal_features", "feature_aware")
_PLOTTED = {"temperature": 0, "cott": 2, "feature_aware": 1, "witness": 4}  # with their styles


def natural_report(records: list[Record], settings: Record, sizes: Sizes) -> Report:
    means, whole = means_by_kind(records), select(records, kind=WHOLE)
    before, after = (means.loc[(method, WHOLE), "ece"] for method in MAIN)
    opening = (
        f"On {len(select(whole, method='temperature'))} whole domains from a new source, the ECE "
        f"is {before:.3f} with temperature scaling, and {after:.3f} with feature-aware "
        "calibration. Each family counts alike."
    )
    aims = (
        f"Feature-aware. A batch is harmed if its accuracy is misjudged by {100 * HARM:g} points "
        f"more than with temperature scaling. Intervals aim at 95%, and sets at {COVERAGE:.0%}."
    )
    by_method = means.xs(WHOLE, level="kind").reindex(list(TITLES)).dropna(how="all").rename(TITLES)
    picture = Picture.draw("natural", "Each point is a pair.", (5.6, 5.2), partial(_paint, whole))
    pairs = pd.DataFrame(whole).set_index(["method", "family", "source", "target"]).sort_index()
    shown = [method for method in _PLOTTED if method in distinct(whole, "method")]
    summary: list[str | Table] = [
        opening,
        *(_compared(key, key, means, _ON_EVERY_KIND) for key in ("ece", "top_label_brier")),
        _figures("promises", aims, means.loc["feature_aware"], _PROMISES),
    ]
    on_whole: list[Table | Picture] = [
        _figures(
            "methods",
            "Without labels, unless named. Only AUROC is better high.",
            by_method,
            _ERRORS,
        ),
        _figures(
            "guarantees",
            "Feature-aware's intervals, sets and classes",
            by_method.dropna(subset="covered"),
            _PROMISES[2:],
        ),
        picture,
    ]
    sections = [
        Section("Every method, on whole domains", on_whole),
        Section("Each pair", [_compared("pairs", "ece", pairs, shown)]),
    ]
    results = {"job": "natural", "settings": settings, "sizes": sizes._asdict(), "figures": records}
    return Report("The field test", summary, sections, results)


def _figures(name: str, caption: str, frame: pd.DataFrame, keys: Sequence[str]) -> Table:
    """A column for each figure."""
    return _table(name, caption, frame.reindex(columns=keys), {key: _FIGURES[key] for key in keys})


def _compared(name: str, key: str, frame: pd.DataFrame, methods: Sequence[str]) -> Table:
    """One figure, with a column for each method."""
    title, style = _FIGURES[key]
    columns = pd.DataFrame({method: frame.loc[method][key] for method in methods})
    return _table(name, title, columns, {method: (TITLES[method], style) for method in methods})


def _table(
    name: str, caption: str, frame: pd.DataFrame, columns: Mapping[str, tuple[str, str]]
) -> Table:
    titles, styles = zip(*columns.values())
    labels = frame.index.to_frame()
    rows = [
        [*own, *map(Number, values, styles)] for own, values in zip(labels.values, frame.values)
    ]
    return Table(name, caption, [*labels.columns.str.title(), *titles], rows, labels.shape[1])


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
