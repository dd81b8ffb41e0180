"""The tasks that both studies share: train this network; predict or describe these images."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.files import scratch_folder
from est_cert._base.outputs import log_of, softmax
from est_cert._base.pixels import pixel_statistics
from est_cert._base.scored import shifts_of
from est_cert._keras._loading.formats import open_model
from est_cert._keras._running.pixel_scales import preprocessing_for
from est_cert._keras._running.scorer import Scorer, input_shape_of, measure_shifted, networks_of
from est_cert.data import Labelled, Splits, load_splits, open_images, read_published_corruption
from est_cert.methods import Predictor
from est_cert.studies._research._engine import Arrays, Data, Task
from est_cert.studies._train._methods import MethodSettings, train_method
from est_cert.training import Recipe

CLEAN = "clean"


def splits_of(case: Any, seed: int) -> Splits:
    sizes = {name: getattr(case, name) for name in ("train_size", "calibration_size", "test_size")}
    return load_splits(case.dataset, **sizes, seed=seed)


def labelled_data(part: Labelled) -> Data:
    return Data(part._asdict())


def training_tasks(
    label: str, settings: MethodSettings, data: Data, validation: Data, num_classes: int
) -> list[Task]:
    """One task for each of a method's networks."""

    def task(name: str, own: MethodSettings) -> Task:
        plain = dataclasses.asdict(own) | {"num_classes": num_classes}
        inputs = {"train": data, "validation": validation}
        return Task(f"train {label} {name}", train_network, plain, inputs)

    if settings.method != "baseline":
        return [task(settings.method, settings)]
    # Each member is a task, and the first is also the baseline.
    single = dataclasses.replace(settings, method="ensemble", n_members=1, n_samples=1)
    return [
        task(f"member {index + 1}", dataclasses.replace(single, seed=1000 * settings.seed + index))
        for index in range(settings.n_members)
    ]


def train_network(
    inputs: dict[str, Arrays], recipe: dict[str, Any], num_classes: int, **settings: Any
) -> Arrays:
    started = time.perf_counter()
    data, validation = Labelled(**inputs["train"]), Labelled(**inputs["validation"])
    method = MethodSettings(recipe=Recipe(**recipe), **settings)
    trained = train_method(method, data, validation, num_classes, as_in_papers=True)
    seconds = time.perf_counter() - started
    model = networks_of(trained)[0] if method.method == "ensemble" else trained
    return model_arrays(model) | {"seconds": np.array(seconds)}


def model_arrays(model: keras.Model | Predictor) -> Arrays:
    with scratch_folder() as folder:
        model.save(path := Path(folder, "model.keras"))
        return {"saved": np.fromfile(path, np.uint8)}


@lru_cache(maxsize=1)  # a network's tasks mostly follow each other, and tracing it takes seconds
def _scorer(
    file: bytes, from_logits: bool, pixel_scale: str, image_shape: tuple[int, ...]
) -> Scorer:
    with scratch_folder() as folder:
        (path := Path(folder, "model.keras")).write_bytes(file)
        model = open_model(path)
    preprocess = preprocessing_for(input_shape_of(model), pixel_scale, image_shape)
    return Scorer(model, from_logits, preprocess, reads_features=True)


def predict_images(
    inputs: dict[str, Arrays],
    from_logits: bool = False,
    pixel_scale: str = "0-255",
    features: bool = False,
    **shift: Any,
) -> Arrays:
    """Logits of shape (severities, N, K), and features likewise: none, unless asked for."""
    x = inputs["images"]["x"]
    scorer = _scorer(inputs["model"]["saved"].tobytes(), from_logits, pixel_scale, x.shape[1:])
    n_classes = 0

    def measure(images: np.ndarray) -> np.ndarray:
        nonlocal n_classes
        outputs = scorer.score(images, labelled=False, features=[(CLEAN, 0)] * features).clean
        n_classes = outputs.n_classes
        return np.hstack([outputs.logits, *outputs.features], dtype=np.float32)

    started = time.perf_counter()
    found = np.array(_measure(measure, inputs, **shift))
    seconds = np.array(time.perf_counter() - started)
    logits, views = np.split(found, [n_classes], axis=-1)
    return {"logits": logits, "features": views, "seconds": seconds}


def describe_images(inputs: dict[str, Arrays], **shift: Any) -> Arrays:
    """The pixel statistics of the very images that `predict_images` sees."""
    return {"statistics": np.array(_measure(pixel_statistics, inputs, **shift))}


def _measure(
    measure: Callable[[np.ndarray], np.ndarray],
    inputs: dict[str, Arrays],
    corruption: str = CLEAN,
    severities: Sequence[int] = (),
    seed: Sequence[int] = (0,),
    published: Sequence[str] | None = None,
) -> list[np.ndarray]:
    """One result for each severity. ``published`` is a folder, and a digest of it."""
    x, y = inputs["images"]["x"], inputs["images"]["y"]
    if corruption == CLEAN:
        return [measure(x)]
    if published is None:
        return measure_shifted(measure, x, shifts_of([corruption], severities), seed)
    results = []
    for severity in severities:
        found = read_published_corruption(
            published[0], corruption, severity, rows=inputs["rows"]["rows"]
        )
        if not np.array_equal(found.y, y):
            raise ValueError(f"The labels in {published[0]} are not those of the clean images.")
        results.append(measure(open_images(found, resize="antialiased").read(x.shape[1:])))
    return results


def pooled_logits(members: Sequence[np.ndarray]) -> np.ndarray:
    """The logits of the members' mean probabilities."""
    if len(members) == 1:
        return members[0]
    return log_of(reduce(np.add, map(softmax, members)) / len(members)).astype(np.float32)
