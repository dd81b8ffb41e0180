"""Files of predictions, from any framework."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_labels, check_probabilities
from est_cert._base.options import option
from est_cert._base.outputs import Outputs, logits_advice
from est_cert.data._prediction_columns import (
    Column,
    class_columns,
    plain_name,
    role_of,
    to_columns,
)
from est_cert.data._text_table import Row, read_rows
from est_cert.metrics import summarize, summarize_confidence

_LOGIT_KEYS = ("logits", "testlogits", "logitstest")
_SCORE_KEYS = ("probs", "probabilities", "proba", "yproba", "yprob", "scores", "predictions")
_MAX_ROUNDING = 0.05


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a file holds, in the form that `est_cert.metrics` takes.

    Attributes
    ----------
    y_true : array of shape (N,)
        Class indices.
    y_proba : array of shape (N, K) or (N,)
        Probabilities.
    top_label_only : bool
        If so, ``y_true`` says whether each prediction was right, and ``y_proba`` is its confidence.
    notes : list of str
        What the reader skipped or assumed.
    """

    y_true: np.ndarray
    y_proba: np.ndarray
    top_label_only: bool
    notes: list[str] = field(default_factory=list)

    def summarize(self, n_bins: int = 15) -> dict[str, float]:
        """`summarize` or `summarize_confidence`, whichever the file allows.

        Parameters
        ----------
        n_bins : int, default=15
            The number of uniform bins for ece.

        Returns
        -------
        dict of str to float
            The metrics, by name.
        """
        summary = summarize_confidence if self.top_label_only else summarize
        return summary(self.y_true, self.y_proba, n_bins=n_bins)


