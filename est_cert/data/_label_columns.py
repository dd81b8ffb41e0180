"""Several labels for each image: a table with a column for each, or with a list in one cell."""

import re
from collections.abc import Sequence

import numpy as np

from est_cert._base.files import PathLike
from est_cert._base.options import option
from est_cert.data._class_names import composed, number_classes
from est_cert.data._column import Column, role_of
from est_cert.data._label_files import labels_of, split_off_files
from est_cert.data._text_table import read_table

_SEPARATORS = re.compile(r"\s*[;|,]\s*")


def read_label_columns(
    path: PathLike, files: Sequence[str], label_names: list[str] | None, notes: list[str]
) -> tuple[list[str], np.ndarray, list[str]]:
    """The files that are listed, a 0 or 1 for each of them and each label, and the labels."""
    try:
        names, others = split_off_files(read_table(path, notes, all_text=True))
        if len(listed := names.texts()) != len(set(listed)):
            raise ValueError("a file is listed twice. Give each file one row.")
        lists = [column for column in others if role_of(column.name) == "label"]
        if lists or (len(others) == 1 and not set(others[0].texts()) <= {"0", "1"}):
            marks, label_names = _from_lists((lists or others)[0], label_names, str(path))
        else:
            marks, label_names = _from_columns(others, label_names, str(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    notes.append(f"Took {len(label_names)} labels, in this order: {', '.join(label_names)}.")
    rows = labels_of(files, {file: str(row) for row, file in enumerate(listed)}, path, notes)
    return list(rows), marks[[int(row) for row in rows.values()]], label_names


def _from_lists(
    column: Column, names: list[str] | None, source: str
) -> tuple[np.ndarray, list[str]]:
    cells = [[composed(one) for one in _SEPARATORS.split(cell) if one] for cell in column.texts()]
    found, names = number_classes([one for cell in cells for one in cell], names, source)
    marks = np.zeros((len(cells), len(names or ())), np.intp)
    marks[np.repeat(np.arange(len(cells)), [len(cell) for cell in cells]), found] = 1
    return marks, names or []


def _from_columns(
    columns: list[Column], names: list[str] | None, source: str
) -> tuple[np.ndarray, list[str]]:
    by_name = {composed(column.name): column for column in columns}
    if absent := [name for name in names or () if name not in by_name]:
        raise ValueError(f"it has no column {absent[0]!r}, which {option('class_names')} names.")
    marks = [by_name[name].indices({"0": 0, "1": 1}, "0 or 1") for name in names or by_name]
    return np.column_stack(marks), names or list(by_name)
