"""The images and networks of one case."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.outputs import softmax
from est_cert.corruptions import FAMILIES
from est_cert.data import Labelled, load_dataset, load_splits, read_published_corruption
from est_cert.model import UserJob
from est_cert.studies._research._engine._tasks import Data, Task
from est_cert.studies._research._network_tasks import (
    labelled_data,
    model_arrays,
    predict_images,
    training_tasks,
)
from est_cert.studies._research._shift._cases import Case
from est_cert.studies._research._shift._logits import SEVERITIES

_SCREENING_ROWS = 1000
_PHOTO_PATCHES = 300
_MOST_FEATURE_VALUES = 2**30


@dataclass
class Sources:
    networks: dict[str, Sequence[Task | Data]]  # by method; an ensemble has several
    images: dict[str, Data]  # "calibration", "test", and each foreign or naturally shifted set
    rows: dict[str, np.ndarray]  # where the first two lie in a published corrupted set
    sizes: dict[str, int]
    notes: list[str] = field(default_factory=list)
    model_options: dict[str, Any] = field(default_factory=dict)
    with_features: bool = True


def named_sources(case: Case) -> Sources:
    splits = load_splits(
        case.dataset,
        train_size=case.train_size,
        calibration_size=case.calibration_size,
        test_size=case.test_size,
        seed=case.seed,
    )
    # Members that failed to learn show that on training images, so held-out ones stay unused.
    data = (labelled_data(splits.train), labelled_data(splits.train.take(slice(_SCREENING_ROWS))))
    networks: dict[str, Sequence[Task | Data]] = {
        method: training_tasks(case.name, case.training_of(method), *data, splits.num_classes)
        for method in ("vanilla", *case.methods)
    }
    parts = {"calibration": splits.calibration, "test": splits.test}
    notes = []
    for name in filter(None, (*case.foreign, case.natural_shift)):
        try:
            parts[name] = _other_set(name, splits.test.x.shape[1:])
        except FileNotFoundError as error:
            notes.append(f"Left out: {error}")
    rows = np.split(splits.held_out_rows, [len(splits.calibration.y)])
    images = {name: labelled_data(part) for name, part in parts.items()}
    return Sources(networks, images, dict(zip(parts, rows)), splits.sizes, notes)


def own_sources(case: Case, job: UserJob, file: object) -> Sources:
    if trained := set(case.methods) - {"vanilla", "temperature"}:
        raise ValueError(
            f"The method {min(trained)} trains networks, so it can't run on a given model. "
            "Choose from vanilla and temperature."
        )
    sizes = (case.calibration_size, case.test_size)
    if sizes == (None, None):
        n_images = min(len(job.images), case.max_images or len(job.images))
        n_calibration = min(n_images // 2, case.max_calibration)
        sizes = (n_calibration, n_images - n_calibration)
    rows = dict(zip(("calibration", "test"), job.split(*sizes, case.seed)))
    images = {
        part: labelled_data(Labelled(job.stream(chosen).as_bytes(), job.labels[chosen]))
        for part, chosen in rows.items()
    }
    warning = job.check_pixels(rows["calibration"][:200])
    # Keras dates each file that it writes, so a model is known by the file that it came from.
    is_file = isinstance(file, str | os.PathLike)
    identity = hashlib.sha256(Path(str(file)).read_bytes()).hexdigest() if is_file else None
    model = [Data(model_arrays(job.model), identity)]
    options: dict[str, Any] = {"from_logits": job.from_logits, "pixel_scale": job.pixel_scale}
    few = {name: array[:8] for name, array in images["test"].arrays.items()}
    tried = predict_images({"images": few, "model": model[0].arrays}, features=True, **options)
    own = job.scorer.score(few["x"], labelled=False).clean.proba()
    if not np.allclose(softmax(tried["logits"][0]), own, atol=0.01):
        raise ValueError(
            "This study runs the network alone, and the calibrated model has preprocessing of its "
            "own. Give the network's own file."
        )
    notes = [*job.images.notes, *filter(None, [warning])]
    n_values = tried["features"].shape[2] * len(rows["test"]) * len(SEVERITIES) * len(case.tested)
    if n_values > _MOST_FEATURE_VALUES:
        notes.append("Feature-aware is left out, since so many features would not fit in memory.")
    return Sources(
        {"vanilla": model, "temperature": model},
        images,
        rows,
        {part: len(chosen) for part, chosen in rows.items()},
        notes,
        options,
        n_values <= _MOST_FEATURE_VALUES,
    )


def describe_published(folder: Path, corruption: str, rows: np.ndarray) -> list[str] | None:
    """The folder, and a digest that changes with its files. None where we make the images."""
    if corruption in FAMILIES["geometric"] and corruption != "elastic_transform":
        return None
    if rows.min() < 0:
        raise ValueError(
            "The published sets hold only test images, so the calibration and test sizes "
            "together must fit in the data set's own test part."
        )
    read_published_corruption(folder, corruption, 5, rows=rows[:1])  # fail before the long work
    entries = [*folder.glob(f"{corruption}.npy"), *folder.glob(f"{corruption}/*/*")]
    entries += folder.glob(f"*/{corruption}/*/*")
    listing = sorted((entry.name, entry.stat().st_size, entry.stat().st_mtime) for entry in entries)
    return [str(folder.resolve()), hashlib.sha256(repr(listing).encode()).hexdigest()]


def _other_set(name: str, shape: tuple[int, ...]) -> Labelled:
    if name != "photo_patches":
        return load_dataset(name)[1]
    # Foreign images that need no download.
    from sklearn.datasets import load_sample_image
    from sklearn.feature_extraction.image import extract_patches_2d

    photo = load_sample_image("china.jpg")[::4, ::4, : shape[2]]
    patches = extract_patches_2d(photo, shape[:2], max_patches=_PHOTO_PATCHES, random_state=0)
    return Labelled(patches.reshape(-1, *shape), np.zeros(_PHOTO_PATCHES, np.int64))
