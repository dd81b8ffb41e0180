"""Labelled images to learn from, read a batch at a time from wherever they lie."""

import hashlib
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import keras
import numpy as np
from scipy.stats import chi2_contingency

from est_cert._base.blocks import row_blocks
from est_cert._base.class_names import class_indices, in_natural_order, listed, names_in, outputs_of
from est_cert._base.files import writing_to
from est_cert._base.inputs import as_numbers, check_labels
from est_cert._base.progress import say
from est_cert._keras._graph.layers import image_shape_of
from est_cert._keras._running.chunks import (
    in_model_order,
    is_data_set,
    read_weighted_chunks,
    stated_class_names,
)
from est_cert._keras._running.image_stream import ImageStream
from est_cert._keras._running.inference import Inference, conform
from est_cert.data import ImageSet, open_images

_CHUNK_VALUES, _CHUNK_ROWS = 2**23, 2**14
_N_TRIED = 128  # images on which a model shows its order of the classes
_SHARE_ROUNDING = 0.01  # what half precision leaves of a soft label's sum
_ORDERED_BELOW = 1e-4  # the chance that a shuffled set's chunks differ so much in their classes

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # images, each class's share of them, and weights


@dataclass(frozen=True)
class Rows:
    """Images that can be read in any order: arrays, files, or features that were kept."""

    read: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    labels: np.ndarray  # class numbers, or shares of shape (N, K)
    weights: np.ndarray
    n_classes: int
    class_names: list[str] | None = None
    is_fixed = True

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @cached_property
    def first(self) -> np.ndarray:
        return self.read(self.rows[:2])

    @property
    def counts(self) -> np.ndarray:
        if self.labels.ndim == 2:
            return self.labels.sum(axis=0)
        return np.bincount(self.labels, minlength=self.n_classes)

    def take(self, at: np.ndarray) -> "Rows":
        return replace(self, rows=self.rows[at], labels=self.labels[at], weights=self.weights[at])

    def chunks(self, step: int = 1) -> Iterator[Batch]:
        """With a ``step``, only every so many of the images."""
        size = min(_CHUNK_ROWS, max(1, _CHUNK_VALUES // self.first[0].size))
        places = np.arange(0, self.n_rows, step)
        return (self._batch(places[block]) for block in row_blocks(len(places), 1, size))

    def shuffled(self, sizes: Sequence[int], rng: np.random.Generator) -> Iterator[Batch]:
        return map(self._batch, np.split(rng.permutation(self.n_rows), np.cumsum(sizes)[:-1]))

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            for part in chunk:
                digest.update(part.tobytes())
        return digest.hexdigest()

    def _batch(self, places: np.ndarray) -> Batch:
        shares = _shares(self.labels[places], self.n_classes)
        return self.read(self.rows[places]), shares, self.weights[places]


class Stream:
    """A data set, read anew in each epoch, so that its own shuffling and augmentation apply."""

    def __init__(self, source: Any, model: keras.Model, class_names: list[str] | None) -> None:
        self.source, self.shape, self.n_classes = source, image_shape_of(model), 0
        self.class_names = class_names
        self._model, counts, shapes, self._checksum, self.n_rows = model, [], set(), 0, 0
        for chunk in self._read(np.random.default_rng(0)):
            shapes.add((chunk[0].shape[1:], chunk[0].dtype))
            counts.append(chunk[1].sum(axis=0, dtype=np.float64))
            self.n_rows += len(chunk[0])
            self._checksum += _checksum(chunk)
            self.first = chunk[0][:2].copy()
        if len(shapes) > 1:
            raise ValueError(f"The data set's images must all be alike; it yields {shapes}.")
        self.counts = np.sum(counts, axis=0)
        table = np.array(counts)[:, self.counts > 0]
        self._is_ordered = chi2_contingency(table).pvalue < _ORDERED_BELOW

    @cached_property
    def is_fixed(self) -> bool:
        """Whether a second pass gives the same images, in whatever order."""
        return sum(map(_checksum, self.chunks())) == self._checksum

    @property
    def digest(self) -> str:
        content = self._checksum if self.is_fixed else None
        return repr((self.n_rows, self.first.shape[1:], content))

    def chunks(self, step: int = 1) -> Iterator[Batch]:
        """With a ``step``, only every so many of the images."""
        for images, shares, weights in self._read():
            yield images[::step], shares[::step], weights[::step]

    def shuffled(self, sizes: Sequence[int], rng: np.random.Generator) -> Iterator[Batch]:
        if self._is_ordered:  # shuffling each chunk alone would teach one class after another
            yield from on_disk(self._read(rng)).shuffled(sizes, rng)
            return
        chunks = (list(zip(*chunk)) for chunk in self._read(rng))
        rows = (chunk[place] for chunk in chunks for place in rng.permutation(len(chunk)))
        for size in sizes:
            images, shares, weights = map(np.stack, zip(*islice(rows, size)))
            yield images, shares, weights
        deque(rows, maxlen=0)  # its length is checked at its end

    def _read(self, rng: np.random.Generator | None = None) -> Iterator[Batch]:
        source, n_rows = self.source, 0
        if is_indexed := isinstance(source, keras.utils.PyDataset):
            source.on_epoch_begin()
        for images, labels, weights in read_weighted_chunks(source, labelled=True, rng=rng):
            images = conform(images, self.shape)
            self.n_classes = self.n_classes or _n_classes(self._model, images, self.class_names)
            labels = _checked(labels, (len(images), self.n_classes), "The data set's labels")
            weights = np.ones(len(labels)) if weights is None else weights
            n_rows += len(images)
            yield images, _shares(labels, self.n_classes), weights
        if is_indexed:
            source.on_epoch_end()
        if n_rows != self.n_rows:
            raise ValueError(
                f"The data set gave {self.n_rows:,} images at first, and then {n_rows:,}. "
                "Every pass must have the same length."
            )


Examples = Rows | Stream


def _checksum(chunk: Batch) -> int:
    return sum(zlib.crc32(b"".join(part.tobytes() for part in row)) for row in zip(*chunk))


def _checked(values: Any, shape: tuple[int, int], name: str) -> np.ndarray:
    """Class numbers; or for soft labels, as from MixUp or smoothing, each class's share."""
    soft = as_numbers(values, name).astype(np.float32).reshape(len(values), -1)
    if soft.shape[1] == 1 and shape[1] == 2:
        soft = np.hstack([1 - soft, soft])
    if soft.shape == shape and soft.min() >= 0 and (soft % 1).any():
        totals = soft.sum(axis=1, keepdims=True)
        if (wrong := np.flatnonzero(np.abs(totals - 1) > _SHARE_ROUNDING)).size:
            raise ValueError(
                f"{name} holds fractions, as soft labels do, so each row must sum to 1; but row "
                f"{wrong[0]} sums to {totals[wrong[0], 0]:.3g}."
            )
        return soft / totals
    return check_labels(values, shape, name)


def _shares(labels: np.ndarray, n_classes: int) -> np.ndarray:
    is_soft = labels.ndim == 2
    return labels if is_soft else (labels[:, None] == np.arange(n_classes)).astype(np.float32)


def n_outputs_of(model: keras.Model, images: np.ndarray) -> int:
    example = keras.KerasTensor((None, *images.shape[1:]))
    output = model.outputs[0] if image_shape_of(model) else model.compute_output_spec(example)
    return (*output.shape[1:], 1)[0]


def open_examples(x: Any, y: Any, model: keras.Model, classes: list[str] | None = None) -> Examples:
    """``classes`` gives the validation images the numbering of the training images."""
    is_files = isinstance(x, str | os.PathLike | ImageSet | ImageStream)
    if y is not None and (is_files or is_data_set(x)):
        raise ValueError("x is a folder or a data set, which has its own labels; leave y out.")
    if is_files:
        return _of_files(x, model, classes)
    if is_data_set(x):
        return Stream(in_model_order(x, classes), model, classes or stated_class_names(x))
    if y is None:
        raise ValueError("Labels are needed: pass y, or a folder or a data set as x.")
    images, names = conform(as_numbers(x, "x"), image_shape_of(model)), classes or names_in(y)
    n_rows, n_classes = len(images), _n_classes(model, images, names)
    labels = _checked(class_indices(y, names), (n_rows, n_classes), "y")
    return Rows(images.__getitem__, np.arange(n_rows), labels, np.ones(n_rows), n_classes, names)


def _of_files(x: Any, model: keras.Model, classes: list[str] | None) -> Rows:
    expected, is_numbered = image_shape_of(model), isinstance(x, ImageStream)
    if not is_numbered:
        found = x if isinstance(x, ImageSet) else open_images(x)
        sides = (*expected, 1)[:3] if expected and len(expected) > 1 else (None,) * 3
        shape: Any = tuple(side or own for side, own in zip(sides, found.own_shape))
        x = ImageStream(found, shape, np.arange(len(found)))
    if x.images.labels is None:
        raise ValueError("The images have no labels.")

    def read(rows: np.ndarray) -> np.ndarray:
        return conform(x.as_bytes(rows), expected)

    rows, labels, names = np.arange(len(x.rows)), x.images.labels[x.rows], x.images.class_names
    n_classes = _n_classes(model, read(rows[:1]), classes or names)
    if not (classes or is_numbered) and x.images.is_order_assumed:
        classes = _order_for(model, read, labels, names)
    if classes and names and names != classes:
        labels, names = outputs_of(names, classes, "the images")[labels], classes
    labels = check_labels(labels, (len(rows), n_classes), "The images' labels")
    return Rows(read, rows, labels, np.ones(len(rows)), n_classes, names)


def _n_classes(model: keras.Model, images: np.ndarray, names: list[str] | None) -> int:
    n_classes = max(2, n_outputs_of(model, images))
    if names and len(names) != n_classes:
        raise ValueError(f"The images have {len(names)} classes, but the model has {n_classes}.")
    return n_classes


def _order_for(
    model: keras.Model, read: Callable[..., np.ndarray], labels: np.ndarray, names: list[str]
) -> list[str]:
    """Keras's, with 10 before 2, unless the model has learnt the classes in numeric order."""
    if (natural := in_natural_order(names)) == names:
        return names
    counted = outputs_of(names, natural, "the images")[labels]
    rows = np.random.default_rng(0).permutation(np.flatnonzero(counted != labels))[:_N_TRIED]
    if len(rows):
        scores = Inference([model]).run(read(rows))
        top = scores[:, 0] > 0.5 if scores.shape[1] == 1 else scores.argmax(axis=1)
        n_for, n_against = (np.count_nonzero(top == y[rows]) for y in (counted, labels))
        if n_for > len(rows) / 3 and n_for - n_against > 3 * np.sqrt(n_for + n_against):
            names = natural
    say(f"The model's outputs stand for {listed(names)}, in that order.")
    return names


def on_disk(chunks: Iterable[Batch]) -> Rows:
    """The images, in a file without a name, which goes when the result does."""
    shares, weights = [], []
    place = f"the training data to {tempfile.gettempdir()}, which TMPDIR sets"
    with writing_to(place), tempfile.TemporaryFile() as file:
        for images, their_shares, their_weights in chunks:
            file.write(images.tobytes())
            shares.append(their_shares)
            weights.append(their_weights)
        file.flush()
        kept = np.asarray(np.memmap(file, images.dtype, "r")).reshape(-1, *images.shape[1:])
    labels, rows = np.concatenate(shares), np.arange(len(kept))
    return Rows(kept.__getitem__, rows, labels, np.concatenate(weights), labels.shape[1])
