"""Which columns or arrays of a file are the labels and the scores. docs/files.md has the rules."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.class_names import find, listed
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_labels
from est_cert._base.options import option
from est_cert.data._tables._text import Column, read_table, role_of

_WORD = r"(?:logits?|prob(?:s|a|ability)?|scores?|(?:y_)?pred|class|out(?:put)?|p)"
SCORE_WORD = re.compile(rf"^{_WORD}[\W_]+|[\W_]+{_WORD}$", re.IGNORECASE)
_LOGITS = re.compile(r"(test_?)?logits(_?test)?", re.IGNORECASE)
_SCORES = re.compile(r"(y_?)?(prob(s|a|ability|abilities)?|scores?|logit)", re.IGNORECASE)
_MOST_ROUNDING = 0.05  # of a row's sum


@dataclass
class Contents:
    """What was found in a file, before the labels are matched to the scores."""

    roles: dict[str, Column]  # of "label", "predicted", "confidence", "correct" and "file"
    scores: np.ndarray | None
    from_logits: bool
    columns: list[Column] = field(default_factory=list)  # of the scores, if they are a table's
    are_vouched_for: bool = True  # by the user, their sum or their headers' form
    multi_label: bool = False


def read_contents(
    path: PathLike,
    from_logits: bool,
    label_column: str | None,
    score_columns: Sequence[str] | None,
    holds_labels: bool,
    notes: list[str],
) -> Contents:
    wanted = [score_columns] if isinstance(score_columns, str) else list(score_columns or ())
    if (suffix := Path(path).suffix.lower()) == ".npz":
        return _from_arrays(read_npz(path), from_logits, label_column, wanted, notes)
    if suffix != ".npy":
        columns = read_table(path, notes)
    elif (array := read_npy(path)).dtype.names:
        columns = [Column(name, array[name]) for name in array.dtype.names or ()]
    elif array.ndim == 2 and array.size and (holds_labels or wanted):
        columns = [Column(f"#{i + 1}", cells) for i, cells in enumerate(array.T)]
    else:
        return Contents({}, array, from_logits)
    roles = {"label": _named(columns, label_column)[0]} if label_column else {}
    chosen = dict.fromkeys(column for name in wanted for column in _named(columns, name))
    rest = _assign_roles([c for c in columns if c not in chosen], roles, holds_labels)
    if not holds_labels and {"label", "confidence"} <= roles.keys():
        roles.setdefault("predicted", roles.pop("label"))
    scores, are_vouched_for = [c for c in chosen if c not in roles.values()], True
    if not scores:
        scores, are_vouched_for = _find_scores(rest, roles, from_logits)
    # For a multi-label head, est-cert predict writes its own answers under "labels".
    is_ours = re.match("file,labels,p_", ",".join(column.name for column in columns[:3]))
    if multi_label := bool(is_ours and _sum_errors(scores).max() > _MOST_ROUNDING):
        del roles["label"]
    taken = [f"{column.name!r} as the {role}" for role, column in roles.items()]
    kind = "logits" if from_logits else "probabilities"
    taken += [f"{listed(scores)} as {kind}"] * bool(scores)
    notes.append(f"Took {'; '.join(taken).replace('the predicted', 'the predicted class')}.")
    used = {*scores, *roles.values()}
    if ignored := [column for column in columns if column not in used]:
        notes.append(f"Ignored the column(s) {listed(ignored)}.")
    values = np.stack([column.checked_numbers() for column in scores], axis=1) if scores else None
    return Contents(roles, values, from_logits, scores, are_vouched_for, multi_label)


def _named(columns: list[Column], wanted: str) -> list[Column]:
    found = [column for column in columns if column.name == wanted]
    for pattern in wanted.casefold().split(",") if not found else ():
        if not (fits := [c for c in columns if fnmatchcase(c.name.casefold(), pattern.strip())]):
            raise ValueError(f"there is no column {pattern!r}, only {listed(columns)}.")
        found += fits
    return found


def _assign_roles(columns: list[Column], roles: dict[str, Column], labelled: bool) -> list[Column]:
    """By header. Return the columns that may be scores."""
    headers, rest, given = {role_of(column.name) for column in columns}, [], dict(roles)
    for column in sorted(columns, key=lambda column: not column.names_files):
        role = role_of(column.name) or ("file" if column.names_files else None)
        if role == "label" and "confidence" in headers and "predicted" not in headers:
            role = "predicted" if column.name.casefold() == "class" else role
        # Fractions under a header such as y_pred, or under a class named "image", are scores.
        if not role or role in ("other", *given) or (role != "confidence" and column.has_fractions):
            rest += [] if column.counts_rows or column in given.values() else [column]
        elif (rival := roles.setdefault(role, column)) is not column and role != "file":
            remedy = f"Set {option('label_column')}" if role == "label" else "Rename one"
            raise ValueError(f"{listed([rival, column])} could both be the {role}. {remedy}.")
    if not labelled or roles.keys() & {"label", "correct"}:
        return rest
    whole = [column for column in rest if not column.has_fractions and not role_of(column.name)]
    if len(rest) == 3 and whole == rest[:2] and not rest[0].has_header:
        roles.update(zip(("label", "predicted", "confidence"), rest))
        return []
    # With no header, True and False could as well say which predictions were right.
    if len(whole) != 1 or (whole[0].cells.dtype == bool and not whole[0].has_header):
        raise ValueError(
            f"can't tell which column holds the labels. Name it with {option('label_column')}, "
            f"add the header 'correct', or give the true labels with {option('labels')}."
        )
    roles["label"] = whole[0]
    return [column for column in rest if column is not whole[0]]


def _find_scores(
    rest: list[Column], roles: dict[str, Column], from_logits: bool
) -> tuple[list[Column], bool]:
    """The score columns, and whether anything but the lack of others speaks for them."""
    numeric = [column for column in rest if column.is_numeric]
    labels = roles["label"].classes[1] if "label" in roles else []
    classes = {column for column, k in zip(numeric, find(numeric, labels)) if k >= 0}
    # A loss or an id is never negative, so a column that is holds the logits of such a class.
    plain = [c for c in numeric if c in classes or role_of(c.name) != "other" or min(c.numbers) < 0]
    fractions = [column for column in plain if column.has_fractions or column in classes]
    forms = _forms(plain)
    summing = [form for form in forms if _sum_to_one(form)]
    fitting = summing + [some for some in (plain, numeric, fractions) if _sum_to_one(some)]
    has_scores = bool(fractions and (fitting or from_logits))
    if not has_scores and "predicted" in roles and len(forms) == 1 == len(forms[0]):
        roles.setdefault("confidence", forms[0][0])
    if not has_scores and roles.keys() & {"confidence", "predicted"}:
        return [], False
    if fitting and len(summing) < 2 and not from_logits:
        return min(fitting, key=lambda some: np.nanmean(_sum_errors(some)).round(9)), True
    forms = [form for form in forms if (form in summing) != from_logits] or forms
    forms = [form for form in forms if classes <= {*form} and 2 * len(form) >= len(fractions)]
    if len(forms) > 1:
        raise ValueError(
            f"both {forms[0][0].name!r} and {forms[1][0].name!r} could start the scores. "
            f"Choose with {option('score_columns')}."
        )
    return (forms[0], True) if forms else (plain if from_logits else fractions or plain, False)


def _forms(columns: list[Column]) -> list[list[Column]]:
    """Groups with headers as prob_cat and prob_dog, or z0 and z1. Or else one named "score"."""
    groups = defaultdict(list)
    for column in columns:
        name = column.name.casefold()
        if form := SCORE_WORD.search(name) or re.match(rf"({_WORD}|[a-z]?)_?(?=\d+$)", name):
            groups[form[0]].append(column)
    lone = [[column] for column in columns if _SCORES.fullmatch(column.name)]
    return [group for group in groups.values() if len(group) > 1] or lone


def _sum_errors(columns: list[Column]) -> np.ndarray:
    """How far the first rows are from summing to 1, or to 100."""
    sums = np.sum([column.sample.numbers for column in columns], axis=0, dtype=float)
    return np.minimum(np.abs(sums - 1), np.abs(sums / 100 - 1))


def _sum_to_one(columns: list[Column]) -> bool:
    return len(columns) > 1 and bool(np.mean(_sum_errors(columns) <= _MOST_ROUNDING) >= 0.5)


def label_array(name: str, array: np.ndarray) -> Column:
    """One-hot rows become numbers. A multi-label head's stay rows of 0 and 1."""
    if not array.size:
        raise ValueError(f"{name!r} has no rows.")
    if array.ndim != 2 or array.shape[1] == 1:
        return Column(name, array.ravel())
    is_one_hot = (np.count_nonzero(array, axis=1) == 1).all()
    return Column(name, check_labels(array, array.shape, repr(name)) if is_one_hot else array)


