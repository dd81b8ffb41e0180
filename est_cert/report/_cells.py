"""A table's cells: formatted for people, and as plain numbers for a CSV file."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

_FORMATTED_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?%?")


@dataclass(frozen=True)
class Number:
    """A cell that a page shows in a format of its own, and a CSV file holds in full.

    Parameters
    ----------
    value : float or None
        None and NaN are shown as a dash.
    style : str, default=".4f"
        As for Python's ``format``.
    interval : (low, high) or None, default=None
        Shown in brackets. A CSV file gets two more columns.
    spread : float or None, default=None
        Shown after "±". A CSV file gets one more column.

    Examples
    --------
    >>> print(Number(0.8471, ".1%"), Number(0.05, ".2f", interval=(0.04, 0.07)), sep="; ")
    84.7%; 0.05 (0.04 to 0.07)
    """

    value: float | None
    style: str = ".4f"
    interval: Sequence[float] | None = None
    spread: float | None = None

    def __str__(self) -> str:
        if _is_missing(self.value):
            return "-"
        shown = format(self.value, self.style)
        if self.spread is not None:
            shown += f" ± {self.spread:{self.style}}"
        if self.interval is not None:
            shown += f" ({self.interval[0]:{self.style}} to {self.interval[1]:{self.style}})"
        return shown


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, Real) and math.isnan(value))


def format_cell(value: Any) -> str:
    if _is_missing(value):
        return "-"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    return f"{float(value):.4f}" if isinstance(value, Real) else str(value)


def plain_table(
    header: Sequence[str], rows: Sequence[Sequence[Any]], n_label_columns: int
) -> list[Sequence[Any]]:
    """The header and the rows, with one plain number in each cell that shows any."""
    columns = []
    for index, name in enumerate(header):
        cells = [_parts_of(row[index], index < n_label_columns) for row in rows]
        for part in dict.fromkeys(["", *(part for cell in cells for part in cell)]):
            values = [None if _is_missing(cell.get(part)) else cell[part] for cell in cells]
            columns.append([f"{name}{part}", *values])
    return list(zip(*columns))


def _parts_of(cell: Any, is_label: bool) -> dict[str, Any]:
    """By what each adds to the column's title."""
    if isinstance(cell, Number):
        parts = {"": cell.value} | ({} if cell.spread is None else {" spread": cell.spread})
        return parts | dict(zip((" low", " high"), () if cell.interval is None else cell.interval))
    if is_label or not isinstance(cell, str):
        return {"": cell}
    if _FORMATTED_NUMBER.fullmatch(cell):
        number = Decimal(cell.replace("\N{MINUS SIGN}", "-").replace(",", "").rstrip("%"))
        return {"": number.scaleb(-2) if cell.endswith("%") else number}
    return {"": None if cell == "-" else cell}
