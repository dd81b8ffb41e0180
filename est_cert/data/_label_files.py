"""Labels that come in a table of their own, and their match to file names."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from est_cert._base.files import PathLike
from est_cert.data._class_names import composed
from est_cert.data._column import Column, canonical_label, role_of
from est_cert.data._text_table import read_table


def read_label_table(path: PathLike, notes: list[str]) -> dict[str, str]:
    """Each file's class."""
    try:
        files, classes = _two_columns(read_table(path, notes, all_text=True))
        listed: dict[str, str] = {}
        for row, (file, label) in enumerate(zip(files.texts(), classes.texts())):
            if not (file and label):
                raise (classes if file else files).error(row, "the cell is empty.")
            if listed.setdefault(file, label) != label:
                raise classes.error(row, f"{file} is listed before, as {listed[file]!r}.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    notes.append(f"Took the files from {files.name!r} and their classes from {classes.name!r}.")
    numbers = {label: canonical_label(label) for label in set(listed.values())}
    # A spreadsheet may write 3 as 3.0. But 03 is likely a class's name, and stays.
    names = {a: b if b.isdecimal() and a.startswith(b) else composed(a) for a, b in numbers.items()}
    return {file: names[label] for file, label in listed.items()}


def _two_columns(columns: list[Column]) -> tuple[Column, Column]:
    def is_file_name(cell: str) -> bool:
        return Column("", np.array([cell])).names_rows

    if len(columns) == 2 and any(is_file_name(column.name) for column in columns):  # no header
        columns = [
            Column(f"#{i + 1}", np.insert(c.cells, 0, c.name), c.lines.insert(0, c.lines[0] - 1))
            for i, c in enumerate(columns)
            if c.lines is not None
        ]
    files = [c for c in columns if is_file_name(str(c.cells[0]))]
    files = files or [c for c in columns if role_of(c.name) == "file"]
    others = [
        c for c in columns if c not in files and role_of(c.name) not in ("file", "other", "measure")
    ]
    classes = [c for c in others if role_of(c.name) == "label"] or others
    if len(files) != 1 or len(classes) != 1:
        raise ValueError(
            "expected one column of files and one of classes. Name them 'file' and 'label'; "
            f"found {', '.join(repr(column.name) for column in columns)}."
        )
    return files[0], classes[0]


def labels_of(
    names: Sequence[str], listed: dict[str, str], source: PathLike, notes: list[str]
) -> dict[str, str]:
    """The class of each name that is listed. One path may end the other, or lack its suffix."""
    paths = {file: _parts(file) for file in listed}
    by_name = defaultdict(list)
    for file, parts in paths.items():
        by_name[parts[-1:]].append(file)
    by_path = {parts: file for file, parts in paths.items()}
    owners: dict[str, str] = {}
    for name in names:
        own = _parts(name)
        bare = (*own[:-1], PurePosixPath(own[-1]).stem)
        fitting = (
            [by_path[own]]
            if own in by_path
            else [
                file
                for parts in dict.fromkeys([own, bare])
                for file in by_name.get(parts[-1:], ())
                if all(a == b for a, b in zip(reversed(parts), reversed(paths[file])))
            ]
        )
        if len(fitting) > 1 or (fitting and fitting[0] in owners):
            raise ValueError(
                f"{source} lists {fitting[0]}, but more than one file has that name. Write each "
                "path in full, from the images' folder on."
            )
        owners |= dict.fromkeys(fitting, name)
    if not owners:
        raise ValueError(f"{source} lists files such as {next(iter(listed))}, but not {names[0]}.")
    if absent := [file for file in listed if file not in owners]:
        notes.append(f"{len(absent):,} file(s) of {source} are missing, such as {absent[0]}.")
    return {name: listed[file] for file, name in owners.items()}


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(composed(path).replace("\\", "/")).parts or ("",)
