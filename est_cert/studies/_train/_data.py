"""The training job's images, in parts that never overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike, write_csv
from est_cert._base.pixels import BYTE_RANGE, ImageShape
from est_cert._keras._running.image_stream import ImageStream
from est_cert.data import ImageSet, Labelled, load_splits, open_images

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.15, 5000  # each of the calibration and test parts
_VALIDATION_SHARE, _MAX_VALIDATION = 0.1, 2000  # of the training part
_MAX_SIDE = 224
_PROBED_FOR_COLOUR = 64

Sizes = tuple[int | None, int | None, int | None]  # train, calibration and test


@dataclass(frozen=True)
class TrainData:
    """``parts`` has "train", "calibration", "test", and for early stopping "validation".

    The ``x`` of a user's images is a stream, which yields the labels too.
    """

    parts: dict[str, Labelled]
    num_classes: int
    images: ImageSet | None = None
    rows: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(part.y) for name, part in self.parts.items()}

    @property
    def model_options(self) -> dict[str, Any]:
        """What a calibrated model must know to read such files later."""
        if self.images is None:
            return {}
        names, resize = self.images.class_names, self.images.resize
        return {"value_range": BYTE_RANGE, "class_names": names, "resize": resize}

    def write_split(self, path: PathLike) -> None:
        """So that a later audit can keep to images that the network has not seen."""
        if self.images is not None:
            names = self.images.names
            rows = [[names[row], part] for part, some in self.rows.items() for row in sorted(some)]
            write_csv(path, ["file", "part"], rows)


def named_data(dataset: str, sizes: Sizes, validates: bool, seed: int) -> TrainData:
    splits = load_splits(
        dataset, train_size=sizes[0], calibration_size=sizes[1], test_size=sizes[2], seed=seed
    )
    parts = {"train": splits.train, "calibration": splits.calibration, "test": splits.test}
    if validates:
        n_rows = _validation_size(len(splits.train.y))
        parts["train"] = splits.train.take(slice(n_rows, None))
        parts["validation"] = splits.train.take(slice(n_rows))
    return TrainData(parts, splits.num_classes)


def own_data(
    path: PathLike,
    sizes: Sizes,
    validates: bool,
    seed: int,
    image_size: Sequence[int] | None,
    reading: dict[str, Any],
) -> TrainData:
    images = open_images(path, **reading)
    labels, total = images.labels, len(images)
    assert labels is not None
    if len(np.unique(labels)) < 2:
        raise ValueError(f"{path} has images of only one class.")
    held_out = max(1, min(round(_HELD_OUT_SHARE * total), _MAX_HELD_OUT))
    n_calibration, n_test = (held_out if size is None else size for size in sizes[1:])
    n_train = max(2, total - n_calibration - n_test) if sizes[0] is None else sizes[0]
    counts = {"test": n_test, "calibration": n_calibration, "train": n_train}
    if sum(check_count(f"{name}_size", count) for name, count in counts.items()) > total:
        raise ValueError(
            f"{path} has {total:,} images, too few for {n_train:,} train, {n_calibration:,} "
            f"calibration and {n_test:,} test."
        )
    if validates:
        counts["validation"] = _validation_size(n_train)
        counts["train"] -= counts["validation"]
    order = _evenly_mixed(labels, np.random.default_rng(check_count("seed", seed, minimum=0)))
    rows = dict(reversed([*zip(counts, np.split(order, np.cumsum([*counts.values()])))]))
    shape = _shape_for(images, image_size)
    for name in rows.keys() - {"train"}:  # a broken file must not wait for the end of the training
        images.check(shape, rows[name])
    streams: dict[str, Any] = {name: ImageStream(images, shape, rows[name]) for name in rows}
    parts = {name: Labelled(streams[name], labels[rows[name]]) for name in rows}
    n_classes = len(images.class_names) if images.class_names else int(labels.max()) + 1
    return TrainData(parts, n_classes, images, rows)


def _validation_size(n_train: int) -> int:
    return max(1, min(int(_VALIDATION_SHARE * n_train), _MAX_VALIDATION))


def _evenly_mixed(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every stretch has about the class shares of the whole."""
    places = np.empty(len(labels))
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        places[own] = (rng.permutation(len(own)) + rng.random(len(own))) / len(own)
    return np.argsort(places)


def _shape_for(images: ImageSet, image_size: Sequence[int] | None) -> ImageShape:
    height, width, channels = images.own_shape
    if channels == 1:  # one grey photo must not cost the others their colour
        some = np.linspace(0, len(images) - 1, _PROBED_FOR_COLOUR).astype(int)
        channels = 3 if np.ptp(images.read((8, 8, 3), some), axis=-1).any() else 1
    if image_size:
        height, width = (check_count("Each side of image_size", side) for side in image_size)
    elif max(height, width) > _MAX_SIDE:
        height = width = _MAX_SIDE
    return height, width, channels
