"""Checks of flags against each other, and the notes on what was read."""

from collections.abc import Iterable
from pathlib import Path

from est_cert._base.arguments import FLAGS
from est_cert._base.files import writable_file
from est_cert._base.progress import one_line, say

IMAGE_FLAGS = {"pixel_scale", "resize", "image_size"}
COLUMN_FLAGS = {"label_column", "score_columns"}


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
