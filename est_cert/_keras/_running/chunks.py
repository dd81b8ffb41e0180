"""One pass over an array or a data set, in chunks of bounded size.

Everything that has to line up (labels, samples, corrupted copies) is computed from one chunk
before the next is read, so a data set may reshuffle on every pass.
"""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.class_names import class_indices, find, is_text, outputs_of
from est_cert._base.inputs import as_numbers

CHUNK_VALUES = 2**24  # 64 MB of float32: 5,461 CIFAR images, or 111 at 224 px
MAX_CHUNK_ROWS = 2**14

Images = Any  # an array, a tf.data.Dataset or a keras.utils.PyDataset
Chunk = tuple[np.ndarray, np.ndarray | None]
Columns = tuple[Any, ...]  # the images, then arrays that line up with them, or None

_KEEPS_LABELS = re.compile(r"_?(Prefetch|Cache|Shuffle|Take|Skip|Batch|Options)Dataset")
# What data sets of dictionaries call their parts.
_KEYS = {
    "images": ("image", "images", "img", "pixel_values", "x"),
    "labels": ("label", "labels", "y"),
    "weights": ("sample_weight", "sample_weights", "weight", "weights"),
}


@dataclass(frozen=True)
class _Renumbered:
    """A data set whose labels are read as those of a model with these classes."""

    source: Images
    class_names: Sequence[str]
    places: np.ndarray | None  # each of the data set's own classes among them

    def labels(self, given: np.ndarray) -> np.ndarray:
        if self.places is None or is_text(given):
            return class_indices(given, self.class_names, "the data set")
        if given[0].size == 1:
            return self.places[given.astype(np.intp)]
        columns = np.zeros((len(given), len(self.class_names)), given.dtype)
        columns[:, self.places] = given
        return columns


def stated_class_names(x: Images) -> list[str] | None:
    """What the labels of a data set from Keras's loaders stand for."""
    # tf.data drops the names at each step, also at those that can't change a label.
    while _KEEPS_LABELS.fullmatch(type(x).__name__) and not hasattr(x, "class_names"):
        x = x._input_dataset
    numbers = getattr(x, "class_indices", {})  # from flow_from_directory
    names = getattr(x, "class_names", None) or sorted(numbers, key=numbers.__getitem__)
    # Given a list of labels, the loader keeps them as they are, and still calls them class names.
    paths = getattr(x, "file_paths", None)
    if paths and not set(names) & set(Path(paths[0]).parts):
        return None
    return [str(name) for name in names] or None


def in_model_order(x: Images, class_names: Sequence[str] | None) -> Images:
    """A data set's own classes, or its text labels, are matched to these names. Arrays stay."""
    if not (class_names and is_data_set(x)):
        return x
    own = stated_class_names(x)
    # As many classes under quite other names, such as "n01440764" for "tench", keep their order.
    if own is None or (len(own) == len(class_names) and (find(own, class_names) < 0).all()):
        return x if hasattr(x, "shape") else _Renumbered(x, class_names, None)  # ours are right
    return _Renumbered(x, class_names, outputs_of(own, class_names, "the data set"))


def read_chunks(x: Images, y: Any = None, *, labelled: bool = False) -> Iterator[Chunk]:
    """Yield (images, labels). The labels are None unless ``labelled``."""
    for images, labels, weights in read_weighted_chunks(x, y, labelled=labelled):
        if labelled and weights is not None:
            raise ValueError("The data set has weights, which can't be used here. Leave them out.")
        yield images, labels


def read_weighted_chunks(
    x: Images, y: Any = None, sample_weight: Any = None, *, labelled: bool = False, rng: Any = None
) -> Iterator[Columns]:
    """Yield (images, labels, weights or None). ``rng`` shuffles the batches of a PyDataset."""
    if isinstance(x, _Renumbered):
        chunks = read_weighted_chunks(x.source, y, sample_weight, labelled=labelled, rng=rng)
        return ((one, x.labels(own) if labelled else None, w) for one, own, w in chunks)
    if (items := _items_of_data_set(x, rng)) is None:
        if isinstance(x, tuple | dict | Iterator):
            raise ValueError(
                "x must be an array, a tf.data.Dataset or a keras.utils.PyDataset; "
                f"got a {type(x).__name__}."
            )
        items = [(x, y, sample_weight)]
    elif y is not None:
        raise ValueError("x is a data set, so it must yield the labels itself; leave y out.")
    elif sample_weight is not None:
        raise ValueError(
            "x is a data set, so it must yield the weights itself; leave sample_weight out."
        )
    return regroup(_split_item(item, labelled) for item in items)


