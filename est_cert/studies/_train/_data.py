"""The training job's images, in parts that never overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from est_cert._base.arguments import check_count
from est_cert._base.files import PathLike, write_csv
from est_cert._base.groups import numbered_groups
from est_cert._base.pixels import BYTE_RANGE, ImageShape
from est_cert._keras._running.image_stream import ImageStream
from est_cert.data import ImageSet, Labelled, load_splits, open_images, split_groups

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.15, 5000  # each of the calibration and test parts
_VALIDATION_SHARE, _MAX_VALIDATION = 0.1, 2000  # of the training part
_MAX_SIDE = 224
_PROBED_FOR_COLOUR = _READ_AT_ONCE = 64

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
    groups: dict[str, np.ndarray] = field(default_factory=dict)  # of parts whose images share any
    n_copies: int = 0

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

    @property
    def notes(self) -> list[str]:
        copies = f"{self.n_copies:,} images are copies of others, and were kept in the same part."
        return [*(self.images.notes if self.images else []), *[copies] * bool(self.n_copies)]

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
    column = reading.pop("groups", None)
    images = open_images(path, other_columns=[column] if column else [], **reading)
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
    shape = _shape_for(images, image_size)
    units = pictures = _pictures(images, shape)
    if column:
        name = f"The column {column!r}"
        units = _joined(numbered_groups(images.other_columns[column], total, name)[0], pictures)
    rows = _split(units, counts, labels, seed)
    groups = {name: units[own] for name, own in rows.items() if len({*units[own]}) < len(own)}
    streams: dict[str, Any] = {name: ImageStream(images, shape, rows[name]) for name in rows}
    parts = {name: Labelled(streams[name], labels[rows[name]]) for name in rows}
    n_classes = len(images.class_names) if images.class_names else int(labels.max()) + 1
    return TrainData(parts, n_classes, images, rows, groups, total - len(np.unique(pictures)))


def _validation_size(n_train: int) -> int:
    return max(1, min(int(_VALIDATION_SHARE * n_train), _MAX_VALIDATION))


def _pictures(images: ImageSet, shape: ImageShape) -> np.ndarray:
    """A number for each image, which is shared by the copies that the network can't tell apart.

    It reads every file, so a broken one doesn't wait for the end of the training.
    """
    blocks = np.split(np.arange(len(images)), range(_READ_AT_ONCE, len(images), _READ_AT_ONCE))
    digests = [
        sha256(one.tobytes()).digest() for rows in blocks for one in images.read(shape, rows)
    ]
    return np.unique(digests, return_inverse=True)[1]


def _joined(groups: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Two groups that hold the same picture become one."""
    total = len(groups)
    links = coo_array((np.ones(total), (groups, total + pictures)), (2 * total, 2 * total))
    return connected_components(links)[1][groups]


def _split(
    units: np.ndarray, counts: dict[str, int], labels: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    if (n_units := len(np.unique(units))) >= len(counts):
        rows = dict(zip(counts, split_groups(units, [*counts.values()], y=labels, seed=seed)))
        if all(len(own) == 1 or np.ptp(units[own]) for own in rows.values()):
            return dict(reversed(rows.items()))
    raise ValueError(
        f"The {len(units):,} images form only {n_units:,} groups, counting copies of an image as "
        "one. That is too few to give each part several. Add images, or raise the parts' sizes."
    )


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
