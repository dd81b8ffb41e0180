"""One pass over an array or a data set, in chunks of bounded size.

Everything that has to line up (labels, samples, corrupted copies) is computed from one chunk
before the next is read, so a data set may reshuffle on every pass.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.inputs import as_numbers

CHUNK_VALUES = 2**24  # 64 MB of float32: 5,461 CIFAR images, or 111 at 224 px
MAX_CHUNK_ROWS = 2**14

Images = Any  # an array, a tf.data.Dataset or a keras.utils.PyDataset
Chunk = tuple[np.ndarray, np.ndarray | None]


def read_chunks(x: Images, y: Any = None, *, labelled: bool = False) -> Iterator[Chunk]:
    """Yield (images, labels). The labels are None unless ``labelled``."""
    if (items := _items_of_data_set(x)) is None:
        if isinstance(x, tuple | dict | Iterator):
            raise ValueError(
                "x must be an array, a tf.data.Dataset or a keras.utils.PyDataset; "
                f"got a {type(x).__name__}."
            )
        items = [x if y is None else (x, y)]
    elif y is not None:
        raise ValueError("x is a data set, so it must yield the labels itself; leave y out.")
    return regroup(_split_item(item, labelled) for item in items)


def _items_of_data_set(x: Images) -> Iterable[Any] | None:
    endless = "x never ends. Pass a data set with a fixed number of batches, without repeat()."
    if isinstance(x, keras.utils.PyDataset):
        if x.num_batches is None:
            raise ValueError(endless)
        return (x[index] for index in range(x.num_batches))
    tf = sys.modules.get("tensorflow")  # if it was never imported, x is none of its types
    if tf and isinstance(x, tf.data.Dataset):
        if x.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError(endless)
        return x.as_numpy_iterator()
    return None


def _split_item(item: Any, labelled: bool) -> Chunk:
    parts = item if isinstance(item, tuple) else (item,)
    images = as_numbers(parts[0], "x")
    if not labelled:
        return images, None
    if len(parts) < 2:
        raise ValueError("Labels are needed: pass y, or a data set of (images, labels).")
    labels = np.asarray(parts[1])
    if labels.shape[:1] != images.shape[:1]:
        raise ValueError(
            f"The images and labels differ in length: shapes {images.shape} and {labels.shape}. "
            "A data set must be batched."
        )
    return images, labels


def regroup(batches: Iterable[Chunk]) -> Iterator[Chunk]:
    """Cut and join batches into full chunks, so that their own size never affects a result."""
    is_empty = True
    for _, alike in itertools.groupby(batches, key=lambda batch: batch[0].shape[1:]):
        pending: list[Chunk] = []
        n_pending = 0
        for images, labels in alike:
            is_empty = False
            capacity = min(MAX_CHUNK_ROWS, max(1, CHUNK_VALUES // images[0].size))
            first = min(capacity - n_pending, len(images))
            rest = row_blocks(len(images) - first, 1, capacity)
            for rows in (slice(first), *(slice(r.start + first, r.stop + first) for r in rest)):
                pending.append((images[rows], None if labels is None else labels[rows]))
                n_pending += len(pending[-1][0])
                if n_pending == capacity:
                    chunk, pending, n_pending = _joined(pending), [], 0
                    yield chunk
        if pending:
            yield _joined(pending)
    if is_empty:
        raise ValueError("x has no images.")


def _joined(pieces: list[Chunk]) -> Chunk:
    if len(pieces) == 1:
        return pieces[0]
    labels = [piece[1] for piece in pieces if piece[1] is not None]
    return np.concatenate([piece[0] for piece in pieces]), np.concatenate(
        labels
    ) if labels else None
