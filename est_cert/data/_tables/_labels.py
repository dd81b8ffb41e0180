"""Class names and labels that come in files of their own, and the labels' match to file names."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from est_cert._base.arguments import option
from est_cert._base.class_names import (
    column_order,
    composed,
    find,
    folded,
    listed,
    means_no_label,
    number_classes,
)
from est_cert._base.files import PathLike
from est_cert._base.progress import one_line, say
from est_cert.data._tables._text import Column, naming, read_table, read_text, role_of, set_apart

_TAG = re.compile(r"""\s*(?:"((?:[^"]|"")*)"|'([^']*)'|([^;|,]*[^;|,\s]))""")


def read_class_names(given: PathLike | Sequence[str]) -> list[str]:
    """From a list; or from a text or a file, with a name on each line, with commas, or in JSON."""
    if not isinstance(given, str | os.PathLike):
        return [composed(name) for name in given]
    is_list = isinstance(given, str) and "," in given and not os.path.exists(given)  # noqa: PTH110
    text = (str(given) if is_list else read_text(given)).strip()
    with naming(given):
        names = text.splitlines() if re.search(r"[\r\n]", text) else text.split(",")
        if re.match(r'[\[{]\s*"', text) and isinstance(names := json.loads(text), dict):
            # From numbers to names, as id2label, or the other way, as Keras's class_indices.
            name_of = names | {str(k): name for name, k in names.items() if isinstance(k, int)}
            names = [name_of.get(str(k), "") for k in range(len(names))]
            names *= all(names)
        if not (names := [name for one in names if (name := composed(one).strip())]):
            raise ValueError("it lists no class names. Write one on each line.")
    return names


def labelled_rows(labels: Column, classes: Sequence[str] | None, notes: list[str]) -> np.ndarray:
    """Which rows have a label. If only 1 is left beside -1, those were two classes."""
    codes, texts = labels.classes
    if (is_none := means_no_label(texts, classes)).any():
        shown = listed(np.array(texts)[is_none])
        if len(kept := np.array(texts)[~is_none]) == 0 or [*map(folded, kept)] == ["1"]:
            raise ValueError(f"{shown} means no label, and leaves too few. Number classes from 0.")
        notes.append(f"Left out {is_none[codes].sum():,} row(s) with no label: {shown}.")
    return ~is_none[codes]


def read_columns(path: PathLike, files: Sequence[str], names: Sequence[str]) -> dict[str, Column]:
    """Other columns of a table of labels, with a cell for each of these files."""
    if not names:
        return {}
    with naming(path):
        columns, rest = set_apart(table := read_table(path, [], all_text=True), names)
        if unknown := [name for name in names if name not in columns]:
            raise ValueError(f"there is no column {unknown[0]!r}, only {listed(table)}.")
        listed_files = _file_column(rest)
    places = pd.Series(range(len(listed_files.cells)), listed_files.texts())
    rows = of_files(files, places[~places.index.duplicated()], path, []).loc[list(files)]
    return {name: columns[name].take(rows.to_numpy()) for name in names}


def read_labels(
    path: PathLike,
    files: Sequence[str],
    class_names: list[str] | None,
    notes: list[str],
    apart: Sequence[str] = (),
) -> "pd.Series[str]":
    """The text of each listed file's class. A one-hot table's columns are the categories."""
    with naming(path):
        names, columns, marks = _label_columns(path, class_names, notes, apart)
        is_one_hot = marks.shape[1] > 1 and marks.sum(axis=1).max() == 1
        if is_one_hot and (len(columns) != 1 or columns[0].name in marks):
            labels = pd.Series(pd.Categorical(marks.idxmax(axis=1), [*marks, ""]))
            labels[marks.sum(axis=1) == 0] = ""
            taken = f"{listed(marks)} as classes"
        elif len(columns) == 1:
            labels, taken = pd.Series(columns[0].texts()), f"classes from {columns[0].name!r}"
        elif not columns:  # a table of files to label, passed back as it was
            raise ValueError("no label is filled in. Give each file's class, under 'label'.")
        else:
            raise ValueError(
                "expected one column of classes, named 'label', or a column for each class with "
                f"one 1 in each row; found {listed(columns)}."
            )
        first = labels.groupby(names.texts()).transform("first")
        names.require((labels == first).to_numpy(), "a file not listed before with another class")
    notes.append(f"Took the files from {names.name!r}, and {taken}.")
    labels = labels.set_axis(names.texts())
    return of_files(files, labels[~labels.index.duplicated()], path, notes)


