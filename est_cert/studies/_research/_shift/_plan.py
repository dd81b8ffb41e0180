"""The images, networks and tasks of one case: predict each set, then analyse each method."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from est_cert._base.outputs import softmax
from est_cert.corruptions import FAMILIES
from est_cert.data import Labelled, load_dataset, read_published_corruption
from est_cert.model import UserJob
from est_cert.studies._research._engine import Data, Task
from est_cert.studies._research._network_tasks import (
    CLEAN,
    describe_images,
    labelled_data,
    model_arrays,
    predict_images,
    splits_of,
    training_tasks,
)
from est_cert.studies._research._shift._analysis import (
    PIXELS,
    SEVERITIES,
    SHIFT_AWARE,
    compare_recalibrations,
    stress_test,
)
from est_cert.studies._research._shift._cases import Case

_SCREENING_ROWS = 1000
_PHOTO_PATCHES = 300
_MOST_FEATURE_VALUES = 2**30
STRESS = "stress"
# So that a researcher who changes a calibrator gets new figures from the cached predictions.
_ANALYSIS_CODE = (
    *(f"{package}/**/*.py" for package in ("_base", "calibration", "metrics")),
    "studies/_recalibrations.py",
    "studies/_research/_shift/_analysis.py",
)

_Set = tuple[str, str, Sequence[int]]  # which images, their corruption, and its severities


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
    splits = splits_of(case, case.seed)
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
    counts = {part: len(chosen) for part, chosen in rows.items()}
    networks: dict[str, Sequence[Task | Data]] = {"vanilla": model, "temperature": model}
    return Sources(networks, images, rows, counts, notes, options, n_values <= _MOST_FEATURE_VALUES)


def _describe_published(folder: Path, corruption: str, rows: np.ndarray) -> list[str] | None:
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


def plan_case(case: Case, sources: Sources, published: Path | None) -> dict[str, Task]:
    """The analysis of each method, and under `STRESS` the test on awkward batches."""
    inputs_of, tasks = partial(_inputs, case, sources, published), {}
    shared = {"surrogate": case.surrogate, "tested": case.tested, "seed": case.seed}
    foreign = [name for name in case.foreign if name in sources.images]
    for method in case.methods if case.compare else ():
        settings = shared | {"foreign": foreign, "scale_first": method == "temperature"}
        label, inputs = f"analyse {case.name} {method}", inputs_of(method, foreign)
        tasks[method] = Task(label, compare_recalibrations, settings, inputs, _ANALYSIS_CODE)
    if case.stress:
        natural = [name for name in sources.images if name == case.natural_shift]
        label, inputs = f"analyse {case.name} {STRESS}", inputs_of(STRESS, natural)
        settings = shared | {"natural": natural}
        tasks[STRESS] = Task(label, stress_test, settings, inputs, _ANALYSIS_CODE)
    return tasks


def _inputs(
    case: Case, sources: Sources, published: Path | None, analysis: str, others: list[str]
) -> dict[str, Task | Data]:
    method = "vanilla" if (is_stress := analysis == STRESS) else analysis
    sets: list[_Set] = [(part, CLEAN, ()) for part in ("calibration", "test", *others)]
    sets += [("calibration", case.surrogate, SEVERITIES)]
    sets += [("test", name, SEVERITIES) for name in case.tested]
    if is_stress or method not in case.without_shift_aware:
        more = [name for name in SHIFT_AWARE.corruptions if name != case.surrogate]
        sets += [("calibration", name, SHIFT_AWARE.severities) for name in more]
    labels = Data({part: sources.images[part].arrays["y"] for part, _, _ in sets})
    inputs: dict[str, Task | Data] = {"labels": labels}
    for part, corruption, severities in sets:
        images: dict[str, Task | Data] = {"images": sources.images[part]}
        shift: dict[str, Any] = {}
        if corruption != CLEAN:
            seed, rows = [case.seed, int(part == "test")], sources.rows[part]
            shift = {"corruption": corruption, "severities": severities, "seed": seed}
            if published and (found := _describe_published(published, corruption, rows)):
                shift["published"], images["rows"] = found, Data({"rows": rows})
        is_read = sources.with_features and (part != "calibration" or corruption == CLEAN)
        for index, network in enumerate(sources.networks[method]):
            inputs[f"{part}/{corruption}/{index}"] = Task(
                f"predict {case.name} {method} {index + 1}: {part}, {corruption}",
                predict_images,
                sources.model_options | shift | {"features": is_read},
                images | {"model": network},
            )
        if is_stress:
            label = f"describe {case.name}: {part}, {corruption}"
            task = Task(label, describe_images, shift, images, ["_base/pixels.py"])
            inputs[f"{part}/{corruption}/{PIXELS}"] = task
    return inputs
