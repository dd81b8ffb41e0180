"""The monitor's verdicts, and its page."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import PercentFormatter

from est_cert._base.arguments import option
from est_cert._base.commands import command
from est_cert._base.files import PathLike
from est_cert._base.plot_style import COLOURS, add_legend, finish
from est_cert.model import CalibratedModel
from est_cert.report import Commands, Picture, Report, Section, Table
from est_cert.studies._pages import (
    beside,
    class_table,
    estimated_classes,
    namer,
    quoted,
    weakest_class,
)
from est_cert.studies._study import Record, select, table_of

FINE, BREACH, UNKNOWN = "fine", "breach", "can't tell"
_UNREAD = dict.fromkeys(("digest", "shifted", "shift_score", "foreign", "accuracy", "low", "high"))
_UNREAD |= dict.fromkeys(("window_batches", "window_accuracy"))
_COLUMNS = {"Batch": "batch", "Verdict": "verdict", "Source": "source", "Shifted": "shifted"}
_COLUMNS |= {"Images": "images", "Estimated accuracy": "accuracy:.0%"}
_COLUMNS |= {"With its window": "window_accuracy:.0%", "Foreign": "foreign:.0%"}
_MAX_TICKS, _MAX_TICK_LETTERS, _MAX_PLOTTED = 12, 12, 100


def monitor_report(
    model: CalibratedModel,
    records: list[Record],
    history: list[Record],
    confusion: np.ndarray,
    min_accuracy: float | None,
    commands: Commands,
) -> Report:
    """``records`` are this run's batches, and ``confusion`` is that of the last window."""
    # A change can be dated back, to before a batch that was named again.
    sources = {row["digest"]: row["source"] for row in history}
    records = [_UNREAD | row | {"source": sources.get(row.get("digest"))} for row in records]
    records, history = ([rated(row, min_accuracy) for row in one] for one in (records, history))
    changes = [new["batch"] for old, new in pairwise(history) if new["source"] != old["source"]]
    per_class, name_of = estimated_classes(confusion), namer(model.class_names)
    weakest = weakest_class(per_class, name_of, estimated=True)
    n_unread = len(select(records, images=0))
    unread = f"; {n_unread:,} of the batches could not be read" * bool(n_unread)
    paint = partial(_paint, history, min_accuracy)
    summary: list[Any] = [
        _answer(records, history, min_accuracy),
        _of_sources(history, changes),
        f"In the recent batches {weakest}{unread}.",
        Picture.draw("accuracy", "Estimates without labels, with 95% intervals", (5, 3.6), paint),
        commands,
    ]
    caption = (
        "A verdict is on one batch alone. Its window is the recent batches from its source, up to "
        "it, and can raise the alarm too. Foreign images resemble no known class, as do up to "
        f"{100 * model.false_alarms:g}% of ordinary ones."
    )
    sections = [
        Section("Each batch", [_table("batches", caption, records), *_notes(records)]),
        Section("Each class", [class_table("Rough estimates for the window", per_class, name_of)]),
    ]
    if len(history) > len(records):
        sections.append(Section("History", [_table("history", "Every batch so far", history)]))
    results: Record = {"job": "monitor", "settings": {"min_accuracy": min_accuracy}}
    results |= {"changes": changes, "alarm": any(row["breach"] for row in records)}
    results |= {"figures": records, "history": history, "per_class": per_class}
    results |= {"next": commands.lines}
    title = "Is the model still accurate?"
    return Report(title, summary, sections, results, folded=True, alarming=results["alarm"])


def rated(row: Record, least: float | None) -> Record:
    """``breach`` is whether the batch raises the alarm, by itself or by its window."""
    if least is None or not row["images"]:
        return row | {"verdict": UNKNOWN, "window_breach": False, "breach": False}
    verdict = BREACH if row["high"] < least else FINE if row["low"] >= least else UNKNOWN
    is_low = row["window_accuracy"] < least
    alarms = {"window_breach": is_low, "breach": is_low or verdict == BREACH}
    return row | {"verdict": verdict} | alarms


def next_command(
    model: CalibratedModel, file: PathLike, batch: str, out: PathLike | None, scale: str | None
) -> Commands:
    """Never an export: one batch may hold a single class, which no deployed file should expect."""
    flags: Record = {"pixel_scale": scale, "adapt": True}
    aim = "see the last batch's answers"
    if model.calibrator_.learns_from_labels:
        aim, flags["to_label"] = (
            "check the estimate with a few labels",
            beside(out, batch, "to_label.csv"),
        )
    line = command("predict", file, batch, **flags, out=beside(out, batch, "predictions.csv"))
    return Commands(f"To {aim}, run:", [line])


