"""Which columns or arrays of a file are the labels and the scores. docs/files.md has the rules."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.arguments import option
from est_cert._base.class_names import find, folded, listed
from est_cert._base.files import PathLike
from est_cert._base.inputs import check_labels
from est_cert.data._images._open import open_images
from est_cert.data._tables._labels import (
    of_files,
    read_class_names,
    read_columns,
    read_labels,
    read_marks,
)
from est_cert.data._tables._text import Column, naming, read_table, role_of, set_apart

_WORD = r"(?:logits?|prob(?:s|a|ability)?|scores?|(?:y_)?pred|class|out(?:put)?|p)"
_SCORE_WORD = re.compile(rf"^{_WORD}[\W_]+|[\W_]+{_WORD}$", re.IGNORECASE)
_LOGITS = re.compile(r"(test_?)?logits(_?test)?", re.IGNORECASE)
_SCORES = re.compile(r"(y_?)?(prob(s|a|ability|abilities)?|scores?|logit)", re.IGNORECASE)
_ARRAYS = (".npy", ".npz")
_MOST_ROUNDING = 0.05  # of a row's sum


@dataclass
class Contents:
    """What the user said of a file and what was found in it, before labels meet scores."""

    from_logits: bool
    class_names: list[str] | None
    notes: list[str] = field(default_factory=list)
    roles: dict[str, Column] = field(default_factory=dict)  # by the names of `role_of`
    scores: np.ndarray | None = None
    columns: list[Column] = field(default_factory=list)  # of the scores, if they are a table's
    are_vouched_for: bool = True  # by the user, their sum or their headers' form
    multi_label: bool = False
    apart: dict[str, Column] = field(default_factory=dict)  # asked for by name, and given no role


def read_contents(
    path: PathLike,
    labelled: bool,
    from_logits: bool,
    labels: PathLike | None,
    label_column: str | None,
    score_columns: Sequence[str] | None,
    class_names: PathLike | Sequence[str] | None,
    other_columns: Sequence[str],
) -> Contents:
    found = Contents(from_logits, None if class_names is None else read_class_names(class_names))
    wanted = [score_columns] if isinstance(score_columns, str) else list(score_columns or ())
    holds_labels, columns, present = labelled and not labels, [], []
    apart = [other_columns] if isinstance(other_columns, str) else list(other_columns)
    with naming(path):
        if (suffix := Path(path).suffix.lower()) == ".npz":
            present = [*(arrays := read_npz(path))]
            found.apart = {k: Column(k, arrays.pop(k).ravel()) for k in present if k in apart}
            _take_arrays(found, arrays, label_column, wanted)
        elif suffix != ".npy":
            columns = read_table(path, found.notes, as_text=apart)
        elif (array := read_npy(path)).dtype.names:
            columns = [Column(name, array[name]) for name in array.dtype.names or ()]
        elif array.ndim == 2 and array.size and (holds_labels or wanted):
            columns = [Column(f"#{i + 1}", cells) for i, cells in enumerate(array.T)]
        else:
            found.scores = array
        if columns:
            present = [column.name for column in columns]
            found.apart, columns = set_apart(columns, apart)
        missing = [name for name in apart if name not in found.apart]
        is_table = labels and Path(labels).is_file() and Path(labels).suffix.lower() not in _ARRAYS
        if missing and not is_table:
            raise ValueError(
                f"there is no column {missing[0]!r}, only {listed(present) or 'scores'}."
            )
        if columns:
            _take_columns(found, columns, label_column, wanted, holds_labels)
        if labels:
            _join_labels(found, Path(labels), apart)
            found.apart |= (
                read_columns(labels, found.roles["file"].texts(), missing) if missing else {}
            )
    return found


def _take_columns(
    found: Contents, columns: list[Column], label: str | None, wanted: list[str], holds_labels: bool
) -> None:
    roles = found.roles = {"label": _named(columns, label)[0]} if label else {}
    chosen = dict.fromkeys(column for name in wanted for column in _named(columns, name))
    rest = _assign_roles([c for c in columns if c not in chosen], roles, holds_labels)
    if not holds_labels and {"label", "confidence"} <= roles.keys():
        roles.setdefault("predicted", roles.pop("label"))
    if not (scores := [column for column in chosen if column not in roles.values()]):
        scores, found.are_vouched_for = _find_scores(rest, roles, found.from_logits)
    # For a multi-label head, est-cert predict writes its own answers under "labels".
    is_ours = re.match("file,labels,p_", ",".join(column.name for column in columns[:3]))
    if is_ours and _sum_errors(scores).max() > _MOST_ROUNDING:
        found.multi_label = True
        del roles["label"]
    taken = [f"{column.name!r} as the {role}" for role, column in roles.items()]
    kind = "logits" if found.from_logits else "probabilities"
    taken += [f"{listed(scores)} as {kind}"] * bool(scores)
    found.notes.append(f"Took {'; '.join(taken).replace('the predicted', 'the predicted class')}.")
    used = {*scores, *roles.values()}
    if ignored := [column for column in columns if column not in used]:
        found.notes.append(f"Ignored the column(s) {listed(ignored)}.")
    if scores:
        found.columns, found.scores = scores, np.stack([c.checked_numbers() for c in scores], 1)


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
        if form := _SCORE_WORD.search(name) or re.match(rf"({_WORD}|[a-z]?)_?(?=\d+$)", name):
            groups[form[0]].append(column)
    lone = [[column] for column in columns if _SCORES.fullmatch(column.name)]
    return [group for group in groups.values() if len(group) > 1] or lone


def _sum_errors(columns: list[Column]) -> np.ndarray:
    """How far the first rows are from summing to 1, or to 100."""
    sums = np.sum([column.sample.numbers for column in columns], axis=0, dtype=float)
    return np.minimum(np.abs(sums - 1), np.abs(sums / 100 - 1))


def _sum_to_one(columns: list[Column]) -> bool:
    return len(columns) > 1 and bool(np.mean(_sum_errors(columns) <= _MOST_ROUNDING) >= 0.5)


def _as_column(name: str, array: np.ndarray) -> Column:
    """One-hot rows become numbers. A multi-label head's stay rows of 0 and 1."""
    if not array.size:
        raise ValueError(f"{name!r} has no rows.")
    if array.ndim != 2 or array.shape[1] == 1:
        return Column(name, array.ravel())
    is_one_hot = (np.count_nonzero(array, axis=1) == 1).all()
    return Column(name, check_labels(array, array.shape, repr(name)) if is_one_hot else array)


