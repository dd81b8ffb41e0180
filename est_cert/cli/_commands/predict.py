"""``est-cert predict``, on images or on a file of scores."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from est_cert._base.files import in_one_cell, write_csv
from est_cert._base.progress import say
from est_cert.calibration import Calibrator
from est_cert.cli._commands._saved import Batch, open_batch
from est_cert.cli._commands._shared import check_output, flag_of, refuse, say_notes

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel

_SOME_UNREADABLE = 1
_N_TO_LABEL = 50


def run(
    file: str,
    source: str,
    out: str,
    abstain_below: float | None = None,
    coverage: float | None = None,
    foreign: bool = False,
    to_label: str | None = None,
    n_to_label: int | None = None,
    save_adapted: str | None = None,
    **reading: Any,
) -> int:
    if "labels" in reading or save_adapted is not None:
        reading["adapt"] = True
    written = [path for path in (out, to_label, save_adapted) if path]
    for index, path in enumerate(written):
        check_output(path, file, source, reading.get("labels"), *written[:index])
    if to_label is None:
        refuse(["n_to_label"] * (n_to_label is not None), "goes with --to-label")
    elif Path(to_label).exists():
        raise FileExistsError(f"{to_label} exists, and may hold your labels. Choose another name.")
    check = partial(_try_columns, coverage=coverage, foreign=foreign)
    batch = open_batch(file, source, labelled=False, check=check, **reading)
    columns, remarks = _table(batch, abstain_below, coverage, foreign)
    write_csv(out, [name for name, _ in columns], zip(*(cells for _, cells in columns)))
    print(f"Wrote {len(batch.names):,} predictions to {out}.", *remarks, sep="\n")
    if batch.is_adapted:
        estimate = batch.judge.estimate_accuracy(batch.outputs, y=batch.labels)
        print(f"Estimated accuracy: {estimate}")
        if estimate.labels_needed and batch.calibrator.learns_from_labels and to_label is None:
            say(f"About {estimate.labels_needed} labels would narrow that. See --to-label.")
    if save_adapted is not None:
        batch.judge.save(save_adapted)
    elif batch.is_adapted and batch.judge is not batch.calibrator and batch.calibrator.is_shifted_:
        say(f"{file} itself is not adapted. To deploy this confidence, export with --adapt-to.")
    if to_label is not None:
        # At random: any cleverer choice would spoil the interval and the sets' guarantee.
        picked = np.random.default_rng(0).permutation(len(batch.names))[: n_to_label or _N_TO_LABEL]
        write_csv(to_label, ["file", "label"], [(batch.names[row], None) for row in picked])
        print(
            f"Fill in the classes of the {len(picked):,} images in {to_label}, from the top and "
            f"without skipping hard ones. Then run this again with --labels {to_label}."
        )
    if not batch.unreadable:
        return 0
    say_notes(batch.unreadable)
    say(f"est-cert: error: {len(batch.unreadable):,} image(s) can't be read, and have no row.")
    return _SOME_UNREADABLE


def _try_columns(model: "CalibratedModel", coverage: float | None, foreign: bool) -> None:
    """On a made-up image, so that a refusal comes before the long work."""
    if foreign or coverage is not None:
        outputs = model.observe(np.resize(model.pixel_range_, (1, *model.image_shape_)))
        _table(Batch(model, outputs, [""], None, None), None, coverage, foreign)


def _table(
    batch: Batch, abstain_below: float | None, coverage: float | None, foreign: bool
) -> tuple[list[tuple[str, list[Any]]], list[str]]:
    """The columns, and a sentence on each extra one."""
    judge, calibrator, outputs = batch.judge, batch.calibrator, batch.outputs
    names: list[Any] = batch.class_names or list(range(outputs.n_classes))
    predicted, confidence = calibrator.predict(outputs), calibrator.predict_confidence(outputs)
    columns: list[tuple[str, list[Any]]] = [("file", batch.names)]
    if outputs.multi_label:
        proba = calibrator.predict_proba(outputs).T.tolist()
        columns += [("labels", _joined(predicted, names))]
        columns += [(f"p_{name}", cells) for name, cells in zip(names, proba)]
        confidence = confidence.min(axis=1)  # abstain if any label is in doubt
    else:
        columns += [("class", [names[k] for k in predicted]), ("confidence", confidence.tolist())]
    remarks = []
    if calibrator.reclassifies and not calibrator.keeps_class:
        remarks += [f"{np.sum(predicted != outputs.top):,} have another class than the network's."]
    if point := calibrator.operating_point_:
        columns += [("flag", (flags := calibrator.predict_flag(outputs)).astype(int).tolist())]
        remarks += [f"The flag marks {flags.sum():,} for {flag_of(point, batch.class_names)}"]
    if abstain_below is not None:
        columns += [("abstain", (abstains := confidence < abstain_below).astype(int).tolist())]
        remarks += [f"Abstained on {abstains.sum():,} of them."]
    if coverage is not None:
        source = judge.conformal_sets_ if isinstance(judge, Calibrator) else judge
        if source is None:
            raise ValueError("The file holds no prediction sets. Make it with est-cert calibrate.")
        members, sets = source.predict_set(outputs, coverage), judge.conformal_sets_
        columns += [("set", _joined(members, names))]
        promise = "is guaranteed for images from the source that the model has labels from"
        if sets and not sets.is_guaranteed(coverage):
            promise = "is an estimate: a guarantee takes more labels from this source"
        size = members.sum(axis=1).mean()
        remarks += [f"The sets hold {size:.2f} classes on average. Their coverage {promise}."]
    if foreign:
        if isinstance(judge, Calibrator):
            raise ValueError("--foreign needs a model's features, so it can't work on scores.")
        columns += [("foreign", (flagged := judge.is_foreign(outputs)).astype(int).tolist())]
        remarks += [
            f"{flagged.mean():.1%} look foreign; of ordinary images, about "
            f"{100 * judge.false_alarms:g}% do."
        ]
    return columns, remarks


def _joined(members: np.ndarray, names: list[Any]) -> list[str]:
    return [in_one_cell(names[k] for k in np.flatnonzero(row)) for row in members]
