"""Files of predictions, from any framework."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from est_cert._base.files import PathLike
from est_cert._base.inputs import check_probabilities
from est_cert._base.options import option
from est_cert._base.outputs import Outputs
from est_cert.data._class_matching import agreement
from est_cert.data._class_names import read_class_names
from est_cert.data._column import plain_name
from est_cert.data._prediction_columns import VAGUE_HEADERS, Contents, probabilities
from est_cert.data._prediction_files import naming, read_contents
from est_cert.data._scores import scores_in
from est_cert.metrics import summarize, summarize_confidence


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
        What the reader took, skipped or assumed.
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
        found = read_contents(path, from_logits, labels, label_column, score_columns, True, notes)
        if found.scores is None or "label" not in found.roles:
            return _from_top_label(found, names or [], notes)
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
    confidence = check_probabilities(probabilities([roles["confidence"]]), "the confidence")
    if has_both:
        correct = agreement(roles["label"], roles["predicted"], class_names, notes)
    else:
        correct = roles["correct"].indices({"0": 0, "1": 1}, "true, false, 1 or 0") == 1
    if len(correct) != len(confidence):
        raise ValueError(f"there are {len(correct)} labels, but {len(confidence)} confidences.")
    if has_both and len(set(roles["predicted"].classes[1])) <= 2 and confidence.min() < 0.5:
        # The top one of two classes is never below a half, so this may be one class's probability.
        codes, is_high = roles["predicted"].classes[0], confidence > 0.5
        follows = codes.any() and len(np.unique((codes ^ is_high)[confidence != 0.5])) == 1
        if follows and len(set(roles["label"].classes[1])) <= 2:
            notes.append("The confidence is one class's probability, so it was read as that.")
            return Predictions((correct == is_high).astype(np.intp), confidence, False, notes)
        if plain_name(roles["confidence"].name) in VAGUE_HEADERS:
            raise ValueError(
                f"if {roles['confidence'].name!r} is the confidence, name it 'confidence'. If it "
                f"is the probability of class 1, give it as {option('score_columns')}."
            )
    return Predictions(correct, confidence, True, notes)
