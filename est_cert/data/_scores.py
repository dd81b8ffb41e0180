"""A model's scores as they were saved, for a calibrator to fit or to correct."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from est_cert._base.files import PathLike
from est_cert._base.inputs import check_labels, check_logits, check_probabilities
from est_cert._base.options import option
from est_cert._base.outputs import logits_advice
from est_cert.data import _class_matching as matching
from est_cert.data._class_names import read_class_names
from est_cert.data._column import canonical_label
from est_cert.data._prediction_columns import Contents
from est_cert.data._prediction_files import naming, read_contents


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
        found = read_contents(
            path, from_logits, labels, label_column, score_columns, labelled, notes
        )
        return scores_in(found, names, labelled, notes)


def scores_in(
    found: Contents, class_names: list[str] | None, labelled: bool, notes: list[str]
) -> SavedScores:
    if found.scores is None:
        raise ValueError(
            f"it needs a score for each class. Name them with {option('score_columns')}."
        )
    if labelled and "label" not in found.roles:
        raise ValueError(f"it has no true labels. Give them with {option('labels')}.")
    if found.from_logits:
        values = check_logits(found.scores, "the score array")
    else:
        values = check_probabilities(found.scores, "the score array", logits_advice=logits_advice())
    n_classes, column = max((2, *values.shape[1:])), found.roles["label"] if labelled else None
    if class_names and len(class_names) != n_classes:
        raise ValueError(f"it has scores for {n_classes} classes, not for {len(class_names)}.")
    present = set(column.classes[1]) if column else set()
    names = matching.classes_in(found.headers, {*map(canonical_label, class_names or present)})
    header = "".join(found.headers[:1])
    if class_names and names:
        values = values[:, matching.order_of(names, class_names)]
    elif class_names and values.ndim == 1:
        if matching.named_by(header, class_names) == class_names[:1]:
            raise ValueError(f"{header!r} must be the score of {class_names[1]!r}.")
    elif column and values.ndim == 1 and not present <= {"0", "1"}:
        names = matching.two_classes(column, header, values, notes)
    names, labels = class_names or names, None
    if column:
        indices = matching.label_indices(column, list(map(canonical_label, names)), n_classes)
        labels = check_labels(indices, values.shape, "the label array")
        if found.from_logits and found.unvouched and not class_names:
            matching.check_every_column_is_a_class(found.unvouched, values, labels, notes)
    is_named = bool(names) and names != [str(k) for k in range(n_classes)]
    files = found.roles["file"].texts() if "file" in found.roles and not labelled else None
    return SavedScores(values, found.from_logits, labels, names if is_named else None, files, notes)
