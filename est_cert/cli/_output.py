"""What several commands print."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from est_cert._base.progress import one_line, say

if TYPE_CHECKING:
    from est_cert.report import Report


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(one_line(note))


def show_report(report: "Report", out: str) -> int:
    print(report, flush=True)
    say(f"\nThe full report is {Path(out, 'report.html')}")
    return 1 if report.results.get("failures") else 0
