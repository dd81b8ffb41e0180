"""The columns that ``est-cert predict`` writes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from est_cert._base.files import in_one_cell
from est_cert.cli._inputs import Batch

if TYPE_CHECKING:
    from est_cert.model import CalibratedModel

Columns = list[tuple[str, list[Any]]]


def check_columns(model: "CalibratedModel", coverage: float | None, foreign: bool) -> None:
    """Try the extra columns on a made-up image, so that a refusal comes before the long work."""
    if foreign or coverage is not None:
        outputs = model.observe(np.resize(model.pixel_range_, (1, *model.image_shape_)))
        if foreign:
            model.is_foreign(outputs)
        if coverage is not None:
            model.predict_set(outputs, coverage)


def columns_of(
    batch: Batch, abstain_below: float | None, coverage: float | None, foreign: bool
) -> tuple[Columns, list[str]]:
    """The columns, and a sentence on each extra one."""
    calibrator, outputs, model = batch.calibrator, batch.outputs, batch.model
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
    if calibrator.reclassifies and not calibrator.keeps_class:
        remarks += [f"{np.sum(predicted != outputs.top):,} have another class than the network's."]
    if abstain_below is not None:
        columns += [("abstain", (abstains := confidence < abstain_below).astype(int).tolist())]
        remarks += [f"Abstained on {abstains.sum():,} of them."]
    if coverage is not None:
        if (sets := (model or calibrator).conformal_sets_) is None:
            raise ValueError("The file holds no prediction sets. Make it with est-cert calibrate.")
        members = (model or sets).predict_set(outputs, coverage)
        columns += [("set", _joined(members, names))]
        promise = "is guaranteed for images from the source that the model has labels from"
        if not sets._is_guaranteed(coverage):
            promise = "is an estimate: a guarantee takes more labels from this source"
        size = members.sum(axis=1).mean()
        remarks += [f"The sets hold {size:.2f} classes on average. Their coverage {promise}."]
    if foreign:
        if model is None:
            raise ValueError("--foreign needs a model's features, so it can't work on scores.")
        columns += [("foreign", (flagged := model.is_foreign(outputs)).astype(int).tolist())]
        remarks += [
            f"{flagged.mean():.1%} look foreign; of ordinary images, about "
            f"{100 * model.false_alarms:g}% do."
        ]
    return columns, remarks


def to_label(names: list[str], count: int) -> list[str]:
    """At random: any cleverer choice would spoil the interval and the sets' guarantee."""
    return [names[row] for row in np.random.default_rng(0).permutation(len(names))[:count]]


def _joined(members: np.ndarray, names: list[Any]) -> list[str]:
    return [in_one_cell(names[k] for k in np.flatnonzero(row)) for row in members]
