"""``est-cert evaluate``, which imports Keras only to run a model."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from est_cert._base.class_mix import has_mix, prevalence_of, weights_for_mix
from est_cert._base.class_names import positive_class
from est_cert._base.events import Pair, checked, events, in_columns
from est_cert._base.files import to_json
from est_cert._base.groups import check_groups
from est_cert._base.progress import say
from est_cert.cli._commands._shared import IMAGE_FLAGS, mix_of, name_of, refuse, say_notes
from est_cert.data import read_predictions
from est_cert.metrics import (
    OperatingPoint,
    bootstrap_interval,
    calibration_p_value,
    ece_noise_floor,
    expected_calibration_error,
    summarize_binary,
    summarize_sites,
)
from est_cert.report import Table

if TYPE_CHECKING:
    from est_cert.cli._commands._saved import Batch

_N_RESAMPLES = 200
_OTHER_ERRORS = ("aece", "amce")
_MOST_SITES = 20

Part = tuple[dict[str, Any], str]  # for the JSON, and as text


@dataclass
class _Rows:
    figures: dict[str, float]
    events: Pair  # what the calibration error is of: what happened, and its stated chance
    answers: Pair  # whether each class is right, and its confidence
    columns: dict[str, np.ndarray]
    classes: Pair | None  # the labels and the probabilities, if there is one for each class
    class_names: list[str] | None
    shares: np.ndarray | None = None  # of the stated class mix
    point: OperatingPoint | None = None
    flags: np.ndarray | None = None


def run(
    file: str,
    data: str | None = None,
    n_bins: int = 15,
    as_json: bool = False,
    all_metrics: bool = False,
    groups: str | None = None,
    by: str | None = None,
    positive: str | None = None,
    **reading: Any,
) -> None:
    reading["other_columns"] = [column for column in (groups, by) if column]
    rows = _of_calibrated(file, data, **reading) if data else _of_predictions(file, **reading)
    happened, confidence = rows.events
    if is_multi_label := confidence.ndim == 2:
        given = {"groups": groups, "by": by, "positive": positive}
        refuse(filter(given.get, given), "needs one class for each image, not several labels")
    units = check_groups(rows.columns[groups], len(happened)) if groups else None
    pairs = zip(happened.T, confidence.T) if is_multi_label else [rows.events]
    rows.figures["ece"] = fmean(expected_calibration_error(*one, n_bins=n_bins) for one in pairs)
    judged = _class_to_judge(rows, positive)
    parts = [] if judged is None else [_clinical(rows, judged, units)]
    parts += [_sites(rows, by, units)] if by else []
    if as_json:
        print(to_json(rows.figures | {k: v for found, _ in parts for k, v in found.items()}))
        return
    shown = [one for one in rows.figures.items() if all_metrics or one[0] not in _OTHER_ERRORS]
    size = "" if units is None else f" in {units.max() + 1:,} groups"
    print(Table("", f"{len(happened):,} predictions{size}", ["metric", "value"], shown))
    if is_multi_label:
        print(f"\nEach is a mean over the {confidence.shape[1]} labels.")
        return
    for text in (_on_the_ece(rows.events, n_bins, units), *(text for _, text in parts)):
        print(f"\n{text}")


def _of_predictions(file: str, **reading: Any) -> _Rows:
    if Path(file).suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{file} is not calibrated yet. Judge it with est-cert audit.")
    if Path(file).suffix.lower() == ".estcert":
        raise ValueError(f"Give {file} something new to be scored on, with --data.")
    for_models = {*IMAGE_FLAGS, "adapt", "reclassify"}
    refuse(reading.keys() & for_models, "applies only to a calibrated model, with --data")
    found = read_predictions(file, **reading)
    say_notes(found.notes)
    if found.top_label_only or found.y_true.ndim == 2:
        pair = found.y_true == 1, found.y_proba
        return _Rows(found.summarize(), pair, pair, found.other_columns, None, None)
    labels, proba = classes = checked(found.y_true, found.y_proba)
    answers = events(labels, in_columns(proba))
    return _Rows(
        found.summarize(),
        events(*classes),
        answers,
        found.other_columns,
        classes,
        found.class_names,
    )


def _of_calibrated(file: str, data: str, **reading: Any) -> _Rows:
    from est_cert.cli._commands._saved import open_batch  # scikit-learn is slow to load

    if Path(file).suffix.lower() in (".csv", ".tsv", ".txt", ".npy", ".npz"):
        raise ValueError("--data goes with a calibrated model. For predictions, use --labels.")
    batch = open_batch(file, data, labelled=True, **reading)
    calibrator, outputs, labels = batch.calibrator, batch.outputs, np.asarray(batch.labels)
    figures = calibrator.evaluate(outputs, labels)
    top, confidence = calibrator.predict(outputs), calibrator.predict_confidence(outputs)
    judged = answers = top == labels, confidence
    if outputs.is_sigmoid or outputs.multi_label:  # as `figures` is, on the probability of a 1
        judged = labels == 1, np.where(top, confidence, 1 - confidence)
    classes = None if outputs.multi_label else checked(labels, calibrator.predict_proba(outputs))
    rows = _Rows(figures, judged, answers, batch.other_columns, classes, batch.class_names)
    if calibrator.class_mix_:
        rows.shares = calibrator.class_mix_.shares
        _say_other_mix(batch, rows.shares)
    if calibrator.operating_point_:
        rows.point, rows.flags = calibrator.operating_point_, calibrator.predict_flag(outputs)
    return rows


def _say_other_mix(batch: "Batch", stated: np.ndarray) -> None:
    """Test sets are often balanced, and a model for another mix then looks badly calibrated."""
    labels = np.asarray(batch.labels)
    if has_mix(labels, stated):
        return
    text = (
        f"The model is for {mix_of(stated, batch.class_names)}. These rows have another, so it "
        "will look badly calibrated on them."
    )
    if (counts := np.bincount(labels, minlength=len(stated)))[stated > 0].all():
        weights = weights_for_mix(stated, counts)[labels]
        figures = batch.calibrator.evaluate(batch.outputs, labels, sample_weight=weights)
        accuracy, ece = figures["accuracy"], figures["ece"]
        text += f" Weighted to it, the accuracy is {accuracy:.4f}, and the ECE {ece:.4f}."
    say(text)


def _on_the_ece(judged: Pair, n_bins: int, groups: np.ndarray | None) -> str:
    def ece(*rows: Any) -> float:
        return expected_calibration_error(*rows, n_bins=n_bins)

    low, high = bootstrap_interval(ece, *judged, n_resamples=_N_RESAMPLES, groups=groups)
    if groups is None:
        perfect = f"score {ece_noise_floor(judged[1], n_bins=n_bins):.4f}"
    else:  # the noise floor is that of independent rows
        chance = calibration_p_value(*judged, groups=groups)
        perfect = (
            f"stray so far with a chance of {'under ' * (chance < 0.001)}{max(chance, 0.001):.3f}"
        )
    return (
        f"ECE uses {n_bins} uniform bins. Its 95% interval is {low:.4f} to {high:.4f}, and a "
        f"perfectly calibrated model would {perfect}."
    )


def _class_to_judge(rows: _Rows, wanted: str | None) -> int | None:
    """The class that is named, or flagged, or the second of two."""
    if rows.classes is None:
        refuse(["positive"] * bool(wanted), "needs a score for each class")
        return None
    labels, proba = rows.classes
    n_classes = proba.shape[1] if proba.ndim == 2 else 2
    if wanted:
        return positive_class(wanted, n_classes, rows.class_names)
    positive = rows.point.positive if rows.point else 1
    has_both = 0 < np.mean(labels == positive) < 1
    if rows.point and not has_both:
        say("The threshold can't be judged without rows of its class and of others.")
    return positive if has_both and (rows.point or n_classes == 2) else None


def _clinical(rows: _Rows, positive: int, groups: np.ndarray | None) -> Part:
    assert rows.classes is not None
    labels, proba = rows.classes
    prevalence = prevalence_of(positive, labels, rows.shares)
    table = summarize_binary(labels, proba, positive=positive, prevalence=prevalence, groups=groups)
    rule, promise = "from a probability of 0.5", None
    if rows.point and rows.point.positive == positive and rows.flags is not None:
        rates, prevalence, promise = rows.point._judged(labels, rows.flags, groups, prevalence)
        table.loc[rates.index], rule = rates, "by the saved threshold"
    name = name_of(positive, rows.class_names)
    caption = f"Flagging {name} {rule}, at a prevalence of {100 * prevalence:.3g}%"
    text = str(Table("", caption, ["metric", "value", "95% from", "to"], [*table.itertuples()]))
    found = {"positive": positive, "binary": table.to_dict("index")}
    if promise:
        found["promise"], text = promise[0], f"{text}\n\n{promise[1]}"
    return found, text


def _sites(rows: _Rows, column: str, groups: np.ndarray | None) -> Part:
    table = summarize_sites(*rows.answers, rows.columns[column], groups=groups)
    alarms = table[["worse", "overconfident"]]
    notes = [", ".join(alarms.columns[marks]) for marks in alarms.to_numpy()[:_MOST_SITES]]
    lines = [(*row[:6], note) for row, note in zip(table.itertuples(), notes)]
    header = [column, "rows", "accuracy", "95% from", "to", "confidence", "beyond chance"]
    caption = f"By {column}, the worst first"
    if len(table) > _MOST_SITES:
        caption += f": {_MOST_SITES} of {len(table):,}, and --json has all"
    return {"by": table.to_dict("index")}, str(Table("", caption, header, lines))
