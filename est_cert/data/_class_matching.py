"""Which score column, or which predicted class, each label means."""

import os
import re

import numpy as np

from est_cert._base.options import option
from est_cert.data._column import Column, canonical_label, plain_name
from est_cert.data._prediction_columns import listed

_ENOUGH_ROWS, _FEW_CLASSES = 10, 20


def classes_in(headers: list[str], known: set[str]) -> list[str]:
    """The class that each header names: with or without what all share, whichever is ``known``."""
    whole = [canonical_label(header) for header in headers]
    if len(whole) < 2:
        return []
    shared = [os.path.commonprefix([name[::step] for name in whole]) for step in (1, -1)]  # noqa: RUF071
    start, end = (len(re.sub(r"[^\W_]*$", "", part)) for part in shared)
    numbers = [re.fullmatch(r"\D*(\d+)\D*", name) for name in whole]
    forms = [[name[start : len(name) - end].strip("()[]") for name in whole], whole]
    forms += [[name[start:] for name in whole], [name[: len(name) - end] for name in whole]]
    if len({re.sub(r"\d+", "", name).casefold() for name in whole}) == 1 and all(numbers):
        forms.insert(0, [str(int(number[1])) for number in numbers if number])
    folded = {name.casefold() for name in known}
    forms = [[canonical_label(name) for name in form] for form in forms]
    return max(forms, key=lambda form: len(folded.intersection(map(str.casefold, form))))


def _index_of(names: list[str], labels: list[str]) -> dict[str, int]:
    """Letter case counts only where it tells two names apart."""
    folded = {name.casefold(): index for index, name in enumerate(names)}
    loose = {label: folded[label.casefold()] for label in labels if label.casefold() in folded}
    return (loose if len(folded) == len(names) else {}) | {name: i for i, name in enumerate(names)}


def label_indices(column: Column, names: list[str], n_classes: int) -> np.ndarray:
    """By name where the labels are names, or else by position."""
    labels = column.classes[1]
    by_name, by_position = _index_of(names, labels), {str(k): k for k in range(n_classes)}
    n_named, n_placed = (
        sum(label in found for label in labels) for found in (by_name, by_position)
    )
    counts_from_one = set(names) == {str(k + 1) for k in range(n_classes)}
    is_unclear = counts_from_one and (n_named == len(labels) or names != sorted(names, key=int))
    if is_unclear and n_placed == len(labels):
        raise ValueError(
            "the labels could be the score columns' numbers, which start at 1, or their "
            "positions, which start at 0. Number the score columns from 0."
        )
    expected = f"a class number from 0 to {n_classes - 1}, or the name of a score column"
    return column.indices(by_name if n_named >= n_placed and n_named else by_position, expected)


def order_of(names: list[str], class_names: list[str]) -> list[int]:
    """The score column of each of these classes."""
    wanted = [canonical_label(name) for name in class_names]
    index_of = _index_of(names, wanted)
    if len(names) == len(wanted) and all(name in index_of for name in wanted):
        return [index_of[name] for name in wanted]
    if names == [str(k) for k in range(len(wanted))]:
        return list(range(len(wanted)))
    raise ValueError(
        f"the scores are for {listed(names)}, but the classes are {listed(class_names)}."
    )


def named_by(header: str, classes: list[str]) -> list[str]:
    """The class whose name stands in the header, if any: "not dog" rather than "dog"."""

    def words(text: str) -> str:
        return re.sub(r"[\W_]+", " ", f" {text.casefold()} ")

    return sorted((name for name in classes if words(name) in words(header)), key=len)[-1:]


def two_classes(column: Column, header: str, scores: np.ndarray, notes: list[str]) -> list[str]:
    """For one score and text labels: the other class, and then the class that is scored."""
    codes, labels = column.classes
    if len(classes := sorted(set(labels))) != 2:
        raise ValueError(f"one score is for two classes, but the labels are {listed(classes)}.")
    (positive,) = named_by(header, classes) or classes[1:]  # as Keras numbers them
    is_positive = (np.array(labels) == positive)[codes]
    if not named_by(header, classes) and scores[is_positive].mean() < scores[~is_positive].mean():
        raise ValueError(
            f"the score seems to be for {classes[0]!r}, though Keras would give it for "
            f"{positive!r}. Name the column after its class."
        )
    notes.append(f"Took the score to be for {positive!r}.")
    return sorted(classes, key=positive.__eq__)


def check_every_column_is_a_class(
    headers: list[str], logits: np.ndarray, labels: np.ndarray, notes: list[str]
) -> None:
    """Logits have no sum that would give away a column of something else."""
    is_unused = np.bincount(labels, minlength=len(headers)) == 0
    if not (unused := listed([header for header, no in zip(headers, is_unused) if no])):
        return
    # Few rows are bound to miss some of many classes. But a size or an age is never negative.
    is_odd = logits.min() < 0 <= logits.min(axis=0)[is_unused].max()
    are_few = len(headers) <= _FEW_CLASSES and not headers[0].startswith("#")
    if is_odd or are_few or len(labels) >= _ENOUGH_ROWS * len(headers):
        raise ValueError(
            f"no label says that {unused} is a class. Name all the classes' columns with "
            f"{option('score_columns')}."
        )
    notes.append(f"Took {unused} as a class, though no label says so.")


def agreement(truth: Column, guess: Column, class_names: list[str], notes: list[str]) -> np.ndarray:
    """Whether each prediction is right. Refuses labels that are plainly written in two ways."""
    if len(truth.cells) != len(guess.cells):
        raise ValueError(
            f"there are {len(truth.cells)} labels, but {len(guess.cells)} predictions."
        )
    names = [canonical_label(name) for name in class_names]
    name_of = {str(k): name for k, name in enumerate(names)}
    true, guessed = (
        found if set(found) <= set(names) else [name_of.get(label, label) for label in found]
        for found in (truth.classes[1], guess.classes[1])
    )

    def matches(spelt: list[str], as_guessed: list[str] = guessed) -> np.ndarray:
        code_of = {label: np.int32(code) for code, label in enumerate({*spelt, *as_guessed})}
        left, right = (np.array([code_of[label] for label in side]) for side in (spelt, as_guessed))
        return left[truth.classes[0]] == right[guess.classes[0]]

    correct, is_many = matches(true), len(truth.cells) > _ENOUGH_ROWS
    are_numbers = [all(map(str.isdecimal, side)) for side in (true, guessed)]
    if not {*true} & {*guessed} and (are_numbers[0] != are_numbers[1] or (is_many and true[1:])):
        raise ValueError(
            f"no true label (such as {true[0]!r}) is ever predicted (such as {guessed[0]!r}). "
            f"Write both in the same way, or give {option('class_names')}."
        )
    if all(are_numbers) and is_many and correct.mean() < 0.5:
        first_true, first_guessed = (min(map(int, side)) for side in (true, guessed))
        shifted = matches([str(int(label) - first_true + first_guessed) for label in true])
        if shifted.mean() > 2 * correct.mean():
            raise ValueError(
                f"the true labels seem to count from {first_true}, and the predicted ones from "
                f"{first_guessed}. Number both in the same way."
            )
    if len({plain_name(label) for label in true + guessed}) < len({*true, *guessed}):
        folded = matches(*(list(map(plain_name, side)) for side in (true, guessed)))
        if n_alike := np.count_nonzero(folded & ~correct):
            notes.append(f"Counted {n_alike} row(s) as wrong for their letter case or punctuation.")
    return correct
