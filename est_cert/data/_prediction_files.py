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
from est_cert.data._tables import Column, read_table, role_of

_WORD = r"(?:logits?|prob(?:s|a|ability)?|scores?|(?:y_)?pred|class|out(?:put)?|p)"
SCORE_WORD = re.compile(rf"^{_WORD}[\W_]+|[\W_]+{_WORD}$", re.IGNORECASE)
_SCORE_ARRAYS = (  # the first that a file has
    "logits test_logits logits_test",
    "probs probabilities proba y_proba y_prob scores y_score",
)
_FEW_ROWS = 10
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
    elif names := (array := read_npy(path)).dtype.names:
        arrays = {name: array[name] for name in names}
        return _from_arrays(arrays, from_logits, label_column, wanted, notes)
    elif array.ndim == 2 and array.size and (holds_labels or wanted):
        columns = [Column(f"#{i + 1}", cells) for i, cells in enumerate(array.T)]
    else:
        return Contents({}, array, from_logits)
    scores = [column for name in wanted for column in _named(columns, name)]
    roles = {"label": _named(columns, label_column)[0]} if label_column else {}
    scores = [column for column in dict.fromkeys(scores) if column not in roles.values()]
    rest = [column for column in columns if column not in {*scores, *roles.values()}]
    rest = _assign_roles(rest, roles, holds_labels)
    is_vouched_for = bool(scores)
    if not scores:
        scores, is_vouched_for = _find_scores(rest, roles, from_logits)
    # For a multi-label head, est-cert predict writes its own answers under "labels".
    is_ours = "label" in roles and roles["label"].name == "labels" and len(scores) > 1
    if (
        is_ours := is_ours
        and scores[0].name[:2] == "p_"
        and _sum_errors(scores).max() > _MOST_ROUNDING
    ):
        del roles["label"]
    taken = [f"{column.name!r} as the {role}" for role, column in roles.items()]
    kind = "logits" if from_logits else "probabilities"
    taken += [f"{listed(column.name for column in scores)} as {kind}"] * bool(scores)
    notes.append(f"Took {'; '.join(taken).replace('the predicted', 'the predicted class')}.")
    used = {*scores, *roles.values()}
    if ignored := [column.name for column in columns if column not in used]:
        notes.append(f"Ignored the column(s) {listed(ignored)}.")
    values = stacked(scores) if scores else None
    return Contents(roles, values, from_logits, scores, is_vouched_for, is_ours)


def stacked(columns: list[Column]) -> np.ndarray:
    """As written, so that whoever reads them can see how they were rounded."""
    for column in columns:
        column.require(np.isfinite(column.numbers), "a number")
    return np.stack([column.numbers for column in columns], axis=1)


def _named(columns: list[Column], wanted: str) -> list[Column]:
    found = [column for column in columns if column.name == wanted]
    for pattern in wanted.casefold().split(",") if not found else ():
        matching = [c for c in columns if fnmatchcase(c.name.casefold(), pattern.strip())]
        if not matching:
            names = listed(column.name for column in columns)
            raise ValueError(f"there is no column {pattern!r}, only {names}.")
        found += matching
    return found


def _assign_roles(columns: list[Column], roles: dict[str, Column], labelled: bool) -> list[Column]:
    """By header, and return the columns that may be scores."""
    headers, rest, given = {role_of(column.name) for column in columns}, [], set(roles)
    for column in columns:
        role = "file" if column.names_files else role_of(column.name)
        if role == "label" and "confidence" in headers and "predicted" not in headers:
            role = "predicted" if not labelled or column.name.casefold() == "class" else role
        # Fractions under a header such as y_pred, or under a class named "image", are scores.
        if role in (None, "other", *given) or (role != "confidence" and column.has_fractions):
            rest += [] if _counts_rows(column) else [column]
        elif roles.setdefault(role, column) is not column and role != "file":
            remedy = f"Set {option('label_column')}" if role == "label" else "Rename one"
            raise ValueError(
                f"{roles[role].name!r} and {column.name!r} could both be the {role}. {remedy}."
            )
        elif column.names_files and not roles["file"].names_files:
            roles["file"] = column
    if not labelled or roles.keys() & {"label", "correct"}:
        return rest
    whole = [column for column in rest if not column.has_fractions and not role_of(column.name)]
    if len(rest) == 3 and whole == rest[:2] and rest[0].name[0] == "#":
        roles.update(zip(("label", "predicted", "confidence"), rest))
        return []
    if len(whole) != 1:
        raise ValueError(
            f"can't tell which column holds the labels. Name it with {option('label_column')}, "
            f"or give the true labels with {option('labels')}."
        )
    rest.remove(label := roles.setdefault("label", whole[0]))
    if (
        label.name[0] == "#"
        and label.cells.dtype == bool
        and 0 <= stacked(rest).min() < 0.5
        and not rest[1:]
    ):
        raise ValueError(
            "True and False could be classes, or say which predictions were right. Add the header "
            f"'correct,confidence', or for classes give {label.name!r} as {option('label_column')}."
        )
    return rest