def numbered(
    texts: "pd.Series[str]", class_names: list[str] | None, path: PathLike, notes: list[str]
) -> tuple["pd.Series[int]", list[str] | None]:
    """The class indices of the files that have a label, and the class names."""
    with naming(path):
        texts = texts[labelled_rows(Column("label", texts.to_numpy()), class_names, notes)]
    labels, names = number_classes(texts, class_names, path, may_be_indices=True)
    return pd.Series(labels, texts.index), names


def read_marks(
    path: PathLike,
    files: Sequence[str],
    class_names: list[str] | None,
    notes: list[str],
    apart: Sequence[str] = (),
) -> pd.DataFrame:
    """For a multi-label head: a 0 or 1 for each listed file and each label."""
    with naming(path):
        names, columns, marks = _label_columns(path, class_names, notes, apart)
        if len(columns) == 1 and columns[0].name not in marks:
            marks = _from_tags(columns[0], class_names)
        elif marks.empty:
            raise ValueError("expected a column named 'labels', or one of 0 and 1 for each label.")
        elif class_names:
            marks = marks.iloc[:, column_order([*marks], class_names)].set_axis(class_names, axis=1)
    notes.append(f"Took {marks.shape[1]} labels, in this order: {listed(marks)}.")
    return of_files(files, marks.groupby(names.texts()).max(), path, notes)


def _file_column(columns: list[Column]) -> Column:
    files = [column for column in columns if column.names_files]
    if len(files := files or [c for c in columns if role_of(c.name) == "file"]) != 1:
        raise ValueError(f"expected one column of files, named 'file'; found {listed(columns)}.")
    files[0].require(np.array(files[0].texts()) != "", "a file")
    return files[0]


def _label_columns(
    path: PathLike, class_names: list[str] | None, notes: list[str], apart: Sequence[str]
) -> tuple[Column, list[Column], pd.DataFrame]:
    """The files; the columns that may hold their labels; and the columns of 0 and 1."""
    columns = set_apart(read_table(path, notes, all_text=True), apart)[1]
    files = _file_column(columns)
    others = [column for column in columns if column is not files]
    classes = [c for c, k in zip(others, find(others, class_names or [])) if k >= 0]
    if len(classes) < max(2, len(class_names or ())):
        classes = [column for column in others if role_of(column.name) not in ("file", "other")]
    bits = {c: c.among(["0", "1"]) for c in classes}
    marks = {column: found for column, found in bits.items() if np.mean(found >= 0) > 0.5}
    classes = [column for column in classes if role_of(column.name) == "label"] or classes
    for column in [column for column in marks if marks[column].min() < 0]:
        if len(classes) > 1:
            column.require(marks[column] >= 0, "0 or 1")
        del marks[column]
    return files, classes, pd.DataFrame({column.name: marks[column] for column in marks})


