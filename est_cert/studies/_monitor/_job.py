"""Running the model over a stream's batches, each of them once, and giving the verdicts."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from est_cert._base.arguments import check_number
from est_cert._base.files import PathLike, writable_file, writable_folder
from est_cert._base.plot_style import COLOURS, add_legend, finish
from est_cert._base.progress import one_line
from est_cert.data import open_images
from est_cert.model import CalibratedModel, observe_files
from est_cert.report import Picture, Report, Section, Table
from est_cert.studies._monitor._stream import Stream
from est_cert.studies._study import Record, select, table_of

FINE, BREACH, UNKNOWN = "fine", "breach", "can't tell"
_UNREAD = dict.fromkeys(("digest", "shifted", "shift_score", "foreign", "accuracy", "low", "high"))
_UNREAD |= dict.fromkeys(("window_batches", "window_accuracy"))
_COLUMNS = {"Batch": "batch", "Verdict": "verdict", "Source": "source", "Shifted": "shifted"}
_COLUMNS |= {"Images": "images", "Estimated accuracy": "accuracy:.0%"}
_COLUMNS |= {"Window's": "window_accuracy:.0%", "Foreign": "foreign:.0%"}
_MAX_TICKS, _MAX_TICK_LETTERS, _MAX_PLOTTED = 20, 18, 100


def monitor(
    model: CalibratedModel,
    batches: Sequence[PathLike],
    *,
    min_accuracy: float | None = None,
    state: PathLike | None = None,
    out: PathLike | None = None,
    pixel_scale: str | None = None,
    progress: bool = True,
) -> Report:
    """Estimate the accuracy on a stream of unlabelled batches, and say when its source changed.

    Each batch is pooled with the recent ones from its source, which are its window. One that is
    empty or unreadable is reported, and the others go on.

    Parameters
    ----------
    model : CalibratedModel
        With the method "feature_aware", or else "shift_aware".
    batches : list of paths
        Folders of images, or .npz files, in order.
    min_accuracy : float or None, default=None
        A batch is "fine" if its whole interval reaches this, a "breach" if none of it does, and
        else "can't tell". The alarm is for a breach, or for a window whose estimate is lower.
    state : path or None, default=None
        A file that carries the history and the window from run to run. A batch that it has seen,
        under any name, keeps its figures and is not counted again.
    out : path or None, default=None
        The folder for the report. None writes nothing.
    pixel_scale : str or None, default=None
        As in `est_cert.model.observe_files`.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        Its ``results`` hold "figures", a record for each of these batches; "history", the same for
        all so far; "changes", the first batch of each new source; and "alarm".

    Examples
    --------
    >>> print(monitor(est_cert.load("model.estcert"), ["monday", "tuesday"]))  # doctest: +SKIP
    """
    paths = [batches] if isinstance(batches, str | os.PathLike) else list(batches)
    if not paths:
        raise ValueError("There are no batches to monitor.")
    for path in paths:
        if not Path(path).exists():
            raise FileNotFoundError(f"{path} does not exist.")
    if min_accuracy is not None:
        check_number("min_accuracy", min_accuracy, 0, 1)
    if out is not None:
        writable_folder(out)
    ramp = np.arange(0, 256, 4, dtype=np.uint8).reshape(1, 8, 8)
    probe = observe_files(model, open_images((ramp, [0])), pixel_scale=pixel_scale)
    model.calibrator_.require("detects_shift")
    stream = Stream(model.calibrator_, probe)
    if state is not None and writable_file(state).exists():
        stream = stream.resumed(state)
    records = []
    for path in paths:
        records.append(_judge(model, stream, path, pixel_scale, progress))
        if state is not None and stream.history:
            stream.save(state)
    if not any(record["images"] for record in records):
        raise ValueError(f"No batch can be read. {records[0]['notes'][0]}")
    report = monitor_report(records, stream.history, min_accuracy, model.false_alarms)
    if out is not None:
        report.write(out)
    return report


def _judge(
    model: CalibratedModel, stream: Stream, path: PathLike, pixel_scale: str | None, progress: bool
) -> Record:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            images = open_images(path, labelled=False, skip_unreadable=True)
            files = _digests(Path(path), images.names)
            about: Record = {"batch": str(path), "digest": hashlib.sha256(files.data).hexdigest()}
            for seen in select(stream.history, digest=about["digest"]):
                note = f"Already counted, as {seen['batch']}."
                return seen | about | {"notes": [*seen["notes"], note]}
            outputs = observe_files(model, images, pixel_scale=pixel_scale, progress=progress)
        except (OSError, ValueError) as error:
            return {"batch": str(path), "images": 0, "notes": [str(error)]}
    notes = list(dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning))
    if images.unreadable:
        notes.append(f"{len(images.unreadable):,} image(s) can't be read, and were left out.")
    foreign = float(model.is_foreign(outputs).mean()) if model.foreign_detector_ else None
    # Those about few images would repeat what the interval says.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return stream.add(outputs, files, about | {"foreign": foreign, "notes": notes})


def _digests(batch: Path, names: list[str]) -> np.ndarray:
    """Of each file's content, so that a batch is known however it was renamed or copied."""
    found = []
    for file in [batch / name for name in names] if batch.is_dir() else [batch]:
        if os.access(file, os.R_OK):
            with file.open("rb") as content:
                found.append(hashlib.file_digest(content, "sha256").digest()[:8])
    return np.sort(np.frombuffer(b"".join(found), "<u8"))


def monitor_report(
    records: list[Record], history: list[Record], min_accuracy: float | None, false_alarms: float
) -> Report:
    # A change can be dated back, to before a batch that was named again.
    sources = {row["digest"]: row["source"] for row in history}
    records = [_UNREAD | row | {"source": sources.get(row.get("digest"))} for row in records]
    records, history = ([_rated(row, min_accuracy) for row in one] for one in (records, history))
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


def _rated(row: Record, least: float | None) -> Record:
    """``breach`` is whether the batch raises the alarm, by itself or by its window."""
    if least is None or not row["images"]:
        return row | {"verdict": UNKNOWN, "window_breach": False, "breach": False}
    verdict = BREACH if row["high"] < least else FINE if row["low"] >= least else UNKNOWN
    is_low = row["window_accuracy"] < least
    alarms = {"window_breach": is_low, "breach": is_low or verdict == BREACH}
    return row | {"verdict": verdict} | alarms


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
    said = {True: "yes", False: "no", None: None}
    rows = [
        row | {"shifted": said[row["shifted"]], "accuracy_interval": (row["low"], row["high"])}
        for row in records
    ]
    return replace(table_of(name, caption, rows, _COLUMNS), n_label_columns=2)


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
