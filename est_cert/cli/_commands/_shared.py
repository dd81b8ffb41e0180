"""Checks of flags against each other, and what several commands say."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from est_cert._base.arguments import FLAGS
from est_cert._base.files import writable_file
from est_cert._base.progress import one_line, say
from est_cert.metrics import OperatingPoint

IMAGE_FLAGS = {"pixel_scale", "resize", "image_size"}
COLUMN_FLAGS = {"label_column", "score_columns"}
_MOST_NAMED = 4


def refuse(given: Iterable[str], why: str) -> None:
    """A flag that would be ignored is a mistake."""
    for name in given:
        flag = next(flag for (argument, _), flag in FLAGS.get().items() if argument == name)
        raise ValueError(f"{flag} {why}.")


def check_output(out: str, *inputs: str | None, is_folder: bool = False) -> None:
    if Path(out).resolve() in [Path(name).resolve() for name in inputs if name]:
        raise ValueError(f"{out} is also an input, and would be overwritten. Choose another --out.")
    if not is_folder:
        writable_file(out)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(one_line(note))


def name_of(number: int, class_names: Sequence[str] | None) -> str:
    return repr(class_names[number]) if class_names else f"class {number}"


def flag_of(point: OperatingPoint, class_names: Sequence[str] | None) -> str:
    """The end of a sentence: the flag's class, and its promise."""
    name = name_of(point.positive, class_names)
    if not point.level or isinstance(point.target, tuple):
        return f"{name}. It was set for {point.aim}, and has no guarantee here."
    where = f" and at a prevalence of {100 * point.prevalence:.3g}%" * (point.aim == "precision")
    return (
        f"{name}. On images from the calibration's source{where}, its {point.aim} is at least "
        f"{100 * point.target:g}%, with {point.level:.0%} confidence."
    )


def mix_of(shares: np.ndarray, class_names: Sequence[str] | None) -> str:
    commonest = np.argsort(-shares, kind="stable")[:_MOST_NAMED]
    parts = [f"{100 * shares[k]:.3g}% {name_of(k, class_names)}" for k in commonest]
    return f"a class mix of {', '.join(parts)}" + ", and others" * (len(shares) > _MOST_NAMED)
