"""Delimited text as people and spreadsheets save it, read into rows of cells."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from est_cert._base.files import PathLike, existing_file

# Commas come last, since the others are used where the comma is the decimal mark.
_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE_ROWS = 200
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*%?")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: PathLike) -> str:
    content = existing_file(path).read_bytes()
    encodings = [name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)][:1]
    if not encodings and content[:64].count(0) > len(content[:64]) / 8:  # UTF-16 with no mark
        encodings = ["utf-16-be" if content[:64].index(0) % 2 == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text and not content.startswith(b"PK\3\4"):
            return text.rstrip("\x1a")
    raise ValueError(f"{path} holds bytes that are not text. If it is a workbook, save it as CSV.")


def read_rows(path: PathLike) -> list[Row]:
    """The rows that have content, with their cells stripped."""
    text = read_text(path)
    for delimiter in _DELIMITERS:
        sample = _split(text[: 2**20], delimiter, path, strict=False)[:_SAMPLE_ROWS]
        # Judged on the later rows, below any titles.
        later = sample[len(sample) // 2 :]
        if later and np.mean([len(row.cells) > 1 for row in later]) > 0.5:
            return _split(text, delimiter, path, strict=True)
    raise ValueError(f"{path} holds no table of two or more columns.")


def _split(text: str, delimiter: str, path: PathLike, *, strict: bool) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            stripped = [cell.replace("\u2212", "-").strip().strip("\ufeff\u200b") for cell in cells]
            if any(stripped):
                rows.append(Row(reader.line_num, stripped))
    except csv.Error as error:
        if strict:
            raise ValueError(f"{path}, line {reader.line_num}: {error}.") from error
    return rows


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_numbers(cells: Sequence[str], lines: Sequence[int], where: str) -> np.ndarray:
    """One column, with a decimal point or a decimal comma. 95% is 0.95."""
    for cell, line in zip(cells, lines):
        if not is_number(cell):
            found = repr(cell) if cell else "an empty cell"
            raise ValueError(f"{where}, line {line}: expected a number, but found {found}.")
    marked = [next((i for i, cell in enumerate(cells) if mark in cell), None) for mark in ".,"]
    if marked[0] is not None and marked[1] is not None:
        point, comma = (f"{cells[i]!r} on line {lines[i]}" for i in (marked[0], marked[1]))
        raise ValueError(f"{where} mixes decimal marks: {point}, and {comma}. Use one of them.")
    return np.array(
        [float(c.rstrip("%").replace(",", ".")) / (100 if c.endswith("%") else 1) for c in cells]
    )
