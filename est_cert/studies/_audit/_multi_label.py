"""The audit of a multi-label head, whose every label is judged alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from est_cert._base.groups import check_groups
from est_cert._base.outputs import Outputs
from est_cert._base.scored import CLEAN, Scored
from est_cert.calibration import PerLabel
from est_cert.metrics import ece_noise_floor, summarize_labels
from est_cert.model import UserJob
from est_cert.report import Number, Report, Section, Table
from est_cert.studies._audit._measure import brier_losses, leaders
from est_cert.studies._audit._next import NextSteps
from est_cert.studies._audit._report import TITLE
from est_cert.studies._audit._verdict import is_bad_news
from est_cert.studies._pages import quoted, reliability_of
from est_cert.studies._study import FLAG_NAMES as NAMES
from est_cert.studies._study import Record, mean_cell, means_table

_METHODS = ("temperature", "platt", "isotonic")
_COLUMNS = {"accuracy": "Accuracy", "ece": "ECE", "brier": "Brier", "nll": "NLL"}
_LEFT_OUT = (
    "Prediction sets, abstention thresholds, foreign images and the methods for shift all need one "
    "class for each image, so they don't apply to a multi-label head."
)


def multi_label_report(
    held_out: Scored,
    test: Scored,
    groups: np.ndarray | None,
    job: UserJob,
    results: Record,
    steps: NextSteps,
) -> Report:
    ways: dict[str, Callable[[Outputs], np.ndarray]] = {
        "none": lambda outputs: np.column_stack([one.proba()[:, 1] for one in outputs.labels()])
    }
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
    losses = {name: brier_losses(y, one).mean(axis=1) for name, one in proba.items()}
    if own != "none":  # no command takes a saved model back to its bare network
        del losses["none"]
    method = leaders(losses, check_groups(groups, len(y)))[0]
    clean = {name: by_set[CLEAN] for name, by_set in figures.items()}
    each = {name: summarize_labels(y, proba[name], average=False) for name in (own, method)}
    floor = np.mean([ece_noise_floor(column, n_simulations=50) for column in proba[own].T])
    worst = int(np.argmax(each[own]["ece"]))
    sentences = [
        f"This head has {y.shape[1]} labels, whose mean calibration error on {len(y):,} held-out "
        f"images is {clean[own]['ece']:.3f}; chance alone gives {floor:.3f}.",
        f"The worst is {quoted(job.class_name(worst))}, at {each[own]['ece'][worst]:.3f}.",
        "Recommended: leave the model as it is."
        if method == own
        else f"Recommended: {method} for each label, which takes that mean to "
        f"{clean[method]['ece']:.3f}, and the accuracy from {clean[own]['accuracy']:.1%} to "
        f"{clean[method]['accuracy']:.1%}.",
    ]

    records = [
        row | {"method": NAMES[name], "is_clean": key == CLEAN}
        for name, by_set in figures.items()
        for key, row in by_set.items()
    ]
    columns = {title: mean_cell(key, is_clean=True) for key, title in _COLUMNS.items()}
    columns |= {"ECE, corrupted": mean_cell("ece", is_clean=False)} if test.shifted else {}
    sections = [
        Section("Each label", [_by_label(each, y, job)]),
        Section(
            "Every method",
            [means_table("clean", "Means over the labels", records, ["method"], columns)],
        ),
        Section("What was done", [_LEFT_OUT, *job.images.notes]),
    ]
    picture = reliability_of({NAMES[name]: (y.ravel(), proba[name].ravel()) for name in each})
    commands = steps.deploying(method)
    results = results | {
        "verdict": {"sentences": sentences, "recommended": method},
        "figures": {"clean": clean, "per_label": each},
        "next": commands.lines,
    }
    summary: list[Any] = [*sentences, picture, commands]
    return Report(TITLE, summary, sections, results, folded=True, alarming=is_bad_news(summary[0]))


def _by_label(each: dict[str, Record], y: np.ndarray, job: UserJob) -> Table:
    columns = [(name, key) for key in ("ece", "accuracy") for name in each]
    rows = [
        [job.class_name(j), Number(y[:, j].mean(), ".1%"), *(each[m][key][j] for m, key in columns)]
        for j in range(y.shape[1])
    ]
    titles = [f"{_COLUMNS[key]}, {NAMES[name]}" for name, key in columns]
    return Table("labels", "On clean images", ["Label", "Applies to", *titles], rows)
