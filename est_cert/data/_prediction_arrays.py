"""Predictions in NumPy's files."""

from collections.abc import Sequence

import numpy as np

from est_cert._base.inputs import check_labels
from est_cert._base.options import option
from est_cert.data._column import Column, plain_name, role_of
from est_cert.data._prediction_columns import Contents, listed

_LOGITS = ("logits", "testlogits", "logitstest")
_SCORES = ("probs", "probabilities", "proba", "yproba", "yprob", "scores", "yscore")


def label_array(name: str, array: np.ndarray) -> Column:
    if array.ndim == 2 and array.shape[1] > 1:
        array = check_labels(array, array.shape, repr(name))  # one-hot
    if not array.size:
        raise ValueError(f"{name!r} has no rows.")
    return Column(name, array.ravel().astype(str) if array.dtype.kind == "S" else array.ravel())


def _role_of_array(key: str, array: np.ndarray) -> str | None:
    name, role = plain_name(key), role_of(key)
    if name in (*_LOGITS, *_SCORES):
        return "logits" if name in _LOGITS else "scores"
    is_wide = array.ndim > 1 and array.size > len(array)
    if role == "predicted" and (is_wide or (array.dtype.kind == "f" and (array % 1).any())):
        return "vague scores"  # such as y_pred
    return None if role == "file" and is_wide else role


def from_named_arrays(
    arrays: dict[str, np.ndarray],
    from_logits: bool,
    label_column: str | None,
    score_columns: Sequence[str] | None,
    notes: list[str],
) -> Contents:
    keys = {"label": [label_column]} if label_column else {}
    keys |= {"scores": list(score_columns)} if score_columns else {}
    if unknown := [key for names in keys.values() for key in names if key not in arrays]:
        raise ValueError(f"there is no array {unknown[0]!r}, only {listed(list(arrays))}.")
    found: dict[str | None, list[str]] = {}
    for key, array in arrays.items():
        found.setdefault(_role_of_array(key, array), []).append(key)
    if scores := found.get("logits") or found.get("scores") or found.get("vague scores"):
        keys.setdefault("scores", scores)
    top_label = () if "scores" in keys else ("predicted", "confidence", "correct")
    keys = {role: found[role] for role in ("label", "file", *top_label) if role in found} | keys
    if not keys and len(arrays) == 1:
        keys["scores"] = list(arrays)
    for role, rivals in keys.items():
        if len(rivals) > 1 and role != "file":
            raise ValueError(
                f"the arrays {listed(rivals)} could mean the same. Choose one with "
                f"{option('label_column')} or {option('score_columns')}."
            )
    taken = {role: names[0] for role, names in keys.items()}
    notes.append(f"Took the array(s) {listed(list(taken.values()))}.")
    key = taken.pop("scores", "")
    roles = {role: label_array(name, arrays[name]) for role, name in taken.items()}
    return Contents(roles, arrays.get(key), from_logits or plain_name(key) in _LOGITS)


def from_matrix(
    array: np.ndarray, from_logits: bool, has_labels: bool, notes: list[str]
) -> Contents:
    if not has_labels:
        return Contents({}, array, from_logits)
    if array.ndim == 2 and array.shape[1] > 1 and array.size and array.dtype.kind in "iuf":
        is_whole = (array % 1 == 0).all(axis=0).tolist()
        if is_whole == [True, True, False]:
            notes.append("Took the columns as true label, predicted class and confidence.")
            roles = zip(("label", "predicted", "confidence"), array.T)
            return Contents({role: Column(role, cells) for role, cells in roles}, None, False)
        if is_whole[0] != is_whole[-1]:
            notes.append(f"Took the {'first' if is_whole[0] else 'last'} column as the label.")
            labels, scores = (0, slice(1, None)) if is_whole[0] else (-1, slice(-1))
            return Contents(
                {"label": Column("label", array[:, labels])}, array[:, scores], from_logits
            )
    raise ValueError(
        f"an array of shape {array.shape} has no clear column of labels. Give them with "
        f"{option('labels')}."
    )