def read_predictions(
    path: PathLike, *, from_logits: bool = False, labels: PathLike | None = None
) -> Predictions:
    """Read an .npz, .npy or delimited text file. docs/files.md lists the layouts.

    Parameters
    ----------
    path : path
        Its ending decides how it is read.
    from_logits : bool, default=False
        Whether the scores are logits. An array that is named ``logits`` needs no flag.
    labels : path or None, default=None
        An .npy file of labels, for an .npy file that holds only scores.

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
    suffix = Path(path).suffix.lower()
    if labels is not None and suffix != ".npy":
        raise ValueError(f"A separate file of labels goes with an .npy file of scores; got {path}.")
    try:
        if suffix == ".npz":
            return _from_arrays(read_npz(path), from_logits)
        if suffix != ".npy":
            return _from_rows(read_rows(path), str(path), from_logits)
        array = read_npy(path)
        if labels is not None:
            return _from_scores(read_npy(labels), array, from_logits, [])
        if array.dtype.names:
            return _from_arrays({name: array[name] for name in array.dtype.names}, from_logits)
        return _from_matrix(array, from_logits)
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from error


def _from_scores(
    y: np.ndarray, scores: np.ndarray, from_logits: bool, notes: list[str]
) -> Predictions:
    if from_logits:
        outputs = Outputs.read(scores, True, "the score array")
        scores = outputs.finish(outputs.proba())
    proba = check_probabilities(scores, "the score array", logits_advice=logits_advice())
    return Predictions(check_labels(y, proba.shape, "the label array"), proba, False, notes)


def _from_outcomes(correct: np.ndarray, confidence: np.ndarray, notes: list[str]) -> Predictions:
    advice = "Percentages need a % sign."
    values = check_probabilities(confidence, "the confidence", logits_advice=advice)
    return Predictions(check_labels(correct, (len(values),), "correct") == 1, values, True, notes)


def _from_arrays(arrays: dict[str, np.ndarray], from_logits: bool) -> Predictions:
    def find(role: str | tuple[str, ...]) -> str | None:
        keys = [
            k
            for k in arrays
            if (role_of(k) == role if isinstance(role, str) else plain_name(k) in role)
        ]
        if len(keys) > 1:
            raise ValueError(
                f"The arrays {' and '.join(map(repr, keys))} could mean the same. Keep one."
            )
        return keys[0] if keys else None

    label, logits, scores = find("label"), find(_LOGIT_KEYS), find(_SCORE_KEYS)
    if label and (key := logits or scores):
        notes = [f"Read the arrays {label!r} and {key!r}."]
        return _from_scores(arrays[label], arrays[key], from_logits or bool(logits), notes)
    predicted, correct, confidence = find("predicted"), find("correct"), find("confidence")
    if confidence and correct:
        return _from_outcomes(arrays[correct], arrays[confidence], [])
    if confidence and label and predicted:
        truth, guess = (np.ravel(arrays[key]) for key in (label, predicted))
        if len(truth) != len(guess):
            raise ValueError(
                f"{label!r} has {len(truth)} values, but {predicted!r} has {len(guess)}."
            )
        return _from_outcomes(_agreement(truth, guess), arrays[confidence], [])
    raise ValueError(
        "Expected the arrays 'labels' with 'probs' or 'logits', or 'true_label', 'pred_label' and "
        f"'confidence'; found {', '.join(map(repr, arrays)) or 'none'}."
    )


def _from_matrix(array: np.ndarray, from_logits: bool) -> Predictions:
    if array.ndim != 2 or array.shape[1] < 2 or not array.size or array.dtype.kind not in "iuf":
        raise ValueError(
            f"An array of shape {array.shape} holds no labels. Pass them with {option('labels')}."
        )
    is_whole = (array % 1 == 0).all(axis=0)
    if array.shape[1] == 3 and is_whole.tolist() == [True, True, False]:
        return _from_outcomes(array[:, 0] == array[:, 1], array[:, 2], [])
    if is_whole[0] == is_whole[-1]:
        raise ValueError(
            f"Neither the first nor the last column is clearly the labels. Pass {option('labels')}."
        )
    labels, scores = (array[:, 0], array[:, 1:]) if is_whole[0] else (array[:, -1], array[:, :-1])
    note = f"Read the {'first' if is_whole[0] else 'last'} column as the labels."
    return _from_scores(labels, scores, from_logits, [note])


def _agreement(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    true_classes, guessed_classes = set(truth.tolist()), set(guess.tolist())
    if len(true_classes) > 1 and len(truth) > 10 and not true_classes & guessed_classes:
        raise ValueError(
            f"No true label (such as {truth[0].item()!r}) is ever predicted (such as "
            f"{guess[0].item()!r}). Write both in the same way."
        )
    return truth == guess


def _from_rows(rows: list[Row], source: str, from_logits: bool) -> Predictions:
    notes: list[str] = []
    columns, has_header = to_columns(rows, source, notes)
    roles: dict[str, Column] = {}
    rest = []
    for position, column in enumerate(columns):
        role = role_of(column.name) if has_header else None
        is_unnamed = not plain_name(column.name)
        if role == "index" or (is_unnamed and not position) or (not role and column.counts_rows()):
            notes.append(f"Ignored the index column {column.name!r}.")
        elif role in roles:
            raise ValueError(
                f"The columns {roles[role].name!r} and {column.name!r} could both be the {role}."
            )
        elif role:
            roles[role] = column
        else:
            rest.append(column)
    if not roles.keys() & {"label", "correct"}:
        rest = _guess_roles(roles, rest, notes)
    if "predicted" in roles and "confidence" not in roles and len(rest) == 1:
        if plain_name(rest[0].name) not in ("probability", "prob", "score"):
            raise ValueError(
                f"Is the column {rest[0].name!r} the confidence? If so, name it 'confidence'."
            )
        _require_top_label(roles["predicted"], rest[0])
        roles["confidence"] = rest.pop()

    score_columns, names = class_columns(rest, notes) if rest else ([], [])
    is_top_label = "confidence" in roles and bool(roles.keys() & {"predicted", "correct"})
    if is_top_label and ("label" not in roles or not _are_scores(score_columns, from_logits)):
        if score_columns:
            notes.append(f"Ignored the column(s) {', '.join(repr(c.name) for c in score_columns)}.")
        return _from_top_label_columns(roles, notes)
    if "label" not in roles or not score_columns:
        raise ValueError(
            "Expected a label and a score for each class, or true_label, pred_label and "
            f"confidence; found the columns {', '.join(repr(column.name) for column in columns)}."
        )
    scores = np.stack([column.numbers() for column in score_columns], axis=1)
    if not from_logits:
        scores = _as_probabilities(scores, score_columns[0].lines, source)
    labels = _class_indices(roles["label"], names if has_header else [], scores.shape[1])
    return _from_scores(labels, scores, from_logits, notes)


def _guess_roles(roles: dict[str, Column], rest: list[Column], notes: list[str]) -> list[Column]:
    """Without a telling header, the layout must be plain from which columns hold classes."""
    classes = [column for column in rest if column.holds_classes()]
    if len(rest) == 3 and classes == rest[:2] and not roles:
        roles.update(zip(("label", "predicted", "confidence"), rest))
        notes.append("Read the columns as true label, predicted label and confidence.")
        return []
    if len(classes) != 1:
        raise ValueError(
            "Can't tell which column holds the true label. Give it the header 'label'."
        )
    roles["label"] = classes[0]
    notes.append(f"Read the column {classes[0].name!r} as the labels.")
    return [column for column in rest if column is not classes[0]]


def _require_top_label(predicted: Column, score: Column) -> None:
    if len(set(predicted.labels())) <= 2 and score.numbers().min() < 0.5:
        raise ValueError(
            f"The column {score.name!r} could be the confidence or the probability of class 1. "
            f"Name it 'confidence' if it is the first; otherwise remove {predicted.name!r}."
        )


def _are_scores(columns: list[Column], from_logits: bool) -> bool:
    if len(columns) < 2 or any(column.holds_classes() for column in columns):
        return False
    sums = sum(column.numbers() for column in columns)
    return from_logits or bool(np.median(np.abs(sums - 1)) <= _MAX_ROUNDING)


def _from_top_label_columns(roles: dict[str, Column], notes: list[str]) -> Predictions:
    column = roles["confidence"]
    confidence = _as_probabilities(column.numbers()[:, None], column.lines, str(column))[:, 0]
    if "label" in roles and "predicted" in roles:
        truth, guess = (np.array(roles[role].labels()) for role in ("label", "predicted"))
        lookalikes = (np.char.lower(truth) == np.char.lower(guess)) & (truth != guess)
        if lookalikes.any():
            row = int(lookalikes.argmax())
            notes.append(
                f"Counted {lookalikes.sum()} row(s) as wrong whose labels differ only in letter "
                f"case, first on line {column.lines[row]}."
            )
        return _from_outcomes(_agreement(truth, guess), confidence, notes)
    return _from_outcomes(_class_indices(roles["correct"], [], 2), confidence, notes)


def _as_probabilities(scores: np.ndarray, lines: list[int], where: str) -> np.ndarray:
    """Check with line numbers, and undo the rounding of a file that has few decimals."""
    outside = ((scores < -1e-4) | (scores > 1 + 1e-4)).any(axis=1)
    if outside.any():
        raise ValueError(
            f"{where}, line {lines[outside.argmax()]}: a probability is outside 0 to 1. "
            f"{logits_advice()} Percentages need a % sign."
        )
    if scores.shape[1] == 1:
        return scores
    decimals = next((n for n in range(1, 9) if np.allclose(scores.round(n), scores, 0, 1e-12)), 9)
    allowance = np.clip(scores.shape[1] * 0.5 * 10.0**-decimals + 1e-9, 1e-4, _MAX_ROUNDING)
    sums = scores.sum(axis=1)
    if (wrong := np.abs(sums - 1) > allowance).any():
        raise ValueError(
            f"{where}, line {lines[wrong.argmax()]}: the probabilities sum to "
            f"{sums[wrong][0]:.6g}, not 1. {logits_advice()}"
        )
    return np.where(np.abs(sums - 1)[:, None] > 1e-6, scores / sums[:, None], scores)


def _class_indices(column: Column, names: list[str], n_columns: int) -> np.ndarray:
    """Match the labels to the score columns: by header where they all fit, or else by position."""
    labels = column.labels()
    present = set(labels)
    positions = [str(index) for index in range(max(2, n_columns))]
    folded = [name.casefold() for name in names]
    if len(set(folded)) == len(names) and not present <= set(names):
        labels = [label.casefold() for label in labels]
        present, names = set(labels), folded
    fits_names = n_columns > 1 and present <= set(names)
    if fits_names and present <= set(positions) and any(names.index(p) != int(p) for p in present):
        raise ValueError(
            f"{column}: the labels fit both the columns' own numbers, which start at {names[0]}, "
            "and their positions, which start at 0. Number the score columns from 0."
        )
    by_number = present <= set(positions) or not present & set(names) or n_columns == 1
    index_of = {
        name: i for i, name in enumerate(positions if by_number and not fits_names else names)
    }
    for label, line in zip(labels, column.lines):
        if label not in index_of:
            raise ValueError(
                f"{column}, line {line}: the label {label!r} is neither a class number from 0 to "
                f"{positions[-1]} nor the name of a score column."
            )
    return np.array([index_of[label] for label in labels])
