"""What the jobs share: their settings, and the tables and pictures of their records."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from matplotlib.figure import Figure

from est_cert._base.arguments import check_choice
from est_cert.metrics import foreign_auroc, reliability_curve
from est_cert.plots import confidence_under_shift, reliability_diagram
from est_cert.report import Number, Picture, Table

Record = dict[str, Any]
Settings = TypeVar("Settings")

MIN_OUTCOMES = 5  # right answers, and wrong ones, for an AUROC to mean anything
METHOD_NAMES = {
    "baseline": "Baseline",
    "vanilla": "Vanilla",
    "temperature": "Temperature",
    "ensemble": "Ensemble",
    "swag": "SWAG",
    "dropout": "Dropout",
    "ll_dropout": "LL dropout",
    "svi": "SVI",
    "ll_svi": "LL SVI",
}


def overridden(settings: Settings, **changes: Any) -> Settings:
    """A copy of a dataclass, with every change that is not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(settings, **given)  # type: ignore[type-var]


def chosen_cases(preset: Sequence[Any], names: Sequence[str] | None, **changes: Any) -> list[Any]:
    """Those of a preset's cases that are named, or else all of them, each `overridden`."""
    available = {case.name: case for case in preset}
    for name in names or ():
        check_choice("Each case", name, available)
    return [overridden(available[name], **changes) for name in dict.fromkeys(names or available)]


def select(records: Iterable[Record], **wanted: Any) -> list[Record]:
    return [row for row in records if all(row[key] == value for key, value in wanted.items())]


def mean_of(records: Iterable[Record], figure: str, **wanted: Any) -> float:
    """NaN, which a table shows as a dash, where no record matches."""
    values = [row[figure] for row in select(records, **wanted) if row[figure] is not None]
    return float(np.mean(values)) if values else np.nan


def distinct(records: Iterable[Record], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in records))


def by_severity(records: list[Record], figure: str, **wanted: Any) -> list[float]:
    levels = distinct(records, "severity")
    return [mean_of(records, figure, severity=level, **wanted) for level in levels]


def table_of(
    name: str, caption: str, records: Iterable[Record], columns: Mapping[str, str]
) -> Table:
    """``columns`` maps each title to a key, and for a number its format, as in "ece:.3f".

    A figure is shown with its interval, if the record has one under a key such as "ece_interval".
    """

    def cell(row: Record, key: str, style: str = "") -> Any:
        return Number(row[key], style, row.get(f"{key}_interval")) if style else row[key]

    rows = [[cell(row, *column.split(":")) for column in columns.values()] for row in records]
    return Table(name, caption, list(columns), rows)


def mean_cell(figure: str, style: str = ".4f", **wanted: Any) -> Callable[[list[Record]], Number]:
    return lambda records: Number(mean_of(records, figure, **wanted), style)


def means_table(
    name: str,
    caption: str,
    records: Iterable[Record],
    by: Sequence[str],
    columns: Mapping[str, Callable[[list[Record]], Number]],
) -> Table:
    """A row for each group of records that agree in the keys ``by``, in the order they came."""
    groups = defaultdict(list)
    for row in records:
        groups[tuple(str(row[key]) for key in by)].append(row)
    rows = [[*key, *(cell(own) for cell in columns.values())] for key, own in groups.items()]
    return Table(name, caption, [*map(str.capitalize, by), *columns], rows, len(by))


def auroc(correct: np.ndarray, confidence: np.ndarray) -> float:
    """The chance that a right answer gets more confidence than a wrong one."""
    if min(correct.sum(), (~correct).sum()) < MIN_OUTCOMES:
        return np.nan
    return foreign_auroc(confidence[correct], confidence[~correct])


def in_half_precision(features: np.ndarray) -> np.ndarray:
    """For keeping on disk. Features beyond its range stay as they are."""
    return features.astype(np.float16) if abs(features).max() < 6e4 else features


def failure_notes(failures: Mapping[str, str]) -> list[str]:
    if not failures:
        return []
    label, reason = next(iter(failures.items()))
    return [
        f"{len(failures)} task(s) failed, so some results are missing; results.json lists them. "
        f"The first was '{label}': {reason}"
    ]


def reliability_picture(
    name: str,
    caption: str,
    predictions: Mapping[str, tuple[np.ndarray, np.ndarray]],
    n_bins: int = 15,
) -> Picture:
    """``predictions`` maps each label to the two arguments of `reliability_curve`."""

    def paint(figure: Figure) -> None:
        for ax, strategy in zip(figure.subplots(1, 2), ("uniform", "adaptive")):
            curves = {
                label: reliability_curve(*pair, n_bins=n_bins, strategy=strategy)
                for label, pair in predictions.items()
            }
            reliability_diagram(curves, ax=ax, title=f"{strategy.capitalize()} bins")

    return Picture.draw(name, caption, (9.2, 5.2), paint)


def shift_picture(records: list[Record], labels: Mapping[str, str]) -> Picture:
    """The mean confidence of each recalibration in ``labels``, and the first one's accuracy."""
    accuracy = by_severity(records, "accuracy", recalibration=next(iter(labels)))
    lines = {labels[one]: by_severity(records, "confidence", recalibration=one) for one in labels}
    levels = distinct(records, "severity")
    plot = partial(confidence_under_shift, accuracy, lines, severities=levels)
    caption = "A trustworthy confidence follows the black line."
    return Picture.draw("shift", caption, (6.4, 4), lambda figure: plot(ax=figure.subplots()))
