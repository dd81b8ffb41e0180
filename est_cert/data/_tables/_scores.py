"""A model's scores as they were saved, for a calibrator to fit or to correct."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.class_names import column_order, find, folded, listed
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_labels, check_logits, check_probabilities
from est_cert._base.options import option
from est_cert._base.outputs import logits_advice
from est_cert.data._images._open import open_images
from est_cert.data._tables._contents import SCORE_WORD, Contents, label_array, read_contents
from est_cert.data._tables._labels import (
    labelled_rows,
    of_files,
    read_class_names,
    read_labels,
    read_marks,
)
from est_cert.data._tables._text import Column, naming, role_of

FEW_ROWS = 10


@dataclass(frozen=True, eq=False)
class SavedScores:
    """A score for each class, in the form that `est_cert.calibration` takes.

    Attributes
    ----------
    values : array of shape (N, K), or (N,) for a sigmoid
    from_logits : bool
    labels : array of shape (N,), or None
        Class indices.
    class_names : list of str, or None
    names : list of str, or None
        Each row's file or id. They are read only with ``labelled=False``.
    notes : list of str
        What the reader took, skipped or assumed.
    """

    values: np.ndarray
    from_logits: bool
    labels: np.ndarray | None
    class_names: list[str] | None
    names: list[str] | None
    notes: list[str]


def read_scores(
    path: PathLike,
    *,
    labelled: bool = True,
    from_logits: bool = False,
    labels: PathLike | None = None,
    label_column: str | None = None,
    score_columns: Sequence[str] | None = None,
    class_names: PathLike | Sequence[str] | None = None,
) -> SavedScores:
    """Read the files of `read_predictions`, but keep logits as logits, and the classes' names.

    Parameters
    ----------
    path : path
    labelled : bool, default=True
        Whether to require and read labels.
    from_logits, labels, label_column, score_columns : optional
        As in `read_predictions`.
    class_names : list of str, path or None, default=None
        Score columns that name their classes are put in this order.

    Returns
    -------
    SavedScores

    Examples
    --------
    >>> np.savez("run.npz", logits=[[2.0, -1.0], [0.5, 0.7]])
    >>> scores = read_scores("run.npz", labelled=False, class_names=["cat", "dog"])
    >>> scores.values.shape, scores.from_logits
    ((2, 2), True)
    """
    notes: list[str] = []
    names = None if class_names is None else read_class_names(class_names)
    with naming(path):
        holds_labels = labelled and not labels
        found = read_contents(path, from_logits, label_column, score_columns, holds_labels, notes)
        if labels:
            join_labels(found, labels, names, notes)
        return scores_in(found, names, labelled, notes)


def join_labels(
    found: Contents, source: PathLike, names: list[str] | None, notes: list[str]
) -> None:
    """Add labels that lie elsewhere: an array's by row, and others by the files' names."""
    notes.append(f"Took the true labels from {source}.")
    if (suffix := (source := Path(source)).suffix.lower()) in (".npy", ".npz"):
        arrays = read_npz(source) if suffix == ".npz" else {"y": read_npy(source)}
        if len(keys := [key for key in arrays if role_of(key) == "label"]) != 1:
            raise ValueError(f"{source} must hold one array of labels, named y or labels.")
        found.roles["label"] = label_array(source.name, arrays[keys[0]])
        return
    if not (files := found.roles.get("file")):
        raise ValueError(f"it needs a column 'file', to be matched with {source}.")
    rows, is_numbered = files.texts(), _are_numbers(headers := _classes_in(found.columns, []))
    if source.is_dir():
        paths = open_images(source, skip_unreadable=True).names
        labels = of_files(rows, pd.Series([p.split("/")[0] for p in paths], paths), source, notes)
    elif found.multi_label:
        labels = read_marks(source, rows, names if is_numbered else headers, notes)
    else:
        labels = read_labels(source, rows, names, notes)
        if labels.dtype == "category" and found.columns and is_numbered and not names:
            labels = labels.cat.codes  # one-hot columns are in the model's order
    files.require(pd.Index(rows).isin(labels.index), f"a file that {source} lists")
    found.roles["label"] = Column(source.name, labels.loc[rows].to_numpy(), files.lines)


def scores_in(
    found: Contents, class_names: list[str] | None, labelled: bool, notes: list[str]
) -> SavedScores:
    if found.scores is None:
        raise ValueError(f"it needs each class's score. Name them with {option('score_columns')}.")
    if labelled and "label" not in found.roles:
        raise ValueError(f"it has no true labels. Give them with {option('labels')}.")
    values, column = checked_scores(found, notes), found.roles["label"] if labelled else None
    n_classes, labels = max((2, *values.shape[1:])), None
    if class_names and len(class_names) != n_classes:
        raise ValueError(f"it has scores for {n_classes} classes, not for {len(class_names)}.")
    if column and column.cells.shape != (len(values),):
        check_labels(np.zeros(column.cells.shape), values.shape, "the label array")  # it says why
    names = _classes_in(found.columns, class_names or (column.classes[1] if column else []))
    numbers = [str(k) for k in range(n_classes)]
    is_by_name = (
        class_names and names and not (_are_numbers(names) and -1 in find(names, class_names))
    )
    if (
        order := class_names if is_by_name else {*names} == {*numbers} and numbers
    ) and order != names:
        values, names = values[:, column_order(names, order)], order
    names = class_names or names
    if column and not (rows := labelled_rows(column, names, notes)).all():
        values, column = values[rows], column.take(rows)
    if values.ndim == 1 and (names or (column and -1 in column.among(numbers))):
        names = _sigmoid_classes("".join(map(str, found.columns)), names, column, values, notes)
    if column:
        labels = _indices(column, names, numbers)
        if found.from_logits and not (found.are_vouched_for or class_names or values.ndim == 1):
            _check_every_column_is_a_class(found.columns, labels)
    files = found.roles["file"].texts() if "file" in found.roles and not labelled else None
    names_or_none = names if names and names != numbers else None
    return SavedScores(values, found.from_logits, labels, names_or_none, files, notes)


def checked_scores(found: Contents, notes: list[str]) -> np.ndarray:
    """Probabilities stay as they were written, so that a calibrator sees their rounding."""
    assert found.scores is not None
    if found.from_logits:
        return check_logits(found.scores, "the scores")
    values = found.scores[:, 0] if found.scores.shape[1:] == (1,) else found.scores
    if found.columns[1:] and abs(np.median(values.sum(axis=1)) - 100) <= 5 and values.min() >= 0:
        values = (values / 100).round(15)
        notes.append("The rows sum to 100, so they were read as percentages.")
    try:
        check_probabilities(values, "the scores", logits_advice=logits_advice())
    except ValueError as error:
        if not found.columns or not (row := re.search(r"\brow (\d+)", str(error))):
            raise
        raise ValueError(
            f"{found.columns[0].place(int(row[1]))}: {str(error).replace(row[0], 'this one')} "
            f"Percentages need a % sign. If a column is no class, set {option('score_columns')}."
        ) from None
    return values


def _are_numbers(names: list[str]) -> bool:
    """Whether they only count the columns, from 0 or from 1."""
    return any({*names} == {str(k + first) for k in range(len(names))} for first in (0, 1))


def _classes_in(columns: list[Column], known: list[str]) -> list[str]:
    """The class that each header names: with or without what all share, whichever is ``known``."""
    if len(whole := [column.name for column in columns if column.has_header]) < max(
        2, len(columns)
    ):
        return []
    shared = [os.path.commonprefix([name[::step] for name in whole]) for step in (1, -1)]  # noqa: RUF071
    start, end = (len(re.sub(r"[^\W_]*$", "", part)) for part in shared)
    forms = [[name[start : len(name) - end] for name in whole], whole]
    if all(map(SCORE_WORD.search, whole)) and not whole[0].endswith((")", "]")):
        forms.insert(0, [SCORE_WORD.sub("", name, count=1) for name in whole])
    if len({re.sub(r"\d+", "0", name, count=1).casefold() for name in whole}) == 1:
        forms.insert(0, [folded((re.findall(r"\d+", name) or [name])[0]) for name in whole])
    return max(forms, key=lambda form: np.sum(find(known, form) >= 0))


def _indices(column: Column, names: list[str], numbers: list[str]) -> np.ndarray:
    """By name where the labels are names, or else by position."""
    by_name, by_position = column.among(names), column.among(numbers)
    is_from_one = "1" in names and "0" not in names and _are_numbers(names)
    if is_from_one and -1 not in by_position and (-1 not in by_name or names[:-1] != numbers[1:]):
        raise ValueError(
            "the labels could be the score columns' numbers, which start at 1, or their "
            "positions, which start at 0. Number the score columns from 0."
        )
    places = max(by_name, by_position, key=lambda found: np.sum(found >= 0))
    column.require(places >= 0, f"a class from 0 to {numbers[-1]}, or a score column's name")
    return places


def _sigmoid_classes(
    header: str, given: list[str], column: Column | None, scores: np.ndarray, notes: list[str]
) -> list[str]:
    """For one score: the other class, and then the class that is scored."""
    if len(classes := given or sorted({*column.classes[1]} if column else ())) != 2:
        raise ValueError(f"one score is for two classes, but the labels are {listed(classes)}.")
    words = [re.sub(r"[\W_]+", " ", f" {text.casefold()} ") for text in (header, *classes)]
    # The longer name counts: "not dog" rather than "dog".
    named = sorted((name for name, own in zip(classes, words[1:]) if own in words[0]), key=len)
    positive = (named or classes)[-1]  # or else as Keras numbers them
    if given and positive != given[1]:
        raise ValueError(f"{header!r} must be the score of {given[1]!r}.")
    if column and not (given or named) and np.cov(column.among(classes), scores)[0, 1] < 0:
        raise ValueError(
            f"the score seems to be for {classes[0]!r}, though Keras would give it for "
            f"{positive!r}. Name the column after its class."
        )
    notes.append(f"Took the score to be for {positive!r}.")
    return sorted(classes, key=positive.__eq__)


def _check_every_column_is_a_class(columns: list[Column], labels: np.ndarray) -> None:
    """Logits have no sum that would give away a column of something else, such as an age."""
    unused = [columns[k] for k in np.setdiff1d(range(len(columns)), labels)]
    # A bare array may well miss some of its classes. But a size or an age is never negative.
    odd = [column for column in unused if column.has_header or column.numbers.min() >= 0]
    if len(labels) > FEW_ROWS and any(column.has_fractions for column in columns):
        odd += [column for column in columns if not column.has_fractions]
    if odd:
        raise ValueError(
            f"no label says that {odd[0].name!r} is a class, or it holds whole numbers among the "
            f"logits. Name all the classes' columns with {option('score_columns')}."
        )
