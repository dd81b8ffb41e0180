"""Files of predictions from any framework: for the metrics, or as scores for a calibrator."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from est_cert._base.arguments import option
from est_cert._base.class_names import class_key, column_order, find, listed
from est_cert._base.files import PathLike
from est_cert._base.inputs import (
    check_label_columns,
    check_labels,
    check_logits,
    check_probabilities,
)
from est_cert._base.outputs import Outputs, logits_advice
from est_cert.data._tables._contents import Contents, are_numbers, classes_in, read_contents
from est_cert.data._tables._labels import labelled_rows
from est_cert.data._tables._text import Column, handed_over, naming
from est_cert.metrics import summarize, summarize_confidence, summarize_labels

_FEW_ROWS = 10


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a file holds, in the form that `est_cert.metrics` takes.

    Attributes
    ----------
    y_true : array of shape (N,), or (N, L) for a multi-label head
        Class indices, or a 0 or 1 for each label. Rows that have no label are left out.
    y_proba : array of shape (N, K) or (N,)
        Probabilities.
    top_label_only : bool
        If so, ``y_true`` says whether each prediction was right, and ``y_proba`` is its confidence.
    notes : list of str
        What the reader took, skipped or assumed.
    other_columns : dict of str to array of shape (N,)
        The text of each column that was asked for.
    class_names : list of str, or None
        If the file or the caller names them.
    """

    y_true: np.ndarray
    y_proba: np.ndarray
    top_label_only: bool
    notes: list[str] = field(default_factory=list)
    other_columns: dict[str, np.ndarray] = field(default_factory=dict)
    class_names: list[str] | None = None

    def summarize(self, n_bins: int = 15) -> dict[str, float]:
        """`summarize`, `summarize_confidence` or `summarize_labels`, whichever suits the file.

        Parameters
        ----------
        n_bins : int, default=15
            The number of uniform bins for ece.

        Returns
        -------
        dict of str to float
            The metrics, by name.
        """
        if self.y_true.ndim == 2:
            return summarize_labels(self.y_true, self.y_proba, n_bins=n_bins)
        summary = summarize_confidence if self.top_label_only else summarize
        return summary(self.y_true, self.y_proba, n_bins=n_bins)


def read_predictions(
    path: PathLike,
    *,
    from_logits: bool = False,
    labels: PathLike | None = None,
    label_column: str | None = None,
    score_columns: Sequence[str] | None = None,
    class_names: PathLike | Sequence[str] | None = None,
    other_columns: Sequence[str] = (),
) -> Predictions:
    """Read an .npz, .npy or delimited text file. docs/files.md lists the layouts.

    Parameters
    ----------
    path : path
        Its ending decides how it is read.
    from_logits : bool, default=False
        Whether the scores are logits. An array that is named ``logits`` needs no flag.
    labels : path or None, default=None
        The true labels, if they are not in the file: an .npy or .npz file in the same order, a CSV
        of file and class, or a folder with one subfolder for each class.
    label_column : str or None, default=None
        The header of the true labels, or their array's name. "#3" is a third column with no header.
    score_columns : list of str or None, default=None
        Likewise for the scores, in the classes' order. A name may hold ``*``.
    class_names : list of str, path or None, default=None
        The classes in the model's order, where one side has names and the other numbers.
    other_columns : list of str, default=()
        Columns to hand over, such as the patient and the site, from this file or the table of
        ``labels``. They are never taken for a score or a label.

    Returns
    -------
    Predictions
        Logits have been turned into probabilities.

    Examples
    --------
    >>> np.savez("run.npz", labels=[0, 1], probs=[[0.9, 0.1], [0.6, 0.4]])
    >>> read_predictions("run.npz").summarize()["accuracy"]
    0.5
    """
    options = (from_logits, labels, label_column, score_columns, class_names, other_columns)
    found = read_contents(path, True, *options)
    with naming(path):
        if found.scores is None or found.roles.keys() & {"label", "correct"} == {"correct"}:
            return _from_top_label(found)
        if multi_label := "label" in found.roles and found.roles["label"].cells.ndim == 2:
            proba = Outputs.of_user(found.scores, found.from_logits, multi_label=True).values
            y = check_label_columns(found.roles["label"].cells, proba.shape, "the label array")
            others, names = handed_over(found.apart, np.ones(len(y), bool)), None
        else:
            scores = _scores_in(found, True)
            proba, y = scores.values, np.asarray(scores.labels)
            others, names = scores.other_columns, scores.class_names
        if found.from_logits:
            outputs = Outputs.of_user(proba, True, multi_label=multi_label)
            proba = expit(proba) if multi_label else outputs.finish(outputs.proba())
        return Predictions(y, proba, False, found.notes, others, names)


