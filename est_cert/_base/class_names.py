"""Which of a model's outputs a name means. Folders, tables, labels and data sets all ask here."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from est_cert._base.arguments import option

_BOOLEANS = {"true": "1", "false": "0"}
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]0*)?|\d([.,]\d+)?e\+\d\d")
_NO_LABEL = ("", "-1", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
_NUMBERED = re.compile(r"(\d+)[\s:,;.)]+(\S.*)")


def composed(name: object) -> str:
    """As text. macOS stores accents apart from their letters, and TensorFlow gives bytes."""
    return unicodedata.normalize("NFC", name.decode() if isinstance(name, bytes) else str(name))


def folded(name: object) -> str:
    """A form in which two spellings of a class are equal: 3 and 3.0, "Red fox" and red_fox."""
    return _folded(composed(name))


@lru_cache(maxsize=2**15)  # a wide table's classes are matched many times over
def _folded(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()
    if _WHOLE_NUMBER.fullmatch(text):
        return f"{float(text.replace(',', '.')):.17g}"
    return _BOOLEANS.get(text) or text.replace("_", " ")


def class_key(name: str) -> str:
    """Where no list says which classes there are, "Cat" and "cat" are one, but "A" and "a" two."""
    return folded(name) if name[1:] else name


def listed(names: Iterable[object]) -> str:
    shown = [repr(str(name)) for name in names]
    return ", ".join(shown if len(shown) < 8 else [*shown[:3], "...", shown[-1]])


def without_numbers(names: Sequence[str]) -> list[str]:
    """The names in lines such as "0 pear" and "1 fig". Others stay as they are."""
    found = [match for match in map(_NUMBERED.fullmatch, names) if match]
    is_numbered = [int(one[1]) for one in found] in ([*range(k, len(names) + k)] for k in (0, 1))
    return [one[2] for one in found] if is_numbered else list(names)


def in_natural_order(names: Sequence[str]) -> list[str]:
    """Alphabetical, except that 2 comes before 10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def find(names: Iterable[object], class_names: Sequence[str]) -> np.ndarray:
    """Each name's output, or -1. Spelling counts only where it tells two classes apart."""
    wanted = list(names)
    places = np.full(len(wanted), -1)
    ways: list[tuple[Callable[[object], str], Sequence[str]]] = [
        (composed, class_names),
        (folded, class_names),
        (folded, without_numbers(class_names)),
    ]
    for spelt, classes in ways:
        place_of: dict[str, int] = {}
        for place, name in enumerate(map(spelt, classes)):
            place_of[name] = -1 if name in place_of else place
        places[places < 0] = [place_of.get(spelt(wanted[i]), -1) for i in np.where(places < 0)[0]]
        if (places >= 0).all():
            break
    return places


def check_class_count(names: Sequence[str] | None, n_classes: int, source: object) -> None:
    if names and len(names) != n_classes:
        raise ValueError(
            f"{source} has {len(names)} classes, but the model has {n_classes}. List all the "
            f"model's classes, in its order, with {option('class_names')}. Found "
            f"{len(names)} class names: {listed(names)}."
        )


def outputs_of(names: Sequence[object], class_names: Sequence[str], source: object) -> np.ndarray:
    """As `find`, where every name must be a class."""
    if ((places := find(names, class_names)) < 0).any():
        name = composed(names[int(places.argmin())])
        is_repeated = folded(name) in map(folded, class_names)
        raise ValueError(
            f"The class {name!r} of {source} is {'twice' if is_repeated else 'not'} among the "
            f"model's classes, {listed(class_names)}. See {option('class_names')}."
        )
    return places


def positive_class(
    given: int | str | None, n_classes: int, class_names: Sequence[str] | None
) -> int:
    """The output that a name or a number means. Text is a name, if any class has it."""
    if given is None and n_classes == 2:
        return 1
    numbers = [*map(str, range(n_classes))]
    for names in (class_names if isinstance(given, str) else None, numbers):
        if (place := find([given], names or [])[0]) >= 0 and given is not None:
            return int(place)
    raise ValueError(
        f"{option('positive')} must name the class to flag, one of "
        f"{listed(class_names or numbers)}; got {'none' if given is None else repr(given)}."
    )


def number_classes(
    labels: Any, class_names: list[str] | None, source: object, *, may_be_indices: bool = False
) -> tuple[np.ndarray, list[str] | None]:
    """Each text's output, and the class names, which by default are in alphabetical order."""
    texts = [composed(label) for label in np.ravel(labels)]
    counts = Counter(texts)
    names = sorted(counts, key=lambda name: (counts[name], name))  # the usual spelling last
    numbers = [int(name) for name in map(folded, names) if name.isdecimal()]
    if may_be_indices and len(numbers) == len(names) and -1 in find(names, class_names or []):
        return np.array([*map(dict(zip(names, numbers)).get, texts)]), class_names
    class_names = class_names or sorted({class_key(name): name for name in names}.values())
    place_of = dict(zip(names, outputs_of(names, class_names, source)))
    as_labelled = class_names if {*names} & {*class_names} else without_numbers(class_names)
    return np.array([place_of[text] for text in texts], np.intp), as_labelled


def means_no_label(texts: Iterable[object], class_names: Sequence[str] | None) -> np.ndarray:
    """NA, -1 and the like do, unless they are classes. So does "None", if the classes are known."""
    marks, texts = (*_NO_LABEL, "none") if class_names else _NO_LABEL, list(texts)
    return np.isin([*map(folded, texts)], marks) & (find(texts, class_names or []) < 0)


def is_text(labels: Any) -> bool:
    array = np.asarray(labels)
    return array.dtype.kind in "USO" and any(isinstance(one, str | bytes) for one in array.flat)


def names_in(labels: Any) -> list[str] | None:
    """The classes of text labels, in alphabetical order, as Keras and scikit-learn number them."""
    return sorted(set(map(composed, np.ravel(labels)))) if is_text(labels) else None


def class_indices(y: Any, class_names: Sequence[str] | None, source: object = "y") -> Any:
    """Text labels as numbers (-1 for none), and a DataFrame's columns in order. Others stay."""
    if not is_text(y):
        return in_class_order(y, class_names)
    if not class_names:
        raise ValueError(
            f"{source} holds text, but the model has no class names. Give it "
            f"{option('class_names')}, or number the labels."
        )
    indices = np.full(len(texts := np.ravel(y)), -1)
    rows = ~means_no_label(texts, class_names)
    indices[rows] = number_classes(texts[rows], list(class_names), source)[0]
    return indices


def column_names(table: Any) -> list[str] | None:
    """Those of a DataFrame with a column for each class. pandas' own 0, 1, 2 are no names."""
    names = [composed(name) for name in getattr(table, "columns", ())]
    return names if len(names) > 1 and names != [str(k) for k in range(len(names))] else None


def in_class_order(table: Any, class_names: Sequence[str] | None) -> Any:
    """A DataFrame whose columns name the classes, as an array in their order. Others stay."""
    if not (names := column_names(table)):
        return table
    if class_names and (find(names, class_names) >= 0).any():
        return np.asarray(table)[:, column_order(names, class_names)]
    numbers = find(names, [str(k) for k in range(len(names))])
    return np.asarray(table)[:, numbers.argsort()] if numbers.min() >= 0 else table


def column_order(names: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    """The column of each class."""
    if sorted(places := find(names, class_names)) != [*range(len(class_names))]:
        raise ValueError(
            f"The columns are for {listed(names)}, but the classes are {listed(class_names)}."
        )
    return places.argsort()
