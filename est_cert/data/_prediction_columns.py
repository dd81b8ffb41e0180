"""Which columns of a table are the labels and the scores. docs/files.md states the rules."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from est_cert._base.blocks import row_blocks
from est_cert._base.options import option
from est_cert._base.outputs import logits_advice
from est_cert.data._column import Column, is_true_or_false, plain_name, role_of

_LEAST_ROUNDING, _MOST_ROUNDING = 4e-3, 0.05  # of a row's sum; the least is float16's
_SCORE_WORD = re.compile(r"logit|prob|score|pred|out|class|^[a-z]?[\W_]*\d+$", re.IGNORECASE)
_FEW_ROWS = 10
_SHARED_WORD = r"(logits?|prob(s|a|ability)?|scores?|p)"
VAGUE_HEADERS = ("probability", "prob", "score")  # of the predicted class, or of class 1


@dataclass
class Contents:
    """What was found in a file, before the labels are matched to the scores."""

    roles: dict[str, Column]  # of "label", "predicted", "confidence", "correct" and "file"
    scores: np.ndarray | None
    from_logits: bool
    headers: list[str] = field(default_factory=list)  # of the scores, where they have any
    # The score columns' names, if neither the user nor their sum or form vouches for them.
    unvouched: list[str] = field(default_factory=list)


def listed(names: Sequence[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) < 8 else [*shown[:3], "...", shown[-1]])


def interpret(
    columns: list[Column],
    from_logits: bool,
    label_column: str | None,
    score_columns: Sequence[str] | None,
    needs_labels: bool,
    notes: list[str],
) -> Contents:
    scores = [column for name in score_columns or () for column in _named(columns, name)]
    roles = {"label": _named(columns, label_column)[0]} if label_column else {}
    rest = _assign_roles([c for c in columns if c not in (*scores, *roles.values())], roles)
    if needs_labels and not roles.keys() & {"label", "correct"}:
        rest = _find_labels(rest, roles)
    elif not needs_labels and {"label", "confidence"} <= roles.keys():  # as est-cert predict writes
        roles.setdefault("predicted", roles.pop("label"))
    is_chosen = bool(scores)
    if not scores:
        scores, is_chosen = _find_scores(rest, roles, from_logits)
    scores = _in_class_order(scores)
    if len(set(scores)) < len(scores):
        raise ValueError(f"{option('score_columns')} names a column twice.")
    taken = [f"{column.name!r} as the {role}" for role, column in roles.items()]
    kind = "logits" if from_logits else "probabilities"
    taken += [f"{listed([c.name for c in scores])} as {kind}"] * bool(scores)
    notes.append(f"Took {'; '.join(taken).replace('the predicted', 'the predicted class')}.")
    used = {*scores, *roles.values()}
    if ignored := [column.name for column in columns if column not in used]:
        notes.append(f"Ignored the column(s) {listed(ignored)}.")
    values = None if not scores else _stacked(scores) if from_logits else probabilities(scores)
    headers = [column.name for column in scores if not re.fullmatch(r"#\d+", column.name)]
    unvouched = [] if is_chosen or len(scores) < 2 else [column.name for column in scores]
    return Contents(roles, values, from_logits, headers * (len(headers) == len(scores)), unvouched)


def _named(columns: list[Column], wanted: str) -> list[Column]:
    found = [column for column in columns if column.name == wanted]
    for pattern in wanted.casefold().split(",") if not found else ():
        matching = [c for c in columns if fnmatchcase(c.name.casefold(), pattern.strip())]
        if not matching:
            names = listed([column.name for column in columns])
            raise ValueError(f"there is no column {pattern!r}, only {names}.")
        found += matching
    return found


def _assign_roles(columns: list[Column], roles: dict[str, Column]) -> list[Column]:
    """By header. Return the other columns, less those that are known to be no scores."""
    claims: dict[Any, list[Column]] = defaultdict(list)
    for column in columns:
        role = role_of(column.name)
        # Fractions under a header such as y_pred, or under a class named "image", are scores.
        if role in (None, "measure", *roles):
            continue
        if role == "confidence" or not column.has_fractions:
            claims[role].append(column)
    if "confidence" in claims and "predicted" not in claims:  # as est-cert predict writes it
        for column in [c for c in claims["label"] if plain_name(c.name) == "class"]:
            if len(claims["label"]) > 1:
                claims["label"].remove(column)
                claims["predicted"].append(column)
    for role, (first, *others) in ((r, found) for r, found in claims.items() if found):
        if others and role not in ("file", "other"):
            remedy = f"Set {option('label_column')}" if role == "label" else "Rename one"
            raise ValueError(
                f"{first.name!r} and {others[0].name!r} could both be the {role}. {remedy}."
            )
        roles[role] = first
    roles.pop("other", None)
    rest = [c for c in columns if not any(c in found for found in claims.values())]
    row_names = [c for c in rest if not c.has_fractions and c.names_rows]
    if files := [c for c in [*claims["file"], *row_names] if not c.is_numeric]:
        roles["file"] = files[0]
    return [column for column in rest if column not in row_names]


def _find_labels(rest: list[Column], roles: dict[str, Column]) -> list[Column]:
    """Without a telling header, only one column may hold text or whole numbers."""
    classes = [c for c in rest if not c.has_fractions and role_of(c.name) != "measure"]
    if len(rest) == 3 and classes == rest[:2] and roles.keys() <= {"file"}:
        roles.update(zip(("label", "predicted", "confidence"), rest))
        return []
    if len(classes) != 1:
        raise ValueError(
            f"can't tell which column holds the labels. Name it with {option('label_column')}, "
            f"or give them with {option('labels')}."
        )
    roles["label"] = classes[0]
    rest = [column for column in rest if column is not classes[0]]
    is_boolean = classes[0].name[0] == "#" and is_true_or_false(classes[0].cells[0])
    if is_boolean and len(rest) == 1 and 0 <= rest[0].numbers().min() < 0.5:  # or both read alike
        raise ValueError(
            "True and False could be classes, or say which predictions were right. Add the header "
            f"'correct,confidence', or for classes give {classes[0].name!r} as "
            f"{option('label_column')}."
        )
    return rest


def _find_scores(
    rest: list[Column], roles: dict[str, Column], from_logits: bool
) -> tuple[list[Column], bool]:
    """The score columns, and whether their headers share a form, as p0 and p1 do."""
    labels = {label.casefold() for label in roles["label"].classes[1]} if "label" in roles else ()
    numeric = [column for column in rest if column.is_numeric]
    if "confidence" in roles and not any(column.has_fractions for column in numeric):
        return [], False  # marks, such as abstain
    plain = [c for c in numeric if not _is_bookkeeping(c) or c.name.casefold() in labels]
    families = _families(plain)
    if not from_logits:  # their sum tells which columns belong together
        fractions = [column for column in plain if column.has_fractions]
        whole = [found for found in families if _sum_to_one(found)]
        fitting = whole + [found for found in (plain, numeric, fractions) if _sum_to_one(found)]
        if fitting and len(whole) < 2:
            return min(fitting, key=_sum_error), True
        families = whole or [found for found in families if 2 * len(found) >= len(plain)]
    elif len(families) > 1:
        families = [found for found in families if not _sum_to_one(found)] or families
    if "confidence" in roles and roles.keys() & {"predicted", "correct"}:
        if not (from_logits and len(plain) > 1 and roles.keys() & {"label", "predicted"}):
            return [], False
    elif "predicted" in roles and len(plain) == 1:
        if plain_name(plain[0].name) not in VAGUE_HEADERS:
            raise ValueError(
                f"if {plain[0].name!r} is the confidence, name it 'confidence'. If it is the "
                f"probability of class 1, give it as {option('score_columns')}."
            )
        roles["confidence"] = plain[0]
        return [], False
    if len(families) > 1 and not {column.name.casefold() for column in plain} & {*labels}:
        raise ValueError(
            f"both {families[0][0].name!r} and {families[1][0].name!r} could start the scores. "
            f"Choose with {option('score_columns')}."
        )
    if len(families) == 1 and 2 * len(families[0]) >= len(plain):
        others = {column.name.casefold() for column in plain if column not in families[0]}
        if not others or (not others & {*labels} and _SCORE_WORD.search(families[0][0].name)):
            return families[0], True
    whole_numbers = [column.name for column in plain if not column.has_fractions]
    if from_logits and 0 < len(whole_numbers) < len(plain) and len(plain[0].cells) > _FEW_ROWS:
        raise ValueError(
            f"{whole_numbers[0]!r} holds whole numbers, unlike the other logits. Name the classes' "
            f"columns with {option('score_columns')}."
        )
    return plain, False


def _is_bookkeeping(column: Column) -> bool:
    """A loss or a weight is never negative, so a column that is holds a class's logits."""
    return (
        role_of(column.name) == "measure" and not (pd.to_numeric(column.cells, "coerce") < 0).any()
    )


