"""Labelled images to learn from, read a batch at a time from wherever they lie."""

import hashlib
import os
import tempfile
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from est_cert._base.blocks import row_blocks
from est_cert._base.inputs import as_numbers, check_labels
from est_cert._keras.chunks import is_data_set, read_weighted_chunks
from est_cert._keras.graph import image_shape_of
from est_cert._keras.image_stream import ImageStream
from est_cert._keras.inference import Inference, conform
from est_cert.data import ImageSet, open_images

_CHUNK_VALUES, _CHUNK_ROWS = 2**23, 2**14

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # images, labels and weights


@dataclass(frozen=True)
class Rows:
    """Images that can be read in any order: arrays, files, or features that were kept."""

    read: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    class_names: list[str] | None = None
    is_fixed = True

    @cached_property
    def first(self) -> np.ndarray:
        return self.read(self.rows[:2])

    def take(self, places: np.ndarray | slice) -> "Rows":
        parts = {name: getattr(self, name)[places] for name in ("rows", "labels", "weights")}
        return replace(self, **parts)

    def chunks(self) -> Iterator[Batch]:
        size = min(_CHUNK_ROWS, max(1, _CHUNK_VALUES // self.first[0].size))
        return map(self._batch, row_blocks(len(self.rows), 1, size))

    def shuffled(self, sizes: Sequence[int], rng: np.random.Generator) -> Iterator[Batch]:
        return map(self._batch, np.split(rng.permutation(len(self.rows)), np.cumsum(sizes)[:-1]))

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            for part in chunk:
                digest.update(part.tobytes())
        return digest.hexdigest()

    def _batch(self, places: np.ndarray | slice) -> Batch:
        return self.read(self.rows[places]), self.labels[places], self.weights[places]


class Stream:
    """A data set, read anew in each epoch, so that its own shuffling and augmentation apply."""

    class_names = None

    def __init__(self, source: Any, model: keras.Model) -> None:
        self.source, self.shape, self.n_outputs = source, image_shape_of(model), 0
        self._model, labels, shapes, self._checksum = model, [], set(), 0
        for chunk in self.chunks():
            shapes.add((chunk[0].shape[1:], chunk[0].dtype))
            labels.append(chunk[1])
            self._checksum += _checksum(chunk)
            self.first = chunk[0][:2].copy()
        if len(shapes) > 1:
            raise ValueError(f"The data set's images must all be alike; it yields {shapes}.")
        self.labels = np.concatenate(labels)
        self._is_sorted = len(labels) > 1 and np.all(np.diff(self.labels) >= 0)

    @cached_property
    def is_fixed(self) -> bool:
        """Whether a second pass gives the same images, in whatever order."""
        return sum(map(_checksum, self.chunks())) == self._checksum

    @property
    def digest(self) -> str:
        content = self._checksum if self.is_fixed else None
        return repr((len(self.labels), self.first.shape[1:], content))

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Batch]:
        source = self.source
        if is_indexed := isinstance(source, keras.utils.PyDataset):
            source.on_epoch_begin()
        ordered = _Reordered(source, rng) if is_indexed and rng else source
        for images, labels, weights in read_weighted_chunks(ordered, labelled=True):
            images = conform(images, self.shape)
            self.n_outputs = self.n_outputs or n_outputs_of(self._model, images)
            labels = check_labels(labels, (len(images), self.n_outputs), "The data set's labels")
            yield images, labels, np.ones(len(labels)) if weights is None else weights
        if is_indexed:
            source.on_epoch_end()

    def shuffled(self, sizes: Sequence[int], rng: np.random.Generator) -> Iterator[Batch]:
        waiting = deque(sizes)
        left: tuple[np.ndarray, ...] = (self.first[:0], self.labels[:0], np.ones(0))
        for chunk in self.chunks(rng):
            order = rng.permutation(len(chunk[0]))
            left = tuple(np.concatenate([old, new[order]]) for old, new in zip(left, chunk))
            while waiting and len(left[0]) >= waiting[0]:
                size = waiting.popleft()
                yield left[0][:size], left[1][:size], left[2][:size]
                left = tuple(part[size:] for part in left)
        if waiting or len(left[0]):
            raise ValueError(
                f"The data set gave {len(self.labels):,} images at first, and then another number. "
                "Every pass must have the same length."
            )

    def warn_if_sorted(self) -> None:
        if self._is_sorted and not isinstance(self.source, keras.utils.PyDataset):
            warnings.warn(
                "The data set is sorted by class, so a network would forget the first classes. "
                "Shuffle it.",
                stacklevel=2,
            )


Examples = Rows | Stream


class _Reordered(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, rng: np.random.Generator) -> None:
        super().__init__()
        self.source, self.order = source, rng.permutation(source.num_batches).tolist()

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Any:
        return self.source[self.order[index]]


def _checksum(chunk: Batch) -> int:
    return sum(zlib.crc32(b"".join(part.tobytes() for part in row)) for row in zip(*chunk))


def n_outputs_of(model: keras.Model, images: np.ndarray) -> int:
    example = keras.KerasTensor((None, *images.shape[1:]))
    output = model.outputs[0] if image_shape_of(model) else model.compute_output_spec(example)
    return (*output.shape[1:], 1)[0]


def open_examples(x: Any, y: Any, model: keras.Model, classes: list[str] | None = None) -> Examples:
    """``classes`` gives a second folder the first one's numbering."""
    is_files = isinstance(x, str | os.PathLike | ImageSet | ImageStream)
    if y is not None and (is_files or is_data_set(x)):
        raise ValueError("x is a folder or a data set, which has its own labels; leave y out.")
    if is_files:
        return _of_files(x, model, classes)
    if is_data_set(x):
        return Stream(x, model)
    if y is None:
        raise ValueError("Labels are needed: pass y, or a folder or a data set as x.")
    images = conform(as_numbers(x, "x"), image_shape_of(model))
    labels = check_labels(y, (len(images), n_outputs_of(model, images)), "y")
    return Rows(images.__getitem__, np.arange(len(labels)), labels, np.ones(len(labels)))


def _of_files(x: Any, model: keras.Model, classes: list[str] | None) -> Rows:
    expected = image_shape_of(model)
    if not isinstance(x, ImageStream):
        found = x if isinstance(x, ImageSet) else open_images(x, class_names=classes)
        sides = (*expected, 1)[:3] if expected and len(expected) > 1 else (None,) * 3
        shape: Any = tuple(side or own for side, own in zip(sides, found.own_shape))
        x = ImageStream(found, shape, np.arange(len(found)))
    if x.images.labels is None:
        raise ValueError("The images have no labels.")

    def read(rows: np.ndarray) -> np.ndarray:
        return conform(x.as_bytes(rows), expected)

    rows, names = np.arange(len(x.rows)), x.images.class_names
    n_outputs = n_outputs_of(model, read(rows[:1]))
    if names and len(names) != max(2, n_outputs):
        raise ValueError(
            f"The images have {len(names)} classes, but the model has {max(2, n_outputs)}."
        )
    labels = check_labels(x.images.labels[x.rows], (len(rows), n_outputs), "The images' labels")
    return Rows(read, rows, labels, np.ones(len(rows)), names)


def features_of(examples: Examples, trunk: Inference, advance: Callable[[int], Any]) -> Rows:
    """The trunk's outputs, in a file without a name, which goes when the result does."""
    labels, weights = [], []
    with tempfile.TemporaryFile() as file:
        for images, *others in examples.chunks():
            (features := trunk.run(images)).tofile(file)
            labels.append(others[0])
            weights.append(others[1])
            advance(len(images))
        file.flush()
        kept = np.asarray(np.memmap(file, np.float32, "r")).reshape(-1, *features.shape[1:])
    rows = np.arange(len(kept))
    return Rows(kept.__getitem__, rows, np.concatenate(labels), np.concatenate(weights))
