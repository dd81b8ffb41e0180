"""The commands that run a job of `est_cert.studies`, and print its report."""

import dataclasses
from pathlib import Path
from typing import Any

import est_cert
from est_cert._base import choices
from est_cert._base.files import to_json
from est_cert._base.progress import one_line, say
from est_cert.cli._commands._saved import load_calibrated
from est_cert.cli._main import start_keras
from est_cert.report import Report

_FAILED = _BREACHED = 1


def run(job: str, out: str, **options: Any) -> int:
    start_keras()
    report = getattr(est_cert.studies, job)(out=out, **options)
    _show(report, out)
    return _FAILED if report.results.get("failures") else 0


def train(**options: Any) -> int:
    start_keras()
    names = [field.name for field in dataclasses.fields(est_cert.training.Recipe)]
    given = {name: options.pop(name) for name in names if name in options}
    is_pretrained = options.get("network", "lenet5") not in choices.NETWORKS
    defaults = choices.FINE_TUNINGS[options.get("fine_tune", "head")] if is_pretrained else {}
    recipe = est_cert.training.Recipe(**defaults | given)
    return run("train_and_calibrate", recipe=recipe, **options)


def monitor(file: str, out: str | None = None, as_json: bool = False, **options: Any) -> int:
    model = load_calibrated(file, adapt=True)
    report = est_cert.monitor(model, file=file, out=out, **options)
    if as_json:
        print(to_json(report.results["figures"]))
    else:
        table, *notes = report.sections[0].parts
        print(table, *map(one_line, notes), "", sep="\n")  # the answer comes last, to stay in sight
        _show(report, out)
    return _BREACHED if report.results["alarm"] else 0


def _show(report: Report, out: str | None) -> None:
    print(report, flush=True)
    if out is not None:
        say(f"\nThe full report is {Path(out, 'report.html')}")