def _families(columns: list[Column]) -> list[list[Column]]:
    """Groups whose headers differ only in a number, or share a word such as prob_ or _logit."""
    groups = defaultdict(list)
    for column in columns:
        name = column.name.casefold()
        word = re.search(rf"^{_SHARED_WORD}(?=[\W_])|[\W_]{_SHARED_WORD}$", name)
        if word or re.fullmatch(r"\D*\d+\D*", name):
            groups[word[0] if word else re.sub(r"\d+", "0", name)].append(column)
    return [group for form, group in groups.items() if len(group) > 1 and form != "#0"]


def _in_class_order(columns: list[Column]) -> list[Column]:
    """The file's order, unless the headers number the classes from 0, as in p0, p1, p10, p2."""
    numbers = [re.findall(r"\d+", column.name) for column in columns]
    by_number = {int(found[0]): c for found, c in zip(numbers, columns) if len(found) == 1}
    forms = {re.sub(r"\d+", "", column.name).casefold() for column in columns}
    is_numbered = len(forms) == 1 and by_number.keys() == set(range(len(columns)))
    return [by_number[k] for k in range(len(columns))] if is_numbered else columns


def _stacked(columns: list[Column]) -> np.ndarray:
    """A block of rows at a time, which keeps the transposing within the cache."""
    numbers = [column.numbers() for column in columns]
    stacked = np.empty((len(numbers[0]), len(numbers)))
    for rows in row_blocks(*stacked.shape):
        stacked[rows] = np.array([values[rows] for values in numbers]).T
    return stacked


