"""Opening a file of predictions, and joining it to labels that lie elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from est_cert._base.archives import read_npy, read_npz
from est_cert._base.files import PathLike
from est_cert._base.options import option
from est_cert.data._column import Column, role_of
from est_cert.data._images import open_images
from est_cert.data._label_files import labels_of, read_label_table
from est_cert.data._prediction_arrays import from_matrix, from_named_arrays, label_array
from est_cert.data._prediction_columns import Contents, interpret
from est_cert.data._text_table import read_table


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from error


def read_contents(
    path: PathLike,
    from_logits: bool,
    labels: PathLike | None,
    label_column: str | None,
    score_columns: Sequence[str] | None,
    labelled: bool,
    notes: list[str],
) -> Contents:
    if labels is not None and label_column is not None:
        raise ValueError(f"give either {option('labels')} or {option('label_column')}.")
    suffix, holds_labels = Path(path).suffix.lower(), labelled and labels is None
    score_columns = [score_columns] if isinstance(score_columns, str) else score_columns
    choices = (from_logits, label_column, score_columns)
    if suffix == ".npz":
        found = from_named_arrays(read_npz(path), *choices, notes)
    elif suffix != ".npy":
        found = interpret(read_table(path, notes), *choices, holds_labels, notes)
    elif (array := read_npy(path)).dtype.names:
        found = from_named_arrays({key: array[key] for key in array.dtype.names}, *choices, notes)
    elif label_column or score_columns:
        raise ValueError("a plain array has no named columns to choose from.")
    else:
        found = from_matrix(array, from_logits, holds_labels, notes)
    if labels is not None:
        found.roles["label"] = _outside_labels(Path(labels), found.roles.get("file"), notes)
        notes.append(f"Took the true labels from {labels}.")
    return found


def _outside_labels(source: Path, files: Column | None, notes: list[str]) -> Column:
    if source.suffix.lower() == ".npy":
        return label_array(source.name, read_npy(source))
    if source.suffix.lower() == ".npz":
        arrays = read_npz(source)
        if len(keys := [key for key in arrays if role_of(key) == "label"]) != 1:
            raise ValueError(f"{source} must hold one array of labels, named y or labels.")
        return label_array(source.name, arrays[keys[0]])
    if files is None:
        raise ValueError(f"it needs a column 'file', to be matched with {source}.")
    if source.is_dir():
        images = open_images(source, skip_unreadable=True)
        assert images.labels is not None and images.class_names is not None
        listed = {name: images.class_names[k] for name, k in zip(images.names, images.labels)}
    else:
        listed = read_label_table(source, notes)
    names = files.texts()
    class_of = labels_of(list(dict.fromkeys(names)), listed, source, notes)
    if unlabelled := [row for row, name in enumerate(names) if name not in class_of]:
        raise files.error(unlabelled[0], f"{source} has no label for {names[unlabelled[0]]}.")
    return Column(source.name, np.array([class_of[name] for name in names], object), files.lines)
