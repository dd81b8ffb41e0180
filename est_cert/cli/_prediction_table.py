"""The columns that ``est-cert predict`` writes."""

from typing import Any

import numpy as np

from est_cert._base.csv_files import in_one_cell
from est_cert.calibration import Calibrator
from est_cert.cli._inputs import Batch

Columns = list[tuple[str, list[Any]]]


def check_columns(judge: Any, coverage: float | None, foreign: bool) -> None:
    """Try the extra columns on a made-up image, so that a refusal comes before the long work."""
    if isinstance(judge, Calibrator):
        if foreign:
            raise ValueError("--foreign needs a model's features, so it can't work on scores.")
    elif foreign or coverage is not None:
        outputs = judge.observe(np.resize(judge.pixel_range_, (1, *judge.image_shape_)))
        if foreign:
            judge.is_foreign(outputs)
        if coverage is not None:
            judge.predict_set(outputs, coverage)


def columns_of(
    batch: Batch, abstain_below: float | None, coverage: float | None, foreign: bool
) -> tuple[Columns, list[str]]:
    """The columns, and a sentence on each extra one."""
    calibrator, outputs = batch.calibrator, batch.outputs
    names: list[Any] = batch.class_names or list(range(outputs.n_classes))
    predicted, confidence = calibrator.predict(outputs), calibrator.predict_confidence(outputs)
    columns: Columns = [("file", batch.names)]
    if outputs.multi_label:
        proba = calibrator.predict_proba(outputs).T.tolist()
        columns += [("labels", _joined(predicted, names))]
        columns += [(f"p_{name}", cells) for name, cells in zip(names, proba)]
        confidence = confidence.min(axis=1)  # abstain if any label is in doubt
    else:
        columns += [("class", [names[k] for k in predicted]), ("confidence", confidence.tolist())]
    remarks = []
    if abstain_below is not None:
        columns += [("abstain", (abstains := confidence < abstain_below).astype(int).tolist())]
        remarks += [f"Abstained on {abstains.sum():,} of them."]
    if coverage is not None:
        members = _sets(batch, coverage)
        columns += [("set", _joined(members, names))]
        sizes = members.sum(axis=1)
        remarks += [
            f"The sets hold {sizes.mean():.2f} classes on average, and {np.sum(sizes == 0):,} are "
            "empty. Their coverage is guaranteed only on a source that the model has labels from."
        ]
    if foreign:
        columns += [("foreign", (flagged := batch.judge.is_foreign(outputs)).astype(int).tolist())]
        remarks += [
            f"{flagged.mean():.1%} look foreign; of ordinary images, up to "
            f"{100 * batch.judge.false_alarms:g}% do."
        ]
    return columns, remarks


def to_label(names: list[str], count: int) -> list[str]:
    """At random: any cleverer choice would spoil the interval and the sets' guarantee."""
    return [names[row] for row in np.random.default_rng(0).permutation(len(names))[:count]]


def _sets(batch: Batch, coverage: float) -> np.ndarray:
    if not isinstance(batch.judge, Calibrator):
        return batch.judge.predict_set(batch.outputs, coverage)
    if batch.sets is None:
        raise ValueError("The file holds no prediction sets. Make it with est-cert calibrate.")
    return batch.sets.predict_set(batch.outputs, coverage)


def _joined(members: np.ndarray, names: list[Any]) -> list[str]:
    return [in_one_cell(names[k] for k in np.flatnonzero(row)) for row in members]