def _answer(records: list[Record], history: list[Record], least: float | None) -> str:
    now = f"the recent batches are at {history[-1]['window_accuracy']:.1%}"
    if least is None:
        return f"By estimate, {now}; set {option('min_accuracy')} to get an alarm."
    if alarms := select(records, breach=True):
        # It may have begun in an earlier run.
        before = takewhile(lambda row: row["digest"] != alarms[0]["digest"], history)
        first = [alarms[0], *takewhile(lambda row: row["breach"], [*before][::-1])][-1]
        return (
            f"Alarm. The estimated accuracy fell below {100 * least:g}%, first at "
            f"{quoted(first['batch'])}; {now}."
        )
    return f"No alarm. Nothing shows an accuracy below {100 * least:g}%; by estimate, {now}."


def _of_sources(history: list[Record], changes: list[str]) -> str:
    tested = [row for row in history if row["shifted"] is not None]
    present = [row["shifted"] for row in select(tested, source=history[-1]["source"])]
    said = "The source has not changed during these batches"
    if len(history) == 1:
        said = f"This rests on one batch alone, of {history[0]['images']:,} images"
    if changes:
        times = f"{len(changes)} times, last " * (len(changes) > 1)
        said = f"The source changed {times}at {quoted(changes[-1])}"
    if not present:
        return f"{said}." if changes else "The batches are too small to test for a change."
    state = "have shifted from" if np.mean(present) > 0.5 else "are like"
    return f"{said}; the recent images {state} those of the calibration."


def _notes(records: list[Record]) -> Iterator[str]:
    """Those that differ only in names and numbers are said once. results.json has them all."""
    alike = defaultdict(list)
    for row in records:
        for note in row["notes"]:
            said = note if note.startswith(row["batch"]) else f"{row['batch']}: {note}"
            alike[re.sub(r"\d", "", note.replace(row["batch"], ""))].append(said)
    for first, *others in alike.values():
        yield first + f" Likewise for {len(others):,} more." * bool(others)


def _table(name: str, caption: str, records: list[Record]) -> Table:
    said = {True: "yes", False: "no", None: None}
    rows = [
        row | {"shifted": said[row["shifted"]], "accuracy_interval": (row["low"], row["high"])}
        for row in records
    ]
    return replace(table_of(name, caption, rows, _COLUMNS), n_label_columns=2)


def _paint(history: list[Record], min_accuracy: float | None, figure: Figure) -> None:
    records = history[-_MAX_PLOTTED:]
    ax, places = figure.subplots(), np.arange(len(records))
    low, middle, high, window, source = (
        np.array([row[key] for row in records], float)
        for key in ("low", "accuracy", "high", "window_accuracy", "source")
    )
    spans = [middle - low, high - middle]
    each = ax.errorbar(places, middle, spans, fmt="o", color=COLOURS[0], markersize=4, linewidth=1)
    shown: dict[str, Any] = {"Each batch": each}
    for own in (source == one for one in np.unique(source)):
        (shown["Recent batches"],) = ax.plot(places[own], window[own], "_-", color=COLOURS[1])
    for place in np.flatnonzero(np.diff(source)):
        shown["New source"] = ax.axvline(place + 0.5, color="grey", linestyle=":")
    if min_accuracy is not None:
        shown["Minimum"] = ax.axhline(min_accuracy, color="black", linestyle="--", linewidth=1)
    ticks = places[:: -(-len(records) // _MAX_TICKS)]
    names = [Path(records[i]["batch"]).name[-_MAX_TICK_LETTERS:] for i in ticks]
    if not {*map(ord, "".join(names))} <= get_font(findfont(FontProperties())).get_charmap().keys():
        # The font would give a row of empty boxes.
        names = [f"batch {len(history) - len(records) + place + 1}" for place in ticks]
    ax.set_xticks(ticks, names, parse_math=False, fontsize="small", rotation=30, ha="right")
    ax.set(xlim=(-0.5, len(records) - 0.5), ylim=(0, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    finish(ax, ylabel="Accuracy")
    add_legend(ax, list(shown.values()), list(shown), bottom=0.2 - 0.035 * max(map(len, names)))
