"""The certainty study: its experiments at each preset's size, their tasks, and its page."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from est_cert._base.arguments import check_choice, check_count
from est_cert._base.choices import CERTAINTY_METHODS
from est_cert._base.files import PathLike, writable_folder
from est_cert._base.outputs import softmax
from est_cert.calibration import TemperatureScaling
from est_cert.metrics import ece_noise_floor, summarize
from est_cert.report import Number, Report, Section, Table
from est_cert.studies._research._engine import (
    Data,
    Runner,
    Task,
    labelled_data,
    pooled_logits,
    predict_images,
    splits_of,
    training_tasks,
)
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
from est_cert.studies._train._methods import MethodSettings
from est_cert.training import Recipe

_SWAG_RATE = 0.005  # the report says only that the rate falls; this halves it
N_BINS = 20  # as in the report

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


@dataclass(frozen=True, kw_only=True)
class Line:
    """One network at one size. The defaults are the report's."""

    name: str
    title: str
    network: str
    train_size: int
    dataset: str = "mnist"
    calibration_size: int = 2000
    test_size: int = 40_000
    methods: tuple[str, ...] = CERTAINTY_METHODS
    epochs: int = 10
    swag_epochs: int = 120
    swag_momentum: float = 0.9
    n_members: int = 10
    n_samples: int = 30
    dropout_rate: float | None = None
    n_seeds: int = 1
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        check_count("The number of seeds", self.n_seeds)
        check_count("SWAG's epochs", self.swag_epochs, minimum=5)
        for method in self.methods:
            check_choice("Each method", method, CERTAINTY_METHODS)

    def training_of(self, method: str, seed: int) -> MethodSettings:
        swag = Recipe(epochs=self.swag_epochs, momentum=self.swag_momentum)
        return MethodSettings(
            network=self.network,
            method=method if method in ("swag", "dropout") else "baseline",
            recipe=swag if method == "swag" else Recipe(epochs=self.epochs),
            swag_rate=_SWAG_RATE if method == "swag" else None,
            n_members=self.n_members if method == "ensemble" else 1,
            n_samples=self.n_samples,
            dropout_rate=self.dropout_rate if method == "dropout" else None,
            mixed_precision=self.mixed_precision,
            seed=seed,
        )


_LENET = Line(name="lenet5", title="LeNet-5", network="lenet5", train_size=900, n_seeds=3)
# Dropout comes before every layer, so such deep networks need a low rate to learn.
_deep = partial(Line, dropout_rate=0.02)
_DEEP = [  # the momentum is from the report's section 4.2
    _deep(name="vgg16", title="VGG-16", network="vgg16", train_size=5000, swag_momentum=0.5),
    _deep(name="resnet50", title="ResNet-50", network="resnet50", train_size=6000),
]


def _reduced(line: Line) -> Line:
    """Small enough to run every method on a CPU, and with a baseline of its own to judge them."""
    return replace(
        line,
        name=f"{line.name}_reduced",
        title=f"{line.title}, reduced",
        train_size=640,
        calibration_size=1000,
        test_size=1500,
        epochs=6,
        swag_epochs=10,
        swag_momentum=0.9,  # it has only 100 steps in which to learn
        n_members=3,
        n_samples=5,
    )


PRESETS = {
    "quick": [
        replace(
            _LENET,
            dataset="digits",
            calibration_size=300,
            test_size=500,
            swag_epochs=16,
            n_members=3,
            n_samples=5,
            n_seeds=1,
        )
    ],
    "cpu": [
        _LENET,
        *(replace(line, test_size=10_000, methods=("baseline", "temperature")) for line in _DEEP),
        *map(_reduced, _DEEP),
    ],
    "paper": [_LENET, *_DEEP],
}


class Trial:
    def __init__(self, line: Line, seed: int) -> None:
        self.line, self.seed = line, seed
        splits, label = splits_of(line, seed), f"{line.name} seed {seed}"
        self.calibration, self.test = labelled_data(splits.calibration), labelled_data(splits.test)
        data = labelled_data(splits.train), self.calibration, splits.num_classes
        self.networks = {
            method: training_tasks(label, line.training_of(method, seed), *data)
            for method in line.methods
        }

    def tasks_of(self, method: str) -> list[Task]:
        """Each network's test predictions; for temperature scaling, those for its fit come last."""
        tasks = [_prediction(network, "test", self.test) for network in self.networks[method]]
        if method == "temperature":
            tasks.append(_prediction(self.networks[method][0], "calibration", self.calibration))
        return tasks

    def outcome(self, method: str, runner: Runner) -> tuple[Record, tuple[np.ndarray, np.ndarray]]:
        """The method's figures, and the test labels with its probabilities."""
        predictions = [runner.result(task) for task in self.tasks_of(method)]
        training = sum(float(runner.field(task, "seconds")) for task in self.networks[method])
        labels, temperature = self.test.arrays["y"], 1.0
        extra: Record = {}
        if method == "temperature":
            started, held_out = time.perf_counter(), predictions.pop()
            scaling = TemperatureScaling(from_logits=True)
            scaling.fit(held_out["logits"][0], self.calibration.arrays["y"])
            training += float(held_out["seconds"]) + time.perf_counter() - started
            extra["temperature"] = temperature = scaling.temperature_
        members = [prediction["logits"][0] for prediction in predictions]
        if method == "ensemble":
            extra["best_member_nll"] = min(summarize(labels, softmax(m))["nll"] for m in members)
        proba = softmax(pooled_logits(members), temperature)
        figures = {
            "line": self.line.name,
            "seed": self.seed,
            "method": method,
            **summarize(labels, proba, n_bins=N_BINS),
            "ece_noise_floor": ece_noise_floor(proba, n_bins=N_BINS, n_simulations=50),
            "overconfidence": np.mean(proba.max(1) - (proba.argmax(1) == labels)),
            "training_seconds": training,
            "prediction_seconds": sum(float(one["seconds"]) for one in predictions),
        }
        return figures | extra, (labels, proba)


def _prediction(network: Task, part: str, images: Data) -> Task:
    label = f"predict {network.label.removeprefix('train ')}: {part}"
    return Task(label, predict_images, {}, {"model": network, "images": images})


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
    out, preset, cases, methods : path and options
        Where to write, at which size, and which parts to run, as in `shift_study`.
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
