"""What the jobs share: their settings, their ways to confidences, and tables and pictures."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from matplotlib.figure import Figure

from est_cert._base.arguments import check_choice
from est_cert._base.outputs import Outputs
from est_cert._base.plot_style import series_style
from est_cert._base.scored import CLEAN, Scored, ShiftKey
from est_cert.calibration import CALIBRATORS, Calibrator
from est_cert.corruptions import NAMES, family_of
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
    strategies: Sequence[str] = ("uniform", "adaptive"),
) -> Picture:
    """``predictions`` maps each label to the two arguments of `reliability_curve`."""

    def paint(figure: Figure) -> None:
        for ax, strategy in zip(figure.subplots(1, len(strategies), squeeze=False)[0], strategies):
            curves = {
                label: reliability_curve(*pair, n_bins=n_bins, strategy=strategy)
                for label, pair in predictions.items()
            }
            title = f"{strategy.capitalize()} bins" if len(strategies) > 1 else None
            reliability_diagram(curves, ax=ax, title=title)

    return Picture.draw(name, caption, (4.6 * len(strategies), 5.2), paint)


def shift_picture(records: list[Record], labels: Mapping[str, str]) -> Picture:
    """The mean confidence of each recalibration in ``labels``, and the first one's accuracy."""
    accuracy = by_severity(records, "accuracy", recalibration=next(iter(labels)))
    lines = {labels[one]: by_severity(records, "confidence", recalibration=one) for one in labels}
    levels = distinct(records, "severity")
    plot = partial(confidence_under_shift, accuracy, lines, severities=levels)
    caption = "A trustworthy confidence follows the black line."
    return Picture.draw("shift", caption, (6.4, 4), lambda figure: plot(ax=figure.subplots()))


@dataclass(frozen=True)
class Way:
    """A calibrator as it was fitted, or adapted to each batch that it judges."""

    title: str
    key: str | None  # None leaves the network's own confidence
    adapts: bool = False
    parameters: tuple[tuple[str, Any], ...] = ()
    n_rows: int | None = None  # adapt to only this many of the batch
    reclassifies: bool = False


def _registered(adapts: bool) -> dict[str, Way]:
    return {
        name: Way(title, key, adapts)
        for key, kind in CALIBRATORS.items()
        for index, (name, title) in enumerate(kind.titles.items(), 1)
        if adapts == (kind.adapts and index == len(kind.titles))
    }


# From the simplest to the most involved: those that need a batch come last.
REGISTERED_WAYS = {"none": Way("Uncalibrated", None), **_registered(False), **_registered(True)}
WAYS = REGISTERED_WAYS | {
    "saved": Way("As saved", None),
    "reclassified": Way("Reclassified", "feature_aware", True, reclassifies=True),
    "multi_image_100": Way("Multi-image, from 100", "surrogate", True, n_rows=100),
    "shift_aware_stable": Way(
        "Shift-aware (stable mix)", "shift_aware", True, (("class_mix", "stable"),)
    ),
}
RECALIBRATION_NAMES = {name: way.title for name, way in WAYS.items()}
FLAG_NAMES = {  # as on the command line
    name: (way.key or "uncalibrated") + " --adapt" * way.adapts + " --reclassify" * way.reclassifies
    for name, way in WAYS.items()
} | {"saved": "as saved"}


def style_of(name: str) -> dict[str, Any]:
    """The same colour and marker in every picture."""
    first = ("none", "temperature", "single_image", "multi_image", "shift_aware", "feature_aware")
    return series_style([*first, *(other for other in WAYS if other not in first)].index(name))


def predictions(calibrator: Calibrator | None, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """The classes, which some methods change, and the confidence in them."""
    if calibrator is None:
        return outputs.top, 1 - outputs.doubt()
    return calibrator.predict(outputs), calibrator.predict_confidence(outputs)


@dataclass
class Recalibrations:
    """The calibrators on one held-out set. Each is fitted once, when it is first asked for.

    ``corruptions`` replaces, by key, those that a calibrator would choose to learn from. ``saved``
    is the calibrator that the model came with.
    """

    held_out: Scored
    corruptions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    saved: Calibrator | None = None
    groups: np.ndarray | None = None  # of the held-out rows
    _fitted: dict[Any, Calibrator] = field(default_factory=dict)

    def can_fit(self, name: str) -> bool:
        """Whether it suits this head, and the held-out set has all that it needs."""
        if (key := WAYS[name].key) is None:
            return name != "saved" or self.saved is not None
        kind, clean = CALIBRATORS[key], self.held_out.clean
        needs = kind().needs
        lacks_sets = needs.corruptions and not self._sets(key)
        return kind.suits(clean) and not lacks_sets and bool(clean.features or not needs.features)

    def confidence(self, name: str, outputs: Outputs, tested: str = CLEAN[0]) -> np.ndarray:
        """``tested`` is the corruption that these outputs come from, if any."""
        return self.predictions(name, outputs, tested)[1]

    def predictions(
        self, name: str, outputs: Outputs, tested: str = CLEAN[0]
    ) -> tuple[np.ndarray, np.ndarray]:
        return predictions(self.ready_for(name, outputs, tested), outputs)

    def ready_for(self, name: str, outputs: Outputs, tested: str = CLEAN[0]) -> Calibrator | None:
        """The calibrator, adapted to these outputs if this way adapts; None for no calibrator."""
        if (way := WAYS[name]).key is None:
            return self.saved if name == "saved" else None
        calibrator = self.calibrator(name, tested)
        if not way.adapts:
            return calibrator
        return calibrator.adapted_to(outputs[: way.n_rows], reclassify=way.reclassifies)

    def calibrator(self, name: str, tested: str = CLEAN[0]) -> Calibrator:
        way, held_out = WAYS[name], self.held_out
        assert way.key is not None
        shifted = self._sets(way.key)
        # The tested family's other members would make the test easy. It stays only if alone.
        family = family_of(tested) if tested in NAMES else None
        shifted = {k: v for k, v in shifted.items() if family_of(k[0]) != family} or shifted
        if (identity := (way.key, way.parameters, *shifted)) not in self._fitted:
            parameters = dict(way.parameters, from_logits=held_out.clean.are_logits)
            calibrator = CALIBRATORS[way.key]().set_params(**parameters)
            self._fitted[identity] = calibrator.fit(
                held_out.clean, held_out.labels, groups=self.groups, shifted=shifted
            )
        return self._fitted[identity]

    def _sets(self, key: str) -> dict[ShiftKey, Outputs]:
        needs = CALIBRATORS[key]().needs
        names = self.corruptions.get(key, needs.corruptions)
        return {
            (name, severity): outputs
            for (name, severity), outputs in self.held_out.shifted.items()
            if name in names and severity in needs.severities
        }