def _from_tags(column: Column, class_names: list[str] | None) -> pd.DataFrame:
    """From cells such as "cat|dog", "cat dog" and "['cat', 'dog']"."""
    codes, cells = column.classes
    lists = [re.sub(r"^[\[({](.*)[\])}]$", r"\1", cell) for cell in cells]
    tags = [["".join(found).replace('""', '"') for found in _TAG.findall(cell)] for cell in lists]
    if class_names:
        is_class = find(cells, class_names) >= 0
        tags = [[cell] if whole else some for cell, whole, some in zip(cells, is_class, tags)]
    spaced = {tag for some in tags for tag in some if " " in tag}
    if spaced and max(map(len, tags)) == 1 and (find(spaced, class_names or []) < 0).all():
        tags = [" ".join(some).split() for some in tags]
        if not class_names and len({tag for some in tags for tag in some}) >= len(cells):
            raise ValueError(
                f"{min(spaced)!r} could be one label or several. Give {option('class_names')}."
            )
    every = [tag for some in tags for tag in some]
    places, names = number_classes(every, class_names, "its labels", may_be_indices=True)
    marks = np.zeros((len(cells), max(len(names or ()), places.max() + 1)), np.intp)
    marks[np.repeat(np.arange(len(cells)), [*map(len, tags)]), places] = 1
    return pd.DataFrame(marks[codes], columns=names or [str(k) for k in range(marks.shape[1])])


def of_files(files: Sequence[str], labels: Any, source: PathLike, notes: list[str]) -> Any:
    """The rows of these files, by their names. One path may end the other, or lack its suffix."""
    by_name: dict[tuple[str, ...], dict[tuple[str, ...], str]] = defaultdict(dict)
    for entry in labels.index:
        by_name[_parts(entry)[:1]][_parts(entry)] = entry
    owners: dict[str, str] = {}
    for file in dict.fromkeys(files):
        own = _parts(file)
        forms = {own, (PurePosixPath(own[0]).stem, *own[1:])}
        if own in by_name[own[:1]]:
            fitting = [by_name[own[:1]][own]]
        else:
            fitting = [
                entry
                for form in forms
                for parts, entry in by_name[form[:1]].items()
                if parts[: len(form)] == form[: len(parts)]
            ]
        if len(fitting) > 1 or (fitting and fitting[0] in owners):
            raise ValueError(
                f"{source} lists {fitting[0]}, but more than one file has that name. Write each "
                "path in full, from the images' folder on."
            )
        owners |= dict.fromkeys(fitting, file)
    if not owners:
        raise ValueError(f"{source} lists files such as {labels.index[0]}, but not {files[0]}.")
    if absent := [entry for entry in labels.index if entry not in owners]:
        notes.append(f"{len(absent):,} file(s) of {source} are missing, such as {absent[0]}.")
    return labels.loc[list(owners)].set_axis(list(owners.values()))


def _parts(path: str) -> tuple[str, ...]:
    """The file's name, and then its folders, going up."""
    return PurePosixPath(composed(path).replace("\\", "/")).parts[::-1] or ("",)


def read_some_labels(
    path: PathLike, files: Sequence[str], class_names: list[str] | None = None
) -> np.ndarray:
    """Read a CSV of file and class that covers only some of a batch's images.

    Parameters
    ----------
    path : path
        A row whose class is empty, NA or -1 counts as not listed.
    files : list of str
        The batch's images, as in `ImageSet`'s ``names``.
    class_names : list of str, optional
        In the model's order. Without them, the classes must be numbers.

    Returns
    -------
    array of shape (N,)
        Class indices, and -1 where there is none: the ``y`` of `CalibratedModel.adapted_to`.

    Examples
    --------
    >>> _ = open("some.csv", "w").write("file,label\\nb.png,dog\\nc.png,\\n")
    >>> read_some_labels("some.csv", ["a.png", "b.png", "c.png"], ["cat", "dog"])
    array([-1,  1, -1])
    """
    notes: list[str] = []
    found = read_labels(path, files, class_names, notes)
    for note in notes:
        if "are missing" in note:
            say(one_line(note))
    labels, names = numbered(found, class_names, path, [])
    if names and not class_names:
        raise ValueError(f"The model holds no class names, so {path} must give class numbers.")
    return labels.reindex(files, fill_value=-1).to_numpy()
