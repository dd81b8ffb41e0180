"""A study's tasks: train this network; predict or describe these images.

They run here or on Dask, and each result is kept the moment it is done.
"""

import dataclasses
import hashlib
import json
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial, reduce
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np

from est_cert._base.archives import read_npz
from est_cert._base.files import PathLike, atomic_path, scratch_folder, to_json, writable_folder
from est_cert._base.outputs import log_of, softmax
from est_cert._base.pixels import pixel_statistics
from est_cert._base.process import configure_process
from est_cert._base.progress import say
from est_cert._base.scored import shifts_of
from est_cert._base.version import VERSION
from est_cert._keras._loading.formats import open_model
from est_cert._keras._running.pixel_scales import preprocessing_for
from est_cert._keras._running.scorer import Scorer, input_shape_of, measure_shifted, networks_of
from est_cert._keras.device import device_name
from est_cert.data import Labelled, Splits, load_splits, open_images, read_published_corruption
from est_cert.methods import Predictor
from est_cert.studies._train._methods import MethodSettings, train_method
from est_cert.training import Recipe

Arrays = dict[str, np.ndarray]

# Keras's dtype policy is global, and a task fills its device, so a process runs one at a time.
_ONE_AT_A_TIME = threading.Lock()
Finished = tuple["Task", Callable[[], Arrays]]  # calling the second gives the result, or raises

CLEAN = "clean"


