"""Files of predictions, from any framework."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from est_cert._base.class_names import find, folded
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_label_columns
from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert.data._label_files import labelled_rows, read_class_names
from est_cert.data._prediction_files import Contents, read_contents, stacked, vague_header
from est_cert.data._scores import checked_scores, join_labels, scores_in
from est_cert.data._tables import Column, naming, role_of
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
    """

    y_true: np.ndarray
    y_proba: np.ndarray
    top_label_only: bool
    notes: list[str] = field(default_factory=list)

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
    notes: list[str] = []
    names = None if class_names is None else read_class_names(class_names)
    with naming(path):
        found = read_contents(path, from_logits, label_column, score_columns, not labels, notes)
        join_labels(found, labels, label_column, names, notes)
        if found.scores is None or found.roles.keys() & {"label", "correct"} == {"correct"}:
            return _from_top_label(found, names or [], notes)
        if (truth := found.roles.get("label")) and truth.cells.ndim == 2:
            marks = check_label_columns(truth.cells, found.scores.shape, "the label array")
            values = Outputs.read(found.scores, found.from_logits, multi_label=True).values
            return Predictions(marks, expit(values) if found.from_logits else values, False, notes)
        scores = scores_in(found, names, True, notes)
        proba = scores.values
        if scores.from_logits:
            outputs = Outputs.read(proba, True)
            outputs.warn_if_probabilities()
            proba = outputs.finish(outputs.proba())
        assert scores.labels is not None
        return Predictions(scores.labels, proba, False, notes)


def _from_top_label(found: Contents, class_names: list[str], notes: list[str]) -> Predictions:
    roles = found.roles
    has_both = {"label", "predicted"} <= roles.keys()
    if "confidence" not in roles or not (has_both or "correct" in roles):
        raise ValueError(
            "expected a label and a score for each class, or true_label, pred_label and "
            f"confidence. Set {option('label_column')} and {option('score_columns')}, or give the "
            f"true labels with {option('labels')}."
        )
    if len({len(column.cells) for column in roles.values()}) > 1:
        raise ValueError(f"its arrays differ in length: {[len(c.cells) for c in roles.values()]}.")
    classes = [*class_names, *roles["predicted"].classes[1]] if has_both else ["0", "1"]
    rows = labelled_rows(
        roles["label" if has_both else "correct"], [*filter(None, dict.fromkeys(classes))], notes
    )
    roles = roles if rows.all() else {role: column.take(rows) for role, column in roles.items()}
    column = [roles["confidence"]]
    confidence = checked_scores(Contents({}, stacked(column), False, column), notes)
    if not has_both:
        codes, marks = roles["correct"].classes
        roles["correct"].require(
            (correct := find(marks, classes)[codes]) >= 0, "true, false, 1 or 0"
        )
        return Predictions(correct == 1, confidence, True, notes)
    correct, (codes, said) = (
        _agreement(roles["label"], roles["predicted"], class_names),
        roles["predicted"].classes,
    )
    if len(said) <= 2 and confidence.min() < 0.5:
        # The top one of two classes is never below a half, so this may be one class's probability.
        follows = (
            codes.any() and len(np.unique((codes ^ (confidence > 0.5))[confidence != 0.5])) == 1
        )
        if follows and len(roles["label"].classes[1]) <= 2:
            notes.append("The confidence is one class's probability, so it was read as that.")
            return Predictions(
                (correct == (confidence > 0.5)).astype(np.intp), confidence, False, notes
            )
        if role_of(column[0].name) != "confidence":
            raise ValueError(vague_header(column[0]))
    return Predictions(correct, confidence, True, notes)


def _agreement(truth: Column, guess: Column, class_names: list[str]) -> np.ndarray:
    """Whether each prediction is right. Refuses labels that are plainly written in two ways."""
    guess.require(np.array([*map(bool, guess.classes[1])])[guess.classes[0]], "a class")
    # A class is known by its number if it has one. Letter case tells only single letters apart.
    spelt = []
    for texts in (truth.classes[1], guess.classes[1]):
        places = find(texts, class_names)
        keys = [folded(text) if text[1:] else text for text in texts]
        spelt.append(
            np.array(keys)
            if -1 in places and all(map(str.isdecimal, keys))
            else np.where(places < 0, keys, places.astype(str))
        )
    true, said = spelt
    codes = np.unique([*true, *said], return_inverse=True)[1].astype(np.int32)
    correct = codes[truth.classes[0]] == codes[len(true) :][guess.classes[0]]
    are_numbers, is_many = (
        [all(map(str.isdecimal, side)) for side in spelt],
        len(correct) > _FEW_ROWS,
    )
    if not {*true} & {*said} and (are_numbers[0] != are_numbers[1] or (is_many and len(true) > 1)):
        raise ValueError(
            f"no true label (such as {truth.classes[1][0]!r}) is ever predicted (such as "
            f"{guess.classes[1][0]!r}). Write both alike, or give {option('class_names')}."
        )
    if all(are_numbers) and is_many and correct.mean() < 0.5:
        gaps = true.astype(int)[truth.classes[0]] - said.astype(int)[guess.classes[0]]
        first, other = true.astype(int).min(), said.astype(int).min()
        if np.mean(gaps == first - other) > 2 * correct.mean():
            raise ValueError(
                f"the true labels seem to count from {first}, and the predicted ones from "
                f"{other}. Number both in the same way."
            )
    return correct
