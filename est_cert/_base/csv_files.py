"""Writing tables that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from est_cert._base.files import PathLike, atomic_path

# Where the list separator is a semicolon, a spreadsheet starts a cell after one, even in quotes.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s"']*[=+\-@])"""


def as_text(cell: Any) -> Any:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", cell) if isinstance(cell, str) else cell


def as_written(cell: str) -> str:
    """Undo `as_text`."""
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", cell) if "'" in cell else cell


def in_one_cell(names: Iterable[object]) -> str:
    """Separated by bars, and quoted as in a CSV where a name holds one: ``cat|"dog|wolf"``."""
    csv.writer(cell := io.StringIO(), delimiter="|", lineterminator="").writerow(names)
    return cell.getvalue()


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Plain UTF-8. None becomes an empty cell."""
    with (
        atomic_path(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        csv.writer(stream).writerows(map(as_text, row) for row in chain([header], rows))
