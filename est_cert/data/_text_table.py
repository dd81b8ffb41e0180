"""Delimited text as people and spreadsheets save it. Its first rows give the layout for pandas."""

import csv
import io
import re
import warnings
from itertools import islice
from statistics import mode

import pandas as pd

from est_cert._base.files import PathLike
from est_cert.data._column import SAMPLE_ROWS, Column, is_number, role_of, stripped
from est_cert.data._text import read_text

# Commas come late, since the others are used where the comma is the decimal mark.
_DELIMITERS = "\t;|, "
_SAMPLE_BYTES = 2**16
Rows = dict[int, list[str]]  # by their line's number


def read_table(path: PathLike, notes: list[str], *, all_text: bool = False) -> list[Column]:
    """The columns that have content."""
    stream = io.BytesIO(read_text(path).rstrip("\x1a").encode())  # DOS ends a file so
    if b"\0" in stream.getvalue():  # pandas would cut a cell there, in silence
        raise ValueError("it holds bytes that are not text. Save it as CSV, in UTF-8.")
    head = (stream.read(_SAMPLE_BYTES) + b"".join(islice(stream, 4))).splitlines(keepends=True)
    head = head[:SAMPLE_ROWS]
    delimiter, rows = _split([line.decode() for line in head])
    if not rows:
        raise ValueError("it holds no table.")
    first_line, header = _find_header(rows)
    if first_line > min(rows):
        notes.append(f"Skipped the title above line {first_line}.")
    first_line += bool(header)
    if not (body := [cells for line, cells in rows.items() if line >= first_line]):
        raise ValueError("it has a header, but no rows.")
    has_commas = delimiter != "," and any(re.fullmatch(r"-?\d*,\d+", c) for c in body[0] + body[-1])
    stream.seek(sum(map(len, head[: first_line - 1])))
    n_cells = max(map(len, [header, *rows.values()]))
    # The file 007 is not the file 7. Given even an empty dict, pandas 2 takes much more memory.
    file_columns = {i: object for i, name in enumerate(header) if role_of(name) == "file"} or None
    try:
        with stream, warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                stream,
                sep=r"\s+" if delimiter == " " else delimiter,
                decimal="," if has_commas else ".",
                names=range(n_cells),
                dtype=object if all_text else file_columns,
                keep_default_na=False,  # "None" and "NA" can be classes
                na_values=[""],
                skip_blank_lines=False,  # so that the rows keep their line numbers
                skipinitialspace=True,
            )
    except pd.errors.ParserError as error:
        cause = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + first_line - 1), str(error))
        raise ValueError(cause.split("error: ")[-1].strip() + ".") from error
    frame.index += first_line
    return _columns(frame, header)


def _columns(frame: pd.DataFrame, header: list[str]) -> list[Column]:
    is_filled = pd.notna(frame).to_numpy()
    if header and (beyond := is_filled[:, len(header) :].any(axis=1)).any():
        raise ValueError(
            f"line {frame.index[beyond.argmax()]} has more cells than the header's {len(header)}. "
            "If commas are decimal marks, separate with semicolons."
        )
    if not is_filled[:, 0].all():
        frame = frame[is_filled.any(axis=1)]
    return [
        Column((header and header[i]) or f"#{i + 1}", cells.to_numpy(), frame.index)
        for (i, cells), has_content in zip(frame.items(), is_filled.any(axis=0))
        if has_content
    ]


def _split(lines: list[str]) -> tuple[str, Rows]:
    """By the first delimiter that parts most of the later rows, which lie below any title."""
    for delimiter in _DELIMITERS + ",":  # the last is for a table of one column
        later = list((rows := _rows(lines, delimiter)).values())[len(rows) // 2 :]
        if 2 * sum(len(cells) > 1 for cells in later) > len(later):
            break
    # A bar or a semicolon may lie only within cells, as in a set of classes. The header tells.
    if delimiter in "|;" and not _has_known_header(rows):
        by_commas = _rows(lines, ",")
        if _has_known_header(by_commas):
            return ",", by_commas
    return delimiter, rows


def _has_known_header(rows: Rows) -> bool:
    return any(len(cells) > 1 and any(map(role_of, cells)) for cells in islice(rows.values(), 8))


def _rows(lines: list[str], delimiter: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        split = [(reader.line_num, list(map(stripped, cells))) for cells in reader]
    except csv.Error:  # a cell past the module's limit: this is not the delimiter
        return {}
    return {line: cells for line, cells in split if any(cells)}


def _width(cells: list[str]) -> int:
    return next(len(cells) - i for i, cell in enumerate(reversed(cells)) if cell)


def _names_labels(cells: list[str]) -> bool:
    """Beside fractions, a cell such as "y" is a class and not a header."""
    named = any(role_of(c) in ("label", "correct") for c in cells if c.casefold() != "true")
    return named and all(cell.isdecimal() for cell in cells if is_number(cell))


def _find_header(rows: Rows) -> tuple[int, list[str]]:
    """The table's first line, and its cells if they are a header."""
    table = list(rows.values())
    width = mode(map(_width, table[len(table) // 2 :]))
    for position, (line, cells) in enumerate(rows.items()):
        cells = cells[cells[0] == "#" and _width(cells) > width : _width(cells)]  # from np.savetxt
        filled, below = [cell for cell in cells if cell], table[position + 1 :]
        n_numbers = sum(map(is_number, filled))
        if len(filled) >= min(2, width) and _names_labels(cells):
            return line, cells
        is_short = len(cells) < width or len(filled) < min(2, width)
        is_above_header = not n_numbers and any(map(_names_labels, below[:4]))
        if n_numbers == len(filled) or not (is_short or is_above_header):
            # pandas numbers the columns of a bare array. Two such cells could also be data.
            is_numbered = filled == [str(i) for i in range(len(filled))] and (
                len(filled) > 2 or all(not row[-1].isdecimal() for row in below)
            )
            is_header = not n_numbers or (below and (is_numbered or not cells[0]))
            return line, cells if is_header else []
    return min(rows), table[0]
