"""Labels that come in a table of their own, and their match to file names."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from est_cert._base.files import PathLike
from est_cert.data._class_names import composed, number_classes
from est_cert.data._column import Column, canonical_label, role_of
from est_cert.data._text_table import read_table


def read_label_table(path: PathLike, notes: list[str], *, partial: bool = False) -> dict[str, str]:
    """Each file's class. With ``partial``, a row whose class is empty is left out."""
    try:
        columns = read_table(path, notes, all_text=True)
        if partial and len(columns) == 1:
            raise ValueError("no label is filled in yet.")
        files, classes = _two_columns(columns)
        listed: dict[str, str] = {}
        for row, (file, label) in enumerate(zip(files.texts(), classes.texts())):
            if partial and not label:
                continue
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


def read_some_labels(
    path: PathLike, files: Sequence[str], class_names: list[str] | None = None
) -> np.ndarray:
    """Read a CSV of file and class that covers only some of a batch's images.

    Parameters
    ----------
    path : path
        A row whose class is empty counts as not listed.
    files : list of str
        The batch's images, as in `ImageSet`'s ``names``.
    class_names : list of str, optional
        In the model's order. Without them, the classes must be numbers.

    Returns
    -------
    array of shape (N,)
        Class indices, and -1 where there is none: the ``y`` of `CalibratedModel.adapted_to`.

    Examples
    --------
    >>> _ = open("some.csv", "w").write("file,label\\nb.png,dog\\nc.png,\\n")
    >>> read_some_labels("some.csv", ["a.png", "b.png", "c.png"], ["cat", "dog"])
    array([-1,  1, -1])
    """
    missing: list[str] = []
    found = labels_of(files, read_label_table(path, [], partial=True), path, missing)
    for note in missing:
        warnings.warn(note, stacklevel=2)
    by_folded = {name.casefold(): name for name in class_names or ()}
    if len(by_folded) == len(class_names or ()):  # typed by hand, so in any letter case
        found = {file: by_folded.get(label.casefold(), label) for file, label in found.items()}
    labels, names = number_classes(
        list(found.values()), class_names, str(path), may_be_indices=True
    )
    if names != class_names:
        raise ValueError(f"The model holds no class names, so {path} must give class numbers.")
    label_of = dict(zip(found, labels.tolist()))
    return np.array([label_of.get(file, -1) for file in files])


def _two_columns(columns: list[Column]) -> tuple[Column, Column]:
    files, others = split_off_files(columns)
    if len(classes := [c for c in others if role_of(c.name) == "label"] or others) != 1:
        raise _unclear(columns)
    return files, classes[0]


def split_off_files(columns: list[Column]) -> tuple[Column, list[Column]]:
    """The column of files, and those that may hold labels."""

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
    if len(files) != 1 or not others:
        raise _unclear(columns)
    return files[0], others


def _unclear(columns: list[Column]) -> ValueError:
    return ValueError(
        "expected one column of files and one of classes. Name them 'file' and 'label'; "
        f"found {', '.join(repr(column.name) for column in columns)}."
    )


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
