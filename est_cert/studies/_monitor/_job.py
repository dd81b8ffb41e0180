"""Running the model over a stream's batches, each of them once."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from est_cert._base.arguments import check_number
from est_cert._base.files import PathLike, writable_file, writable_folder
from est_cert._base.progress import progress_bar
from est_cert.data import open_images
from est_cert.model import CalibratedModel, observe_files
from est_cert.report import Report
from est_cert.studies._monitor._report import monitor_report, next_command
from est_cert.studies._monitor._stream import Stream
from est_cert.studies._study import Record, select


def monitor(
    model: CalibratedModel,
    batches: Sequence[PathLike],
    *,
    min_accuracy: float | None = None,
    state: PathLike | None = None,
    out: PathLike | None = None,
    pixel_scale: str | None = None,
    file: PathLike = "model.estcert",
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
    file : path, default="model.estcert"
        Where the model is saved, for the commands that the report suggests.
    progress : bool, default=True
        Show progress on standard error.

    Returns
    -------
    Report
        Its ``results`` hold "figures", a record for each of these batches; "history", the same for
        all so far; "changes", the first batch of each new source; "alarm"; and "per_class", each
        class's estimated recall and precision in the last window.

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
    with progress_bar("Monitoring", len(paths), shown=progress) as advance:
        for path in paths:
            records.append(_judge(model, stream, path, pixel_scale))
            if state is not None and stream.history:
                stream.save(state)
            advance()
    if not (read := [record for record in records if record["images"]]):
        raise ValueError(f"No batch can be read. {records[0]['notes'][0]}")
    commands = next_command(model, file, read[-1]["batch"], out, pixel_scale)
    report = monitor_report(
        model, records, stream.history, stream.confusion(), min_accuracy, commands
    )
    if out is not None:
        report.write(out)
    return report


def _judge(
    model: CalibratedModel, stream: Stream, path: PathLike, pixel_scale: str | None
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
            outputs = observe_files(model, images, pixel_scale=pixel_scale)
        except (OSError, ValueError) as error:
            return {"batch": str(path), "images": 0, "notes": [str(error)]}
    notes = list(dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning))
    if images.unreadable:
        notes.append(f"{len(images.unreadable):,} image(s) can't be read, and were left out.")
    subfolders = {name.partition("/")[0] for name in images.names if "/" in name}
    if not stream.history and len(subfolders - set(model.class_names or ())) > 1:
        notes.append(f"Its subfolders were pooled. If each is a batch, give {Path(path, '*')}.")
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