def _sum_error(columns: list[Column]) -> float:
    """How far the first rows are from summing to 1."""
    return np.mean(np.abs(sum(column.first_numbers for column in columns) - 1))


def _sum_to_one(columns: list[Column]) -> bool:
    sums = sum(column.first_numbers for column in columns)
    return len(columns) > 1 and bool(np.median(np.abs(sums - 1)) <= _MOST_ROUNDING)


def probabilities(columns: list[Column]) -> np.ndarray:
    """Check with line numbers, and undo the rounding of a file that has few decimals."""
    scores = _stacked(columns)
    advice = f"{logits_advice()} If a column is no class, set {option('score_columns')}."
    if scores.min() < -1e-4 or scores.max() > 1 + 1e-4:
        row, column = np.argwhere((scores < -1e-4) | (scores > 1 + 1e-4))[0]
        problem = f"a probability is outside 0 to 1. Percentages need a % sign. {advice}"
        raise columns[column].error(row, problem)
    if len(columns) == 1:
        return scores
    head = scores[:20]
    decimals = next((n for n in range(1, 9) if np.allclose(head.round(n), head, 0, 1e-12)), 9)
    allowance = np.clip(len(columns) * 0.5 * 10.0**-decimals, _LEAST_ROUNDING, _MOST_ROUNDING)
    sums = np.einsum("nk->n", scores)
    if (wrong := np.abs(sums - 1) > allowance + 1e-9).any():
        place = columns[0].place(wrong.argmax())
        raise ValueError(f"{place}: the probabilities sum to {sums[wrong][0]:.6g}, not 1. {advice}")
    if (rounded := np.abs(sums - 1) > 1e-6).any():
        scores /= np.where(rounded, sums, 1)[:, None]
    return scores
