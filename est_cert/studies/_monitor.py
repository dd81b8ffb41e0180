"""Watching a deployed model: has each batch shifted, and how accurate is the model on it?"""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.container import Container
from matplotlib.figure import Figure

from est_cert._base.arguments import check_number
from est_cert._base.files import PathLike, writable_folder
from est_cert._base.plot_style import COLOURS, add_legend, finish
from est_cert.data import ImageSet, open_images
from est_cert.model import CalibratedModel, observe_files
from est_cert.report import Number, Picture, Report, Section, Table
from est_cert.studies._study import Record

_FEWEST_IMAGES = 10
_MAX_TICKS, _MAX_TICK_LETTERS = 20, 18


def monitor(
    model: CalibratedModel,
    batches: Sequence[PathLike],
    *,
    min_accuracy: float | None = None,
    out: PathLike | None = None,
    pixel_scale: str | None = None,
    progress: bool = True,
) -> Report:
    """Judge each batch of unlabelled images against those that the model was calibrated on.

    Parameters
    ----------
    model : CalibratedModel
        With the method "feature_aware" or "shift_aware".
    batches : list of paths
        Folders of images, or .npz files, in order.
    min_accuracy : float or None, default=None
        A batch whose estimate is lower counts as a breach.
    out : path or None, default=None
        The folder for the report. None writes nothing.
    pixel_scale : str or None, default=None
        As in `est_cert.model.observe_files`.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        Its ``results["figures"]`` has a record for each batch.

    Examples
    --------
    >>> print(monitor(est_cert.load("model.estcert"), ["monday", "tuesday"]))  # doctest: +SKIP
    """
    if not hasattr(model._fitted(), "is_shifted_"):
        raise ValueError(
            f"The method {model.calibrator_.key!r} has no test of shift. Calibrate the model with "
            "feature_aware."
        )
    if min_accuracy is not None:
        check_number("min_accuracy", min_accuracy, 0, 1)
    if out is not None:
        writable_folder(out)
    paths = [batches] if isinstance(batches, str | os.PathLike) else batches
    # All are opened first, so that a wrong path stops the job before the long work.
    opened = [open_images(path, labelled=False, skip_unreadable=True) for path in paths]
    records = [
        {"batch": str(path)} | _judge(model, images, min_accuracy, pixel_scale, progress)
        for path, images in zip(paths, opened)
    ]
    report = _report(records, min_accuracy, model.false_alarms)
    if out is not None:
        report.write(out)
    return report


def _judge(
    model: CalibratedModel,
    images: ImageSet,
    min_accuracy: float | None,
    pixel_scale: str | None,
    progress: bool,
) -> Record:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        outputs = observe_files(model, images, pixel_scale=pixel_scale, progress=progress)
        calibrator = model.calibrator_.adapted_to(outputs)
        estimate = model.estimate_accuracy(outputs)
    notes = [str(one.message) for one in caught if one.category is UserWarning]
    if images.unreadable:
        notes.append(f"{len(images.unreadable):,} image(s) can't be read, and were left out.")
    if estimate.labels_needed:
        notes.append(f"The estimate is {estimate}.")
    try:
        foreign = float(model.is_foreign(outputs).mean())
    except ValueError as error:
        foreign, notes = None, [*notes, str(error)]
    return {
        "images": len(outputs),
        "shifted": calibrator.is_shifted_ if len(outputs) >= _FEWEST_IMAGES else None,
        "shift_score": calibrator.shift_score_,
        **vars(estimate),
        "labels_needed": estimate.labels_needed,
        "foreign": foreign,
        "breach": min_accuracy is not None and estimate.accuracy < min_accuracy,
        "notes": list(dict.fromkeys(notes)),
    }


def _report(records: list[Record], min_accuracy: float | None, false_alarms: float) -> Report:
    verdict = f"{sum(bool(row['shifted']) for row in records)} of {len(records)} batch(es) shifted."
    if min_accuracy is not None:
        breaches = sum(row["breach"] for row in records)
        verdict += f" {breaches} fell below an estimated accuracy of {100 * min_accuracy:g}%."
    words = {True: "yes", False: "no", None: "unknown"}
    header = ["Batch", "Images", "Shifted", "Estimated accuracy", "Foreign", "Breach"]
    rows = [
        [
            row["batch"],
            row["images"],
            words[row["shifted"]],
            Number(row["accuracy"], ".1%", (row["low"], row["high"])),
            Number(row["foreign"], ".1%"),
            words[row["breach"]],
        ]
        for row in records
    ]
    shown = len(header) - (min_accuracy is None)
    caption = (
        "Without labels, the 95% intervals are a rule of thumb. Up to "
        f"{100 * false_alarms:g}% of ordinary images look foreign."
    )
    table = Table("batches", caption, header[:shown], [row[:shown] for row in rows])
    notes = [f"{row['batch']}: {note}" for row in records for note in row["notes"]]
    paint = partial(_paint, records, min_accuracy)
    picture = Picture.draw("accuracy", "Each batch's estimate, in order", (6.4, 4.2), paint)
    results = {"job": "monitor", "settings": {"min_accuracy": min_accuracy}, "figures": records}
    summary: list[str | Table] = [verdict, table, *notes]
    return Report("Have the images changed?", summary, [Section("Accuracy", [picture])], results)


def _paint(records: list[Record], min_accuracy: float | None, figure: Figure) -> None:
    ax, labels = figure.subplots(), []
    handles: list[Artist | Container] = []
    for is_shifted, label, marker in ((False, "No shift found", "o"), (True, "Shifted", "s")):
        places = [i for i, row in enumerate(records) if bool(row["shifted"]) == is_shifted]
        low, middle, high = (
            np.array([records[i][key] for i in places]) for key in ("low", "accuracy", "high")
        )
        spans, colour = [middle - low, high - middle], COLOURS[not is_shifted]
        handles.append(ax.errorbar(places, middle, spans, fmt=marker, color=colour, capsize=3))
        labels.append(label)
    if min_accuracy is not None:
        handles.append(ax.axhline(min_accuracy, color="black", linestyle="--", linewidth=1))
        labels.append("Minimum")
    ticks = range(0, len(records), -(-len(records) // _MAX_TICKS))
    names = [Path(records[i]["batch"]).name[-_MAX_TICK_LETTERS:] for i in ticks]
    ax.set_xticks(ticks, names, parse_math=False, fontsize="small", rotation=30, ha="right")
    ax.set(xlim=(-0.5, len(records) - 0.5), ylim=(0, 1.02))
    finish(ax, ylabel="Estimated accuracy")
    add_legend(ax, handles, labels, bottom=-0.025 * max(map(len, names)))
