"""Writing tables that a spreadsheet opens safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any

from est_cert._base.files import PathLike, atomic_path

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """UTF-8 with the mark that Excel needs. Text that would run as a formula gets an apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell

    with (
        atomic_path(path) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(map(as_text, header))
        for row in rows:
            cells = [as_text(cell) for cell in row]
            # Where the list separator is a semicolon, a bare one would start a new cell.
            has_separator = any(
                isinstance(cell, str) and re.search("[;\t]", cell) for cell in cells
            )
            quoting: Any = csv.QUOTE_NONNUMERIC if has_separator else csv.QUOTE_MINIMAL
            csv.writer(stream, quoting=quoting).writerow(cells)
