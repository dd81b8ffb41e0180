"""Files of predictions, from any framework."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from est_cert._base.class_names import class_key, find
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_label_columns
from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert.data._tables._contents import Contents, read_contents
from est_cert.data._tables._labels import labelled_rows, read_class_names
from est_cert.data._tables._scores import FEW_ROWS, checked_scores, join_labels, scores_in
from est_cert.data._tables._text import Column, naming
from est_cert.metrics import summarize, summarize_confidence, summarize_labels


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
        if labels:
            join_labels(found, labels, names, notes)
        if found.scores is None or found.roles.keys() & {"label", "correct"} == {"correct"}:
            return _from_top_label(found, names or [], notes)
        if (truth := found.roles.get("label")) and truth.cells.ndim == 2:
            marks = check_label_columns(truth.cells, found.scores.shape, "the label array")
            values = Outputs.of_user(found.scores, found.from_logits, multi_label=True).values
            return Predictions(marks, expit(values) if found.from_logits else values, False, notes)
        scores = scores_in(found, names, True, notes)
        proba = scores.values
        if scores.from_logits:
            outputs = Outputs.of_user(proba, True)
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
    classes = class_names or (roles["predicted"].classes[1] if has_both else ["0", "1"])
    rows = labelled_rows(roles["label" if has_both else "correct"], classes, notes)
    roles = roles if rows.all() else {role: column.take(rows) for role, column in roles.items()}
    sure = roles["confidence"]
    confidence = checked_scores(Contents({}, sure.checked_numbers(), False, [sure]), notes)
    if not has_both:
        roles["correct"].require((marks := roles["correct"].among(["0", "1"])) >= 0, "1 or 0")
        return Predictions(marks == 1, confidence, True, notes)
    correct = _agreement(roles["label"], roles["predicted"], class_names)
    (codes, said), is_high = roles["predicted"].classes, confidence > 0.5
    if len(said) != 2 or len(roles["label"].classes[1]) > 2 or confidence.min() >= 0.5:
        return Predictions(correct, confidence, True, notes)
    # The top one of two classes is never below a half, so this is one class's probability.
    if len(np.unique((codes ^ is_high)[confidence != 0.5])) > 1:
        raise ValueError(
            f"{sure.name!r} is below a half, which the confidence in one of two classes never is. "
            f"If it is the probability of class 1, give it as {option('score_columns')}."
        )
    notes.append("The confidence is one class's probability, so it was read as that.")
    return Predictions((correct == is_high).astype(np.intp), confidence, False, notes)


def _agreement(truth: Column, guess: Column, class_names: list[str]) -> np.ndarray:
    """Whether each prediction is right. Refuses labels that are plainly written in two ways."""
    guess.require(guess.among([""]) < 0, "a class")
    texts = truth.classes[1], guess.classes[1]
    keys = [np.array(_keys(side, class_names)) for side in texts]
    true, said = keys[0][truth.classes[0]], keys[1][guess.classes[0]]
    correct, is_many = true == said, len(true) > FEW_ROWS
    are_numbers = [all(map(str.isdecimal, side)) for side in keys]
    if not {*keys[0]} & {*keys[1]} and (len({*are_numbers}) > 1 or (is_many and texts[0][1:])):
        raise ValueError(
            f"no true label (such as {texts[0][0]!r}) is ever predicted (such as "
            f"{texts[1][0]!r}). Write both alike, or give {option('class_names')}."
        )
    if all(are_numbers) and is_many and correct.mean() < 0.5:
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
    are_numbers = -1 in places and all(map(str.isdecimal, keys))
    return [key if are_numbers or place < 0 else str(place) for key, place in zip(keys, places)]
