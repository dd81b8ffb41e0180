"""The audit of a multi-label head, whose every label is judged alone."""

from collections.abc import Callable

import numpy as np

from est_cert._base.outputs import Outputs
from est_cert._base.scored import CLEAN, Scored
from est_cert.calibration import PerLabel
from est_cert.metrics import ece_noise_floor, summarize_labels
from est_cert.model import UserJob
from est_cert.report import Number, Report, Section, Table
from est_cert.studies._audit._measure import brier_losses, leaders
from est_cert.studies._audit._verdict import Commands
from est_cert.studies._recalibrations import FLAG_NAMES
from est_cert.studies._study import Record, mean_cell, means_table, reliability_picture

_METHODS = ("temperature", "platt", "isotonic")
_COLUMNS = {"accuracy": "Accuracy", "ece": "ECE", "brier": "Brier", "nll": "NLL"}
_LEFT_OUT = (
    "Prediction sets, abstention thresholds, foreign images and the methods for shift all need one "
    "class for each image, so they don't apply to a multi-label head."
)


def multi_label_report(
    held_out: Scored, test: Scored, job: UserJob, settings: Record, commands_for: Commands
) -> Report:
    ways: dict[str, Callable[[Outputs], np.ndarray]] = {"none": _own_probabilities}
    if job.calibrator is not None:
        ways = {"saved": job.calibrator.predict_proba} | ways
    own = next(iter(ways))
    for method in _METHODS:
        calibrator = PerLabel(method, from_logits=held_out.clean.are_logits)
        ways[method] = calibrator.fit(held_out.clean, held_out.labels).predict_proba
    y, sets = test.labels, {CLEAN: test.clean, **test.shifted}
    proba = {name: way(test.clean) for name, way in ways.items()}
    figures = {
        name: {key: summarize_labels(y, way(outputs)) for key, outputs in sets.items()}
        for name, way in ways.items()
    }
    method = leaders({name: brier_losses(y, one).mean(axis=1) for name, one in proba.items()})[0]
    clean = {name: by_set[CLEAN] for name, by_set in figures.items()}
    floor = np.mean([ece_noise_floor(column, n_simulations=50) for column in proba[method].T])
    summary = [
        f"This head has {y.shape[1]} labels. Their mean ECE is {clean[own]['ece']:.3f}; noise "
        f"alone gives {floor:.3f}.",
        _advice(method, clean[own], clean[method]),
    ]
    if commands := commands_for(method):
        summary += ["Next, run:", *commands]

    records = [
        row | {"method": FLAG_NAMES[name], "is_clean": key == CLEAN}
        for name, by_set in figures.items()
        for key, row in by_set.items()
    ]
    columns = {title: mean_cell(key, is_clean=True) for key, title in _COLUMNS.items()}
    columns |= {"ECE, corrupted": mean_cell("ece", is_clean=False)} if test.shifted else {}
    table = means_table("clean", "Means over the labels", records, ["method"], columns)
    each = {name: summarize_labels(y, proba[name], average=False) for name in (own, method)}
    pooled = {FLAG_NAMES[name]: (y.ravel(), proba[name].ravel()) for name in each}
    picture = reliability_picture("reliability", "All the labels' probabilities", pooled)
    sections = [
        Section("All labels", [picture, table]),
        Section("By label", [_by_label(each, y, job)]),
        Section("What was done", [_LEFT_OUT, *job.images.notes]),
    ]
    results = {
        "job": "audit",
        "settings": settings,
        "sizes": {"calibration": len(held_out.labels), "test": len(y)},
        "verdict": {"sentences": summary[:2], "recommended": method},
        "figures": {"clean": clean, "per_label": each},
        "next": commands,
    }
    return Report("Can this model's confidence be trusted?", summary, sections, results)


def _own_probabilities(outputs: Outputs) -> np.ndarray:
    return np.column_stack([one.proba()[:, 1] for one in outputs.labels()])


def _advice(method: str, own: Record, new: Record) -> str:
    if new is own:
        return "Recommended: leave the model as it is. No calibrator does measurably better here."
    return (
        f"Recommended: {method} for each label, the simplest of the best. The mean ECE goes to "
        f"{new['ece']:.3f}, and the accuracy from {own['accuracy']:.1%} to {new['accuracy']:.1%}."
    )


def _by_label(each: dict[str, Record], y: np.ndarray, job: UserJob) -> Table:
    columns = [(name, key) for key in ("ece", "accuracy") for name in each]
    rows = [
        [job.class_name(j), Number(y[:, j].mean(), ".1%"), *(each[m][key][j] for m, key in columns)]
        for j in range(y.shape[1])
    ]
    titles = [f"{_COLUMNS[key]}, {FLAG_NAMES[name]}" for name, key in columns]
    return Table("labels", "On clean images", ["Label", "Applies to", *titles], rows)