def _from_top_label(found: Contents) -> Predictions:
    roles, class_names, notes = found.roles, found.class_names or [], found.notes
    has_both = {"label", "predicted"} <= roles.keys()
    if "confidence" not in roles or not (has_both or "correct" in roles):
        raise ValueError(
            "expected a label and a score for each class, or true_label, pred_label and "
            f"confidence. Set {option('label_column')} and {option('score_columns')}, or give the "
            f"true labels with {option('labels')}."
        )
    if len({len(column.cells) for column in roles.values()}) > 1:
        raise ValueError(f"its arrays differ in length: {[len(c.cells) for c in roles.values()]}.")
    classes = class_names or (roles["predicted"].classes[1] if has_both else ["0", "1"])
    rows = labelled_rows(roles["label" if has_both else "correct"], classes, notes)
    roles = roles if rows.all() else {role: column.take(rows) for role, column in roles.items()}
    sure, others = roles["confidence"], handed_over(found.apart, rows)
    confidence = _checked_scores(Contents(False, None, notes, {}, sure.checked_numbers(), [sure]))
    if not has_both:
        roles["correct"].require((marks := roles["correct"].among(["0", "1"])) >= 0, "1 or 0")
        return Predictions(marks == 1, confidence, True, notes, others)
    correct = _agreement(roles["label"], roles["predicted"], class_names)
    (codes, said), is_high = roles["predicted"].classes, confidence > 0.5
    if len(said) != 2 or len(roles["label"].classes[1]) > 2 or confidence.min() >= 0.5:
        return Predictions(correct, confidence, True, notes, others)
    # The top one of two classes is never below a half, so this is one class's probability.
    if len(np.unique((codes ^ is_high)[confidence != 0.5])) > 1:
        raise ValueError(
            f"{sure.name!r} is below a half, which the confidence in one of two classes never is. "
            f"If it is the probability of class 1, give it as {option('score_columns')}."
        )
    notes.append("The confidence is one class's probability, so it was read as that.")
    return Predictions((correct == is_high).astype(np.intp), confidence, False, notes, others)


def _agreement(truth: Column, guess: Column, class_names: list[str]) -> np.ndarray:
    """Whether each prediction is right. Refuses labels that are plainly written in two ways."""
    guess.require(guess.among([""]) < 0, "a class")
    texts = truth.classes[1], guess.classes[1]
    keys = [np.array(_keys(side, class_names)) for side in texts]
    true, said = keys[0][truth.classes[0]], keys[1][guess.classes[0]]
    correct, is_many = true == said, len(true) > _FEW_ROWS
    is_numbered = [all(map(str.isdecimal, side)) for side in keys]
    if not {*keys[0]} & {*keys[1]} and (len({*is_numbered}) > 1 or (is_many and texts[0][1:])):
        raise ValueError(
            f"no true label (such as {texts[0][0]!r}) is ever predicted (such as "
            f"{texts[1][0]!r}). Write both alike, or give {option('class_names')}."
        )
    if all(is_numbered) and is_many and correct.mean() < 0.5:
        first, other = (side.astype(int).min() for side in keys)
        if np.mean(true.astype(int) - first == said.astype(int) - other) > 2 * correct.mean():
            raise ValueError(
                f"the true labels seem to count from {first}, and the predicted ones from "
                f"{other}. Number both in the same way."
            )
    return correct


def _keys(texts: list[str], class_names: list[str]) -> list[str]:
    """A class is known by its number if it has one, and else by its name in any spelling."""
    places, keys = find(texts, class_names), [*map(class_key, texts)]
    by_number = -1 in places and all(map(str.isdecimal, keys))
    return [key if by_number or place < 0 else str(place) for key, place in zip(keys, places)]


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
    other_columns : dict of str to array of shape (N,)
        The text of each column that was asked for.
    """

    values: np.ndarray
    from_logits: bool
    labels: np.ndarray | None
    class_names: list[str] | None
    names: list[str] | None
    notes: list[str]
    other_columns: dict[str, np.ndarray] = field(default_factory=dict)


def read_scores(
    path: PathLike,
    *,
    labelled: bool = True,
    from_logits: bool = False,
    labels: PathLike | None = None,
    label_column: str | None = None,
    score_columns: Sequence[str] | None = None,
    class_names: PathLike | Sequence[str] | None = None,
    other_columns: Sequence[str] = (),
) -> SavedScores:
    """Read the files of `read_predictions`, but keep logits as logits, and the classes' names.

    Parameters
    ----------
    path : path
    labelled : bool, default=True
        Whether to require and read labels.
    from_logits, labels, label_column, score_columns, other_columns : optional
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
    options = (from_logits, labels, label_column, score_columns, class_names, other_columns)
    found = read_contents(path, labelled, *options)
    with naming(path):
        return _scores_in(found, labelled)