def _from_arrays(
    arrays: dict[str, np.ndarray],
    from_logits: bool,
    label: str | None,
    wanted: list[str],
    notes: list[str],
) -> Contents:
    if unknown := [key for key in filter(None, [label, *wanted]) if key not in arrays]:
        raise ValueError(f"there is no array {unknown[0]!r}, only {listed(arrays)}.")
    logits, proba = ([*filter(kind.fullmatch, arrays)] for kind in (_LOGITS, _SCORES))
    vague = [k for k in arrays if role_of(k) == "predicted" and arrays[k].dtype.kind == "f"]
    keys = wanted or logits or proba or [k for k in vague if (arrays[k] % 1).any()]
    if len(keys := keys or [*arrays][: len(arrays) == 1]) > 1:
        raise ValueError(f"{listed(keys)} could be the scores. Set {option('score_columns')}.")
    roles = {"label": label_array(label, arrays[label])} if label else {}
    others = [
        k
        for k in arrays.keys() - {label, *keys}
        if role_of(k) == "label" or arrays[k].shape[1:] in ((), (1,))
    ]
    _assign_roles([label_array(k, arrays[k]) for k in sorted(others) if role_of(k)], roles, False)
    notes.append(f"Took the array(s) {listed([*roles.values(), *keys])}.")
    return Contents(
        roles, arrays[keys[0]] if keys else None, from_logits or bool({*keys} & {*logits})
    )
