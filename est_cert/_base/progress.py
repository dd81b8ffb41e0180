"""Progress on standard error: a bar in a terminal or notebook, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

_SECONDS_BETWEEN_LINES = 10


class Advance(Protocol):
    def __call__(self, steps: int = 1, note: str = "") -> None: ...


def one_line(message: object) -> str:
    """Without line ends, or the control characters with which a file's name could move a cursor."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(str(message).split()))


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, total: int | None, *, shown: bool = True) -> Iterator[Advance]:
    if not shown:
        yield lambda steps=1, note="": None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    is_live = console.is_terminal or console.is_jupyter
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task(label, total=total, note="")
    last_line = time.monotonic()

    def advance(steps: int = 1, note: str = "") -> None:
        nonlocal last_line
        bar.update(task, advance=steps, note=note)
        state = bar.tasks[0]
        is_due = state.finished or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES
        if is_due and not is_live:
            done = f"{state.percentage:.0f}%" if total else f"{state.completed:,.0f}"
            say(f"{label}: {done} {note}".rstrip())
            last_line = time.monotonic()

    with bar if is_live else nullcontext():
        yield advance