def _scores_in(found: Contents, labelled: bool) -> SavedScores:
    if found.scores is None:
        raise ValueError(f"it needs each class's score. Name them with {option('score_columns')}.")
    if labelled and "label" not in found.roles:
        raise ValueError(f"it has no true labels. Give them with {option('labels')}.")
    values, column = _checked_scores(found), found.roles["label"] if labelled else None
    class_names, notes = found.class_names, found.notes
    n_classes, labels = max((2, *values.shape[1:])), None
    if class_names and len(class_names) != n_classes:
        raise ValueError(f"it has scores for {n_classes} classes, not for {len(class_names)}.")
    if column and column.cells.shape != (len(values),):
        check_labels(np.zeros(column.cells.shape), values.shape, "the label array")  # it says why
    names = classes_in(found.columns, class_names or (column.classes[1] if column else []))
    numbers = [str(k) for k in range(n_classes)]
    by_name = class_names and names and not (are_numbers(names) and -1 in find(names, class_names))
    if (order := class_names if by_name else {*names} == {*numbers} and numbers) and order != names:
        values, names = values[:, column_order(names, order)], order
    names, rows = class_names or names, np.ones(len(values), bool)
    if column and not (rows := labelled_rows(column, names, notes)).all():
        values, column = values[rows], column.take(rows)
    if values.ndim == 1 and (names or (column and -1 in column.among(numbers))):
        names = _sigmoid_classes(found, column, values)
    if column:
        labels = _indices(column, names, numbers)
        if found.from_logits and not (found.are_vouched_for or class_names or values.ndim == 1):
            _check_every_column_is_a_class(found.columns, labels)
    files = found.roles["file"].texts() if "file" in found.roles and not labelled else None
    names_or_none = names if names and names != numbers else None
    others = handed_over(found.apart, rows)
    return SavedScores(values, found.from_logits, labels, names_or_none, files, notes, others)


def _checked_scores(found: Contents) -> np.ndarray:
    """Probabilities stay as they were written, so that a calibrator sees their rounding."""
    assert found.scores is not None
    if found.from_logits:
        return check_logits(found.scores, "the scores")
    values = found.scores[:, 0] if found.scores.shape[1:] == (1,) else found.scores
    are_percent = found.columns[1:] and abs(np.median(values[:1000].sum(axis=1)) - 100) <= 5
    if are_percent and values.min() >= 0:
        values = (values / 100).round(15)
        found.notes.append("The rows sum to 100, so they were read as percentages.")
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


def _indices(column: Column, names: list[str], numbers: list[str]) -> np.ndarray:
    """By name where the labels are names, or else by position."""
    by_name, by_position = column.among(names), column.among(numbers)
    is_from_one = "1" in names and "0" not in names and are_numbers(names)
    if is_from_one and -1 not in by_position and (-1 not in by_name or names[:-1] != numbers[1:]):
        raise ValueError(
            "the labels could be the score columns' numbers, which start at 1, or their "
            "positions, which start at 0. Number the score columns from 0."
        )
    places = max(by_name, by_position, key=lambda found: np.sum(found >= 0))
    column.require(places >= 0, f"a class from 0 to {numbers[-1]}, or a score column's name")
    return places


def _sigmoid_classes(found: Contents, column: Column | None, scores: np.ndarray) -> list[str]:
    """For one score: the other class, and then the class that is scored."""
    header, given = "".join(map(str, found.columns)), found.class_names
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
    found.notes.append(f"Took the score to be for {positive!r}.")
    return sorted(classes, key=positive.__eq__)


def _check_every_column_is_a_class(columns: list[Column], labels: np.ndarray) -> None:
    """Logits have no sum that would give away a column of something else, such as an age."""
    unused = [columns[k] for k in np.setdiff1d(range(len(columns)), labels)]
    # A bare array may well miss some of its classes. But a size or an age is never negative.
    odd = [column for column in unused if column.has_header or column.numbers.min() >= 0]
    if len(labels) > _FEW_ROWS and any(column.has_fractions for column in columns):
        odd = [column for column in columns if not column.has_fractions] + odd
    if odd:
        raise ValueError(
            f"no label says that {odd[0].name!r} is a class, or it holds whole numbers among the "
            f"logits. Name all the classes' columns with {option('score_columns')}."
        )
