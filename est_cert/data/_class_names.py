"""A model's class names, as users give them, and the numbers of named classes."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from est_cert._base.files import PathLike
from est_cert.data._text import read_text


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def read_class_names(given: PathLike | Sequence[str]) -> list[str]:
    """From a list, a file with one name on each line, or one text with commas."""
    if not isinstance(given, str | os.PathLike):
        return [composed(str(name)) for name in given]
    is_list = (
        isinstance(given, str) and "," in given and not (len(given) < 250 and Path(given).exists())
    )
    parts = str(given).split(",") if is_list else read_text(given).splitlines()
    names = [name.strip() for name in parts]
    if not any(names) or "\0" in "".join(names):
        raise ValueError(f"{given} holds no class names. Write one on each line, in UTF-8.")
    return [composed(name) for name in names if name]


def number_classes(
    labels: list[str], class_names: list[str] | None, source: str, *, may_be_indices: bool = False
) -> tuple[np.ndarray, list[str] | None]:
    """Each label's place among the class names, which by default are in alphabetical order."""
    present = set(labels)
    if (
        may_be_indices
        and not present <= set(class_names or ())
        and all(map(str.isdecimal, present))
    ):
        return np.array(labels).astype(np.int64), class_names
    class_names = class_names or sorted(present)
    counts = Counter(class_names)
    for label in sorted(present):
        if not counts[label]:
            raise ValueError(f"The class {label!r} of {source} is not among the model's classes.")
        if counts[label] > 1:
            raise ValueError(f"The class name {label!r} is given twice, so it is ambiguous.")
    index_of = {name: index for index, name in enumerate(class_names)}
    return np.array([index_of[label] for label in labels]), class_names
