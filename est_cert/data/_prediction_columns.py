"""What the columns of a table of predictions mean."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from est_cert.data._text_table import Row, is_number, parse_numbers

_NAMES = {
    "label": "label labels truelabel truelabels true y ytrue ytest target targets class trueclass "
    "actual actuallabel actualclass groundtruth truth gt",
    "predicted": "predlabel predlabels pred predicted prediction predictedlabel predictedclass "
    "predclass ypred",
    "confidence": "confidence confidences conf maxprob pmax",
    "correct": "correct iscorrect",
    "index": "unnamed0 index id idx row no file filename path image imageid sampleid",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_MAX_TITLE_ROWS = 50
_BOOLEANS = {"true": "1", "false": "0"}


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def role_of(name: str) -> str | None:
    return _ROLES.get(plain_name(name))


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    lines: list[int]
    source: str

    def __str__(self) -> str:
        return f"{self.source}, column {self.name!r}"

    def numbers(self) -> np.ndarray:
        return parse_numbers(self.cells, self.lines, str(self))

    def labels(self) -> list[str]:
        """The cells in a form in which equal classes are equal: 3, 3.0 and 03 are one."""
        if "" in self.cells:
            raise ValueError(f"{self}, line {self.lines[self.cells.index('')]}: the cell is empty.")
        forms = {cell: canonical_label(cell) for cell in set(self.cells)}
        return [forms[cell] for cell in self.cells]

    def holds_classes(self) -> bool:
        """Whether it is all text, or all whole numbers."""
        distinct = {canonical_label(cell) for cell in self.cells}
        return all(cell.isdecimal() for cell in distinct) or not any(map(is_number, distinct))

    def counts_rows(self) -> bool:
        first = self.cells[0]
        expected = range(int(first), int(first) + len(self.cells)) if first in ("0", "1") else ()
        return len(self.cells) > 2 and self.cells == [str(number) for number in expected]


def canonical_label(cell: str) -> str:
    if is_number(cell) and "%" not in cell and (value := float(cell.replace(",", "."))) % 1 == 0:
        return str(int(value))
    return _BOOLEANS.get(cell.casefold()) or unicodedata.normalize("NFC", cell)


def to_columns(rows: list[Row], source: str, notes: list[str]) -> tuple[list[Column], bool]:
    """Split off titles and the header. Return the columns, and whether they had names."""
    width = Counter(_filled_width(row) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]
    start = _first_table_row(rows, width)
    if start:
        notes.append(f"Skipped {start} title row(s) above line {rows[start].line}.")
    first = rows[start].cells
    has_header = _names_a_column(rows[start]) or not first[0] or not any(map(is_number, first))
    body = rows[start + has_header :]
    if not body:
        raise ValueError(f"{source} has a header, but no rows.")
    if has_header:
        width = _filled_width(rows[start])
    for row in body:
        if _filled_width(row) > width or len(row.cells) < width:
            advice = " If commas are decimal marks, separate with semicolons."
            raise ValueError(
                f"{source}, line {row.line}: expected {width} cells, but found "
                f"{_filled_width(row)}.{advice if len(row.cells) > width else ''}"
            )
    names = first if has_header else [f"#{i + 1}" for i in range(width)]
    lines = [row.line for row in body]
    columns = [Column(names[i], [r.cells[i] for r in body], lines, source) for i in range(width)]
    return [
        column for column in columns if column.name.strip("#0123456789") or any(column.cells)
    ], has_header


def _filled_width(row: Row) -> int:
    return max(i for i, cell in enumerate(row.cells) if cell) + 1


def _names_a_column(row: Row) -> bool:
    roles = [role_of(cell) for cell in row.cells if cell.casefold() not in _BOOLEANS]
    # Among numbers, a cell such as "y" is a class name, unless those numbers name the classes.
    numbers = [cell for cell in row.cells if is_number(cell)]
    return bool({"label", "correct"} & set(roles)) and all(cell.isdecimal() for cell in numbers)


def _first_table_row(rows: list[Row], width: int) -> int:
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled = [cell for cell in row.cells if cell]
        if len(filled) < 2:
            if is_number(filled[0]):
                return index  # a broken data row, which must be reported
        elif _names_a_column(row) or all(map(is_number, filled)):
            return index
        elif _filled_width(row) >= width:
            # Words above a real header are a title that happens to hold delimiters.
            is_words = not any(map(is_number, filled))
            if not (is_words and any(map(_names_a_column, rows[index + 1 : index + 5]))):
                return index
    return 0


def class_columns(columns: list[Column], notes: list[str]) -> tuple[list[Column], list[str]]:
    """The score columns in class order, and the class that each one's header names."""
    parts = [re.fullmatch(r"(\D*)(\d+)(\D*)", column.name) for column in columns]
    patterns = [part and (part[1].casefold(), part[3].casefold()) for part in parts]
    pattern, count = Counter(filter(None, patterns)).most_common(1)[0] if any(parts) else (None, 0)
    if count >= max(2, len(columns) / 2):
        numbered = sorted(
            ((int(part[2]), column) for part, column, own in zip(parts, columns, patterns)
             if part and own == pattern),
            key=lambda pair: pair[0],
        )  # fmt: skip
        if others := [column.name for column, own in zip(columns, patterns) if own != pattern]:
            notes.append(f"Ignored the column(s) {', '.join(map(repr, others))}.")
        return [column for _, column in numbered], [str(number) for number, _ in numbered]
    names = [canonical_label(column.name) for column in columns]
    shared = re.match(r".*[\W_]|", os.path.commonprefix(names))  # noqa: RUF071 (no paths)
    return columns, [name[shared.end() if shared else 0 :].strip("()[]") for name in names]
