"""Running the certainty study's cases, and its page."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from est_cert._base.arguments import check_choice
from est_cert._base.files import PathLike, writable_folder
from est_cert.report import Number, Report, Section, Table
from est_cert.studies._research._certainty._lines import N_BINS, PRESETS, Line, Trial
from est_cert.studies._research._engine import Runner
from est_cert.studies._study import (
    METHOD_NAMES,
    Record,
    chosen_cases,
    distinct,
    failure_notes,
    mean_cell,
    means_table,
    reliability_picture,
    select,
)

_COLUMNS = {
    "accuracy": ("Accuracy", ".3f"),
    "nll": ("NLL", ".3f"),
    "brier": ("Brier", ".3f"),
    "ece": ("ECE", ".4f"),
    "aece": ("AECE", ".4f"),
    "amce": ("AMCE", ".3f"),
    "ece_noise_floor": ("ECE noise floor", ".4f"),
    "overconfidence": ("Confidence - accuracy", ".4f"),
    "training_seconds": ("Training (s)", ".0f"),
    "prediction_seconds": ("Prediction (s)", ".0f"),
}
_PUBLISHED = Path(__file__).with_name("published.csv")


def certainty_study(
    out: PathLike,
    *,
    preset: str = "quick",
    cases: Sequence[str] | None = None,
    methods: Sequence[str] | None = None,
    dataset: str | None = None,
    epochs: int | None = None,
    swag_epochs: int | None = None,
    train_size: int | None = None,
    calibration_size: int | None = None,
    test_size: int | None = None,
    n_members: int | None = None,
    n_samples: int | None = None,
    n_seeds: int | None = None,
    mixed_precision: bool = False,
    seed: int = 0,
    scheduler: str | None = None,
    progress: bool = True,
) -> Report:
    """Run the study of "Can You Trust Your Deep Neural Network?", or resume it, and report on it.

    The arguments are the flags of ``est-cert study certainty``; None keeps the preset's value.

    Parameters
    ----------
    out : path
        The folder for report.html, results.json, and the tables and pictures.
    preset : {"quick", "cpu", "paper"}, default="quick"
        A minute or two; hours on 2 cores; or full size, for a GPU.
    cases, methods : sequences of str or None, default=None
        Run only these of the preset's cases, and only these methods.
    dataset : str or None, default=None
        The presets use "mnist", or "digits" for "quick".
    swag_epochs : int or None, default=None
        SWAG's epochs, of which the last half is averaged.
    n_seeds : int or None, default=None
        How many repeats, with seeds from ``seed`` upwards.
    epochs, train_size, calibration_size, test_size, n_members, n_samples : int or None
        The sizes of the training, the splits and the averages, as in `shift_study`.
    mixed_precision, seed, scheduler, progress : various
        As in `shift_study`.

    Returns
    -------
    Report
        As written to ``out``.

    Examples
    --------
    >>> print(certainty_study("runs/certainty", methods=["baseline"]))  # doctest: +SKIP
    """
    check_choice("preset", preset, PRESETS)
    lines = chosen_cases(
        PRESETS[preset],
        cases,
        methods=methods and tuple(dict.fromkeys(methods)),
        dataset=dataset,
        epochs=epochs,
        swag_epochs=swag_epochs,
        train_size=train_size,
        calibration_size=calibration_size,
        test_size=test_size,
        n_members=n_members,
        n_samples=n_samples,
        n_seeds=n_seeds,
        mixed_precision=mixed_precision,
    )
    runner = Runner(writable_folder(out) / "cache", scheduler, progress)
    trials = [Trial(line, seed + repeat) for line in lines for repeat in range(line.n_seeds)]
    wanted = [(trial, method) for trial in trials for method in trial.line.methods]
    runner.run(task for trial, method in wanted for task in trial.tasks_of(method))

    outcomes = [
        trial.outcome(method, runner)
        for trial, method in wanted
        if all(map(runner.is_done, trial.tasks_of(method)))
    ]
    results = {
        "job": "certainty",
        "preset": preset,
        "seed": seed,
        "cases": [dataclasses.asdict(line) for line in lines],
        "figures": [figures for figures, _ in outcomes],
        "failures": runner.failures,
    }
    report = _report(lines, results, [pair for _, pair in outcomes])
    report.write(out)
    return report


def _report(lines: Sequence[Line], results: Record, predictions: Sequence[Any]) -> Report:
    """``predictions`` has the labels and the probabilities for each record of the figures."""
    records, sections = results["figures"], []
    for line in lines:
        if own := select(records, line=line.name):
            first_seed = {
                METHOD_NAMES[row["method"]]: pair
                for row, pair in zip(records, predictions)
                if row in select(own, seed=own[0]["seed"])
            }
            caption = "Reliability for the first seed, with uniform and with adaptive bins"
            picture = reliability_picture(f"{line.name}_reliability", caption, first_seed, N_BINS)
            sections += [Section(line.title, [_describe(line, own), _table(line, own), picture])]
    titled = [r | {"network": one.title} for one in lines for r in select(records, line=one.name)]
    columns = {METHOD_NAMES[m]: mean_cell("ece", method=m) for m in distinct(records, "method")}
    caption = f"ECE with {N_BINS} uniform bins, as a mean over the seeds"
    summary: list[str | Table] = [
        f"Calibration on unshifted images, at the size of the preset '{results['preset']}'.",
        *failure_notes(results["failures"]),
        *(text for line in lines for text in _cautions(line, records)),
        means_table("overview", caption, titled, ["network"], columns),
    ]
    return Report("The certainty study", summary, sections, results)


def _cautions(line: Line, records: list[Record]) -> list[str]:
    """A network that only guesses is well calibrated, and would seem to win."""
    own = select(records, line=line.name)
    best = max((row["accuracy"] for row in own), default=0)
    return [
        f"{line.title}: {METHOD_NAMES[row['method']]} (seed {row['seed']}) is only "
        f"{row['accuracy']:.0%} accurate, so its calibration error says little."
        for row in own
        if row["accuracy"] < best / 2
    ]


def _describe(line: Line, figures: list[Record]) -> str:
    sentences = [
        f"{line.dataset}: {line.train_size:,} train, {line.calibration_size:,} calibration and "
        f"{line.test_size:,} test images. {line.epochs} epochs, and {line.n_seeds} seed(s)."
    ]
    if scaled := select(figures, method="temperature"):
        sentences.append(f"The temperature is {_with_spread(scaled, 'temperature', '.2f')}.")
    if ensembles := select(figures, method="ensemble"):
        best = _with_spread(ensembles, "best_member_nll", ".3f")
        sentences.append(f"The best of the {line.n_members} ensemble members has an NLL of {best}.")
    if select(figures, method="swag"):
        sentences.append(f"SWAG trains for {line.swag_epochs} epochs, and averages the last half.")
    if {"swag", "dropout"} & set(line.methods):
        sentences.append(f"A prediction averages {line.n_samples} samples.")
    return " ".join(sentences)


def _table(line: Line, figures: list[Record]) -> Table:
    published = pd.read_csv(_PUBLISHED, comment="#").to_dict("records")
    rows: list[list[str | Number]] = []
    for method in distinct(figures, "method"):
        title, own = METHOD_NAMES[method], select(figures, method=method)
        rows.append([title, *(_with_spread(own, key, f) for key, (_, f) in _COLUMNS.items())])
        if line.dataset == "mnist":
            for theirs in select(published, network=line.network, method=method):
                rows.append([f"{title} (report)", *(Number(theirs.get(k), "") for k in _COLUMNS)])
    return Table(
        line.name,
        "The report's tables 2 to 6; ± is the standard deviation over seeds. The report's own rows "
        "are at its full size, on a GPU, with ensemble times per member.",
        ["Method", *(name for name, _ in _COLUMNS.values())],
        rows,
    )


def _with_spread(records: list[Record], figure: str, style: str) -> Number:
    values = [row[figure] for row in records]
    spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Number(float(np.mean(values)), style, spread=spread)