def _counts_rows(column: Column) -> bool:
    numbers = column.sample.numbers
    return len(numbers) > 2 and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _find_scores(
    rest: list[Column], roles: dict[str, Column], from_logits: bool
) -> tuple[list[Column], bool]:
    """The score columns, and whether anything but the lack of others speaks for them."""
    numeric = [column for column in rest if column.is_numeric]
    if "confidence" in roles and not any(column.has_fractions for column in numeric):
        return [], False  # marks, such as abstain
    labels = roles["label"].classes[1] if "label" in roles else []
    classes = {c for c, k in zip(numeric, find([c.name for c in numeric], labels)) if k >= 0}
    # A loss or an id is never negative, so a column that is holds the logits of such a class.
    plain = [
        c for c in numeric if c in classes or role_of(c.name) != "other" or c.numbers.min() < 0
    ]
    fractions = [column for column in plain if column.has_fractions or column in classes]
    families = _families(plain)
    summing = [family for family in families if _sum_to_one(family)]
    if from_logits:
        families = [family for family in families if family not in summing] or families
    elif len(summing) > 1:
        families = summing
    elif fitting := summing + [some for some in (plain, numeric, fractions) if _sum_to_one(some)]:
        return min(fitting, key=lambda some: np.nanmean(_sum_errors(some)).round(9)), True
    if "confidence" in roles and not (from_logits and len(fractions) > 1):
        return [], False
    if "predicted" in roles and len(fractions) == 1 and not from_logits:
        if not re.fullmatch(_WORD, fractions[0].name, re.IGNORECASE):
            raise ValueError(vague_header(fractions[0]))
        roles["confidence"] = fractions[0]
        return [], False
    families = [f for f in families if classes <= {*f} and 2 * len(f) >= len(fractions)]
    if len(families) > 1:
        raise ValueError(
            f"both {families[0][0].name!r} and {families[1][0].name!r} could start the scores. "
            f"Choose with {option('score_columns')}."
        )
    if families:
        return families[0], True
    if from_logits and 0 < len(fractions) < len(plain) and len(plain[0].cells) > _FEW_ROWS:
        odd = next(column.name for column in plain if column not in fractions)
        raise ValueError(
            f"{odd!r} holds whole numbers, unlike the other logits. Name the classes' columns "
            f"with {option('score_columns')}."
        )
    return plain if from_logits else fractions or plain, False


def vague_header(column: Column) -> str:
    return (
        f"if {column.name!r} is the confidence, name it 'confidence'. If it is the probability of "
        f"class 1, give it as {option('score_columns')}."
    )


def _families(columns: list[Column]) -> list[list[Column]]:
    """Groups whose headers share a word, as prob_cat and prob_dog do, or are as z0 and z1."""
    groups = defaultdict(list)
    for column in columns:
        if word := SCORE_WORD.search(name := column.name.casefold()):
            groups[word[0]].append(column)
        elif re.fullmatch(rf"({_WORD}|[a-z]?)_?\d+", name):
            groups[name.rstrip("0123456789")].append(column)
    lone = [
        [c] for c in columns if re.fullmatch(r"logit|prob(a|ability)?|score", c.name.casefold())
    ]
    return [group for group in groups.values() if len(group) > 1] or lone


def _sum_errors(columns: list[Column]) -> np.ndarray:
    """How far the first rows are from summing to 1, or to 100."""
    sums = np.sum([column.sample.numbers for column in columns], axis=0, dtype=float)
    return np.minimum(np.abs(sums - 1), np.abs(sums / 100 - 1))


def _sum_to_one(columns: list[Column]) -> bool:
    return len(columns) > 1 and np.mean(_sum_errors(columns) <= _MOST_ROUNDING) >= 0.5


def label_array(name: str, array: np.ndarray) -> Column:
    """Its cells are rows of 0 and 1 only if they are not one-hot, as for a multi-label head."""
    if not array.size:
        raise ValueError(f"{name!r} has no rows.")
    if array.ndim != 2 or array.shape[1] == 1:
        return Column(name, array.ravel())
    is_one_hot = array.dtype.kind not in "biuf" or (np.count_nonzero(array, axis=1) == 1).all()
    return Column(name, check_labels(array, array.shape, repr(name)) if is_one_hot else array)


def _from_arrays(
    arrays: dict[str, np.ndarray],
    from_logits: bool,
    label_key: str | None,
    score_keys: list[str],
    notes: list[str],
) -> Contents:
    if unknown := [key for key in filter(None, [label_key, *score_keys]) if key not in arrays]:
        raise ValueError(f"there is no array {unknown[0]!r}, only {listed(arrays)}.")
    found: dict[str | None, list[str]] = defaultdict(list)
    for key, array in arrays.items():
        role, is_wide = role_of(key), array.ndim > 1 and array.size > len(array)
        if role == "predicted" and (is_wide or (array.dtype.kind == "f" and (array % 1).any())):
            role = "scores"  # such as y_pred
        found[None if role == "file" and is_wide else role].append(key)
    logits, proba = ([k for k in arrays if k.lower() in names.split()] for names in _SCORE_ARRAYS)
    scores = score_keys or logits or proba or found["scores"] or [*arrays][: len(arrays) == 1]
    keys = {"label": [label_key] if label_key else found["label"], "file": found["file"][:1]}
    for role in ["scores"] if scores else ["predicted", "confidence", "correct"]:
        keys[role] = scores or found[role]
    if rivals := [names for names in keys.values() if len(names) > 1]:
        raise ValueError(
            f"the arrays {listed(rivals[0])} could mean the same. Choose one with "
            f"{option('label_column')} or {option('score_columns')}."
        )
    taken = {role: names[0] for role, names in keys.items() if names}
    notes.append(f"Took the array(s) {listed(taken.values())}.")
    key = taken.pop("scores", "")
    roles = {role: label_array(name, arrays[name]) for role, name in taken.items()}
    return Contents(roles, arrays.get(key), from_logits or key in logits)
