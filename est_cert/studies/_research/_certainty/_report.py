"""The certainty study's page."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from est_cert.report import Number, Report, Section, Table
from est_cert.studies._diagrams import reliability_picture
from est_cert.studies._research._certainty._lines import N_BINS, Line, Outcome
from est_cert.studies._study import METHOD_NAMES, Record, distinct, mean_of, select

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
# The report's own figures on MNIST (its tables 2 to 6). Its ensemble times are per member.
_FIGURES = (
    *("nll", "brier", "ece", "aece", "amce"),
    *("accuracy", "training_seconds", "prediction_seconds"),
)
_PUBLISHED = {
    ("lenet5", "baseline"): (0.30, 0.14, 0.030, 0.027, 0.11, 0.91, 8, 2),
    ("lenet5", "temperature"): (0.30, 0.14, 0.0050, 0.0052, 0.053, 0.91, 3, 3),
    ("lenet5", "ensemble"): (0.25, 0.12, 0.039, 0.039, 0.12, 0.91, 2, 3),
    ("lenet5", "swag"): (0.38, 0.13, 0.049, 0.050, 0.23, 0.92, 108, 84),
    ("vgg16", "baseline"): (0.35, 0.16, 0.025, 0.025, 0.090, 0.89, 40, 19),
    ("vgg16", "temperature"): (0.22, 0.10, 0.0051, 0.0064, 0.050, 0.93, 39, 18),
    ("vgg16", "ensemble"): (0.22, 0.093, 0.079, 0.079, 0.22, 0.92, 39, 19),
    ("vgg16", "swag"): (0.16, 0.050, 0.020, 0.020, 0.25, 0.97, 384, 246),
    ("resnet50", "baseline"): (0.31, 0.15, 0.012, 0.012, 0.085, 0.90, 80, 19),
    ("resnet50", "temperature"): (0.81, 0.38, 0.031, 0.032, 0.068, 0.73, 88, 23),
    ("resnet50", "ensemble"): (0.25, 0.091, 0.15, 0.15, 0.30, 0.96, 111, 39),
}


def certainty_report(
    lines: Sequence[Line], outcomes: Sequence[Outcome], results: dict[str, Any], problems: list[str]
) -> Report:
    records = results["figures"]
    sections = []
    for line in lines:
        own = [outcome for outcome in outcomes if outcome.figures["line"] == line.name]
        if not own:
            continue
        first_seed = {
            METHOD_NAMES[one.figures["method"]]: (one.labels, one.proba)
            for one in own
            if one.figures["seed"] == own[0].figures["seed"]
        }
        caption = "Reliability for the first seed, with uniform and with adaptive bins"
        picture = reliability_picture(f"{line.name}_reliability", caption, first_seed, N_BINS)
        figures = select(records, line=line.name)
        parts = [_describe(line, figures), _line_table(line, figures), picture]
        sections.append(Section(line.title, parts))  # type: ignore[arg-type]
    methods = distinct(records, "method")
    overview = Table(
        "overview",
        f"ECE with {N_BINS} uniform bins, as a mean over the seeds",
        ["Network", *(METHOD_NAMES[method] for method in methods)],
        [
            [line.title, *(mean_of(records, "ece", line=line.name, method=m) for m in methods)]
            for line in lines
        ],
    )
    opening = f"Calibration on unshifted images, at the size of the preset '{results['preset']}'."
    cautions = [text for line in lines for text in _cautions(line, records)]
    summary: list[str | Table] = [opening, *problems, *cautions, overview]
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


def _line_table(line: Line, figures: list[Record]) -> Table:
    rows: list[list[str | Number]] = []
    for method in distinct(figures, "method"):
        own = select(figures, method=method)
        rows.append(
            [METHOD_NAMES[method], *(_with_spread(own, key, f) for key, (_, f) in _COLUMNS.items())]
        )
        if line.dataset == "mnist" and (line.network, method) in _PUBLISHED:
            theirs = dict(zip(_FIGURES, _PUBLISHED[line.network, method]))
            rows.append(
                [
                    f"{METHOD_NAMES[method]} (report)",
                    *(Number(theirs.get(key), "") for key in _COLUMNS),
                ]
            )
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
