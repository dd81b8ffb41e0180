"""The monitor's verdicts, and its page."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from est_cert._base.plot_style import COLOURS, add_legend, finish
from est_cert._base.progress import one_line
from est_cert.report import Number, Picture, Report, Section, Table
from est_cert.studies._study import Record, select

FINE, BREACH, UNKNOWN = "fine", "breach", "can't tell"
_UNREAD = dict.fromkeys(("digest", "shifted", "shift_score", "foreign", "accuracy", "low", "high"))
_UNREAD |= dict.fromkeys(("window_batches", "window_accuracy"))
_MAX_TICKS, _MAX_TICK_LETTERS, _MAX_PLOTTED = 20, 18, 100


def monitor_report(
    records: list[Record], history: list[Record], min_accuracy: float | None, false_alarms: float
) -> Report:
    # A change can be dated back, to before a batch that was named again.
    sources = {row["digest"]: row["source"] for row in history}
    records = [_UNREAD | row | {"source": sources.get(row.get("digest"))} for row in records]
    records, history = ([_judged(row, min_accuracy) for row in one] for one in (records, history))
    changes = [new["batch"] for old, new in pairwise(history) if new["source"] != old["source"]]
    caption = (
        "The window is the recent batches from the same source, up to this one. Intervals aim at "
        f"95%. Up to {100 * false_alarms:g}% of ordinary images look foreign."
    )
    summary: list[str | Table] = [
        one_line(" ".join([*_alarms(records, min_accuracy), _of_sources(history, changes)])),
        _table("batches", caption, records),
        *(one_line(f"{row['batch']}: {note}") for row in records for note in row["notes"]),
    ]
    paint = partial(_paint, history[-_MAX_PLOTTED:], min_accuracy)
    parts: list[Any] = [Picture.draw("accuracy", "Each batch, in order", (7, 4.4), paint)]
    if len(history) > len(records):
        parts.append(_table("history", "Every batch so far", history))
    results: Record = {"job": "monitor", "settings": {"min_accuracy": min_accuracy}}
    results |= {"changes": changes, "alarm": any(row["breach"] for row in records)}
    results |= {"figures": records, "history": history}
    return Report("Is the model still accurate?", summary, [Section("Over time", parts)], results)


def _judged(row: Record, least: float | None) -> Record:
    """``breach`` is whether the batch raises the alarm, by itself or by its window."""
    if least is None or not row["images"]:
        return row | {"verdict": UNKNOWN, "window_breach": False, "breach": False}
    verdict = BREACH if row["high"] < least else FINE if row["low"] >= least else UNKNOWN
    is_low = row["window_accuracy"] < least
    return row | {
        "verdict": verdict,
        "window_breach": is_low,
        "breach": is_low or verdict == BREACH,
    }


def _alarms(records: list[Record], least: float | None) -> list[str]:
    if least is None:
        return []
    limit, sentences = f"an accuracy of {100 * least:g}%", []
    if low := select(records, window_breach=True):
        sentences.append(f"Alarm: the window fell below {limit} at {low[0]['batch']}.")
    if low := select(records, verdict=BREACH):
        sentences.append(
            f"Alarm: {len(low)} batch(es) fell below {limit}, first {low[0]['batch']}."
        )
    return sentences or [f"No alarm: nothing was found below {limit}."]


def _of_sources(history: list[Record], changes: list[str]) -> str:
    tested = [row for row in history if row["shifted"] is not None]
    present = [row["shifted"] for row in select(tested, source=history[-1]["source"])]
    said = f"The source changed at {', then at '.join(changes)}." if changes else ""
    if not present:
        return said or "The batches are too small to test for a change of source."
    state = "have shifted from" if np.mean(present) > 0.5 else "are like"
    return f"{said or 'No change of source.'} The recent images {state} those of the calibration."


def _table(name: str, caption: str, records: list[Record]) -> Table:
    header = ["Batch", "Verdict", "Source", "Shifted", "Images", "Estimated accuracy", "Window's"]
    rows = [
        [
            row["batch"],
            row["verdict"],
            row["source"],
            {True: "yes", False: "no", None: None}[row["shifted"]],
            row["images"],
            Number(row["accuracy"], ".0%", (row["low"], row["high"])),
            Number(row["window_accuracy"], ".0%"),
            Number(row["foreign"], ".0%"),
        ]
        for row in records
    ]
    return Table(name, caption, [*header, "Foreign"], rows, n_label_columns=2)


def _paint(records: list[Record], min_accuracy: float | None, figure: Figure) -> None:
    ax, places = figure.subplots(), np.arange(len(records))
    low, middle, high, window, source = (
        np.array([row[key] for row in records], float)
        for key in ("low", "accuracy", "high", "window_accuracy", "source")
    )
    spans = [middle - low, high - middle]
    shown: dict[str, Any] = {"Batch": ax.errorbar(places, middle, spans, fmt="o", color=COLOURS[0])}
    for own in (source == one for one in np.unique(source)):
        (shown["Window"],) = ax.plot(places[own], window[own], "s-", color=COLOURS[1], markersize=4)
    for place in np.flatnonzero(np.diff(source)):
        shown["Change of source"] = ax.axvline(place + 0.5, color="grey", linestyle=":")
    if min_accuracy is not None:
        shown["Minimum"] = ax.axhline(min_accuracy, color="black", linestyle="--", linewidth=1)
    ticks = places[:: -(-len(records) // _MAX_TICKS)]
    names = [Path(records[i]["batch"]).name[-_MAX_TICK_LETTERS:] for i in ticks]
    ax.set_xticks(ticks, names, parse_math=False, fontsize="small", rotation=30, ha="right")
    ax.set(xlim=(-0.5, len(records) - 0.5), ylim=(0, 1.02))
    finish(ax, ylabel="Estimated accuracy")
    add_legend(ax, list(shown.values()), list(shown), bottom=-0.025 * max(map(len, names)))