def _take_arrays(found: Contents, arrays: dict, label: str | None, wanted: list[str]) -> None:
    if unknown := [key for key in filter(None, [label, *wanted]) if key not in arrays]:
        raise ValueError(f"there is no array {unknown[0]!r}, only {listed(arrays)}.")
    logits, proba = ([*filter(kind.fullmatch, arrays)] for kind in (_LOGITS, _SCORES))
    vague = [k for k in arrays if role_of(k) == "predicted" and arrays[k].dtype.kind == "f"]
    keys = wanted or logits or proba or [k for k in vague if (arrays[k] % 1).any()]
    if len(keys := keys or [*arrays][: len(arrays) == 1]) > 1:
        raise ValueError(f"{listed(keys)} could be the scores. Set {option('score_columns')}.")
    roles = found.roles = {"label": _as_column(label, arrays[label])} if label else {}
    others = [k for k in sorted(arrays.keys() - {label, *keys}) if role_of(k)]
    others = [k for k in others if role_of(k) == "label" or arrays[k].shape[1:] in ((), (1,))]
    _assign_roles([_as_column(k, arrays[k]) for k in others], roles, False)
    found.notes.append(f"Took the array(s) {listed([*roles.values(), *keys])}.")
    if keys:
        found.scores, found.from_logits = arrays[keys[0]], found.from_logits or keys[0] in logits


def _join_labels(found: Contents, source: Path, apart: list[str]) -> None:
    """Add labels that lie elsewhere: an array's by row, and others by the files' names."""
    names, notes = found.class_names, found.notes
    notes.append(f"Took the true labels from {source}.")
    if (suffix := source.suffix.lower()) in _ARRAYS:
        arrays = read_npz(source) if suffix == ".npz" else {"y": read_npy(source)}
        if len(keys := [key for key in arrays if role_of(key) == "label"]) != 1:
            raise ValueError(f"{source} must hold one array of labels, named y or labels.")
        found.roles["label"] = _as_column(source.name, arrays[keys[0]])
        return
    if not (files := found.roles.get("file")):
        raise ValueError(f"it needs a column 'file', to be matched with {source}.")
    rows, is_numbered = files.texts(), are_numbers(headers := classes_in(found.columns, []))
    if source.is_dir():
        paths = open_images(source, skip_unreadable=True).names
        labels = of_files(rows, pd.Series([p.split("/")[0] for p in paths], paths), source, notes)
    elif found.multi_label:
        labels = read_marks(source, rows, names if is_numbered else headers, notes, apart)
    else:
        labels = read_labels(source, rows, names, notes, apart)
        if labels.dtype == "category" and found.columns and is_numbered and not names:
            labels = labels.cat.codes  # one-hot columns are in the model's order
    files.require(pd.Index(rows).isin(labels.index), f"a file that {source} lists")
    found.roles["label"] = Column(source.name, labels.loc[rows].to_numpy(), files.lines)


def are_numbers(names: list[str]) -> bool:
    """Whether they only count the columns, from 0 or from 1."""
    return any({*names} == {str(k + first) for k in range(len(names))} for first in (0, 1))


def classes_in(columns: list[Column], known: list[str]) -> list[str]:
    """The class that each header names: with or without what all share, whichever is ``known``."""
    whole = [column.name for column in columns if column.has_header]
    if len(whole) < max(2, len(columns)):
        return []
    shared = [os.path.commonprefix([name[::step] for name in whole]) for step in (1, -1)]  # noqa: RUF071
    start, end = (len(re.sub(r"[^\W_]*$", "", part)) for part in shared)
    forms = [[name[start : len(name) - end] for name in whole], whole]
    if all(map(_SCORE_WORD.search, whole)) and not whole[0].endswith((")", "]")):
        forms.insert(0, [_SCORE_WORD.sub("", name, count=1) for name in whole])
    if len({re.sub(r"\d+", "0", name, count=1).casefold() for name in whole}) == 1:
        forms.insert(0, [folded((re.findall(r"\d+", name) or [name])[0]) for name in whole])
    return max(forms, key=lambda form: np.sum(find(known, form) >= 0))
