"""The commands that write a folder with a report."""

import dataclasses
from pathlib import Path
from typing import Any

from est_cert import studies
from est_cert._base.progress import say
from est_cert.report import Report
from est_cert.training import Recipe


def demo(out: str, **options: Any) -> int:
    return _show(studies.demo(out, **options), out)


def audit(out: str, **options: Any) -> int:
    return _show(studies.audit(out=out, **options), out)


def train(out: str, **options: Any) -> int:
    names = [field.name for field in dataclasses.fields(Recipe)]
    recipe = Recipe(**{name: options.pop(name) for name in names if name in options})
    return _show(studies.train_and_calibrate(out, recipe=recipe, **options), out)


def certainty_study(out: str, **options: Any) -> int:
    return _show(studies.certainty_study(out, **options), out)


def shift_study(out: str, **options: Any) -> int:
    return _show(studies.shift_study(out, **options), out)


def _show(report: Report, out: str) -> int:
    print(report, flush=True)
    say(f"\nThe full report is {Path(out, 'report.html')}")
    return 1 if report.results.get("failures") else 0
