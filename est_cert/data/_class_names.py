"""A model's class names, as users give them."""

import os
from collections.abc import Sequence
from pathlib import Path

from est_cert._base.files import PathLike
from est_cert.data._text_table import read_text


def read_class_names(given: PathLike | Sequence[str]) -> list[str]:
    """From a list, a file with one name on each line, or one text with commas."""
    if not isinstance(given, str | os.PathLike):
        return list(given)
    is_list = (
        isinstance(given, str) and "," in given and not (len(given) < 250 and Path(given).exists())
    )
    names = [
        name.strip()
        for name in (str(given).split(",") if is_list else read_text(given).splitlines())
    ]
    if not any(names):
        raise ValueError(f"{given} holds no class names.")
    return [name for name in names if name]
