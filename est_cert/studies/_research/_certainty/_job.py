"""Choosing the certainty study's cases, and running them."""

import dataclasses
from collections.abc import Sequence

from est_cert._base.arguments import check_choice
from est_cert._base.files import PathLike, writable_folder
from est_cert.report import Report
from est_cert.studies._research._certainty._lines import PRESETS, Trial
from est_cert.studies._research._certainty._report import certainty_report
from est_cert.studies._research._engine._runner import Runner
from est_cert.studies._study import failure_notes, overridden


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
    available = {line.name: line for line in PRESETS[preset]}
    for name in cases or ():
        check_choice("Each case", name, available)
    lines = [
        overridden(
            available[name],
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
        for name in dict.fromkeys(cases or available)
    ]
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
        "figures": [outcome.figures for outcome in outcomes],
        "failures": runner.failures,
    }
    report = certainty_report(lines, outcomes, results, failure_notes(runner.failures))
    report.write(out)
    return report