@dataclass(frozen=True, eq=False)
class Data:
    """Arrays that tasks take as an input. They are known by their content, or by ``identity``."""

    arrays: Arrays
    identity: str | None = None

    @cached_property
    def key(self) -> str:
        if self.identity:
            return f"data-{self.identity[:24]}"
        digest = hashlib.sha256()
        for name, array in sorted(self.arrays.items()):
            digest.update(repr((name, array.dtype.str, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return f"data-{digest.hexdigest()[:24]}"


@dataclass(frozen=True, eq=False)
class Task:
    """``function(inputs, **settings)`` gives arrays, and may depend on nothing else."""

    label: str
    function: Callable[..., Arrays]
    settings: Mapping[str, Any] = field(default_factory=dict)  # must fit in JSON
    inputs: Mapping[str, "Task | Data"] = field(default_factory=dict)
    code: Sequence[str] = ()  # patterns of source files, whose edits make the result stale

    @cached_property
    def key(self) -> str:
        libraries = [VERSION, metadata.version("keras"), keras.backend.backend()]
        libraries += [_digest_of(pattern) for pattern in self.code]
        inputs = {name: source.key for name, source in self.inputs.items()}
        description = json.dumps(
            [self.function.__name__, self.settings, inputs, libraries], sort_keys=True
        )
        return f"{self.function.__name__}-{hashlib.sha256(description.encode()).hexdigest()[:24]}"


@cache
def _digest_of(pattern: str) -> str:
    files = sorted(Path(__file__).parents[2].glob(pattern))
    assert files, f"{pattern} matches no source file, so its edits would go unnoticed"
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _execute(
    function: Callable[..., Arrays], settings: Mapping[str, Any], inputs: dict[str, Arrays]
) -> Arrays:
    with _ONE_AT_A_TIME:
        return function(inputs, **settings)


def pack(figures: Any) -> Arrays:
    return {"json": np.frombuffer(to_json(figures).encode(), np.uint8)}


def unpack(arrays: Arrays) -> Any:
    return json.loads(arrays["json"].tobytes())


class Runner:
    """``failures`` maps the label of each task that failed, or lost an input, to the reason."""

    def __init__(
        self, cache: PathLike, scheduler: str | None = None, progress: bool = True
    ) -> None:
        self.scheduler, self.progress = scheduler, progress
        self.failures: dict[str, str] = {}
        writable_folder(cache)
        if scheduler is None:
            device = device_name()
        else:
            with _client_of(scheduler) as client:
                device = client.submit(device_name).result()
        self.cache = writable_folder(Path(cache, device))  # a GPU's times must not pass for a CPU's

    def is_done(self, source: Task | Data) -> bool:
        return isinstance(source, Data) or self._path(source).exists()

    def result(self, source: Task | Data) -> Arrays:
        return source.arrays if isinstance(source, Data) else read_npz(self._path(source))

    def field(self, task: Task, name: str) -> np.ndarray:
        """One array of a result, without reading the others."""
        with np.load(self._path(task)) as arrays:
            return arrays[name]

    def run(self, wanted: Iterable[Task]) -> None:
        waiting: dict[str, Task] = {}
        for task in wanted:
            self._add_with_inputs(task, waiting)
        n_tasks, started = len(waiting), time.monotonic()
        run_all = self._run_here if self.scheduler is None else self._run_on_dask
        for count, (task, get_result) in enumerate(run_all(waiting), 1):
            outcome = self._keep(task, get_result)
            if self.progress:
                minutes = (time.monotonic() - started) / 60
                say(f"[{count}/{n_tasks}, {minutes:.1f} min] {task.label}{outcome}")
        self.failures |= {task.label: "a task that it needs failed" for task in waiting.values()}

    def _path(self, task: Task) -> Path:
        return self.cache / f"{task.key}.npz"

    def _add_with_inputs(self, source: Task | Data, waiting: dict[str, Task]) -> None:
        if isinstance(source, Task) and not self.is_done(source) and source.key not in waiting:
            for needed in source.inputs.values():
                self._add_with_inputs(needed, waiting)
            waiting[source.key] = source

    def _keep(self, task: Task, get_result: Callable[[], Arrays]) -> str:
        if self.is_done(task):
            return " (done meanwhile, by another run in this folder)"
        try:
            arrays = get_result()
        except Exception as error:  # whatever it was, the other tasks go on
            self.failures[task.label] = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            return f" FAILED: {self.failures[task.label]}"
        with atomic_path(self._path(task)) as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]
        return ""

    def _take_ready(self, waiting: dict[str, Task]) -> list[Task]:
        ready = [key for key, one in waiting.items() if all(map(self.is_done, one.inputs.values()))]
        return [waiting.pop(key) for key in ready]

    def _run_here(self, waiting: dict[str, Task]) -> Iterator[Finished]:
        """Newly possible tasks go first, so that one network is finished before the next starts."""
        ready: list[Task] = []
        while ready := self._take_ready(waiting) + ready:
            task = ready.pop(0)
            inputs = {name: self.result(source) for name, source in task.inputs.items()}
            yield task, partial(_execute, task.function, task.settings, inputs)

    def _run_on_dask(self, waiting: dict[str, Task]) -> Iterator[Finished]:
        """Inputs and results travel through the scheduler, so workers need no shared disk."""
        with _client_of(str(self.scheduler)) as client:
            from distributed import as_completed

            running, tasks, sent = as_completed(loop=client.loop), dict(waiting), {}
            while (ready := self._take_ready(waiting)) or not running.is_empty():
                for task in ready:
                    for source in task.inputs.values():
                        # A task, and not scattered data, outlives the worker that holds it.
                        if (key := source.key) not in sent:
                            sent[key] = client.submit(dict, self.result(source), key=f"sent-{key}")
                    inputs = {name: sent[source.key] for name, source in task.inputs.items()}
                    arguments = task.function, task.settings, inputs
                    running.add(client.submit(_execute, *arguments, key=task.key))
                future = next(running)
                yield tasks[future.key], future.result
                future.release()  # or the cluster would compute it again if its worker died


@contextmanager
def _client_of(scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        advice = "Install est_cert with its 'dask' extra."
        raise ImportError(f"A scheduler needs Dask. {advice}") from error
    with Client(scheduler, set_as_default=False) as client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        client.register_worker_callbacks(configure_process)  # before they import TensorFlow
        yield client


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
