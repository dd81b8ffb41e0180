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


def from_named_arrays(
    arrays: dict[str, np.ndarray],
    from_logits: bool,
    label_column: str | None,
    score_columns: Sequence[str] | None,
    notes: list[str],
) -> Contents:
    keys = {"label": [label_column]} if label_column else {}
    keys |= {"scores": list(score_columns)} if score_columns else {}
    if unknown := [key for found in keys.values() for key in found if key not in arrays]:
        raise ValueError(f"there is no array {unknown[0]!r}, only {listed(list(arrays))}.")
    given = set(keys)
    for key, array in arrays.items():
        name, role = plain_name(key), role_of(key)
        is_fractional = array.dtype.kind == "f" and role == "predicted" and (array % 1).any()
        role = (
            "logits" if name in _LOGITS else "scores" if name in _SCORES or is_fractional else role
        )
        if role and role not in (*given, "other") and not (role == "logits" and "scores" in given):
            keys.setdefault(role, []).append(key)
    if logits := keys.pop("logits", None):
        keys["scores"] = logits
    if not keys and len(arrays) == 1:
        keys["scores"] = list(arrays)
    for role, found in keys.items():
        if len(found) > 1 and role != "file":
            raise ValueError(
                f"the arrays {listed(found)} could mean the same. Choose one with "
                f"{option('label_column')} or {option('score_columns')}."
            )
    taken = {role: found[0] for role, found in keys.items()}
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