def is_data_set(x: Images) -> bool:
    tf = sys.modules.get("tensorflow")  # if it was never imported, x is none of its types
    return isinstance(x, (keras.utils.PyDataset, _Renumbered, tf.data.Dataset if tf else ()))


def _items_of_data_set(x: Images, rng: np.random.Generator | None) -> Iterable[Any] | None:
    endless = "x never ends. Pass a data set with a fixed number of batches, without repeat()."
    if isinstance(x, keras.utils.PyDataset):
        if x.num_batches is None:
            raise ValueError(endless)
        order = rng.permutation(x.num_batches).tolist() if rng else range(x.num_batches)
        return (x[index] for index in order)
    if is_data_set(x):
        if x.cardinality() == sys.modules["tensorflow"].data.INFINITE_CARDINALITY:
            raise ValueError(endless)
        return x.as_numpy_iterator()
    return None


def _split_item(item: Any, labelled: bool) -> Columns:
    if isinstance(item, Mapping):
        item = (item, item, _entry(item, "weights"))
    images, labels, weights = (*(item if isinstance(item, tuple) else (item,)), None, None)[:3]
    images = as_numbers(_unwrapped(images, "images"), "x")
    if weights is not None:
        weights = checked_weights(_unwrapped(weights, "weights"), len(images))
    if not labelled:
        return images, None, weights
    if labels is None or (labels is item[0] and len(labels) == 1):
        raise ValueError("Labels are needed: pass y, or a data set of (images, labels).")
    labels = np.asarray(_unwrapped(labels, "labels"))
    if labels.shape[:1] != images.shape[:1]:
        raise ValueError(
            f"The images and labels differ in length: shapes {images.shape} and {labels.shape}. "
            "A data set must be batched."
        )
    return images, labels, weights


def _entry(parts: Mapping[str, Any], role: str) -> Any:
    found = [value for key, value in parts.items() if str(key).lower() in _KEYS[role]]
    if len(found) > 1 or (not found and role != "weights"):
        raise ValueError(
            f"The data set yields a dictionary of {', '.join(map(str, parts))}, and exactly one of "
            f"these must name its {role}: {', '.join(_KEYS[role])}. Map it to (images, labels)."
        )
    return found[0] if found else None


def _unwrapped(part: Any, role: str) -> Any:
    if not isinstance(part, Mapping):
        return part
    return next(iter(part.values())) if len(part) == 1 else _entry(part, role)


def checked_weights(given: Any, n_images: int) -> np.ndarray:
    weights = as_numbers(given, "sample_weight").astype(np.float64)
    if weights.shape not in ((n_images,), (n_images, 1)):
        raise ValueError(
            f"sample_weight must have one weight for each of {n_images} images; got shape "
            f"{weights.shape}."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise ValueError("sample_weight must be finite, and not negative.")
    return weights.ravel()


def regroup(batches: Iterable[Columns]) -> Iterator[Columns]:
    """Cut and join batches into full chunks, so that their own size never affects a result."""
    is_empty = True
    for _, alike in itertools.groupby(batches, key=lambda batch: batch[0].shape[1:]):
        pending: list[Columns] = []
        n_pending = 0
        for batch in alike:
            images, is_empty = batch[0], False
            capacity = min(MAX_CHUNK_ROWS, max(1, CHUNK_VALUES // images[0].size))
            first = min(capacity - n_pending, len(images))
            rest = row_blocks(len(images) - first, 1, capacity)
            for rows in (slice(first), *(slice(r.start + first, r.stop + first) for r in rest)):
                pending.append(tuple(None if part is None else part[rows] for part in batch))
                n_pending += len(pending[-1][0])
                if n_pending == capacity:
                    chunk, pending, n_pending = _joined(pending), [], 0
                    yield chunk
        if pending:
            yield _joined(pending)
    if is_empty:
        raise ValueError("x has no images.")


def _joined(pieces: list[Columns]) -> Columns:
    return pieces[0] if len(pieces) == 1 else tuple(map(joined_column, zip(*pieces)))


def joined_column(parts: Sequence[Any]) -> np.ndarray | None:
    if (n_missing := sum(part is None for part in parts)) not in (0, len(parts)):
        raise ValueError("Some batches of the data set have weights, and others have none.")
    return None if n_missing else np.concatenate(parts)
